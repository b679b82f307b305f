// A product for the few rows of a step of decoding, where the time goes into reading the weights.
//
// A block has TILES tiles and PARTS times eight rows, and a warp for each share. A warp copies its next STAGES groups
// to shared memory, the first of them while the kernel before it still runs, and reads AHEAD groups of x in advance.
#include "product.h"

// A slice is the even or the odd rows of one part in one tile, which one warp finishes.
enum {
    TURNS = (GROUPS + SHARES - 1) / SHARES,
    ROWS = 8 * PARTS,
    SLICES = TILES * PARTS * 2,
    FINISHES = (SLICES + SHARES - 1) / SHARES
};

union OfWarp {
    Chunk records[STAGES][TILES * RECORD];
    Sums sums[SLICES][32];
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
        if (const int group = turn * SHARES + warp; turn < TURNS && group < GROUPS)
            EACH(tile, TILES) {
                const Long record = min(first_tile + tile, ALL_TILES - 1) * GROUPS + group;
                start_copy_of_record(own.records[turn % STAGES] + tile * RECORD, records + record * RECORD);
            }
        end_batch_of_copies();
    };
    EACH(turn, STAGES) fetch_weights(turn);

    auto slice_at = [&](int i) { return i * SHARES + warp; };
    auto index_in = [&](int slice) { return slice / 2 % PARTS * 8 + 2 * index_in_quad() + slice % 2; };
    Finisher finishers[FINISHES];
    EACH(i, FINISHES)
        if (const int slice = slice_at(i); slice < SLICES)
            finishers[i] =
                Finisher(given, row_at(index_in(slice)), 8 * (first_tile + slice / 2 / PARTS) + quad_index());
    int x_rows[PARTS];
    EACH(part, PARTS) {
        const int row = row_at(8 * part + quad_index());
        x_rows[part] = row < 0 ? -1 : row_of_x(given, row);
    }
    await_inputs();

    Chunk x[AHEAD][PARTS][2];
    auto fetch_x = [&](int turn) {
        EACH(part, PARTS)
            EACH(half, 2) {
                const int chunk = chunk_of_x(turn * SHARES + warp, half);
                x[turn % AHEAD][part][half] =
                    x_rows[part] >= 0 && chunk < ROW_CHUNKS ? given.x[x_rows[part] * ROW_CHUNKS + chunk] : Chunk{};
            }
    };
    EACH(turn, AHEAD) fetch_x(turn);
    EACH(i, FINISHES)
        if (slice_at(i) < SLICES) finishers[i].read_residual(given);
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
        if (turn * SHARES + warp < GROUPS)
            EACH(tile, TILES)
                EACH(half, 2) {
                    Fragments weights;
                    unpack(weights, own.records[turn % STAGES] + tile * RECORD, half);
                    EACH(part, PARTS) multiply<1>(sums + tile, part, &weights, x[turn % AHEAD][part][half]);
                }
        warp_barrier();
        fetch_weights(turn + STAGES);
        if (turn + AHEAD < TURNS) fetch_x(turn + AHEAD);
    }
    EACH(tile, TILES)
        EACH(part, PARTS)
            EACH(r, 2)
                own.sums[(tile * PARTS + part) * 2 + r][lane_index()] = {sums[tile][part][r], sums[tile][part][2 + r]};
    block_barrier();

    EACH(i, FINISHES)
        if (const int slice = slice_at(i); slice < SLICES) {
            Sums total = {};
            EACH(share, SHARES) {
                const Sums of_share = of_warps[share].sums[slice][lane_index()];
                total.a += of_share.a, total.b += of_share.b;
            }
            finishers[i].finish<4>(given, total, IS_NORMED ? norm_factors[index_in(slice)] : 1);
        }
}
