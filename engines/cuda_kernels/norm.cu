// The step from one block of a layer to the next, where no product can take it. A block of threads has one row:
//     total = residual + output_norm(scale x)
//     normed = norm(total)
// x may be a row of an embedding table, or a weighted sum of CHOSEN experts' rows. All else is optional.
struct Arguments {
    const void *x;  // float32 if IS_WIDE
    const Long *picked;
    const float *shares, *output_weights, *residual, *weights;
    float *total;
    Half *normed;
    double scale, output_epsilon, epsilon;
};

enum { THREADS = 256, TURNS = (WIDTH + THREADS - 1) / THREADS };
#define EACH_CHANNEL  \
    EACH(turn, TURNS) \
        if (const int channel = turn * THREADS + threadIdx.x; channel < WIDTH)

DEVICE void normalize(float (&values)[TURNS], const float *weights, float epsilon) {
    float squares = 0, own_weights[TURNS];
    EACH_CHANNEL own_weights[turn] = weights[channel], squares = fmaf(values[turn], values[turn], squares);
    const float factor = rsqrtf(sum_of_block<THREADS / 32>(squares) * (1.f / WIDTH) + epsilon);
    EACH_CHANNEL values[turn] = values[turn] * factor * own_weights[turn];
}

KERNEL(THREADS, 1)(Arguments given) {
    const Long row = blockIdx.x;
    auto x = [&](Long row, int channel) {
        return IS_WIDE ? ((const float *)given.x)[row * WIDTH + channel]
                       : low(((const Half *)given.x)[row * WIDTH + channel]);
    };
    let_next_kernel_start();
    await_inputs();

    float values[TURNS] = {}, residual[TURNS] = {};
    if (given.residual) EACH_CHANNEL residual[turn] = given.residual[row * WIDTH + channel];
    if (CHOSEN) {
        for (Long choice = row * CHOSEN; choice < (row + 1) * CHOSEN; choice++)
            if (const float share = given.shares[choice]; share != 0)  // no expert runs a row of padding
                EACH_CHANNEL values[turn] = fmaf(x(choice, channel), share, values[turn]);
    } else {
        const Long source = given.picked ? given.picked[row] : row;
        EACH_CHANNEL values[turn] = x(source, channel) * (float)given.scale;
    }
    if (given.output_weights) normalize(values, given.output_weights, given.output_epsilon);
    EACH_CHANNEL values[turn] += residual[turn];
    if (given.total) EACH_CHANNEL given.total[row * WIDTH + channel] = values[turn];
    if (given.weights) normalize(values, given.weights, given.epsilon);
    if (given.normed) EACH_CHANNEL given.normed[row * WIDTH + channel] = pack(values[turn], 0);
}
