// Attention for steps of decoding: any sequences, each with a chain or a tree of a few rows.
//
// A block takes a split of a tile, with a warp for each share. Each row brings gridDim.z blocks, and a tile's blocks
// deal its splits out among them. The one that ends last merges the splits.
#include "attention.h"

enum { WIDTH = VALUE_LINES * LINE, THREADS = 32 * SHARES };

struct OfShares {
    float sums[SHARES][16][WIDTH + 4];  // the spare ones spread a warp's writes over the banks
    float peaks[SHARES][16], totals[SHARES][16];
};

// Two channels of a query, for merging.
struct Merged {
    float peak = NO_PEAK, total = 0, a = 0, b = 0;
    DEVICE void add(const Merged &other) {
        const Merger merger(peak, other.peak);
        merger.merge(total, other.total), merger.merge(a, other.a), merger.merge(b, other.b);
    }
};

DEVICE float *partial_of(const Arguments &given, const Tile &tile, int query, int split) {
    return given.partials +
           (((Long)tile.head_of(query) * VALUE_PARTS + blockIdx.x % VALUE_PARTS) * SPLITS + split) * (2 + WIDTH);
}

// Writes the split's partial results, or if it is the only one, the results.
DEVICE void merge_shares(const Arguments &given, const Tile &tile, const Partial &partial, int split, bool is_only) {
    OfShares &shares = *shared_memory<OfShares>();
    const int warp = warp_index();
    EACH(own, 2)
        if (const int query = quad_index() + 8 * own; tile.own_last[own] >= 0) {
            if (index_in_quad() == 0)
                shares.peaks[warp][query] = partial.peak[own], shares.totals[warp][query] = partial.total[own];
            EACH(line, VALUE_LINES)
                EACH(pair, 4)
                    EACH(i, 2)
                        shares.sums[warp][query][LINE * line + 8 * index_in_quad() + 2 * pair + i] =
                            partial.sums[line][pair][2 * own + i];
        }
    block_barrier();
    for (int pair = threadIdx.x; pair < tile.rows * TOGETHER * WIDTH / 2; pair += THREADS) {
        const int query = 2 * pair / WIDTH, channel = 2 * pair % WIDTH;
        Merged all;
        EACH(share, SHARES) {
            const float *sums = shares.sums[share][query] + channel;
            all.add({shares.peaks[share][query], shares.totals[share][query], sums[0], sums[1]});
        }
        float *stored = partial_of(given, tile, query, split);
        if (is_only) tile.write(given, query, channel, all.a, all.b, all.total);
        else stored[0] = all.peak, stored[1] = all.total, stored[2 + channel] = all.a, stored[3 + channel] = all.b;
    }
}

DEVICE void merge_splits(const Arguments &given, const Tile &tile) {
    for (int pair = threadIdx.x; pair < tile.rows * TOGETHER * WIDTH / 2; pair += THREADS) {
        const int query = 2 * pair / WIDTH, channel = 2 * pair % WIDTH;
        Merged all;
        _Pragma("unroll 1") for (int first = 0; first < SPLITS;
                                 first += 8) {  // eight at a time, so that their reads overlap
            Merged others[8];
            EACH(i, 8)
                if (tile.has_split(first + i)) {
                    auto read = [&](int index) {
                        return read_from_other_block(partial_of(given, tile, query, first + i) + index);
                    };
                    others[i] = {read(0), read(1), read(2 + channel), read(3 + channel)};
                }
            EACH(i, 8) all.add(others[i]);
        }
        tile.write(given, query, channel, all.a, all.b, all.total);
    }
}

KERNEL(THREADS, RESIDENT)(Arguments given) {
    SHARED Tree tree;
    SHARED bool is_last;
    const int column = blockIdx.x;
    let_next_kernel_start();

    const Row own = given.row_table[blockIdx.y];
    if (!own.rows) {
        if (blockIdx.z) return;
        await_inputs();
        return clear_row(given, blockIdx.y, column, threadIdx.x, THREADS);
    }
    // A tree's own runs are taken once for each row of a tile. That pays only where there are many other keys to share.
    const int most_rows = !own.is_tree ? TILE_ROWS : own.start < SPAN ? 1 : min((int)TILE_ROWS, TREE_ROWS);
    const int tiles = (own.rows + most_rows - 1) / most_rows, tile_rows = (own.rows + tiles - 1) / tiles;
    const int within = own.number % tile_rows, first_number = own.number - within;
    const Tile tile(given, own, blockIdx.y - within, min(tile_rows, own.rows - first_number), column);
    const int splits = min(tile.last / SPAN - tile.first / SPAN + 1, SPLITS);
    const int worker = blockIdx.z * tile.rows + within, workers = min(gridDim.z * tile.rows, splits);
    if (worker >= workers) return;

    if (const int slot = (tile.first / SPAN + worker) * SPAN + 2 * threadIdx.x;
        2 * threadIdx.x < SPAN && slot < tile.start && !first_number) {
        if (Half *page = tile.pages[slot / PAGE])
            EACH(line, HEAD_LINES)
                prefetch(in_page(page, tile.key_line + line, slot, 0)),
                    prefetch(in_page(page, tile.value_line + line, slot, 0));
    }
    if (own.is_tree) tree.read(given, tile, first_number, own.rows);

    for (int turn = worker; turn < splits; turn += workers) {
        const int split = (tile.first / SPAN + turn) % SPLITS;
        const Partial partial = attend_to_share(given, tile, split, warp_index(), own.is_tree ? &tree : nullptr);
        await_inputs();
        merge_shares(given, tile, partial, split, splits == 1);
        if (splits == 1) return;
        block_barrier();
    }
    if (threadIdx.x == 0) is_last = arrives_last(given.arrivals + tile.first_row * COLUMNS + column, workers);
    block_barrier();
    if (is_last) merge_splits(given, tile);
}
