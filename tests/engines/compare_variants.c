// Runs every variant of the kernels on random cases, and prints the name of each that has the scalar one's bits.
// Each buffer is allocated at its exact size, for the address sanitizer.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { CASES = 250 };

static uint64_t state;
static void *buffers[32];
static size_t buffer_count;

static size_t below(size_t limit) {
    return ((state = state * 6364136223846793005u + 1442695040888963407u) >> 33) % limit;
}

static void *allocate(size_t bytes) { return buffers[buffer_count++] = calloc(bytes, 1); }

static uint8_t *random_bytes(size_t count, int lowest, int highest) {
    uint8_t *bytes = allocate(count);
    bool extreme = !below(4);  // where a sum in 16 bits would saturate
    for (size_t i = 0; i < count; i++) bytes[i] = extreme ? highest : lowest + (int)below(highest - lowest + 1);
    return bytes;
}

static float *random_floats(size_t count, float most) {
    float *floats = allocate(count * sizeof(float));
    bool extreme = !below(6);
    for (size_t i = 0; i < count; i++) floats[i] = extreme ? most : most * ((float)below(2001) / 1000 - 1);
    return floats;
}

static float *perhaps_floats(size_t count) { return below(2) ? random_floats(count, 2) : NULL; }

static uint64_t digest(uint64_t hash, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 1099511628211u;
    return hash;
}

static uint64_t run_product(const Variant *variant) {
    size_t rotation = 1 << below(8), rows = 1 + below(below(4) ? 16 : 40);
    Matrix m = {.inputs = rotation * (1 + below(300 / rotation)), .outputs = 1 + below(70)};
    m.bits = 4 + 2 * below(3);
    m.gate = below(3);
    m.outputs *= m.gate ? 2 : 1;
    m.block = m.bits == 8 ? SEGMENT : GROUP << below(4);
    m.has_zero_points = m.bits == 4 && below(2);
    size_t blocks = blocks_of(&m), count = m.outputs * blocks * m.block;
    Stored stored = {0};
    stored.values = m.bits == 8 ? random_bytes(m.inputs * m.outputs, -64, 64) : random_bytes(count / 2, 0, 255);
    if (m.bits == 6) stored.low_bits = random_bytes(count / 4, 0, 255);
    stored.scales = random_floats(m.outputs * (m.bits == 8 ? 1 : blocks), 0.05);
    if (m.has_zero_points) stored.zero_points = random_bytes(m.outputs * ceil_div(blocks, 2), 0, 255);
    m.packed = allocate(strips_of(&m) * strip_bytes(&m));
    variant->pack(&m, &stored);

    Product p = {.matrix = &m, .rows = rows, .rotation = rotation};
    p.x = random_floats(rows * m.inputs, 3);
    p.gains = perhaps_floats(m.inputs);
    p.residual = perhaps_floats(rows * results_of(&m));
    p.result = allocate(rows * results_of(&m) * sizeof(float));
    p.quantized = allocate(rows * segments_of(&m) * SEGMENT);
    p.block_scales = allocate(rows * segments_of(&m) * SEGMENT / m.block * sizeof(BlockScale));
    p.squares = below(2) ? allocate(rows * segments_of(&m) * sizeof(float)) : NULL;
    p.row_factors = allocate(rows * sizeof(float));
    for (size_t segment = 0; segment < segments_of(&m); segment++) variant->quantize_segment(&p, segment);
    set_row_factors(&p, 1e-5);
    for (size_t strip = 0; strip < strips_of(&m); strip++) variant->multiply_strip(&p, strip);
    return digest(1, p.result, rows * results_of(&m) * sizeof(float));
}

// Several passes fill a cache, some under a window, and some with hidden rows as in a tree.
static uint64_t run_masked_attention(const Variant *variant) {
    MaskedAttention a = {.scale = 0.2};
    a.kv_heads = 1 + below(2);
    a.heads = a.kv_heads * (1 + below(3));
    a.head_size = GROUP * (1 + below(6));
    a.span = a.capacity = PAGE * (1 + below(3));
    a.width = (a.heads + 2 * a.kv_heads) * a.head_size;
    a.pairs = below(a.head_size / 2 + 1);
    a.cosines = random_floats(a.capacity * a.pairs, 1);
    a.sines = random_floats(a.capacity * a.pairs, 1);
    size_t cache_bytes = a.kv_heads * a.capacity * a.head_size * sizeof(Half), window = 1 + below(2 * a.capacity);
    a.keys = allocate(cache_bytes);
    a.values = allocate(cache_bytes);
    uint64_t hash = 1;
    for (size_t kept = buffer_count; a.start < a.capacity; a.start += a.rows + below(60)) {
        size_t rows = 1 + below(13);
        a.rows = least(rows, a.capacity - a.start);
        a.x = random_floats(a.rows * a.width, below(5) ? 3 : 1e-5);  // the smaller are subnormal in float16
        float *mask = allocate(a.rows * a.span * sizeof(float));
        int64_t *positions = allocate(a.rows * sizeof(int64_t));
        for (size_t row = 0; row < a.rows; row++) {
            size_t own = positions[row] = a.start + row;
            for (size_t slot = 0; slot < own; slot++) {
                if (slot + window <= own || (slot >= a.start && below(2))) mask[row * a.span + slot] = -1e30f;
            }
        }
        a.mask = mask;
        a.positions = positions;
        a.result = allocate(a.rows * a.heads * a.head_size * sizeof(float));
        for (size_t head = 0; head < a.kv_heads; head++) variant->store_masked(&a, head);
        for (size_t task = 0; task < a.kv_heads * masked_tasks(&a); task++) variant->attend_masked(&a, task);
        hash = digest(hash, a.result, a.rows * a.heads * a.head_size * sizeof(float));
        while (buffer_count > kept) free(buffers[--buffer_count]);
    }
    return digest(digest(hash, a.keys, cache_bytes), a.values, cache_bytes);
}

// Trees and chains fill the pages of one sequence.
static uint64_t run_attention(const Variant *variant) {
    enum { PAGES = 3 };
    Attention a = {.scale = 0.2, .kv_heads = 1 + below(2), .is_causal = true};
    a.heads = a.kv_heads * (1 + below(3));
    a.head_size = 2 * (1 + below(50));
    a.width = (a.heads + 2 * a.kv_heads) * a.head_size;
    a.window = below(2) ? below(100) : 0;
    a.first_seen = below(2);
    int64_t *pages = allocate(PAGES * sizeof(int64_t));
    for (int i = 0; i < PAGES; i++)
        pages[i] = (uintptr_t)allocate(2 * a.kv_heads * PAGE * in_lines(a.head_size) * sizeof(Half));
    uint64_t hash = 1;
    for (size_t kept = buffer_count, start = 0, rows; start < PAGES * PAGE; start += rows) {
        rows = 1 + below(below(4) ? 13 : PAGE);
        rows = least(rows, PAGES * PAGE - start);
        Part part = {0, rows, start, below(2), pages, PAGES};
        Row *table = allocate(rows * sizeof(Row));
        int64_t *positions = allocate(rows * sizeof(int64_t));
        for (int row = 0; row < (int)rows; row++) {
            int parent = table[row].parent = row - 1 - (part.is_tree ? (int)below(least(row + 1, 3)) : 0);
            positions[row] = parent < 0 ? (int64_t)start : positions[parent] + 1;
        }
        a.batch = (Batch){table, rows, &part, 1};
        a.positions = positions;
        a.x = random_floats(rows * a.width, 3);
        a.cosines = random_floats(rows * a.head_size, 1);
        a.sines = random_floats(rows * a.head_size, 1);
        a.result = allocate(rows * a.heads * a.head_size * sizeof(float));
        a.task_queries = QUERIES * (1 + below(MOST_TASK_QUERIES / QUERIES));
        for (size_t head = 0; head < a.kv_heads; head++) variant->store_head(&a, head);
        for (size_t task = 0; task < a.kv_heads * tasks_for_a_kv_head(&a, &part); task++) variant->attend(&a, task);
        hash = digest(hash, a.result, rows * a.heads * a.head_size * sizeof(float));
        while (buffer_count > kept) free(buffers[--buffer_count]);
    }
    return hash;
}

static uint64_t run_recurrence(const Variant *variant) {
    Recurrence r = {.history = below(4), .key_heads = below(3)};
    r.key_size = 1 + below(20);
    r.value_heads = r.key_heads * (1 + below(2));
    r.value_size = 1 + below(90);
    r.channels = r.key_heads ? 2 * r.key_heads * r.key_size + r.value_heads * r.value_size : 1 + below(300);
    r.recent_width = r.width = r.channels + 2 * r.value_heads;
    size_t floats = (r.history + MOST_UNSETTLED) * r.width + r.value_heads * r.key_size * r.value_size;
    size_t rows = 1 + below(20), results = rows * (r.key_heads ? r.value_heads * r.value_size : r.width);
    float *memory = random_floats(floats, 1);
    Resumed resumed = {(uintptr_t)memory, below(12), 0};
    resumed.folded = below(resumed.replayed + rows + 1);
    Part part = {0, rows, 0, false, (int64_t *)&resumed, 3};
    r.batch = (Batch){NULL, rows, &part, 1};
    r.x = random_floats(rows * r.width, 1);
    r.taps = random_floats((r.history + 1) * r.channels, 1);
    r.bias = perhaps_floats(r.channels);
    r.result = allocate(results * sizeof(float));
    r.convolved = allocate((resumed.replayed + rows) * r.width * sizeof(float));
    for (size_t task = 0; task < ceil_div(r.width, SEGMENT); task++) variant->convolve(&r, task);
    for (size_t task = 0; task < 2 * r.key_heads; task++) variant->normalize(&r, task);
    for (size_t task = 0; task < r.value_heads; task++) variant->recur(&r, task);
    return digest(digest(1, r.result, results * sizeof(float)), memory, floats * sizeof(float));
}

static uint64_t run_case(const Variant *variant, size_t seed) {
    state = seed;
    uint64_t (*const kinds[])(const Variant *) = {run_product, run_product, run_masked_attention, run_attention,
                                                  run_recurrence};
    uint64_t hash = kinds[seed % 5](variant);
    while (buffer_count) free(buffers[--buffer_count]);
    return hash;
}

int main(void) {
    size_t count = 0;
    while (variant_at(count + 1)) count++;
    for (size_t seed = 0; seed < CASES; seed++) {
        uint64_t expected = run_case(variant_at(count), seed);
        for (size_t index = 0; index < count; index++) {
            if (run_case(variant_at(index), seed) == expected) continue;
            printf("%s differs in case %zu\n", variant_at(index)->name, seed);
            return 1;
        }
    }
    for (size_t index = 0; index < count; index++) puts(variant_at(index)->name);
    return 0;
}
