// heads.h after a norm of queries and keys, which needs whole heads and so can't end a product. A block has one row.
#include "heads.h"

struct Arguments {
    const float *projected;     // [rows, ALL_HEADS, HEAD_SIZE]
    const float *norm_weights;  // [NORMED_HEADS, HEAD_SIZE]
    Half *narrow;               // the queries
    double epsilon;
    const Row *row_table;
    Half *const *pages;
    const Long *positions;
    const Long *axis_positions, *pair_axes;  // under multimodal RoPE: [rows, 3], and which of those each pair takes
    const float *frequencies, *long_rope, *query_scales, *key_centre;
    Long pages_each, first_line;
};

enum { ALL_HEADS = HEADS + 2 * KV_HEADS, TURNS = (HEAD_PAIRS + 31) / 32, WARPS = 4 };

// A warp has one head. If IS_WHOLE, a norm spans all queries, or all keys.
KERNEL(32 * WARPS, 1)(Arguments given) {
    const int row = blockIdx.x, head = blockIdx.y * WARPS + warp_index();
    let_next_kernel_start();
    if (head >= ALL_HEADS) return;
    const bool is_turned = head < HEADS + KV_HEADS, is_normed = head < NORMED_HEADS;
    auto channel = [&](int turn, int which) {
        const int pair = min(32 * turn + lane_index(), HEAD_PAIRS - 1);
        return head * HEAD_SIZE + (is_turned ? pair + which * HEAD_PAIRS : 2 * pair + which);
    };
    Destination destinations[TURNS] = {};
    float weights[TURNS][2], values[TURNS][2];
    EACH(turn, TURNS) {
        if (const int pair = 32 * turn + lane_index(); pair < HEAD_PAIRS) {
            const int shift =
                given.pair_axes ? given.axis_positions[3 * row + given.pair_axes[pair]] - given.positions[row] : 0;
            destinations[turn] = destination_of(given, row, head * HEAD_PAIRS + pair, shift);
        }
        EACH(which, 2) weights[turn][which] = is_normed ? given.norm_weights[channel(turn, which)] : 1;
    }
    await_inputs();

    const float *projected = given.projected + row * ALL_HEADS * HEAD_SIZE;
    EACH(turn, TURNS)
        EACH(which, 2) values[turn][which] = projected[channel(turn, which)];
    float factor = 1;
    if (is_normed) {
        const int first = !IS_WHOLE      ? head
                          : head < HEADS ? 0
                                         : HEADS,
                  count = (!IS_WHOLE      ? 1
                           : head < HEADS ? HEADS
                                          : KV_HEADS) *
                          HEAD_SIZE;
        float squares = 0;
        for (int i = lane_index(); i < count; i += 32)
            squares = fmaf(projected[first * HEAD_SIZE + i], projected[first * HEAD_SIZE + i], squares);
        factor = rsqrtf(sum_of_lanes(squares) / count + (float)given.epsilon);
    }
    EACH(turn, TURNS)
        turn_and_store(destinations[turn], values[turn][0] * factor * weights[turn][0],
                       values[turn][1] * factor * weights[turn][1]);
}
