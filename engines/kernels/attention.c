// Attention on a float16 KV cache, with the rotary embedding.
//
// A score is summed channel by channel, and a result slot by slot, so no sum runs across a vector's lanes. A hidden
// slot has a weight of exactly 0, and a token's ancestors lie in the order of their positions. So a token gets the same
// bits in whichever slot a tree puts it.
#include <stdlib.h>

#include "simd.h"

enum { PREFETCH_DISTANCE = 4096 };  // bytes

#define SEEN_ABOVE -1e20f  // in the mask

DECLARE_VARIANT(VARIANT);

// A head of a query or a key, after the rotary embedding.
static void embed(const Attention *a, size_t row, const float *restrict head, float *restrict to) {
    size_t pairs = a->pairs, first = pairs ? a->positions[row] * pairs : 0;
    for (size_t i = 0; i < pairs; i++) {
        float cosine = a->cosines[first + i], sine = a->sines[first + i];
        to[i] = head[i] * cosine - head[pairs + i] * sine;
        to[pairs + i] = head[pairs + i] * cosine + head[i] * sine;
    }
    memcpy(to + 2 * pairs, head + 2 * pairs, (a->head_size - 2 * pairs) * sizeof(float));
}

void OWN(store_head)(void *arguments, size_t kv_head) {
    const Attention *a = arguments;
    size_t size = a->head_size;
    for (size_t row = 0; row < a->rows; row++) {
        size_t slot = kv_head * a->capacity + a->start + row, place = slot % KEY_BLOCK;
        const float *key = a->x + row * a->width + (a->heads + kv_head) * size, *value = key + a->kv_heads * size;
        float embedded[WIDEST_HEAD];
        Half halves[WIDEST_HEAD];
        embed(a, row, key, embedded);
        for (size_t i = 0; i < size; i += LANES) {
            store_halves(halves + i, load(embedded + i));
            store_halves(a->values + slot * size + i, load(value + i));
        }
        Half *keys = a->keys + (slot - place) * size + place;
        for (size_t i = 0; i < size; i++) keys[i * KEY_BLOCK] = halves[i];
    }
}

// sums[query][column] = factors[query][:] @ halves[:][column], for scores and results alike.
typedef struct {
    const float *factors;
    size_t factor_stride;
    const Half *halves;
    size_t count, columns;
    float *sums[QUERIES];
    size_t ahead;  // bytes
} Contraction;

// With `averages`, a sum is divided by the sum of its factors.
INLINE void contract_part(const Contraction *c, size_t column, int queries, int vectors, bool averages) {
    Floats sums[QUERIES][SUMS], totals[QUERIES];
    UNROLL for (int q = 0; q < queries; q++) {
        totals[q] = splat(0);
        UNROLL for (int v = 0; v < vectors; v++)
            sums[q][v] = splat(0);
    }
    for (size_t i = 0; i < c->count; i++) {
        const Half *halves = c->halves + i * c->columns + column;
        prefetch((uintptr_t)halves + c->ahead, vectors * LANES * sizeof(Half));
        Floats row[SUMS];
        UNROLL for (int v = 0; v < vectors; v++)
            row[v] = load_halves(halves + v * LANES);
        UNROLL for (int q = 0; q < queries; q++) {
            Floats factor = splat(c->factors[q * c->factor_stride + i]);
            if (averages) totals[q] += factor;
            UNROLL for (int v = 0; v < vectors; v++)
                sums[q][v] = fused(factor, row[v], sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < queries; q++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            store(c->sums[q] + column + v * LANES, averages ? sums[q][v] / totals[q] : sums[q][v]);
        }
    }
}

INLINE void contract_with(const Contraction *c, int queries, bool averages) {
    int vectors = least(SUMS / (queries == 3 ? 4 : queries), KEY_BLOCK / LANES);
    size_t column = 0;
    for (; column + vectors * LANES <= c->columns; column += vectors * LANES) {
        contract_part(c, column, queries, vectors, averages);
    }
    for (; column < c->columns; column += LANES) contract_part(c, column, queries, 1, averages);
}

INLINE void contract(const Contraction *c, size_t queries, bool averages) {
    if (queries == 1) contract_with(c, 1, averages);
    if (queries == 2) contract_with(c, 2, averages);
    if (queries == 3) contract_with(c, 3, averages);
    if (queries == 4) contract_with(c, 4, averages);
}

// From scores to softmax's numerators. Those from `seen` on become 0.
static void weigh(float *scores, const float *mask, size_t seen, size_t count, float scale) {
    for (size_t i = 0; i < count; i += LANES) store(scores + i, fused(load(scores + i), splat(scale), load(mask + i)));
    for (size_t i = seen; i < count; i++) scores[i] = -INFINITY;
    Floats top = splat(-INFINITY);
    for (size_t i = 0; i < count; i += LANES) top = larger(top, load(scores + i));
    top = largest_in_every_lane(top);
    for (size_t i = 0; i < count; i += LANES) store(scores + i, exponential(load(scores + i) - top));
}

// A task's queries share a KV head. They are numbered row by row.
void OWN(attend)(void *arguments, size_t task) {
    Attention *a = arguments;
    size_t size = a->head_size, sharing = a->heads / a->kv_heads, tasks = tasks_for_a_kv_head(a);
    size_t kv_head = task / tasks, first_query = task % tasks * QUERIES;
    size_t queries = least(QUERIES, a->rows * sharing - first_query);

    float embedded[QUERIES][WIDEST_HEAD];
    float *results[QUERIES];
    size_t rows[QUERIES] = {0}, first = a->start;
    for (size_t q = 0; q < queries; q++) {
        size_t row = rows[q] = (first_query + q) / sharing, head = kv_head * sharing + (first_query + q) % sharing;
        embed(a, row, a->x + row * a->width + head * size, embedded[q]);
        results[q] = a->result + (row * a->heads + head) * size;
        size_t hidden = 0;  // before a sliding window
        while (hidden < first && a->mask[row * a->span + hidden] < SEEN_ABOVE) hidden++;
        first = hidden - hidden % KEY_BLOCK;
    }
    size_t count = a->start + rows[queries - 1] + 1 - first, padded = ceil_div(count, KEY_BLOCK) * KEY_BLOCK;
    float *scores = malloc(queries * padded * sizeof(float));
    if (!scores) {
        a->out_of_memory = true;
        return;
    }

    // After a head's first task its slots are in the processor's cache, so the last one prefetches the next head's.
    size_t ahead = tasks > 1 && task % tasks == tasks - 1 ? a->capacity * size * sizeof(Half) : PREFETCH_DISTANCE;
    size_t offset = (kv_head * a->capacity + first) * size;
    for (size_t slot = 0; slot < padded; slot += KEY_BLOCK) {
        Contraction c = {embedded[0], WIDEST_HEAD, a->keys + offset + slot * size, size, KEY_BLOCK, {0}, ahead};
        for (size_t q = 0; q < queries; q++) c.sums[q] = scores + q * padded + slot;
        contract(&c, queries, false);
    }
    Contraction c = {scores, padded, a->values + offset, count, size, {0}, ahead};
    for (size_t q = 0; q < queries; q++) {
        weigh(scores + q * padded, a->mask + rows[q] * a->span + first, a->start + rows[q] + 1 - first, padded,
              a->scale);
        c.sums[q] = results[q];
    }
    contract(&c, queries, true);
    free(scores);
}
