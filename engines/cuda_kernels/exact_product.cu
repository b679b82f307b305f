// A small product in float32, such as a router's. A block has eight outputs of one row, and slices of the inputs.
struct Arguments {
    const float *x, *weights;  // [rows, inputs], [inputs, outputs]
    float *wide;
    Long inputs, outputs;
};

enum { WARPS = 16, SLICES = 4 * WARPS };

KERNEL(32 * WARPS, 1)(Arguments given) {
    SHARED float of_warps[WARPS][8];
    const int row = blockIdx.x, output = 8 * blockIdx.y + threadIdx.x % 8;
    let_next_kernel_start();
    await_inputs();
    float sum = 0;
    if (output < given.outputs)
        _Pragma("unroll 16") for (int input = threadIdx.x / 8; input < given.inputs; input += SLICES)
            sum = fmaf(given.x[row * given.inputs + input], given.weights[input * given.outputs + output], sum);
    sum = sum_of_lanes<8>(sum);
    if (lane_index() < 8) of_warps[warp_index()][lane_index()] = sum;
    block_barrier();
    if (threadIdx.x >= 8 || output >= given.outputs) return;
    sum = 0;
    EACH(warp, WARPS) sum += of_warps[warp][threadIdx.x];
    given.wide[row * given.outputs + output] = sum;
}
