// The operators that are told the batch as data, with `Rotation` and `Spread`: see README.md.
#define OPERATOR "foredraft"

#include <stdlib.h>
#include <string.h>

#include "operators.h"

enum { MOST_ATTRIBUTES = 8, TASKS_WANTED = 16 };

// A node of any of them.
typedef struct {
    const Variant *variant;
    size_t numbers[MOST_ATTRIBUTES];  // its integer attributes
    float scale;
} Node;

static Status *create(const Operator *op, const Function *table, const NodeInfo *info, void **kernel) {
    (void)table;
    const char *const *names = ((const Definition *)op)->attributes;
    Node node = {.variant = chosen_variant()};
    for (size_t i = 0; names && names[i]; i++) {
        int64_t number = 0;
        bool is_scale = !strcmp(names[i], "scale");
        TRY(is_scale ? KernelInfoGetAttribute_float(info, names[i], &node.scale)
                     : KernelInfoGetAttribute_int64(info, names[i], &number));
        REQUIRE(number >= 0 && number <= INT32_MAX, "an attribute is negative, or too large");
        node.numbers[i] = number;
    }
    REQUIRE(*kernel = malloc(sizeof node), "out of memory");
    memcpy(*kernel, &node, sizeof node);
    return NULL;
}

#define DEFINE(name, title, attributes, inputs, outputs)                                \
    Definition name##_operator = {{.create = create, .compute = name, .destroy = free}, \
                                  title,                                                \
                                  sizeof inputs / sizeof *inputs,                       \
                                  sizeof outputs / sizeof *outputs,                     \
                                  inputs,                                               \
                                  outputs,                                              \
                                  attributes,                                           \
                                  NULL,                                                 \
                                  0}

// `table` has a line for each sequence. `batch->parts` must have room for MOST_PARTS.
static Status *read_batch(const Tensor *row_table, const Tensor *table, Batch *batch) {
    size_t rows = row_table->count * sizeof(int32_t) / sizeof(Row);
    REQUIRE(rows && HAS_SHAPE(row_table, 1, rows, sizeof(Row) / sizeof(int32_t)), "the row table must be [1, rows, 6]");
    REQUIRE(table->rank == 2 && table->count, "a table must have a line for each sequence");
    batch->rows = row_table->data;
    batch->row_count = rows;
    batch->count = 0;
    for (size_t first = 0; first < rows; first += batch->rows[first].rows) {
        const Row *row = batch->rows + first;
        REQUIRE(batch->count < MOST_PARTS && row->rows > 0 && (size_t)row->rows <= rows - first,
                "the row table's parts don't add up");
        REQUIRE(row->sequence >= 0 && row->sequence < table->shape[0] && row->start >= 0, "a row has no sequence");
        REQUIRE(!row->is_tree || row->rows <= PAGE, "a tree has more than 64 rows");
        for (int i = 0; i < row->rows; i++)
            REQUIRE(row[i].parent >= -1 && row[i].parent < i, "a parent must come before its child");
        const int64_t *line = (const int64_t *)table->data + row->sequence * table->shape[1];
        batch->parts[batch->count++] = (Part){first, row->rows, row->start, row->is_tree, line, table->shape[1]};
    }
    return NULL;
}

static Status *require_pages(const Batch *batch) {
    for (const Part *part = batch->parts; part < batch->parts + batch->count; part++) {
        for (size_t row = 0; row < part->rows; row++) REQUIRE(page_of(part, part->start + row), "a row has no page");
    }
    return NULL;
}

static Status *read_rows(const Tensor *x, const Batch *batch, size_t *width) {
    *width = x->count / batch->row_count;
    REQUIRE(*width && HAS_SHAPE(x, 1, batch->row_count, *width), "x must be [1, rows, width]");
    return NULL;
}

static const Parameter floats[] = {{FLOAT32, REQUIRED}};

// PagedAttention

static const char *const attention_attributes[] = {"heads",     "kv_heads",   "head_size", "first_line", "window",
                                                   "is_causal", "first_seen", "scale",     NULL};
static const Parameter attention_inputs[] = {{FLOAT32, REQUIRED}, {INT32, REQUIRED},   {INT64, REQUIRED},
                                             {INT64, REQUIRED},   {FLOAT32, OPTIONAL}, {FLOAT32, OPTIONAL},
                                             {INT64, OPTIONAL}};

static Status *check_positions(const Attention *a, size_t *seen) {
    for (const Part *part = a->batch.parts; part < a->batch.parts + a->batch.count; part++) {
        for (size_t row = part->first; row < part->first + part->rows; row++) {
            int64_t position = a->positions[row], parent = a->batch.rows[row].parent;
            REQUIRE(position >= -1 && position < (int64_t)(part->width * PAGE), "a position has no page");
            REQUIRE(!part->is_tree ||
                        position == (parent < 0 ? (int64_t)part->start : a->positions[part->first + parent] + 1),
                    "a row's position must follow its parent's");
            *seen += position + PAGE;
        }
    }
    return NULL;
}

static Status *attention(void *kernel, Context *context) {
    enum { X, ROW_TABLE, PAGES, POSITIONS, COSINES, SINES, IMAGE_INDEX, COUNT };
    const Node *node = kernel;
    const size_t *n = node->numbers;
    Tensor given[COUNT], result;
    Part parts[MOST_PARTS];
    TRY(read_inputs(context, COUNT, given));
    Attention a = {.heads = n[0],
                   .kv_heads = n[1],
                   .head_size = n[2],
                   .first_line = n[3],
                   .window = n[4],
                   .is_causal = n[5],
                   .first_seen = n[6],
                   .scale = node->scale,
                   .batch.parts = parts,
                   .x = given[X].data,
                   .positions = given[POSITIONS].data,
                   .image_index = given[IMAGE_INDEX].data,
                   .cosines = given[COSINES].data,
                   .sines = given[SINES].data};
    REQUIRE(a.heads && a.kv_heads && a.heads % a.kv_heads == 0, "`heads` must be a multiple of `kv_heads`");
    REQUIRE(a.head_size && a.head_size % 2 == 0 && a.head_size <= WIDEST_HEAD,
            "a head's size must be even, up to 1024");
    TRY(read_batch(&given[ROW_TABLE], &given[PAGES], &a.batch));
    TRY(read_rows(&given[X], &a.batch, &a.width));
    size_t rows = a.batch.row_count, seen = 0, tasks = 0;
    bool stores = a.width == (a.heads + 2 * a.kv_heads) * a.head_size;
    REQUIRE(stores || a.width == a.heads * a.head_size, "x must hold the queries alone, or with keys and values");
    REQUIRE(HAS_SHAPE(&given[POSITIONS], 1, rows), "positions must be [1, rows]");
    REQUIRE(!a.image_index || HAS_SHAPE(&given[IMAGE_INDEX], 1, rows), "the image index must be [1, rows]");
    REQUIRE(!a.cosines || (HAS_SHAPE(&given[COSINES], 1, rows, 1, a.head_size) &&
                           HAS_SHAPE(&given[SINES], 1, rows, 1, a.head_size)),
            "cosines and sines must be [1, rows, 1, head size]");
    TRY(check_positions(&a, &seen));
    TRY(make_output(context, 0, 3, (int64_t[]){1, rows, a.heads * a.head_size}, &result));
    a.result = result.data;

    if (stores) {
        TRY(require_pages(&a.batch));
        size_t work =
            a.kv_heads * a.head_size * (rows + GROUP * a.batch.count);  // a key's channels lie in a cache line each
        TRY(run_tasks(context, node->variant->store_head, a.kv_heads, &a, work));
    }
    size_t most = least(MOST_TASK_QUERIES, TASK_CHANNELS / in_lines(a.head_size)) / QUERIES;
    a.task_queries = QUERIES * least(ceil_div(rows * a.heads, QUERIES * TASKS_WANTED), most);
    for (size_t i = 0; i < a.batch.count; i++) tasks += a.kv_heads * tasks_for_a_kv_head(&a, parts + i);
    return run_tasks(context, node->variant->attend, tasks, &a, seen * a.heads * a.head_size);
}

DEFINE(attention, "PagedAttention", attention_attributes, attention_inputs, floats);

// Rotation

static const Parameter rotation_inputs[] = {{INT64, REQUIRED}, {FLOAT32, REQUIRED}, {FLOAT32, REQUIRED}};
static const Parameter rotation_outputs[] = {{FLOAT32, REQUIRED}, {FLOAT32, REQUIRED}};

// By their series, since C libraries differ in the last bit.
static void cosine_and_sine(double angle, double *cosine, double *sine) {
    static const double pi = 3.141592653589793;
    double halves = floor(angle / pi + 0.5), x = angle - halves * pi, c = 1, s = 1;
    for (int n = 16; n; n -= 2) c = 1 - c * x * x / (n * (n - 1)), s = 1 - s * x * x / (n * (n + 1));
    double sign = (int64_t)halves % 2 ? -1 : 1;
    *cosine = sign * c, *sine = sign * s * x;
}

static Status *rotation(void *kernel, Context *context) {
    enum { POSITIONS, FREQUENCIES, MAGNITUDES, COUNT };
    (void)kernel;
    Tensor given[COUNT], made[2];
    TRY(read_inputs(context, COUNT, given));
    size_t rows = given[POSITIONS].count, pairs = given[FREQUENCIES].count;
    REQUIRE(given[MAGNITUDES].count == pairs, "there must be a magnitude for each frequency");
    for (size_t i = 0; i < 2; i++) TRY(make_output(context, i, 4, (int64_t[]){1, rows, 1, 2 * pairs}, &made[i]));
    const float *frequencies = given[FREQUENCIES].data, *magnitudes = given[MAGNITUDES].data;
    for (size_t row = 0; row < rows; row++) {
        float *cosines = (float *)made[0].data + 2 * pairs * row, *sines = (float *)made[1].data + 2 * pairs * row;
        for (size_t i = 0; i < pairs; i++) {
            double cosine, sine;
            cosine_and_sine((float)((int64_t *)given[POSITIONS].data)[row] * frequencies[i], &cosine,
                            &sine);  // in float32, as in training
            cosines[i] = cosines[pairs + i] = cosine * magnitudes[i];
            sines[i] = -(sines[pairs + i] = sine * magnitudes[i]);
        }
    }
    return NULL;
}

DEFINE(rotation, "Rotation", NULL, rotation_inputs, rotation_outputs);

// Keep and Recall. A page starts with its slots' hidden states, in float32.

static const Parameter keep_inputs[] = {{FLOAT32, REQUIRED}, {INT32, REQUIRED}, {INT64, REQUIRED}};

static Status *keep(void *kernel, Context *context) {
    enum { X, ROW_TABLE, PAGES, COUNT };
    (void)kernel;
    Tensor given[COUNT], unused;
    Part parts[MOST_PARTS];
    Batch batch = {.parts = parts};
    size_t width;
    TRY(read_inputs(context, COUNT, given));
    TRY(read_batch(&given[ROW_TABLE], &given[PAGES], &batch));
    TRY(read_rows(&given[X], &batch, &width));
    TRY(require_pages(&batch));
    for (const Part *part = parts; part < parts + batch.count; part++) {
        for (size_t row = part->first, slot = part->start; row < part->first + part->rows; row++, slot++) {
            memcpy((float *)page_of(part, slot) + slot % PAGE * width, (float *)given[X].data + row * width,
                   width * sizeof(float));
        }
    }
    return make_output(context, 0, 1, (int64_t[]){1}, &unused);
}

DEFINE(keep, "Keep", NULL, keep_inputs, floats);

static const char *const recall_attributes[] = {"width", NULL};
static const Parameter recall_inputs[] = {{INT32, REQUIRED}, {INT64, REQUIRED}, {INT64, OPTIONAL}};

static Status *recall(void *kernel, Context *context) {
    enum { ROW_TABLE, PAGES, SLOTS, COUNT };
    size_t width = ((const Node *)kernel)->numbers[0], bytes = width * sizeof(float);
    Tensor given[COUNT], result;
    Part parts[MOST_PARTS];
    Batch batch = {.parts = parts};
    TRY(read_inputs(context, COUNT, given));
    TRY(read_batch(&given[ROW_TABLE], &given[PAGES], &batch));
    size_t rows = given[SLOTS].given ? given[SLOTS].count : batch.row_count;
    REQUIRE(rows <= batch.row_count, "there are more slots than rows");
    TRY(make_output(context, 0, 3, (int64_t[]){1, rows, width}, &result));
    for (const Part *part = parts; part < parts + batch.count; part++) {
        for (size_t row = part->first; row < least(part->first + part->rows, rows); row++) {
            size_t slot =
                given[SLOTS].given ? (size_t)((int64_t *)given[SLOTS].data)[row] : part->start + batch.rows[row].parent;
            float *page = page_of(part, slot), *to = (float *)result.data + row * width;
            page ? memcpy(to, page + slot % PAGE * width, bytes) : memset(to, 0, bytes);
        }
    }
    return NULL;
}

DEFINE(recall, "Recall", recall_attributes, recall_inputs, floats);

// Spread

static const Parameter spread_inputs[] = {{FLOAT32, REQUIRED}, {INT32, REQUIRED}, {FLOAT32, REQUIRED}};
static const char *const spread_attributes[] = {"width", NULL};

static Status *spread(void *kernel, Context *context) {
    enum { X, COLUMNS, FILLER, COUNT };
    size_t width = ((const Node *)kernel)->numbers[0];
    Tensor given[COUNT], result;
    TRY(read_inputs(context, COUNT, given));
    size_t count = given[COLUMNS].count, rows = given[X].rank ? given[X].shape[0] : 0;
    REQUIRE(HAS_SHAPE(&given[X], rows, count) && given[FILLER].count == 1,
            "x must be [rows, columns], and the filler one number");
    TRY(make_output(context, 0, 2, (int64_t[]){rows, width}, &result));
    const uint32_t *columns = given[COLUMNS].data;
    const float *x = given[X].data, filler = *(float *)given[FILLER].data;
    for (float *to = result.data; rows--; to += width, x += count) {
        for (size_t i = 0; i < width; i++) to[i] = filler;
        for (size_t i = 0; i < count; i++) {
            REQUIRE(columns[i] < width, "a column is beyond the width");
            to[columns[i]] = x[i];
        }
    }
    return NULL;
}

DEFINE(spread, "Spread", spread_attributes, spread_inputs, floats);

// Recurrence

static const char *const recurrence_attributes[] = {"offset", "recent_width", "key_heads", "key_size", NULL};
static const Parameter recurrence_inputs[] = {
    {FLOAT32, REQUIRED}, {INT32, REQUIRED}, {INT64, REQUIRED}, {FLOAT32, REQUIRED}, {FLOAT32, OPTIONAL}};

static Status *read_heads(Recurrence *r) {
    size_t key_channels = 2 * r->key_heads * r->key_size;
    r->value_heads = (r->width - r->channels) / 2;
    REQUIRE(r->value_heads && r->value_heads % r->key_heads == 0,
            "x must end in a decay and a rate for each value head");
    REQUIRE(r->key_size && r->key_size <= WIDEST_KEY, "a key's size must be at most 256");
    REQUIRE(r->channels > key_channels && (r->channels - key_channels) % r->value_heads == 0,
            "x must start with queries, keys and values");
    r->value_size = (r->channels - key_channels) / r->value_heads;
    return NULL;
}

static Status *recurrence(void *kernel, Context *context) {
    enum { X, ROW_TABLE, RESUMED, TAPS, BIAS, COUNT };
    const Node *node = kernel;
    const size_t *n = node->numbers;
    Tensor given[COUNT], result;
    Part parts[MOST_PARTS];
    TRY(read_inputs(context, COUNT, given));
    Recurrence r = {.offset = n[0],
                    .recent_width = n[1],
                    .key_heads = n[2],
                    .key_size = n[3],
                    .batch.parts = parts,
                    .x = given[X].data,
                    .taps = given[TAPS].data,
                    .bias = given[BIAS].data};
    TRY(read_batch(&given[ROW_TABLE], &given[RESUMED], &r.batch));
    TRY(read_rows(&given[X], &r.batch, &r.width));
    REQUIRE(given[TAPS].rank == 2 && given[TAPS].count, "taps must be [history + 1, channels]");
    r.history = given[TAPS].shape[0] - 1;
    r.channels = given[TAPS].shape[1];
    REQUIRE(r.width <= r.recent_width && (r.key_heads ? r.channels < r.width : r.channels == r.width),
            "x doesn't fit the taps");
    REQUIRE(!r.bias || HAS_SHAPE(&given[BIAS], r.channels), "the bias must be [channels]");
    if (r.key_heads) TRY(read_heads(&r));
    size_t rows = 0, count = r.batch.count;
    for (const Part *part = parts; part < parts + count; part++) {
        const Resumed *own = resumed_of(part);
        REQUIRE(part->width * sizeof(int64_t) == sizeof *own && own->memory && !part->is_tree,
                "a part must be a chain, with a state");
        int64_t unsettled = own->replayed + part->rows - own->folded;
        REQUIRE(own->replayed >= 0 && own->replayed <= MOST_UNSETTLED && own->folded >= 0 && unsettled >= 0 &&
                    unsettled <= MOST_UNSETTLED,
                "at most 32 rows may be unsettled");
        rows += own->replayed + part->rows;
    }
    TRY(make_output(context, 0, 3,
                    (int64_t[]){1, r.batch.row_count, r.key_heads ? r.value_heads * r.value_size : r.width}, &result));
    r.result = result.data;
    REQUIRE(!r.key_heads || (r.convolved = malloc(rows * r.width * sizeof(float))), "out of memory");
    Status *failure =
        run_tasks(context, node->variant->convolve, count * ceil_div(r.width, SEGMENT), &r, rows * r.width);
    if (!failure && r.key_heads)
        failure = run_tasks(context, node->variant->normalize, count * 2 * r.key_heads, &r, rows * r.width);
    if (!failure && r.key_heads)
        failure = run_tasks(context, node->variant->recur, count * r.value_heads, &r, rows * r.width * r.key_size);
    free(r.convolved);
    return failure;
}

DEFINE(recurrence, "Recurrence", recurrence_attributes, recurrence_inputs, floats);
