// The kernels' arguments, and the table that each instruction set's variant fills.
//
// Every variant gives the same bits as the scalar one, and gives a row the same bits whichever rows share its pass.
// So a sum of floats has one fixed order, and the compiler may not fuse a product into a sum by itself.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GROUP = 16,          // inputs that are packed together. Blocks and heads are multiples of it
    SEGMENT = 128,       // inputs that one task quantizes. No block or rotation is wider
    STRIP = 32,          // outputs that one task of a product computes
    WIDEST_HEAD = 1024,  // channels
    WIDEST_KEY = 256,    // channels, of the delta rule
    QUERIES = 4,         // that attention keeps in registers
    // One task of attention has at most so many queries, with so many channels together.
    MOST_TASK_QUERIES = 32,
    TASK_CHANNELS = QUERIES * WIDEST_HEAD,
    // As in engines/bundle:
    PAGE = 64,
    LINE = 32,
    MOST_PARTS = 256,
    MOST_UNSETTLED = 32,
};

typedef uint16_t Half;

typedef enum { NO_GATE, SILU_GATE, GELU_GATE } Gate;

// A linear layer's sizes, and its weights in the order in which a variant reads them.
typedef struct {
    size_t inputs;
    size_t outputs;  // with a gate there are half as many results: activation(first half) * second half
    size_t block;
    int bits;  // 4, 6 or 8
    bool has_zero_points;
    Gate gate;
    uint8_t *packed;
} Matrix;

// The same weights as onnxruntime's own operators take them.
typedef struct {
    const uint8_t *values;    // 8 bits: int8 [inputs, outputs] within +-64. Else 4 bits each, [outputs, blocks, block]
    const uint8_t *low_bits;  // 6 bits: 2 more for each value
    const float *scales;      // 8 bits: [outputs]. Else [outputs, blocks]
    const uint8_t *zero_points;  // 4 bits each, [outputs, blocks padded to be even]
} Stored;

typedef struct {
    float scale;
    float sum;  // of the block's integers
} BlockScale;

// result = gate(rotate(x * gains) @ matrix * row_factors) + residual. A pointer that is NULL leaves its part out.
typedef struct {
    const Matrix *matrix;
    size_t rows;
    const float *x;
    const float *gains;
    size_t rotation;  // the size of the Hadamard matrix
    const float *residual;
    float *result;
    // Scratch
    int8_t *quantized;         // rows * segments * SEGMENT
    BlockScale *block_scales;  // one for each block of those
    float *squares;            // [segments, rows]: their sums over x, if it is to be normalized
    float *row_factors;        // see `set_row_factors`
} Product;

// A line of the row table: see engines/bundle/paging.py.
typedef struct {
    int32_t sequence, start, number, rows, parent, is_tree;
} Row;

// One sequence's rows of a pass.
typedef struct {
    size_t first, rows, start;
    bool is_tree;
    const int64_t *line;  // the sequence's, of a table: the addresses of its pages, or its `Resumed`
    size_t width;         // of that line
} Part;

typedef struct {
    const Row *rows;
    size_t row_count;
    Part *parts;
    size_t count;
} Batch;

// From `first_line` on, a page has for each KV head its keys [channels, PAGE] and its values [PAGE, channels]. Those
// channels are the head's, in whole lines.
typedef struct {
    Batch batch;
    size_t heads, kv_heads, head_size, first_line;
    size_t window, first_seen;
    bool is_causal;
    float scale;
    const float *x;  // [rows, width]: queries, and then any keys and values
    size_t width;
    const int64_t *positions;
    const int64_t *image_index;    // if given, a row for which it is not 0 sees all its part
    const float *cosines, *sines;  // [rows, head_size]: the factors of a head, and of the head with its halves swapped
    float *result;                 // [rows, heads * head_size]
    size_t task_queries;
} Attention;

typedef struct {
    int64_t memory, replayed, folded;  // see engines/states/saved.py
} Resumed;

// From `offset` on, a sequence's memory has the layer's recent inputs [history + MOST_UNSETTLED, recent_width], and
// then any state [value_heads, key_size, value_size]. Without key heads the layer is a convolution alone.
typedef struct {
    Batch batch;
    size_t offset, recent_width, history;
    size_t key_heads, key_size, value_heads, value_size;
    const float *x;  // [rows, width]: the channels to convolve, and then any logarithms of decays and any rates
    size_t width, channels;
    const float *taps, *bias;
    float *result;
    float *convolved;  // scratch: [replayed and own rows, width]
} Recurrence;

// Row n is stored in slot start + n, and attends to the slots up to that one which its mask lets it see.
typedef struct {
    size_t rows, start;
    size_t heads, kv_heads, head_size, capacity;
    const float *x;  // [rows, width]: queries, and then any keys and values
    size_t width;
    const float *mask;  // [rows, span], added to the scores
    size_t span;
    float scale;
    const float *cosines, *sines;  // [positions, pairs]
    size_t pairs;
    const int64_t *positions;
    Half *keys;     // [kv_heads, capacity / PAGE, head_size, PAGE]
    Half *values;   // [kv_heads, capacity, head_size]
    float *result;  // [rows, heads * head_size]
    _Atomic bool out_of_memory;
} MaskedAttention;

// Tasks of one kind may run at the same time.
typedef void Task(void *arguments, size_t index);

typedef struct {
    const char *name;
    void (*pack)(const Matrix *, const Stored *);
    Task *quantize_segment, *multiply_strip;  // of a Product, with `set_row_factors` in between
    Task *store_head, *attend;                // of an Attention, in this order
    Task *convolve, *normalize, *recur;       // of a Recurrence, likewise
    Task *store_masked, *attend_masked;       // of a MaskedAttention, likewise
} Variant;

// The variants that this processor runs, fastest first. NULL after the last, which is the scalar one.
const Variant *variant_at(size_t index);

static inline size_t ceil_div(size_t count, size_t size) { return (count + size - 1) / size; }
static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t groups_of(const Matrix *matrix) { return ceil_div(matrix->inputs, GROUP); }
static inline size_t blocks_of(const Matrix *matrix) { return ceil_div(matrix->inputs, matrix->block); }
static inline size_t segments_of(const Matrix *matrix) { return ceil_div(matrix->inputs, SEGMENT); }
static inline size_t strips_of(const Matrix *matrix) { return ceil_div(matrix->outputs, STRIP); }
static inline size_t results_of(const Matrix *matrix) { return matrix->outputs / (matrix->gate ? 2 : 1); }

static inline size_t strip_bytes(const Matrix *matrix) {
    size_t floats = matrix->bits == 8 ? 1 : blocks_of(matrix) * (1 + matrix->has_zero_points);
    return STRIP * (groups_of(matrix) * GROUP * matrix->bits / 8 + floats * sizeof(float));
}

// They undo the rows' rounding to +-127 and the rotation's growth, and divide by any root mean square.
static inline void set_row_factors(const Product *p, float epsilon) {
    for (size_t row = 0; row < p->rows; row++) {
        float total = 0;
        for (size_t i = 0; p->squares && i < segments_of(p->matrix); i++) total += p->squares[i * p->rows + row];
        float mean_square = p->squares ? total / p->matrix->inputs + epsilon : 1;
        p->row_factors[row] = 1 / (127 * sqrtf(mean_square * p->rotation));
    }
}

static inline size_t in_lines(size_t channels) { return ceil_div(channels, LINE) * LINE; }

// NULL if the sequence has none for that slot.
static inline void *page_of(const Part *part, size_t slot) {
    return slot / PAGE < part->width ? (void *)(uintptr_t)part->line[slot / PAGE] : NULL;
}

static inline size_t tasks_for_a_kv_head(const Attention *a, const Part *part) {
    return ceil_div(part->rows * (a->heads / a->kv_heads), a->task_queries);
}

static inline const Resumed *resumed_of(const Part *part) { return (const Resumed *)part->line; }
static inline float *memory_of(const Recurrence *r, const Part *part) {
    return (float *)(uintptr_t)resumed_of(part)->memory + r->offset;
}

static inline size_t masked_tasks(const MaskedAttention *a) {
    return ceil_div(a->rows * (a->heads / a->kv_heads), QUERIES);
}

// Each variant compiles the same sources, with VARIANT defined as its name.
#define JOIN_(a, b) a##_##b
#define JOIN(a, b) JOIN_(a, b)
#define OWN(name) JOIN(VARIANT, name)
#define TASKS_OF(name)                                                                                    \
    JOIN(name, quantize_segment), JOIN(name, multiply_strip), JOIN(name, store_head), JOIN(name, attend), \
        JOIN(name, convolve), JOIN(name, normalize), JOIN(name, recur), JOIN(name, store_masked),         \
        JOIN(name, attend_masked)
#define DECLARE_VARIANT(name)                              \
    void JOIN(name, pack)(const Matrix *, const Stored *); \
    Task TASKS_OF(name)
