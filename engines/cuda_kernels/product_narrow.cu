// A product for the few rows of a step of decoding, where the time goes into reading the weights.
//
// A block has TILES tiles and PARTS times eight rows, and a warp for each share. A warp copies its next STAGES groups
// to shared memory, the first of them while the kernel before it still runs, and reads AHEAD groups of x in advance.
#include "product.h"

enum { TURNS = (GROUPS + SHARES - 1) / SHARES, ROWS = 8 * PARTS };

struct __align__(8) Sums { float a, b; };  // of a pair
union OfWarp {
    Chunk records[STAGES][TILES * RECORD];
    Sums sums[TILES * PARTS * 2][32];
};

KERNEL(32 * SHARES, RESIDENT)(Arguments given) {
    SHARED float norm_factors[ROWS];
    OfWarp *of_warps = shared_memory<OfWarp>();
    const int warp = warp_index(), first_tile = blockIdx.y * TILES;
    OfWarp &own = of_warps[warp];
    let_next_kernel_start();

    const Chunk *records = given.records;
    const int *job = given.jobs + blockIdx.x * (1 + ROWS);
    if (HAS_EXPERTS) {
        await_inputs();
        if (job[0] < 0) return;
        records += (Long)job[0] * ALL_TILES * GROUPS * RECORD;
    }
    auto row_at = [&](int index) {
        const int row = blockIdx.x * ROWS + index;
        return HAS_EXPERTS ? job[1 + index] : row < given.rows ? row : -1;
    };
    auto fetch_weights = [&](int turn) {
        if (const int group = turn * SHARES + warp; turn < TURNS && group < GROUPS) EACH(tile, TILES) {
            const Long record = min(first_tile + tile, ALL_TILES - 1) * GROUPS + group;
            start_copy_of_record(own.records[turn % STAGES] + tile * RECORD, records + record * RECORD);
        }
        end_batch_of_copies();
    };
    EACH(turn, STAGES) fetch_weights(turn);

    // Two warps finish each tile of each part: one its even rows, and one its odd ones.
    const bool finishes = warp < TILES * PARTS * 2;
    const int own_index = warp / 2 % PARTS * 8 + 2 * index_in_quad() + warp % 2;
    Finisher finisher(given, finishes ? row_at(own_index) : -1, 8 * (first_tile + warp / 2 / PARTS) + quad_index());
    int x_rows[PARTS];
    EACH(part, PARTS) {
        const int row = row_at(8 * part + quad_index());
        x_rows[part] = row < 0 ? -1 : row_of_x(given, row);
    }
    await_inputs();

    Chunk x[AHEAD][PARTS][2];
    auto fetch_x = [&](int turn) {
        EACH(part, PARTS) EACH(half, 2) {
            const int chunk = chunk_of_x(turn * SHARES + warp, half);
            x[turn % AHEAD][part][half] = x_rows[part] >= 0 && chunk < ROW_CHUNKS ? given.x[x_rows[part] * ROW_CHUNKS + chunk] : Chunk{};
        }
    };
    EACH(turn, AHEAD) fetch_x(turn);
    finisher.read_residual(given);
    if (IS_NORMED)
        for (int index = SHARES - 1 - warp; index < ROWS; index += SHARES)  // the last warps have the fewest groups
            if (const int row = row_at(index); row >= 0) {
                const float factor = norm_factor(given, row_of_x(given, row));
                if (lane_index() == 0) norm_factors[index] = factor;
            }

    float sums[TILES][PARTS][4] = {};
    EACH(turn, TURNS) {
        await_copies_but<STAGES - 1>();
        warp_barrier();
        if (turn * SHARES + warp < GROUPS) EACH(tile, TILES)
            multiply<1, PARTS>(sums + tile, own.records[turn % STAGES] + tile * RECORD, [&](int part, int half) { return x[turn % AHEAD][part][half]; });
        warp_barrier();
        fetch_weights(turn + STAGES);
        if (turn + AHEAD < TURNS) fetch_x(turn + AHEAD);
    }
    EACH(tile, TILES) EACH(part, PARTS) EACH(r, 2)
        own.sums[(tile * PARTS + part) * 2 + r][lane_index()] = {sums[tile][part][r], sums[tile][part][2 + r]};
    block_barrier();
    if (!finishes) return;

    float a = 0, b = 0;
    EACH(share, SHARES) {
        const Sums of_share = of_warps[share].sums[warp][lane_index()];
        a += of_share.a, b += of_share.b;
    }
    finisher.finish(given, a, b, IS_NORMED ? norm_factors[own_index] : 1);
}
