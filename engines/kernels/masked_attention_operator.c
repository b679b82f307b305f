// foredraft.Attention, which format version 5 has: see README.md.
#define OPERATOR "foredraft.Attention"

#include <stdlib.h>
#include <string.h>

#include "operators.h"

enum { X, KEYS, VALUES, LAST_SLOT, MASK, COSINES, SINES, POSITIONS, INPUT_COUNT };

static const Parameter inputs[INPUT_COUNT] = {
    [X] = {FLOAT32, REQUIRED},       [KEYS] = {FLOAT16, REQUIRED},    [VALUES] = {FLOAT16, REQUIRED},
    [LAST_SLOT] = {INT32, REQUIRED}, [MASK] = {FLOAT32, REQUIRED},    [COSINES] = {FLOAT32, OPTIONAL},
    [SINES] = {FLOAT32, OPTIONAL},   [POSITIONS] = {INT64, OPTIONAL},
};
static const Parameter outputs[] = {{FLOAT32, REQUIRED}, {FLOAT16, OPTIONAL}, {FLOAT16, OPTIONAL}};

typedef struct {
    const Variant *variant;
    int64_t heads;
    float scale;
} Node;

static Status *create(const Operator *op, const Function *table, const NodeInfo *info, void **kernel) {
    (void)op, (void)table;
    Node node = {.variant = chosen_variant()};
    TRY(KernelInfoGetAttribute_int64(info, "heads", &node.heads));
    TRY(KernelInfoGetAttribute_float(info, "scale", &node.scale));
    REQUIRE(node.heads > 0 && node.heads <= INT32_MAX, "`heads` must be positive");
    REQUIRE(*kernel = malloc(sizeof node), "out of memory");
    memcpy(*kernel, &node, sizeof node);
    return NULL;
}

static Status *read_sizes(const Tensor *given, MaskedAttention *a) {
    const Tensor *keys = &given[KEYS], *x = &given[X], *mask = &given[MASK];
    REQUIRE(keys->rank == 4 && keys->shape[0] == 1 && keys->count, "keys must be [1, kv heads, capacity, head size]");
    a->kv_heads = keys->shape[1];
    a->capacity = keys->shape[2];
    a->head_size = keys->shape[3];
    REQUIRE(HAS_SHAPE(&given[VALUES], 1, a->kv_heads, a->capacity, a->head_size), "values must have the keys' shape");
    REQUIRE(a->heads % a->kv_heads == 0, "`heads` must be a multiple of the kv heads");
    REQUIRE(a->head_size % GROUP == 0 && a->head_size <= WIDEST_HEAD,
            "a head's size must be a multiple of 16, up to 1024");
    REQUIRE(a->capacity % PAGE == 0, "the capacity must be a multiple of 64");

    REQUIRE(x->rank == 3 && x->shape[0] == 1 && x->count, "x must be [1, rows, width]");
    a->rows = x->shape[1];
    a->width = x->shape[2];
    REQUIRE(a->width == a->heads * a->head_size || a->width == (a->heads + 2 * a->kv_heads) * a->head_size,
            "x must hold the queries alone, or with keys and values");
    a->span = mask->count / a->rows;
    REQUIRE(HAS_SHAPE(mask, 1, 1, a->rows, a->span) && a->span % PAGE == 0,
            "the mask must be [1, 1, rows, a multiple of 64]");
    REQUIRE(given[LAST_SLOT].count == 1, "there must be one last slot");
    int64_t end = (int64_t)*(const int32_t *)given[LAST_SLOT].data + 1;
    REQUIRE(end >= (int64_t)a->rows && (size_t)end <= least(a->span, a->capacity),
            "the rows must lie within the cache and the mask");
    a->start = end - a->rows;
    return NULL;
}

static Status *read_rotation(const Tensor *given, MaskedAttention *a) {
    const Tensor *cosines = &given[COSINES];
    if (!cosines->given) return NULL;
    REQUIRE(cosines->rank == 2 && 2 * (size_t)cosines->shape[1] <= a->head_size,
            "cosines must be [positions, at most head size / 2]");
    a->pairs = cosines->shape[1];
    REQUIRE(HAS_SHAPE(&given[SINES], cosines->shape[0], a->pairs), "sines must have the cosines' shape");
    REQUIRE(HAS_SHAPE(&given[POSITIONS], 1, a->rows), "positions must be [1, rows]");
    a->cosines = cosines->data;
    a->sines = given[SINES].data;
    a->positions = given[POSITIONS].data;
    for (size_t row = 0; row < a->rows; row++) {
        REQUIRE(a->positions[row] >= 0 && a->positions[row] < cosines->shape[0], "a position has no cosines");
    }
    return NULL;
}

// A present that is bound to its past's buffer costs no copy.
static Status *make_present(Context *context, size_t index, const Tensor *past, Half **cache) {
    Tensor present;
    TRY(make_output(context, index, past->rank, past->shape, &present));
    if (present.given && present.data != past->data) memcpy(present.data, past->data, past->count * sizeof(Half));
    *cache = present.data;
    return NULL;
}

static Status *compute(void *kernel, Context *context) {
    const Node *node = kernel;
    Tensor given[INPUT_COUNT], result;
    TRY(read_inputs(context, INPUT_COUNT, given));
    MaskedAttention a = {.heads = node->heads, .scale = node->scale, .x = given[X].data, .mask = given[MASK].data};
    TRY(read_sizes(given, &a));
    TRY(read_rotation(given, &a));
    TRY(make_output(context, 0, 3, (int64_t[]){1, a.rows, a.heads * a.head_size}, &result));
    a.result = result.data;
    TRY(make_present(context, 1, &given[KEYS], &a.keys));
    TRY(make_present(context, 2, &given[VALUES], &a.values));

    if (a.width > a.heads * a.head_size) {
        REQUIRE(a.keys && a.values, "new keys and values need both presents");
        size_t work = a.kv_heads * a.head_size * (a.rows + GROUP);  // a key's channels lie in a cache line each
        TRY(run_tasks(context, node->variant->store_masked, a.kv_heads, &a, work));
    } else {
        a.keys = given[KEYS].data;
        a.values = given[VALUES].data;
    }
    TRY(run_tasks(context, node->variant->attend_masked, a.kv_heads * masked_tasks(&a), &a, result.count * a.span));
    REQUIRE(!a.out_of_memory, "out of memory");
    return NULL;
}

Definition masked_attention_operator = {
    {.create = create, .compute = compute, .destroy = free}, "Attention", INPUT_COUNT, 3, inputs, outputs};
