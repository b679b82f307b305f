// The quantized product. Rows are rounded to int8, a block at a time, and meet each weight as it arrives from memory.
//
// A strip's outputs are divided into tiles, and a tile holds, block by block, its scales, any zero points, and then
// its groups. A group is 4 planes, each with 4 inputs' weights in every lane, packed into bits / 2 vectors:
//   8 bits: a vector for each plane
//   6 bits: a vector for each of three planes, whose top two bits together give the fourth: see `folded`
//   4 bits: a vector for two planes, the second in the high half of each byte
// At 8 bits only the first block has scales.
#include "simd.h"

enum {
    TILE = TILE_VECTORS * LANES,
    PREFETCH_DISTANCE = 8192,  // bytes
};

DECLARE_VARIANT(VARIANT);

#define EACH_BYTE(byte) ((byte) * 0x01010101u)

// What stands for a weight of zero. At 6 bits it is the sum of the standard operators' own: 4 * 8 + 2.
static float usual_zero(int bits) { return bits == 4 ? 8 : bits == 6 ? 34 : BYTE_ZERO; }

// The fourth plane of 6 bits. Packing chooses the top bits so that the others cancel, which saves masking them.
INLINE Bits folded(Bits a, Bits b, Bits c) { return (a >> 6 ^ b >> 4 ^ c >> 2) & EACH_BYTE(63); }

// Packing

// A gate and what it multiplies share a strip. Places past the end repeat the last output.
static size_t output_at(const Matrix *matrix, size_t strip, size_t place) {
    if (!matrix->gate) return least(strip * STRIP + place, matrix->outputs - 1);
    size_t results = results_of(matrix), half = STRIP / 2;
    return place / half * results + least(strip * half + place % half, results - 1);
}

// From four values of `bits` each, side by side, to one in each byte.
INLINE Bits spread(Bits x, int bits) {
    x = (x | x << (16 - 2 * bits)) & 0x00010001u * ((1 << 2 * bits) - 1);
    return (x | x << (8 - bits)) & EACH_BYTE((1 << bits) - 1);
}

// Each lane's 4 bytes at `offset` in its output's row.
INLINE Bits gather(const uint8_t *rows, size_t row_bytes, const size_t *outputs, size_t offset) {
    Bits x;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        x[lane] = four_bytes(rows + outputs[lane] * row_bytes + offset);
    return x;
}

static void read_blocked(const Matrix *matrix, const Stored *stored, const size_t *outputs, size_t group,
                         Bits *planes) {
    size_t row = blocks_of(matrix) * matrix->block;
    for (int half = 0; half < 2; half++) {
        Bits nibbles = gather(stored->values, row / 2, outputs, group * GROUP / 2 + 4 * half);
        planes[2 * half] = spread(nibbles & 0xffff, 4);
        planes[2 * half + 1] = spread(nibbles >> 16, 4);
    }
    if (matrix->bits != 6) return;
    Bits low = gather(stored->low_bits, row / 4, outputs, group * GROUP / 4);
    for (int plane = 0; plane < 4; plane++) planes[plane] = planes[plane] << 2 | spread(low >> 8 * plane & 255, 2);
}

static void read_bytes(const Matrix *matrix, const Stored *stored, const size_t *outputs, size_t group, Bits *planes) {
    uint32_t words[4][LANES] = {0};
    size_t count = outputs[LANES - 1] - outputs[0] + 1;
    for (size_t i = 0; i < least(GROUP, matrix->inputs - group * GROUP); i++) {
        const uint8_t *row = stored->values + (group * GROUP + i) * matrix->outputs + outputs[0];
        uint8_t bytes[LANES] = {0};
        count == LANES ? memcpy(bytes, row, LANES) : memcpy(bytes, row, count);
        prefetch((uintptr_t)(row + 2 * GROUP * matrix->outputs), 1);
        for (int lane = 0; lane < LANES; lane++) words[i / 4][lane] |= ((bytes[lane] + BYTE_ZERO) & 255u) << i % 4 * 8;
    }
    memcpy(planes, words, sizeof words);
}

static void pack_group(const Matrix *matrix, const Stored *stored, const size_t *outputs, size_t group, uint8_t *to) {
    Bits planes[4];
    (matrix->bits == 8 ? read_bytes : read_blocked)(matrix, stored, outputs, group, planes);
    if (matrix->bits == 6) {
        Bits tops = planes[3] ^ folded(planes[0], planes[1], planes[2]);
        for (int i = 0; i < 3; i++) planes[i] |= tops << (6 - 2 * i) & EACH_BYTE(0xc0);
    } else if (matrix->bits == 4) {
        planes[0] |= planes[1] << 4;
        planes[1] = planes[2] | planes[3] << 4;
    }
    for (int i = 0; i < matrix->bits / 2; i++) store(to + i * sizeof(Bits), (Floats)planes[i]);
}

// Returns where they end.
static uint8_t *pack_scales(const Matrix *matrix, const Stored *stored, const size_t *outputs, size_t block,
                            uint8_t *to) {
    size_t blocks = matrix->bits == 8 ? 1 : blocks_of(matrix);
    if (block >= blocks) return to;
    float *floats = (float *)to;
    for (int i = 0; i < TILE; i++) *floats++ = stored->scales[outputs[i] * blocks + block];
    for (int i = 0; i < TILE && matrix->has_zero_points; i++) {
        *floats++ = stored->zero_points[outputs[i] * ceil_div(blocks, 2) + block / 2] >> block % 2 * 4 & 15;
    }
    return (uint8_t *)floats;
}

void OWN(pack)(const Matrix *matrix, const Stored *stored) {
    uint8_t *to = matrix->packed;
    size_t groups_a_block = matrix->block / GROUP;
    for (size_t first = 0; first < strips_of(matrix) * STRIP; first += TILE) {
        size_t outputs[TILE];
        for (int i = 0; i < TILE; i++) outputs[i] = output_at(matrix, first / STRIP, first % STRIP + i);
        for (size_t group = 0; group < groups_of(matrix); group++) {
            if (group % groups_a_block == 0) to = pack_scales(matrix, stored, outputs, group / groups_a_block, to);
            for (int v = 0; v < TILE_VECTORS; v++, to += matrix->bits / 2 * sizeof(Bits)) {
                pack_group(matrix, stored, outputs + v * LANES, group, to);
            }
        }
    }
}

// Quantizing. Rows go through a tile in chunks of about equal size, and a chunk's rows are interleaved in the scratch.

static size_t chunk_size(size_t rows) { return ceil_div(rows, ceil_div(rows, TILE_ROWS)); }

// In the order of 16 lanes, however many there are.
INLINE float sum_of_squares(const Floats *x) {
    enum { VECTORS = GROUP / LANES };
    Floats sums[VECTORS] = {0};
    UNROLL for (int v = 0; v < SEGMENT / LANES; v++)
        sums[v % VECTORS] = fused(x[v], x[v], sums[v % VECTORS]);
    UNROLL for (int apart = VECTORS / 2; apart; apart /= 2) {
        UNROLL for (int v = 0; v < apart; v++)
            sums[v] += sums[v + apart];
    }
    UNROLL for (int stride = LANES / 2; stride; stride /= 2)
        sums[0] += swap(sums[0], stride);
    return sums[0][0];
}

// The fast Walsh-Hadamard transform, not normalized.
INLINE void rotate(Floats *x, size_t size) {
    UNROLL for (int level = 0; 1 << level < SEGMENT; level++) {
        int stride = 1 << level, apart = stride / LANES;
        if ((size_t)stride >= size) break;
        Floats signs = choose((lane_numbers() & stride) == 0, splat(1), splat(-1));
        UNROLL for (int v = 0; v < SEGMENT / LANES; v++) {
            if (!apart) {
                x[v] = fused(x[v], signs, swap(x[v], stride));
            } else if (!(v & apart)) {
                Floats first = x[v], second = x[v + apart];
                x[v] = first + second;
                x[v + apart] = first - second;
            }
        }
    }
}

// `to` is for the first block, and the others follow `rows` apart. An overflow makes its block's sum NaN.
INLINE void quantize_blocks(const Floats *x, int block, size_t rows, int8_t *to, BlockScale *scales) {
    UNROLL for (int first = 0; first < SEGMENT; first += block, scales += rows) {
        Floats peak = {0}, sum = {0};
        UNROLL for (int i = first; i < first + block; i += LANES)
            peak = larger(peak, (Floats)((Ints)x[i / LANES] & INT32_MAX));
        peak = largest_in_every_lane(peak);
        Floats steps = choose(peak > splat(1e-30f), 127 / peak, splat(0));
        UNROLL for (int i = first; i < first + block; i += LANES) {
            Floats rounded = fused(x[i / LANES], steps, splat(ROUNDER));
            store_low_bytes(to + (i - i % GROUP) * rows + i % GROUP, (Ints)rounded);
            sum += rounded - ROUNDER;
        }
        UNROLL for (int stride = 1; stride < LANES; stride *= 2)
            sum += swap(sum, stride);
        *scales = (BlockScale){peak[0], sum[0]};
    }
}

INLINE void load_segment(Floats *to, const float *from, size_t count) {
    float padded[SEGMENT];
    if (count < SEGMENT) from = memcpy(memset(padded, 0, sizeof padded), from, count * sizeof(float));
    UNROLL for (int v = 0; v < SEGMENT / LANES; v++)
        to[v] = load(from + v * LANES);
}

// Of every row. Tasks by row would write to the same cache lines.
void OWN(quantize_segment)(void *arguments, size_t segment) {
    const Product p = *(const Product *)arguments;
    const Matrix m = *p.matrix;
    size_t first = segment * SEGMENT, count = least(SEGMENT, m.inputs - first), size = chunk_size(p.rows);
    Floats x[SEGMENT / LANES], gains[SEGMENT / LANES] = {0};
    if (p.gains) load_segment(gains, p.gains + first, count);
    for (size_t chunk = 0; chunk < p.rows; chunk += size) {
        size_t rows = least(size, p.rows - chunk), at = chunk * segments_of(&m) * SEGMENT + first * rows;
        BlockScale *scales = p.block_scales + at / m.block;
        for (size_t row = 0; row < rows; row++) {
            const float *from = p.x + (chunk + row) * m.inputs + first;
            prefetch((uintptr_t)(from + SEGMENT), SEGMENT * sizeof(float));
            load_segment(x, from, count);
            if (p.squares) p.squares[segment * p.rows + chunk + row] = sum_of_squares(x);
            if (p.gains) {
                UNROLL for (int v = 0; v < SEGMENT / LANES; v++)
                    x[v] *= gains[v];
            }
            rotate(x, p.rotation);
            int8_t *to = p.quantized + at + row * GROUP;
            if (m.block == 16) quantize_blocks(x, 16, rows, to, scales + row);
            if (m.block == 32) quantize_blocks(x, 32, rows, to, scales + row);
            if (m.block == 64) quantize_blocks(x, 64, rows, to, scales + row);
            if (m.block == 128) quantize_blocks(x, 128, rows, to, scales + row);
        }
    }
}

// Multiplying

// One chunk's way through one strip.
typedef struct {
    const Matrix *matrix;
    const uint8_t *strip;
    const int8_t *x;
    const BlockScale *block_scales;
    uintptr_t ahead;  // what is prefetched at the start of the strip
    size_t pace;      // and how far that moves for every 256 bytes read
    float sums[TILE_ROWS][STRIP];
} Sweep;

INLINE Bits plane_of(const uint8_t *group, int plane, int bits) {
#define VECTOR(i) ((Bits)load(group + (i) * sizeof(Bits)))
    if (bits == 8) return VECTOR(plane);
    if (bits == 4) return VECTOR(plane / 2) >> plane % 2 * 4 & EACH_BYTE(15);
    if (plane < 3) return VECTOR(plane) & EACH_BYTE(63);
    return folded(VECTOR(0), VECTOR(1), VECTOR(2));
#undef VECTOR
}

// `rows` and `bits` are constants wherever this is inlined, so that the sums stay in registers.
INLINE void sweep_with(Sweep *sweep, int rows, int bits) {
    const Matrix matrix = *sweep->matrix;
    const int group_bytes = bits / 2 * sizeof(Bits), at_once = PLANES(bits), paired = PAIRED_ROWS(rows);
    const size_t scale_bytes = (1 + matrix.has_zero_points) * TILE * sizeof(float);
    const size_t scale_pace = scale_bytes * sweep->pace / 256;
    const size_t group_pace = TILE_VECTORS * group_bytes * sweep->pace / 256;
    const int8_t *const last = sweep->x + groups_of(&matrix) * GROUP * rows;
    const uint8_t *weights = sweep->strip;
    for (int tile = 0; tile < STRIP; tile += TILE) {
        uintptr_t ahead = sweep->ahead + (weights - sweep->strip) * sweep->pace / 256;
        const BlockScale *block_scales = sweep->block_scales;
        const float *scales = NULL;
        for (const int8_t *x = sweep->x; x < last; block_scales += rows) {
            if (bits < 8 || !scales) {
                prefetch(ahead, 2 * TILE * sizeof(float));
                scales = (const float *)weights;
                weights += scale_bytes;
                ahead += scale_pace;
            }
            Ints sums[TILE_ROWS][TILE_VECTORS];
            UNROLL for (int row = 0; row < rows; row++) {
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sums[row][v] = (Ints){0};
            }
            const int8_t *end = x + least(matrix.block * rows, last - x);
            do {
                prefetch(ahead, TILE_VECTORS * group_bytes);
                ahead += group_pace;
                UNROLL for (int first = 0; first < 4; first += at_once) {
                    Bits planes[TILE_VECTORS][4];
                    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                        UNROLL for (int i = 0; i < at_once; i++) {
                            planes[v][i] = plane_of(weights + v * group_bytes, first + i, bits);
                        }
                    }
                    UNROLL for (int row = 0; row < paired; row += 2) {
                        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                            dot_pair(&sums[row][v], &sums[row + 1][v], planes[v], x + row * GROUP);
                    }
                    UNROLL for (int row = paired; row < rows; row++) {
                        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                            sums[row][v] = dot(sums[row][v], planes[v], x + row * GROUP + 4 * first, at_once);
                        }
                    }
                }
                weights += TILE_VECTORS * group_bytes;
                x += rows * GROUP;
            } while (x < end);
            UNROLL for (int row = 0; row < paired; row += 2) {
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    untangle(&sums[row][v], &sums[row + 1][v]);
            }
            __asm__("" ::: "memory");  // or GCC would keep the totals in registers, and spill the sums above
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                Floats scale = load(scales + v * LANES);
                Floats zero = matrix.has_zero_points ? load(scales + TILE + v * LANES) : splat(usual_zero(bits));
                UNROLL for (int row = 0; row < rows; row++) {
                    float *total = sweep->sums[row] + tile + v * LANES;
                    Floats exact =
                        fused(-zero, splat(block_scales[row].sum), __builtin_convertvector(sums[row][v], Floats));
                    store(total, fused(exact, scale * block_scales[row].scale, load(total)));
                }
            }
        }
    }
}

static void run_sweep(Sweep *sweep, size_t rows) {
    int bits = sweep->matrix->bits;
#define CASE(n)                                                                                              \
    if (n <= TILE_ROWS && rows == n) {                                                                       \
        bits == 4 ? sweep_with(sweep, n, 4) : bits == 6 ? sweep_with(sweep, n, 6) : sweep_with(sweep, n, 8); \
    }
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#undef CASE
}

// GELU is by its tanh approximation. Both are x times a sigmoid.
INLINE Floats activate(Floats x, Gate gate) {
    Floats argument = gate == SILU_GATE ? x : x * fused(x * x, splat(0.0713548163f), splat(1.59576912f));
    return x / (1 + exponential(-argument));
}

static void write_results(const Product *p, size_t row, size_t strip, float *sums) {
    Gate gate = p->matrix->gate;
    size_t width = gate ? STRIP / 2 : STRIP, results = results_of(p->matrix);
    size_t first = row * results + strip * width, count = least(width, results - strip * width);
    for (size_t i = 0; i < count; i += LANES) {
        Floats x = load(sums + i) * p->row_factors[row];
        if (gate) x = activate(x, gate) * (load(sums + width + i) * p->row_factors[row]);
        if (p->residual) x += load_some(p->residual + first + i, count - i);
        count - i >= LANES ? store(p->result + first + i, x)
                           : (void)memcpy(p->result + first + i, &x, (count - i) * sizeof(float));
    }
}

// Several chunks read a strip from the cache, and meanwhile each prefetches its share of the next one.
void OWN(multiply_strip)(void *arguments, size_t strip) {
    const Product *p = arguments;
    size_t bytes = strip_bytes(p->matrix), size = chunk_size(p->rows), chunks = ceil_div(p->rows, size);
    Sweep sweep;
    sweep.matrix = p->matrix;
    sweep.strip = p->matrix->packed + strip * bytes;
    sweep.pace = 256 / chunks;
    for (size_t first = 0; first < p->rows; first += size) {
        size_t rows = least(size, p->rows - first);
        size_t at = first * segments_of(p->matrix) * SEGMENT;
        sweep.x = p->quantized + at;
        sweep.block_scales = p->block_scales + at / p->matrix->block;
        sweep.ahead =
            (uintptr_t)sweep.strip + (chunks == 1 ? PREFETCH_DISTANCE : bytes + bytes * (first / size) / chunks);
        memset(sweep.sums, 0, rows * sizeof sweep.sums[0]);
        run_sweep(&sweep, rows);
        for (size_t row = 0; row < rows; row++) write_results(p, first + row, strip, sweep.sums[row]);
    }
}
