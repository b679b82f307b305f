// Attention on pages of float16, with the rotary embedding.
//
// Positions are taken in tiles of PAGE, with a running peak, so no row of scores is kept. Every sum runs in the order
// of positions, and one that a query doesn't see adds exactly 0. So a token has the same bits in any slot and any
// batch.
#include "contraction.h"

enum { WIDEST_TREE = PAGE };

#define NO_PEAK -1e30f

DECLARE_VARIANT(VARIANT);

// One head of one row.
typedef struct {
    int first, last;                 // the positions that it sees
    uint8_t ancestors[WIDEST_TREE];  // in a tree: by depth, their numbers among the part's rows
    float peak, totals[GROUP];       // of the weights so far, by position modulo GROUP
    float *result;
} Query;

// Up to QUERIES queries on their way through one tile.
typedef struct {
    const Attention *attention;
    const Part *part;
    Query *queries;
    size_t count;
    const float *heads;    // the queries, `width` apart
    float *sums;           // their results so far, likewise
    size_t width, offset;  // of a head in a page, and of its keys
    const Half *next;      // the keys that are read after this tile
} Tile;

// A head after the rotary embedding, padded with zeros to whole vectors.
static void embed(const Attention *a, size_t row, const float *restrict head, bool turns, float *restrict to) {
    size_t size = a->head_size, half = size / 2;
    if (turns && a->cosines) {
        const float *cosines = a->cosines + row * size, *sines = a->sines + row * size;
        for (size_t i = 0; i < half; i++) {
            to[i] = head[i] * cosines[i] + head[half + i] * sines[i];
            to[half + i] = head[half + i] * cosines[half + i] + head[i] * sines[half + i];
        }
    } else {
        memcpy(to, head, size * sizeof(float));
    }
    memset(to + size, 0, -size % GROUP * sizeof(float));
}

static size_t offset_of(const Attention *a, size_t kv_head) {
    return PAGE * (a->first_line * LINE + 2 * kv_head * in_lines(a->head_size));
}

void OWN(store_head)(void *arguments, size_t kv_head) {
    const Attention *a = arguments;
    size_t size = a->head_size, width = in_lines(size);
    for (const Part *part = a->batch.parts; part < a->batch.parts + a->batch.count; part++) {
        for (size_t row = part->first, slot = part->start; row < part->first + part->rows; row++, slot++) {
            const float *from = a->x + row * a->width + (a->heads + kv_head) * size;
            Half *keys = (Half *)page_of(part, slot) + offset_of(a, kv_head), halves[WIDEST_HEAD];
            float key[WIDEST_HEAD], value[WIDEST_HEAD];
            embed(a, row, from, true, key);
            embed(a, row, from + a->kv_heads * size, false, value);
            for (size_t i = 0; i < size; i += LANES) {
                store_halves(halves + i, load(key + i));
                store_halves(keys + (PAGE + slot % PAGE) * width + i, load(value + i));
            }
            for (size_t i = 0; i < size; i++) keys[i * PAGE + slot % PAGE] = halves[i];
        }
    }
}

// From the scores of the positions from `first` on to softmax's numerators. It rescales what the query has so far.
INLINE void weigh(Query *query, float *sums, size_t size, float *scores, int first, float scale) {
    Floats own[PAGE / LANES], top = splat(query->peak);
    bool sees_all = first >= query->first && first + PAGE - 1 <= query->last;
    UNROLL for (int v = 0; v < PAGE / LANES; v++) {
        Ints positions = lane_numbers() + (first + v * LANES);
        own[v] = load(scores + v * LANES) * scale;
        if (!sees_all)
            own[v] = choose((positions >= query->first) & (positions <= query->last), own[v], splat(-INFINITY));
        top = larger(top, own[v]);
    }
    top = largest_in_every_lane(top);
    if (top[0] != query->peak) {
        Floats shrink = exponential(query->peak - top);
        for (size_t i = 0; i < size; i += LANES) store(sums + i, load(sums + i) * shrink);
        for (size_t i = 0; i < GROUP; i += LANES) store(query->totals + i, load(query->totals + i) * shrink);
        query->peak = top[0];
    }
    UNROLL for (int v = 0; v < PAGE / LANES; v++) {
        Floats weights = exponential(own[v] - top);
        store(scores + v * LANES, weights);
        store(query->totals + v * LANES % GROUP, load(query->totals + v * LANES % GROUP) + weights);
    }
}

// As `weigh`, for `scores` by slot. A tree has position `start` + d in the slot of the query's ancestor at depth d.
static void weigh_in_tree(const Tile *t, size_t q, float *scores, int first) {
    Query *query = t->queries + q;
    int start = t->part->start, seen = query->last - first + 1, slots[PAGE];
    float by_position[PAGE] = {0};
    for (int i = 0; i < PAGE && i < seen; i++) {
        slots[i] = first + i < start ? i : start + query->ancestors[first + i - start] - first;
        by_position[i] = scores[slots[i]];
    }
    weigh(query, t->sums + q * t->width, t->attention->head_size, by_position, first, t->attention->scale);
    memset(scores, 0, 2 * PAGE * sizeof(float));
    for (int i = 0; i < PAGE && i < seen; i++) scores[slots[i]] = by_position[i];
}

static void attend_to_tile(const Tile *t, int first) {
    const Attention *a = t->attention;
    int start = t->part->start, begin = INT32_MAX, end = 0;  // the slots that any of the queries sees
    bool is_tree = t->part->is_tree && first + PAGE > start;
    for (const Query *query = t->queries; query < t->queries + t->count; query++) {
        int last = query->last < first + PAGE ? query->last : first + PAGE - 1;
        if (last < first || last < query->first) continue;
        if (is_tree) last = start + query->ancestors[last - start];
        begin = least(begin, query->first > first ? query->first : first);
        end = last < end ? end : last + 1;
    }
    if (begin >= end || !page_of(t->part, first)) return;  // a head may look further than its target has come

    _Alignas(64) float scores[QUERIES][2 * PAGE];  // by slot. A tree's may be in the next page
    size_t block = PAGE * t->width;
    for (int slot = first; slot < end; slot += PAGE) {
        const Half *keys = (Half *)page_of(t->part, slot) + t->offset;
        Contraction c = {t->heads, t->width, keys, a->head_size, PAGE, PAGE, {0}, block * sizeof(Half)};
        for (size_t q = 0; q < t->count; q++) c.sums[q] = scores[q] + slot - first;
        contract(&c, t->count, REPLACE);
    }
    for (size_t q = 0; q < t->count; q++) {
        if (is_tree) weigh_in_tree(t, q, scores[q], first);
        else weigh(t->queries + q, t->sums + q * t->width, a->head_size, scores[q], first, a->scale);
    }
    for (int slot = begin; slot < end; slot += PAGE - slot % PAGE) {
        const Half *values = (Half *)page_of(t->part, slot) + t->offset + block;
        size_t count = least(end - slot, PAGE - slot % PAGE), ahead = (uintptr_t)t->next - (uintptr_t)values;
        Contraction c = {scores[0] + slot - first,
                         2 * PAGE,
                         values + slot % PAGE * t->width,
                         count,
                         a->head_size,
                         t->width,
                         {0},
                         ahead};
        for (size_t q = 0; q < t->count; q++) c.sums[q] = t->sums + q * t->width;
        contract(&c, t->count, CONTINUE);
    }
}

static Query query_of(const Attention *a, const Part *part, size_t number, size_t head) {
    size_t row = part->first + number;
    int position = a->positions[row], first = a->window ? position - (int)a->window + 1 : 0;
    bool is_causal = a->is_causal && !(a->image_index && a->image_index[row]);
    Query query = {
        .first = first > (int)a->first_seen ? first : (int)a->first_seen,
        .last = is_causal ? position : (int)(part->start + part->rows - 1),
        .peak = NO_PEAK,
        .result = a->result + (row * a->heads + head) * a->head_size,
    };
    for (int node = number, depth = position - part->start; part->is_tree && node >= 0; depth--) {
        query.ancestors[depth] = node;
        node = a->batch.rows[part->first + node].parent;
    }
    return query;
}

// A task's queries share a part and a KV head, and are numbered row by row. Each tile serves all while it is in L1.
void OWN(attend)(void *arguments, size_t task) {
    const Attention *a = arguments;
    const Part *part = a->batch.parts;
    for (; task >= a->kv_heads * tasks_for_a_kv_head(a, part); part++)
        task -= a->kv_heads * tasks_for_a_kv_head(a, part);
    size_t size = a->head_size, width = in_lines(size), sharing = a->heads / a->kv_heads;
    size_t tasks = tasks_for_a_kv_head(a, part), kv_head = task / tasks, before = task % tasks * a->task_queries;
    size_t count = least(a->task_queries, part->rows * sharing - before);

    Query queries[MOST_TASK_QUERIES];
    _Alignas(64) float heads[TASK_CHANNELS], sums[TASK_CHANNELS];
    int first = INT32_MAX, last = -1;
    for (size_t q = 0; q < count; q++) {
        size_t number = (before + q) / sharing, head = kv_head * sharing + (before + q) % sharing,
               row = part->first + number;
        queries[q] = query_of(a, part, number, head);
        embed(a, row, a->x + row * a->width + head * size, true, heads + q * width);
        first = least(first, queries[q].first - queries[q].first % PAGE);
        last = queries[q].last > last ? queries[q].last : last;
    }
    memset(sums, 0, count * width * sizeof(float));

    for (int position = first; position <= last; position += PAGE) {
        bool ends = position + PAGE > last;  // then the next head's keys are likely to follow
        uintptr_t next =
            (uintptr_t)page_of(part, ends ? first : position + PAGE) + offset_of(a, kv_head + ends) * sizeof(Half);
        for (size_t q = 0; q < count; q += QUERIES) {
            Tile tile = {a,
                         part,
                         queries + q,
                         least(QUERIES, count - q),
                         heads + q * width,
                         sums + q * width,
                         width,
                         offset_of(a, kv_head),
                         (Half *)next};
            attend_to_tile(&tile, position);
        }
    }
    for (size_t q = 0; q < count; q++) {
        float total = 0;
        for (int i = 0; i < GROUP; i++) total += queries[q].totals[i];
        float factor = total == 0 ? 0 : 1 / total;  // a head's first row sees nothing
        for (size_t i = 0; i < size; i++) queries[q].result[i] = sums[q * width + i] * factor;
    }
}
