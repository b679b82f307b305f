// What the two kernels of a product share: its arguments, its order of sums, and what is done to a finished sum.
//
// The weights are mma's 16-row operand, so eight rows of x cost what one does. The groups of inputs are dealt out to
// SHARES shares in turn. Each share is summed from zero, and the shares are then added in their order.
#include "weights.h"
#include "heads.h"

struct Arguments {
    const Chunk *x, *records;
    const float *x_squares;  // [rows, tiles of the inputs]. If given, x has a norm's weights and lacks its factor
    const Long *picked;      // the rows of x to read, if not all
    const int *jobs;         // for experts: see route.cu
    const float *bias, *residual, *norm_weights;
    const Half *output_scales;
    Half *narrow;
    float *wide, *squares;
    Long rows;
    double epsilon, norm_scale;
    // For heads.h:
    const Row *row_table;
    Half *const *pages;
    const Long *positions;
    const float *frequencies, *long_rope, *query_scales, *key_centre;
    Long pages_each, first_line;
};

enum Ending { NARROW, WIDE, SILU_GATE, GELU_GATE, RESIDUAL, TO_HEADS };
enum { GROUPS = (INPUTS + GROUP - 1) / GROUP, ALL_TILES = (OUTPUTS + 15) / 16, ROW_CHUNKS = INPUTS / 8 };

// An expert's first product reads each row of x once for each expert that the row chose.
DEVICE int row_of_x(const Arguments &given, int row) { return given.picked ? given.picked[row] : row / REPEATS; }

// The chunk of a row that this lane multiplies, in one half of a group.
DEVICE int chunk_of_x(int group, int half) { return 8 * group + 4 * half + index_in_quad(); }

// Adds half a group to one part of eight rows, in so many tiles. `x` is the lane's chunk.
template <int COUNT> DEVICE void multiply(float (*sums)[PARTS][4], int part, const Fragments *weights, const Chunk x) {
    EACH(step, 2)
        EACH(tile, COUNT) mma(sums[tile][part], weights[tile][step], x.at[2 * step], x.at[2 * step + 1]);
}

// What RMSNorm multiplies a row of x by. A whole warp calls it.
DEVICE float norm_factor(const Arguments &given, int row) {
    enum { COUNT = (INPUTS + 15) / 16 };
    float sum = 0;
    EACH(turn, (COUNT + 31) / 32)
        if (const int tile = 32 * turn + lane_index(); tile < COUNT) sum += given.x_squares[row * COUNT + tile];
    return rsqrtf(sum_of_lanes(sum) * (1.f / INPUTS) + (float)given.epsilon) * (float)given.norm_scale;
}

struct __align__(8) Sums {
    float a, b;
};  // of a pair

// What finishes one pair of outputs in one row.
struct Finisher {
    int row, pair;
    bool exists;
    float bias[2], factors[2], residual[2];
    Destination destination;

    Finisher() = default;
    // It reads nothing that the pass computes. Where the row or the pair doesn't exist, it reads another's.
    DEVICE Finisher(const Arguments &given, int own_row, int own_pair)
        : row(min((unsigned)own_row, (unsigned)given.rows - 1)),
          pair(min(own_pair, (OUTPUTS - 1) / 2)),
          exists(row == own_row && pair == own_pair) {
        EACH(which, 2) {
            const int output = min(output_of(pair, which, STRIDE, STRIDED), OUTPUTS - 1);
            bias[which] = HAS_BIAS ? given.bias[output] : 0;
            factors[which] = ENDING == RESIDUAL ? given.norm_weights[output] : 1;
        }
        if ((ENDING == SILU_GATE || ENDING == GELU_GATE) && given.output_scales)
            factors[0] = low(given.output_scales[pair]);
        if (ENDING == TO_HEADS) destination = destination_of(given, row, pair);
    }

    DEVICE void read_residual(const Arguments &given) {
        if (ENDING == RESIDUAL)
            EACH(which, 2) residual[which] = given.residual[row * OUTPUTS + 2 * pair + which];
    }

    // A whole warp calls it. A tile's eight pairs are in lanes that are APART.
    template <int APART> DEVICE void finish(const Arguments &given, Sums sums, float norm_factor) const {
        float a = sums.a, b = sums.b;
        if (IS_NORMED) a *= norm_factor, b *= norm_factor;
        if (HAS_BIAS) a += bias[0], b += bias[1];
        if (ENDING == RESIDUAL) {  // with the first half of the norm that follows: its weights, and the squares
            a += residual[0], b += residual[1];
            const float squares = sum_of_lanes<APART, 8 * APART>(exists ? a * a + b * b : 0);
            if (exists && pair % 8 == 0) given.squares[row * ALL_TILES + pair / 8] = squares;
        }
        if (!exists) return;
        const Long first = (Long)row * OUTPUTS + 2 * pair;
        const bool has_both = OUTPUTS % 2 == 0 || 2 * pair + 1 < OUTPUTS;
        if (ENDING == WIDE || ENDING == RESIDUAL) {
            if (OUTPUTS % 2 == 0) *(Sums *)(given.wide + first) = {a, b};
            else
                EACH(which, 2)
                    if (which == 0 || has_both) given.wide[first + which] = which ? b : a;
        }
        if (ENDING == NARROW || ENDING == RESIDUAL) {
            const Pair both = pack(a * factors[0], b * factors[1]);
            if (OUTPUTS % 2 == 0) *(Pair *)(given.narrow + first) = both;
            else
                EACH(which, 2)
                    if (which == 0 || has_both) given.narrow[first + which] = both >> 16 * which;
        }
        if (ENDING == SILU_GATE || ENDING == GELU_GATE) {  // both are x times a sigmoid
            const float logit = ENDING == SILU_GATE ? a : 1.595769122f * a * (1 + 0.044715f * a * a);
            given.narrow[first / 2] = pack(a / (1 + power_of_two(-LOG2_E * logit)) * b * factors[0], 0);
        }
        if (ENDING == TO_HEADS) turn_and_store(destination, a, b);
    }
};
