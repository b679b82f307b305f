// foredraft.Product: see README.md.
#define OPERATOR "foredraft.Product"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "operators.h"

// Those from VALUES on are constants.
enum { X, RESIDUAL, VALUES, SCALES, LOW_BITS, ZERO_POINTS, INPUT_SCALES, NORM_WEIGHTS, INPUT_COUNT };
enum { MOST_AXES = 8 };

static const Parameter inputs[INPUT_COUNT] = {
    [X] = {FLOAT32, REQUIRED},
    [RESIDUAL] = {FLOAT32, OPTIONAL},
    [VALUES] = {ANY_TYPE, REQUIRED},
    [SCALES] = {FLOAT32, REQUIRED},
    [LOW_BITS] = {UINT8, OPTIONAL},
    [ZERO_POINTS] = {UINT8, OPTIONAL},
    [INPUT_SCALES] = {FLOAT32, OPTIONAL},
    [NORM_WEIGHTS] = {FLOAT32, OPTIONAL},
};
static const Parameter outputs[] = {{FLOAT32, REQUIRED}};

typedef struct {
    const Variant *variant;
    Matrix matrix;
    size_t rotation;
    bool normalizes;
    float epsilon;
    float *gains;    // the norm's weights times the input scales
    Region *region;  // of matrix.packed
} Node;

static bool is_power_of_two(size_t count, size_t low, size_t high) {
    return count >= low && count <= high && !(count & (count - 1));
}

static Status *read_attributes(const NodeInfo *info, Node *node) {
    int64_t width, rotation;
    char gate[8];
    size_t size = sizeof gate;
    TRY(KernelInfoGetAttribute_int64(info, "K", &width));
    TRY(KernelInfoGetAttribute_int64(info, "rotation", &rotation));
    TRY(KernelInfoGetAttribute_float(info, "epsilon", &node->epsilon));
    TRY(KernelInfoGetAttribute_string(info, "gate", gate, &size));
    REQUIRE(width > 0, "`K` must be positive");
    REQUIRE(is_power_of_two(rotation, 1, SEGMENT) && width % rotation == 0,
            "`rotation` must be a power of two, at most 128, that divides `K`");
    node->matrix.inputs = width;
    node->rotation = rotation;
    node->matrix.gate = !strcmp(gate, "silu") ? SILU_GATE : !strcmp(gate, "gelu") ? GELU_GATE : NO_GATE;
    REQUIRE(node->matrix.gate || !strcmp(gate, "none"), "`gate` must be none, silu or gelu");
    return NULL;
}

static Status *read_sizes(const Tensor *given, Matrix *m) {
    const Tensor *values = &given[VALUES];
    REQUIRE(values->count, "values must not be empty");
    m->has_zero_points = given[ZERO_POINTS].given;
    if (values->type == INT8) {
        m->bits = 8;
        m->block = SEGMENT;
        m->outputs = values->count / m->inputs;
        REQUIRE(HAS_SHAPE(values, m->inputs, m->outputs), "int8 values must be [K, outputs]");
        REQUIRE(HAS_SHAPE(&given[SCALES], m->outputs), "the scales of int8 values must be [outputs]");
        REQUIRE(!given[LOW_BITS].given && !m->has_zero_points, "int8 values take neither low bits nor zero points");
    } else {
        REQUIRE(values->type == UINT8 && values->rank == 3, "values must be int8, or uint8 with three axes");
        m->bits = given[LOW_BITS].given ? 6 : 4;
        m->block = 2 * values->shape[2];
        m->outputs = values->shape[0];
        REQUIRE(is_power_of_two(m->block, GROUP, SEGMENT), "a block must have 16, 32, 64 or 128 values");
        size_t blocks = blocks_of(m);
        REQUIRE(HAS_SHAPE(values, m->outputs, blocks, m->block / 2),
                "uint8 values must be [outputs, blocks, block / 2]");
        REQUIRE(HAS_SHAPE(&given[SCALES], m->outputs, blocks), "the scales of uint8 values must be [outputs, blocks]");
        REQUIRE(m->bits == 4 || HAS_SHAPE(&given[LOW_BITS], m->outputs, blocks, m->block / 4),
                "low bits must be [outputs, blocks, block / 4]");
        REQUIRE(!m->has_zero_points || HAS_SHAPE(&given[ZERO_POINTS], m->outputs, ceil_div(blocks, 2)),
                "zero points must be [outputs, blocks / 2]");
    }
    REQUIRE(!m->gate || m->outputs % 2 == 0, "a gate needs an even number of outputs");
    return NULL;
}

static Status *read_gains(const Tensor *given, Node *node) {
    size_t count = node->matrix.inputs;
    const float *scales = given[INPUT_SCALES].data, *weights = given[NORM_WEIGHTS].data;
    REQUIRE(!given[INPUT_SCALES].given || HAS_SHAPE(&given[INPUT_SCALES], count), "input scales must be [K]");
    REQUIRE(!given[NORM_WEIGHTS].given || HAS_SHAPE(&given[NORM_WEIGHTS], count), "norm weights must be [K]");
    node->normalizes = weights != NULL;
    if (!scales && !weights) return NULL;
    REQUIRE(node->gains = malloc(count * sizeof(float)), "out of memory");
    for (size_t i = 0; i < count; i++) {
        float gain = (scales ? scales[i] : 1) * (weights ? weights[i] : 1);
        node->gains[i] = isinf(gain) ? copysignf(FLT_MAX, gain) : gain;  // so that an input of 0 stays 0
    }
    return NULL;
}

static Status *pack(Node *node, const Tensor *given) {
    Packing packing = {
        .size = strips_of(&node->matrix) * strip_bytes(&node->matrix),
        .stored = {given[VALUES].data, given[LOW_BITS].data, given[SCALES].data},
        .sizes = {given[VALUES].count, given[LOW_BITS].count, given[SCALES].count * sizeof(float)},
    };
    if (packing_hook) packing_hook(&packing);
    if ((node->matrix.packed = packing.packed)) return NULL;
    REQUIRE(node->matrix.packed = packing.packed = reserve(packing.size, &node->region), "out of memory");
    Stored stored = {given[VALUES].data, given[LOW_BITS].data, given[SCALES].data, given[ZERO_POINTS].data};
    node->variant->pack(&node->matrix, &stored);
    if (packing_hook) packing_hook(&packing);
    for (size_t i = 0; i < 3; i++) discard(packing.stored[i], packing.sizes[i]);  // onnxruntime would keep them
    return NULL;
}

static Status *prepare(const NodeInfo *info, Node *node) {
    Tensor given[INPUT_COUNT];
    node->variant = chosen_variant();
    TRY(read_attributes(info, node));
    for (size_t i = VALUES; i < INPUT_COUNT; i++) {
        TRY(read_constant(info, i, &given[i]));
        REQUIRE(!given[i].given || given[i].is_constant, "all inputs but x and the residual must be constants");
    }
    TRY(read_sizes(given, &node->matrix));
    TRY(read_gains(given, node));
    return pack(node, given);
}

static void destroy(void *kernel) {
    release(((Node *)kernel)->region);
    free(((Node *)kernel)->gains);
    free(kernel);
}

static Status *create(const Operator *op, const Function *table, const NodeInfo *info, void **kernel) {
    (void)op, (void)table;
    Node *node = calloc(1, sizeof *node);
    REQUIRE(node, "out of memory");
    Status *failure = prepare(info, node);
    failure ? destroy(node) : (void)(*kernel = node);
    return failure;
}

static Status *compute(void *kernel, Context *context) {
    const Node *node = kernel;
    const Matrix *m = &node->matrix;
    Tensor given[VALUES], result;
    TRY(read_inputs(context, VALUES, given));
    const Tensor *x = &given[X];
    REQUIRE(x->rank >= 1 && x->rank <= MOST_AXES && (size_t)x->shape[x->rank - 1] == m->inputs, "x must be [..., K]");
    int64_t shape[MOST_AXES];
    memcpy(shape, x->shape, x->rank * sizeof *shape);
    shape[x->rank - 1] = results_of(m);
    const Tensor *residual = &given[RESIDUAL];
    REQUIRE(!residual->given || (residual->rank == x->rank && !memcmp(residual->shape, shape, x->rank * sizeof *shape)),
            "the residual must have the result's shape");
    TRY(make_output(context, 0, x->rank, shape, &result));
    size_t rows = x->count / m->inputs;
    if (!rows) return NULL;

    size_t integers = rows * segments_of(m) * SEGMENT, scales = integers / m->block,
           floats = rows * (1 + segments_of(m));
    void *scratch = malloc(CACHE_LINE + integers + scales * sizeof(BlockScale) + floats * sizeof(float));
    REQUIRE(scratch, "out of memory");
    Product p = {
        .matrix = m,
        .rows = rows,
        .x = x->data,
        .gains = node->gains,
        .rotation = node->rotation,
        .residual = residual->data,
        .result = result.data,
        .quantized = (int8_t *)aligned(scratch, CACHE_LINE),
    };
    p.block_scales = (BlockScale *)(p.quantized + integers);
    p.row_factors = (float *)(p.block_scales + scales);
    p.squares = node->normalizes ? p.row_factors + rows : NULL;
    Status *failure = run_tasks(context, node->variant->quantize_segment, segments_of(m), &p, x->count);
    if (!failure) {
        set_row_factors(&p, node->epsilon);
        failure = run_tasks(context, node->variant->multiply_strip, strips_of(m), &p, x->count * m->outputs / GROUP);
    }
    free(scratch);
    return failure;
}

Definition product_operator = {
    {.create = create, .compute = compute, .destroy = destroy}, "Product", INPUT_COUNT, 1, inputs, outputs};
