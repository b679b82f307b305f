// A product for the many rows of a prompt, with the bits of the narrow one: a warp takes the shares one after another.
//
// A block has OUTPUT_WARPS by ROW_WARPS warps, and a warp TILES tiles and PARTS times eight rows. Weights and x pass
// through STAGES stages of shared memory, a group at a time.
#include "product.h"

enum { WARPS = OUTPUT_WARPS * ROW_WARPS, BLOCK_TILES = OUTPUT_WARPS * TILES, BLOCK_PARTS = ROW_WARPS * PARTS };

struct Stage {
    Chunk records[BLOCK_TILES * RECORD];
    Chunk x[BLOCK_PARTS][2][32];
};

DEVICE bool ends_share(int group) { return group + SHARES >= GROUPS; }
DEVICE int group_after(int group) { return ends_share(group) ? group % SHARES + 1 : group + SHARES; }

KERNEL(32 * WARPS, RESIDENT)(Arguments given) {
    SHARED float norm_factors[8 * BLOCK_PARTS];
    Stage *stages = shared_memory<Stage>();
    const int warp = warp_index(), first_tile = blockIdx.y * BLOCK_TILES, first_row = blockIdx.x * 8 * BLOCK_PARTS;
    const int own_tile = warp % OUTPUT_WARPS * TILES, own_part = warp / OUTPUT_WARPS * PARTS;
    auto x_row_at = [&](int index) { return row_of_x(given, min(first_row + index, (int)given.rows - 1)); };
    let_next_kernel_start();

    const Chunk *records[BLOCK_TILES / WARPS], *x[BLOCK_PARTS / WARPS];  // what this warp copies
    EACH(i, BLOCK_TILES / WARPS) records[i] = given.records + (Long)min(first_tile + i * WARPS + warp, ALL_TILES - 1) * GROUPS * RECORD;
    EACH(i, BLOCK_PARTS / WARPS) x[i] = given.x + x_row_at(8 * (i * WARPS + warp) + quad_index()) * ROW_CHUNKS;
    await_inputs();

    int next_group = 0;
    auto fetch = [&](int step) {
        if (Stage &stage = stages[step % STAGES]; step < GROUPS) {
            EACH(i, BLOCK_TILES / WARPS) start_copy_of_record(stage.records + (i * WARPS + warp) * RECORD, records[i] + next_group * RECORD);
            EACH(i, BLOCK_PARTS / WARPS) EACH(half, 2) {
                const int chunk = chunk_of_x(next_group, half);
                const bool is_there = INPUTS % GROUP == 0 || chunk < ROW_CHUNKS;
                start_copy(&stage.x[i * WARPS + warp][half][lane_index()], x[i] + (is_there ? chunk : 0), is_there);
            }
            next_group = group_after(next_group);
        }
        end_batch_of_copies();
    };
    EACH(step, STAGES - 1) fetch(step);
    if (IS_NORMED) {
        float factors[8 * BLOCK_PARTS / WARPS];
        EACH(i, 8 * BLOCK_PARTS / WARPS) factors[i] = norm_factor(given, x_row_at(i * WARPS + warp));
        EACH(i, 8 * BLOCK_PARTS / WARPS) if (lane_index() == 0) norm_factors[i * WARPS + warp] = factors[i];
    }

    float totals[TILES][PARTS][4] = {}, sums[TILES][PARTS][4] = {};
    for (int step = 0, group = 0; step < GROUPS; step++, group = group_after(group)) {
        await_copies_but<STAGES - 2>();
        block_barrier();
        fetch(step + STAGES - 1);
        const Stage &stage = stages[step % STAGES];
        multiply<TILES, PARTS>(sums, stage.records + own_tile * RECORD, [&](int part, int half) { return stage.x[own_part + part][half][lane_index()]; });
        if (ends_share(group)) EACH(tile, TILES) EACH(part, PARTS) EACH(i, 4) totals[tile][part][i] += sums[tile][part][i], sums[tile][part][i] = 0;
    }

    EACH(part, PARTS) {
        const int index = 8 * (own_part + part) + 2 * index_in_quad();
        auto finisher = [&](int tile, int r) {
            const int row = first_row + index + r;
            Finisher own(given, row < given.rows ? row : -1, 8 * (first_tile + own_tile + tile) + quad_index());
            own.read_residual(given);
            return own;
        };
        static_assert(TILES == 2, "all of a part's reads come before its writes");
        const Finisher finishers[2][2] = {{finisher(0, 0), finisher(0, 1)}, {finisher(1, 0), finisher(1, 1)}};
        EACH(tile, TILES) EACH(r, 2)
            finishers[tile][r].finish(given, totals[tile][part][r], totals[tile][part][2 + r], IS_NORMED ? norm_factors[index + r] : 1);
    }
}
