// A recurrent layer: a causal convolution of each channel, and after it perhaps the gated delta rule.
//
// A part runs the rows that it replays, and then its own. The first `folded` of those go into its state, and the inputs
// of the others are kept. See engines/states/recurrent.py. No sum runs across a vector's lanes.
#include "simd.h"

enum { VECTORS = 4, COLUMNS = VECTORS * LANES };  // of a state, that go through all rows together

#define UNIT_EPSILON 1e-6f

DECLARE_VARIANT(VARIANT);

INLINE void store_some(float *to, Floats x, size_t count) {
    count >= LANES ? store(to, x) : (void)memcpy(to, &x, count * sizeof(float));
}

// Where a part's rows begin in `convolved`.
static float *convolved_of(const Recurrence *r, const Part *part) {
    size_t rows = part->first;
    for (const Part *earlier = r->batch.parts; earlier < part; earlier++) rows += resumed_of(earlier)->replayed;
    return r->convolved + rows * r->width;
}

// Rows are counted from the first of the history.
static const float *input_of(const Recurrence *r, const Part *part, size_t row) {
    size_t kept = r->history + resumed_of(part)->replayed;
    return row < kept ? memory_of(r, part) + row * r->recent_width : r->x + (part->first + row - kept) * r->width;
}

// A task has SEGMENT channels of one part.
void OWN(convolve)(void *arguments, size_t task) {
    const Recurrence *r = arguments;
    size_t segments = ceil_div(r->width, SEGMENT), first = task % segments * SEGMENT,
           end = least(first + SEGMENT, r->width);
    const Part *part = r->batch.parts + task / segments;
    const Resumed *resumed = resumed_of(part);
    size_t rows = resumed->replayed + part->rows;
    float *convolved = r->key_heads ? convolved_of(r, part) : NULL;
    for (size_t row = r->key_heads ? 0 : resumed->replayed; row < rows; row++) {
        float *to =
            r->key_heads ? convolved + row * r->width : r->result + (part->first + row - resumed->replayed) * r->width;
        memcpy(to + first, input_of(r, part, r->history + row) + first, (end - first) * sizeof(float));
        for (size_t i = first, last = least(end, r->channels); i < last; i += LANES) {
            Floats sum = r->bias ? load_some(r->bias + i, last - i) : splat(0);
            for (size_t tap = 0; tap <= r->history; tap++) {
                sum = fused(load_some(input_of(r, part, row + tap) + i, last - i),
                            load_some(r->taps + tap * r->channels + i, last - i), sum);
            }
            store_some(to + i, r->key_heads ? sum / (1 + exponential(-sum)) : sum, last - i);
        }
    }
    for (size_t row = resumed->folded; row < r->history + rows; row++) {
        float *to = memory_of(r, part) + (row - resumed->folded) * r->recent_width;
        memmove(to + first, input_of(r, part, row) + first, (end - first) * sizeof(float));
    }
}

// A task gives one head's queries, or keys, of one part the length 1.
void OWN(normalize)(void *arguments, size_t task) {
    const Recurrence *r = arguments;
    const Part *part = r->batch.parts + task / (2 * r->key_heads);
    float *head = convolved_of(r, part) + task % (2 * r->key_heads) * r->key_size;
    for (size_t row = 0; row < resumed_of(part)->replayed + part->rows; row++, head += r->width) {
        float squares = UNIT_EPSILON;
        for (size_t i = 0; i < r->key_size; i++) squares += head[i] * head[i];
        float factor = 1 / sqrtf(squares);
        for (size_t i = 0; i < r->key_size; i++) head[i] *= factor;
    }
}

// A task has one value head of one part.
void OWN(recur)(void *arguments, size_t task) {
    const Recurrence *r = arguments;
    const Part *part = r->batch.parts + task / r->value_heads;
    const Resumed *resumed = resumed_of(part);
    size_t head = task % r->value_heads, keys = r->key_size, size = r->value_size, key_width = r->key_heads * keys;
    float *stored = memory_of(r, part) + (r->history + MOST_UNSETTLED) * r->recent_width + head * keys * size;
    float scale = 1 / sqrtf(keys);
    for (size_t column = 0; column < size; column += COLUMNS) {
        size_t counts[VECTORS];
        Floats state[WIDEST_KEY][VECTORS];
        UNROLL for (size_t v = 0; v < VECTORS; v++) counts[v] = size - least(size, column + v * LANES);
        for (size_t k = 0; k < keys; k++) {
            UNROLL for (int v = 0; v < VECTORS; v++) state[k][v] =
                counts[v] ? load_some(stored + k * size + column + v * LANES, counts[v]) : splat(0);
        }
        const float *x = convolved_of(r, part);
        for (int64_t row = 0; row < resumed->replayed + (int64_t)part->rows; row++, x += r->width) {
            const float *query = x + head / (r->value_heads / r->key_heads) * keys, *key = query + key_width;
            const float *value = x + 2 * key_width + head * size + column;
            Floats decay = exponential(splat(x[r->channels + head])),
                   rate = splat(x[r->channels + r->value_heads + head]);
            Floats corrections[VECTORS] = {0}, results[VECTORS] = {0};
            for (size_t k = 0; k < keys; k++) {
                UNROLL for (int v = 0; v < VECTORS; v++) corrections[v] =
                    fused(splat(key[k]), state[k][v], corrections[v]);
            }
            UNROLL for (int v = 0; v < VECTORS; v++) if (counts[v]) corrections[v] =
                (load_some(value + v * LANES, counts[v]) - decay * corrections[v]) * rate;
            for (size_t k = 0; k < keys; k++) {
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    state[k][v] = fused(splat(key[k]), corrections[v], state[k][v] * decay);
                    results[v] = fused(splat(query[k]), state[k][v], results[v]);
                }
            }
            for (int v = 0; v < VECTORS && counts[v] && row >= resumed->replayed; v++) {
                float *to =
                    r->result + ((part->first + row - resumed->replayed) * r->value_heads + head) * size + column;
                store_some(to + v * LANES, results[v] * scale, counts[v]);
            }
            for (size_t k = 0; k < keys && row + 1 == resumed->folded; k++) {
                for (int v = 0; v < VECTORS && counts[v]; v++)
                    store_some(stored + k * size + column + v * LANES, state[k][v], counts[v]);
            }
        }
    }
}
