// A matrix as the products read it, in records of 16 outputs by 64 inputs: [tiles, groups, RECORD chunks].
//
// A record has mma's fragments in the order of the lanes, and then its scales and any zero points. Quad q of a tile
// holds two outputs, a pair, which the same thread finishes: a gate and its value, or two channels that RoPE turns.
enum {
    GROUP = 64,
    PIECES = BITS / 4,                                 // chunks of weights for each lane
    SCALE_CHUNKS = BITS < 16 ? 2 * GROUP / BLOCK : 0,  // a Pair for each block and quad
    RECORD = 32 * PIECES + SCALE_CHUNKS * (1 + HAS_ZEROS),
};

// The first `strided` pairs take outputs that are `stride` apart, and the rest take neighbours.
DEVICE int output_of(int pair, int which, int stride, int strided) {
    return pair < strided ? pair / stride * 2 * stride + pair % stride + which * stride : 2 * pair + which;
}

// In float16, 0x6400 is 1024 with a last bit of 1, and 0x5400 is 64 with a fifth bit of 1. An integer that is put
// into those bits is thereby converted, with an offset that its zero point has too.
DEVICE unsigned with_offset(unsigned integer, int which) {
    return BITS == 4 && which ? 0x5400 | integer << 4 : 0x6400 | integer;
}

DEVICE void start_copy_of_record(Chunk *to, const Chunk *from) {
    const int lane = lane_index();
    EACH(piece, PIECES) start_copy(to + 32 * piece + lane, from + 32 * piece + lane);
    if (lane < RECORD - 32 * PIECES) start_copy(to + 32 * PIECES + lane, from + 32 * PIECES + lane);
}

typedef Pair Fragments[2][4];  // by step of mma, and register

// The lane's fragments for one half of a group, where it has the inputs 8 t to 8 t + 7 for t = `index_in_quad`.
// Register r of a step belongs to output r % 2 of the pair, and to the inputs of Pair 2 step + r / 2.
DEVICE void unpack(Fragments &fragments, const Chunk *record, int half) {
    const Chunk *own = record + lane_index();
    if (BITS == 16) {
        EACH(step, 2) {
            const Chunk stored = own[32 * (2 * half + step)];
            EACH(r, 4) fragments[step][r] = stored.at[r];
        }
        return;
    }
    const Pair *scales =
        (const Pair *)(record + 32 * PIECES) + (32 * half + 8 * index_in_quad()) / BLOCK * 8 + quad_index();
    const Pair middle = with_offset(1 << BITS - 1, 0) | with_offset(1 << BITS - 1, 1) << 16;
    const Pair scale = *scales, zero = HAS_ZEROS ? scales[4 * SCALE_CHUNKS] : middle;
    const Chunk stored = own[BITS == 8 ? 32 * half : 0];
    EACH(step, 2)
        EACH(r, 4) {
            const unsigned twice = r % 2 ? 0x3232 : 0x1010;
            const Pair value = BITS == 8 ? pick_bytes(stored.at[2 * step + r / 2], 0x64646464, r % 2 ? 0x4342 : 0x4140)
                                         : mask_and_set(stored.at[2 * half + step] >> r / 2 * 8,
                                                        0x000f000f << r % 2 * 4, with_offset(0, r % 2) * 0x10001);
            fragments[step][r] = dequantize(value, pick_bytes(zero, 0, twice), pick_bytes(scale, 0, twice));
        }
}
