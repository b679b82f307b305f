// The attention of format version 5, on a mask and one KV cache in one piece. Its bundles keep their bits with it.
//
// A score is summed channel by channel, and a result slot by slot, so no sum runs across a vector's lanes. A hidden
// slot has a weight of exactly 0, and a token's ancestors lie in the order of their positions. So a token gets the same
// bits in whichever slot a tree puts it.
#include <stdlib.h>

#include "contraction.h"

enum { PREFETCH_DISTANCE = 4096 };  // bytes

#define SEEN_ABOVE -1e20f  // in the mask

DECLARE_VARIANT(VARIANT);

// A head of a query or a key, after the rotary embedding.
static void embed(const MaskedAttention *a, size_t row, const float *restrict head, float *restrict to) {
    size_t pairs = a->pairs, first = pairs ? a->positions[row] * pairs : 0;
    for (size_t i = 0; i < pairs; i++) {
        float cosine = a->cosines[first + i], sine = a->sines[first + i];
        to[i] = head[i] * cosine - head[pairs + i] * sine;
        to[pairs + i] = head[pairs + i] * cosine + head[i] * sine;
    }
    memcpy(to + 2 * pairs, head + 2 * pairs, (a->head_size - 2 * pairs) * sizeof(float));
}

void OWN(store_masked)(void *arguments, size_t kv_head) {
    const MaskedAttention *a = arguments;
    size_t size = a->head_size;
    for (size_t row = 0; row < a->rows; row++) {
        size_t slot = kv_head * a->capacity + a->start + row, place = slot % PAGE;
        const float *key = a->x + row * a->width + (a->heads + kv_head) * size, *value = key + a->kv_heads * size;
        float embedded[WIDEST_HEAD];
        Half halves[WIDEST_HEAD];
        embed(a, row, key, embedded);
        for (size_t i = 0; i < size; i += LANES) {
            store_halves(halves + i, load(embedded + i));
            store_halves(a->values + slot * size + i, load(value + i));
        }
        Half *keys = a->keys + (slot - place) * size + place;
        for (size_t i = 0; i < size; i++) keys[i * PAGE] = halves[i];
    }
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
void OWN(attend_masked)(void *arguments, size_t task) {
    MaskedAttention *a = arguments;
    size_t size = a->head_size, sharing = a->heads / a->kv_heads, tasks = masked_tasks(a);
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
        first = hidden - hidden % PAGE;
    }
    size_t count = a->start + rows[queries - 1] + 1 - first, padded = ceil_div(count, PAGE) * PAGE;
    float *scores = malloc(queries * padded * sizeof(float));
    if (!scores) {
        a->out_of_memory = true;
        return;
    }

    // After a head's first task its slots are in the processor's cache, so the last one prefetches the next head's.
    size_t ahead = tasks > 1 && task % tasks == tasks - 1 ? a->capacity * size * sizeof(Half) : PREFETCH_DISTANCE;
    size_t offset = (kv_head * a->capacity + first) * size;
    for (size_t slot = 0; slot < padded; slot += PAGE) {
        Contraction c = {embedded[0], WIDEST_HEAD, a->keys + offset + slot * size, size, PAGE, PAGE, {0}, ahead};
        for (size_t q = 0; q < queries; q++) c.sums[q] = scores + q * padded + slot;
        contract(&c, queries, REPLACE);
    }
    Contraction c = {scores, padded, a->values + offset, count, size, size, {0}, ahead};
    for (size_t q = 0; q < queries; q++) {
        weigh(scores + q * padded, a->mask + rows[q] * a->span + first, a->start + rows[q] + 1 - first, padded,
              a->scale);
        c.sums[q] = results[q];
    }
    contract(&c, queries, AVERAGE);
    free(scores);
}
