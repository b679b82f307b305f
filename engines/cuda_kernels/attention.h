// What the two kernels of attention share: its arguments, and its order of sums.
//
// Positions are cut into runs. SHARES runs make a span, and the spans are dealt out to SPLITS splits in turn. Each
// share of each split is attended to from nothing. A split's shares are then merged in their order, and the splits in
// theirs. What a query doesn't see adds exactly nothing, so it may be skipped or not.
//
// A warp has a tile of up to 16 queries: TOGETHER heads that share their keys, in neighbouring rows of one sequence.
// It computes VALUE_LINES lines of their results, which is all of them unless heads are very wide.
// It reads AT_ONCE lines of a key together.
struct Arguments {
    const Half *queries;  // [rows, HEADS, HEAD_SIZE]
    const Row *row_table;
    Half *const *pages;
    const Long *positions, *image_index;
    const Half *output_scales;
    Half *results;
    float *partials;     // [rows, HEADS, VALUE_PARTS, SPLITS, 2 + VALUE_LINES * LINE]
    unsigned *arrivals;  // [rows, COLUMNS], all zero between launches
    Long rows, pages_each, first_line;
    double scale;
};

enum {
    SHARES = 8,
    SPAN = SHARES * RUN,
    HEAD_LINES = (HEAD_SIZE + LINE - 1) / LINE,
    VALUE_PARTS = (HEAD_LINES + VALUE_LINES - 1) / VALUE_LINES,
    COLUMNS = HEADS / TOGETHER * VALUE_PARTS,  // the tiles that one row is in
    TILE_ROWS = 16 / TOGETHER,
    WIDEST_TREE = 64,
};
constexpr float NO_PEAK = -1e30f, UNSEEN = -3e38f;

// The factors that bring two partial results to their common peak. Scores are in powers of two.
struct Merger {
    float ours, theirs;
    DEVICE Merger(float &peak, float other_peak) {
        const float common = fmaxf(peak, other_peak);
        ours = power_of_two(peak - common), theirs = power_of_two(other_peak - common), peak = common;
    }
    DEVICE void merge(float &sum, float other) const { sum = fmaf(other, theirs, sum * ours); }
};

// A lane's part of a tile: the queries quad and quad + 8, and of each line the channels 8 t to 8 t + 7.
struct Partial {
    float peak[2], total[2], sums[VALUE_LINES][4][4];  // the last two axes are the Pair, and 2 query + channel

    DEVICE void clear() {
        EACH(query, 2) peak[query] = NO_PEAK, total[query] = 0;
        EACH(line, VALUE_LINES)
            EACH(pair, 4)
                EACH(i, 4) sums[line][pair][i] = 0;
    }
    DEVICE void merge(const Partial &other) {
        EACH(query, 2) {
            const Merger merger(peak[query], other.peak[query]);
            merger.merge(total[query], other.total[query]);
            EACH(line, VALUE_LINES)
                EACH(pair, 4)
                    EACH(i, 2) merger.merge(sums[line][pair][2 * query + i], other.sums[line][pair][2 * query + i]);
        }
    }
};

struct Tile {
    int first_row, rows, first_head, first_channel, key_line, value_line, start;
    int first, last;                // the positions that any of its queries sees
    int own_first[2], own_last[2];  // and those of this lane's two
    Half *const *pages;

    DEVICE Tile(const Arguments &given, const Row &leader, int first_row, int rows, int column)
        : first_row(first_row),
          rows(rows),
          first_head(column / VALUE_PARTS * TOGETHER),
          first_channel(column % VALUE_PARTS * VALUE_LINES * LINE),
          start(leader.start),
          pages(given.pages + leader.sequence * given.pages_each) {
        key_line = given.first_line + first_head / (HEADS / KV_HEADS) * HEAD_LINES;
        value_line = key_line + KV_HEADS * HEAD_LINES;
        EACH(query, 2) {
            const int row = row_of(quad_index() + 8 * query),
                      position = given.positions[first_row + min(row, rows - 1)];
            own_first[query] = max(WINDOW ? position - WINDOW + 1 : 0, FIRST_SEEN);
            const bool is_image = WHOLE_IMAGES && given.image_index[first_row + min(row, rows - 1)];
            own_last[query] = row >= rows ? -1 : IS_CAUSAL && !is_image ? position : leader.start + leader.rows - 1;
        }
        last = max_of_lanes(max(own_last[0], own_last[1]));
        first = WINDOW ? -max_of_lanes(-min(own_first[0], own_first[1])) : 0;
    }
    DEVICE int row_of(int query) const { return query / TOGETHER; }
    DEVICE int head_of(int query) const { return (first_row + row_of(query)) * HEADS + first_head + query % TOGETHER; }
    DEVICE int first_span(int split) const { return first / SPAN + (split + SPLITS - first / SPAN % SPLITS) % SPLITS; }
    DEVICE bool has_split(int split) const { return first_span(split) <= last / SPAN; }

    // Two channels of a query's result.
    DEVICE void write(const Arguments &given, int query, int channel, float a, float b, float total) const {
        if ((channel += first_channel) >= HEAD_SIZE) return;
        const float factor = total == 0 ? 0 : 1 / total;  // a head's first row sees nothing
        a *= factor, b *= factor;
        if (given.output_scales) {
            const Pair scales =
                *(const Pair *)(given.output_scales + (first_head + query % TOGETHER) * HEAD_SIZE + channel);
            a *= low(scales), b *= high(scales);
        }
        *(Pair *)(given.results + head_of(query) * HEAD_SIZE + channel) = pack(a, b);
    }
};

// The slots of the rows of a tile that is part of a tree. A row finds position start + d in the slot of its ancestor.
struct Tree {
    Half *pages[2];  // the one that has the tree's start, and the next
    int depths[TILE_ROWS];
    signed char parents[WIDEST_TREE], ancestors[TILE_ROWS][WIDEST_TREE];

    // The whole block calls it.
    DEVICE void read(const Arguments &given, const Tile &tile, int first_number, int sequence_rows) {
        const int thread = threadIdx.x;
        if (thread < 2) pages[thread] = tile.pages[tile.start / PAGE + thread];
        if (thread < sequence_rows) parents[thread] = given.row_table[tile.first_row - first_number + thread].parent;
        if (thread < tile.rows) depths[thread] = given.positions[tile.first_row + thread] - tile.start;
        block_barrier();
        if (thread < tile.rows)
            for (int node = first_number + thread, depth = depths[thread]; node >= 0; node = parents[node])
                ancestors[thread][depth--] = node;
        block_barrier();
    }
    DEVICE Half *slot_of(const Tile &tile, int row, int position) const {
        const int depth = min(position - tile.start, depths[row]),
                  slot = tile.start + (depth < 0 ? depth : ancestors[row][depth]);
        return in_page(pages[slot / PAGE - tile.start / PAGE], 0, slot, 0);
    }
};

// The eight channels of a head from `channel` on, which lie at `from`. Those beyond the head are zeros.
DEVICE Chunk chunk_of_head(const Half *from, int channel) {
    Chunk chunk = {};
    if (HEAD_SIZE % 8 == 0 && channel < HEAD_SIZE) chunk = *(const Chunk *)from;
    if (HEAD_SIZE % 8)
        EACH(i, 4)
            if (channel + 2 * i < HEAD_SIZE) chunk.at[i] = ((const Pair *)from)[i];
    return chunk;
}
DEVICE Chunk cached_chunk(Half *slot, int first_line, int channel) {
    return chunk_of_head(in_page(slot, first_line, 0, channel), channel);
}

// Adds the run that starts at position `first`. `slots[n]` is where line 0 of the page has position first + 8 n + quad.
// A position that is not seen must still hold numbers. With `only_row`, the tile's other rows see nothing.
DEVICE void attend_to_run(const Arguments &given, const Tile &tile, Partial &partial, int first,
                          Half *const (&slots)[RUN / 8], int only_row) {
    const int t = index_in_quad();
    Chunk values[RUN / 8][VALUE_LINES];
    auto read_values = [&] {
        EACH(n, RUN / 8)
            EACH(line, VALUE_LINES)
                values[n][line] = cached_chunk(slots[n], tile.value_line, tile.first_channel + LINE * line + 8 * t);
    };
    if (HEAD_LINES <= AT_ONCE) read_values();  // along with the keys, where there are registers for both

    float scores[RUN / 8][4] = {};
    _Pragma("unroll 1") for (int first_line = 0; first_line < HEAD_LINES; first_line += AT_ONCE)
        EACH(line, AT_ONCE) {
        const int channel = LINE * (first_line + line) + 8 * t;
        Chunk queries[2];
        EACH(query, 2) {
            const Half *own = given.queries + tile.head_of(quad_index() + 8 * query) * HEAD_SIZE + channel;
            queries[query] = tile.own_last[query] >= 0 ? chunk_of_head(own, channel) : Chunk{};
        }
        EACH(n, RUN / 8) {
            const Chunk key = cached_chunk(slots[n], tile.key_line, channel);
            EACH(step, 2) {
                const Pair a[4] = {queries[0].at[2 * step], queries[1].at[2 * step], queries[0].at[2 * step + 1],
                                   queries[1].at[2 * step + 1]};
                mma(scores[n], a, key.at[2 * step], key.at[2 * step + 1]);
            }
        }
    }
    if (HEAD_LINES > AT_ONCE) read_values();

    Pair weights[RUN / 16][4];
    EACH(query, 2) {
        const int last = only_row < 0 || tile.row_of(quad_index() + 8 * query) == only_row ? tile.own_last[query] : -1;
        float peak = partial.peak[query];
        EACH(n, RUN / 8)
            EACH(i, 2) {
                const int position = first + 8 * n + 2 * t + i;
                const bool is_seen = position <= last && (!(WINDOW || FIRST_SEEN) || position >= tile.own_first[query]);
                float &score = scores[n][2 * query + i];
                score = is_seen ? score * ((float)given.scale * LOG2_E) : UNSEEN;
                peak = fmaxf(peak, score);
            }
        peak = max_of_lanes<4>(peak);
        const float shrink = power_of_two(partial.peak[query] - peak);
        partial.peak[query] = peak, partial.total[query] *= shrink;
        EACH(line, VALUE_LINES)
            EACH(pair, 4)
                EACH(i, 2) partial.sums[line][pair][2 * query + i] *= shrink;
        EACH(n, RUN / 8) {
            const Pair both =
                pack(power_of_two(scores[n][2 * query] - peak), power_of_two(scores[n][2 * query + 1] - peak));
            weights[n / 2][n % 2 * 2 + query] = both;
            partial.total[query] += low(both) + high(both);
        }
    }
    EACH(step, RUN / 16)
        EACH(line, VALUE_LINES)
            EACH(pair, 4)
                mma(partial.sums[line][pair], weights[step], transpose(values[2 * step][line].at[pair]),
                    transpose(values[2 * step + 1][line].at[pair]));
}

// One share of one split. A run in which the rows of a `tree` have different slots is taken once for each row.
DEVICE Partial attend_to_share(const Arguments &given, const Tile &tile, int split, int share, const Tree *tree) {
    Partial partial;
    partial.clear();
    for (int first = tile.first_span(split) * SPAN + share * RUN; first <= tile.last; first += SPLITS * SPAN) {
        if (first + RUN <= tile.first) continue;
        const bool is_by_row = tree && first + RUN > tile.start;
        Half *page = tile.pages[first / PAGE];
        if (!page) continue;  // a head may look further than its target has come
        for (int row = 0; row < (is_by_row ? tile.rows : 1); row++) {
            if (is_by_row && first > tile.start + tree->depths[row]) continue;
            Half *slots[RUN / 8];
            EACH(n, RUN / 8) {
                const int position = first + 8 * n + quad_index();
                slots[n] =
                    is_by_row ? tree->slot_of(tile, row, position) : in_page(page, 0, min(position, tile.last), 0);
            }
            await_inputs();
            attend_to_run(given, tile, partial, first, slots, is_by_row ? row : -1);
        }
    }
    EACH(query, 2) partial.total[query] = sum_of_lanes<1, 4>(partial.total[query]);
    return partial;
}

// Rows of padding get zeros, since operators that mix rows could spread whatever else was there.
DEVICE void clear_row(const Arguments &given, int row, int column, int thread, int threads) {
    if (column % VALUE_PARTS) return;
    Half *results = given.results + (row * HEADS + column / VALUE_PARTS * TOGETHER) * HEAD_SIZE;
    for (int i = thread; i < TOGETHER * HEAD_SIZE; i += threads) results[i] = 0;
}
