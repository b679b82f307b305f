// A product for the many rows of a prompt, with the bits of the narrow one: a warp takes the shares one after another.
//
// A block has OUTPUT_WARPS by ROW_WARPS warps, and a warp TILES tiles and PARTS times eight rows. Weights and x pass
// through STAGES stages of shared memory, a group at a time. A warp unpacks one half while it multiplies the other.
#include "product.h"

enum {
    WARPS = OUTPUT_WARPS * ROW_WARPS,
    THREADS = 32 * WARPS,
    BLOCK_TILES = OUTPUT_WARPS * TILES,
    PAIRS = 8 * BLOCK_TILES,
    ROWS = 8 * ROW_WARPS * PARTS,
    RECORD_COPIES = (BLOCK_TILES * RECORD + THREADS - 1) / THREADS,  // by each thread, for a stage
    X_COPIES = 8 * ROWS / THREADS,
    FINISHES = PAIRS * ROWS / THREADS,
    FINISHES_AT_ONCE = FINISHES < 8 ? FINISHES : 8,
};

struct Stage {
    Chunk records[BLOCK_TILES * RECORD], chunks_of_x[8 * ROWS];
    // Odd rows have their halves swapped, so that neighbouring quads read different banks.
    DEVICE Chunk &x(int row, int chunk) { return chunks_of_x[8 * row + (chunk ^ row % 2 * 4)]; }
};
union OfBlock {
    Stage stages[STAGES];
    Sums totals[ROWS][PAIRS + 2];  // the spare ones spread a warp's writes over the banks
};

DEVICE bool ends_share(int group) { return group + SHARES >= GROUPS; }
DEVICE int group_after(int group) { return ends_share(group) ? group % SHARES + 1 : group + SHARES; }
DEVICE int stage_after(int stage) { return stage + 1 < STAGES ? stage + 1 : 0; }
DEVICE int first_tile() { return blockIdx.y * BLOCK_TILES; }
DEVICE int row_at(int index) { return blockIdx.x * ROWS + index; }
DEVICE int x_row_at(const Arguments &given, int index) {
    return row_of_x(given, min(row_at(index), (int)given.rows - 1));
}

// One thread's part in filling the stages.
struct Copier {
    const Chunk *records[RECORD_COPIES], *x[X_COPIES];
    int stage = 0, group = 0, done = 0;

    DEVICE Copier(const Arguments &given) {
        EACH(i, RECORD_COPIES) {
            const int chunk = i * THREADS + threadIdx.x, tile = min(first_tile() + chunk / RECORD, ALL_TILES - 1);
            records[i] = given.records + (Long)tile * GROUPS * RECORD + chunk % RECORD;
        }
        EACH(i, X_COPIES)
            x[i] = given.x + x_row_at(given, (i * THREADS + threadIdx.x) / 8) * ROW_CHUNKS + threadIdx.x % 8;
    }
    // After the last group it starts again from the first, which costs less than a branch.
    DEVICE void start_next(Stage *stages) {
        EACH(i, RECORD_COPIES)
            if (const int chunk = i * THREADS + threadIdx.x;
                (i + 1) * THREADS <= BLOCK_TILES * RECORD || chunk < BLOCK_TILES * RECORD)
                start_copy(stages[stage].records + chunk, records[i] + group * RECORD);
        const bool is_there = INPUTS % GROUP == 0 || 8 * group + threadIdx.x % 8 < ROW_CHUNKS;
        EACH(i, X_COPIES)
            start_copy(&stages[stage].x(i * THREADS / 8 + threadIdx.x / 8, threadIdx.x % 8),
                       x[i] + (is_there ? 8 * group : -(int)(threadIdx.x % 8)), is_there);
        end_batch_of_copies();
        stage = stage_after(stage), group = ++done < GROUPS ? group_after(group) : 0;
    }
};

// A thread takes one pair in several rows, so a warp reads and writes neighbours. Reads go first, to overlap.
DEVICE void finish_block(const Arguments &given, const OfBlock &block, const float *norm_factors) {
    const int pair = threadIdx.x % PAIRS;
    _Pragma("unroll 1") for (int first = 0; first < FINISHES; first += FINISHES_AT_ONCE) {
        auto index_at = [&](int i) { return (first + i) * (THREADS / PAIRS) + threadIdx.x / PAIRS; };
        Finisher finishers[FINISHES_AT_ONCE];
        EACH(i, FINISHES_AT_ONCE) {
            finishers[i] = Finisher(given, row_at(index_at(i)), 8 * first_tile() + pair);
            finishers[i].read_residual(given);
        }
        EACH(i, FINISHES_AT_ONCE)
            finishers[i].finish<1>(given, block.totals[index_at(i)][pair], IS_NORMED ? norm_factors[index_at(i)] : 1);
    }
}

KERNEL(THREADS, RESIDENT)(Arguments given) {
    SHARED float norm_factors[ROWS];
    OfBlock &block = *shared_memory<OfBlock>();
    const int warp = warp_index(), own_tile = warp % OUTPUT_WARPS * TILES, own_row = warp / OUTPUT_WARPS * 8 * PARTS;
    Copier copier(given);
    await_inputs();
    EACH(stage, STAGES - 1) copier.start_next(block.stages);
    if (IS_NORMED) {
        float factors[ROWS / WARPS];
        EACH(i, ROWS / WARPS) factors[i] = norm_factor(given, x_row_at(given, i * WARPS + warp));
        EACH(i, ROWS / WARPS)
            if (lane_index() == 0) norm_factors[i * WARPS + warp] = factors[i];
    }

    float totals[TILES][PARTS][4] = {}, sums[TILES][PARTS][4] = {};
    Fragments halves[2][TILES];
    auto unpack_half = [&](int stage, int half) {
        EACH(tile, TILES) unpack(halves[half][tile], block.stages[stage].records + (own_tile + tile) * RECORD, half);
    };
    auto multiply_half = [&](int stage, int half) {
        const Chunk *x = &block.stages[stage].x(own_row + quad_index(), chunk_of_x(0, half));
        EACH(part, PARTS) multiply<TILES>(sums, part, halves[half], x[64 * part]);
    };
    await_copies_but<STAGES - 2>();
    block_barrier();
    unpack_half(0, 0);
    _Pragma("unroll 1") for (int step = 0, stage = 0, group = 0; step < GROUPS;
                             step++, stage = stage_after(stage), group = group_after(group)) {
        unpack_half(stage, 1);
        multiply_half(stage, 0);
        await_copies_but<STAGES - 3>();
        block_barrier();  // the next stage is whole, and all have left the one before this
        unpack_half(stage_after(stage), 0);
        multiply_half(stage, 1);
        copier.start_next(block.stages);
        if (ends_share(group))
            EACH(tile, TILES)
                EACH(part, PARTS)
                    EACH(i, 4) totals[tile][part][i] += sums[tile][part][i], sums[tile][part][i] = 0;
    }
    let_next_kernel_start();

    await_copies_but<0>();
    block_barrier();
    EACH(tile, TILES)
        EACH(part, PARTS)
            EACH(r, 2)
                block.totals[own_row + 8 * part + 2 * index_in_quad() + r][8 * (own_tile + tile) + quad_index()] = {
                    totals[tile][part][r], totals[tile][part][2 + r]};
    block_barrier();
    finish_block(given, block, norm_factors);
}
