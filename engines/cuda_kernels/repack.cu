// From a matrix as the standard operators take it to the records of weights.h. A warp writes one record.
#include "weights.h"

struct Arguments {
    const unsigned char *values;  // [outputs, stored inputs] of BITS each, or if IS_TRANSPOSED, the other way round
    const Half *scales;           // [outputs, blocks]
    const unsigned char *zeros;   // [outputs, blocks] of BITS each, in whole bytes for each output
    Chunk *records;
    Long output_width, stored_inputs, stride, strided;
};

DEVICE unsigned element(const unsigned char *all, Long index) {
    return BITS == 16 ? ((const Half *)all)[index] : BITS == 8 ? all[index] : all[index / 2] >> index % 2 * 4 & 15;
}

KERNEL(32, 1)(Arguments given) {
    const int tile = blockIdx.x, group = blockIdx.y, blocks = given.stored_inputs / BLOCK;
    Chunk *record = given.records + ((Long)tile * gridDim.y + group) * RECORD;
    Long outputs[2];  // those beyond the matrix repeat its last, and are never finished
    EACH(which, 2)
        outputs[which] =
            min(output_of(8 * tile + quad_index(), which, given.stride, given.strided), (int)given.output_width - 1);
    await_inputs();

    Chunk pieces[PIECES] = {};
    EACH(half, 2)
        EACH(step, 2)
            EACH(r, 4)
                EACH(second, 2) {
                    const int input = GROUP * group + 32 * half + 8 * index_in_quad() + 4 * step + r / 2 * 2 + second;
                    const Long index = IS_TRANSPOSED ? input * given.output_width + outputs[r % 2]
                                                     : outputs[r % 2] * given.stored_inputs + input;
                    const unsigned value = input < given.stored_inputs ? element(given.values, index) : 0;
                    if (BITS == 16) pieces[(2 * half + step) % PIECES].at[r] |= value << 16 * second;
                    if (BITS == 8) pieces[half % PIECES].at[2 * step + r / 2] |= value << 16 * (r % 2) + 8 * second;
                    if (BITS == 4) pieces[0].at[2 * half + step] |= value << 4 * r + 16 * second;
                }
    EACH(piece, PIECES) record[32 * piece + lane_index()] = pieces[piece];

    if (BITS < 16 && index_in_quad() < GROUP / BLOCK)
        EACH(which, 2) {
            const int block = min(group * (GROUP / BLOCK) + index_in_quad(), blocks - 1);
            Half *scale = (Half *)(record + 32 * PIECES) + 2 * (8 * index_in_quad() + quad_index()) + which;
            *scale = given.scales[outputs[which] * blocks + block];
            const int zeros_of_output = BITS == 4 ? blocks + blocks % 2 : blocks;
            if (HAS_ZEROS)
                scale[8 * SCALE_CHUNKS] =
                    with_offset(element(given.zeros, outputs[which] * zeros_of_output + block), which);
        }
}
