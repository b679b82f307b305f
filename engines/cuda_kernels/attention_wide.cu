// Attention for a chunk of one prompt, with the bits of the narrow kernel: a warp takes all of a tile's shares in turn.
// A block's warps have neighbouring rows, so they find each other's keys and values in L1.
#include "attention.h"

enum { WARPS = 4 };

KERNEL(32 * WARPS, RESIDENT)(Arguments given) {
    // The last rows have the most to do, so they start first.
    const int column = blockIdx.x, first_row = ((gridDim.y - 1 - blockIdx.y) * WARPS + warp_index()) * TILE_ROWS;
    let_next_kernel_start();
    const Row leader = given.row_table[0];
    await_inputs();
    for (int row = max(first_row, leader.rows); row < min(first_row + TILE_ROWS, (int)given.rows); row++)
        clear_row(given, row, column, lane_index(), 32);
    if (first_row >= leader.rows) return;

    const Tile tile(given, leader, first_row, min((int)TILE_ROWS, leader.rows - first_row), column);
    Partial &all = shared_memory<Partial>()[threadIdx.x];  // it is seldom used, and registers are scarce
    all.clear();
    for (int split = 0; split < SPLITS; split++) {
        if (!tile.has_split(split)) continue;
        Partial of_split;
        of_split.clear();
        _Pragma("unroll 1") for (int share = 0;
                                 share < SHARES && tile.first_span(split) * SPAN + share * RUN <= tile.last; share++)
            of_split.merge(attend_to_share(given, tile, split, share, nullptr));
        all.merge(of_split);
    }
    EACH(own, 2)
        if (tile.own_last[own] >= 0)
            EACH(line, VALUE_LINES)
                EACH(pair, 4) {
                    const float (&sums)[4] = all.sums[line][pair];
                    tile.write(given, quad_index() + 8 * own, LINE * line + 8 * index_in_quad() + 2 * pair,
                               sums[2 * own], sums[2 * own + 1], all.total[own]);
                }
}
