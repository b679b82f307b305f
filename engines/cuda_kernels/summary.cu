// What a pass returns of a row of logits: its TOP largest, best first, their sum and their log-sum-exp.
//
// A block has one row. The TOP-th largest of GROUPS groups' maxima is a bound that only a few more than TOP logits
// reach, and those are sorted. If too many reach it, the TOP-th of those that were found is a better one.
struct Arguments {
    const float *logits;  // [rows, WIDTH]
    const Long *ids;      // each column's token, for a draft that scores only some
    const int *columns;   // then each token's column, or WIDTH if it has none
    Long *top_ids;
    float *top_logits, *sums, *logsumexp, *all_logits;
    Long vocabulary;
    double left_out;
};

enum { THREADS = 1024, GROUPS = 128 };

template <class Visit> DEVICE void each_logit(const float *logits, Visit visit) {
    _Pragma("unroll 1") for (int first = threadIdx.x; first < WIDTH; first += AT_ONCE * THREADS) {
        float own[AT_ONCE];
        EACH(i, AT_ONCE) own[i] = logits[min(first + i * THREADS, WIDTH - 1)];
        EACH(i, AT_ONCE)
            if (first + i * THREADS < WIDTH) visit(own[i], first + i * THREADS);
    }
}

DEVICE int count_above(const Rank *ranks, int count, Rank own) {
    int above = 0;
    _Pragma("unroll 8") for (int other = 0; other < count; other++) above += ranks[other] > own;
    return above;
}

KERNEL(THREADS, 1)(Arguments given) {
    SHARED Rank ranks[THREADS], bound;
    SHARED float maxima[GROUPS], peak;
    SHARED int found;
    const int row = blockIdx.x, thread = threadIdx.x;
    const float *logits = given.logits + (Long)row * WIDTH;
    let_next_kernel_start();
    await_inputs();

    float largest = -3e38f, sum = 0;
    each_logit(logits, [&](float logit, int) { largest = fmaxf(largest, logit), sum += logit; });
    largest = max_of_lanes<THREADS / GROUPS>(largest);
    if (const int group = thread / (THREADS / GROUPS); thread % (THREADS / GROUPS) == 0)
        maxima[group] = largest, ranks[group] = rank_of(largest, group);
    sum = sum_of_block<THREADS / 32>(sum);
    if (thread == 0) given.sums[row] = sum, found = 0;
    if (sum - sum != 0) {  // the row is not finite, which is all that the caller needs to know
        if (thread < TOP) given.top_ids[row * TOP + thread] = 0;
        return;
    }
    if (thread < GROUPS) {
        const int above = count_above(ranks, GROUPS, ranks[thread]);
        if (above == 0) peak = maxima[thread];
        if (above == TOP - 1) bound = ranks[thread] >> 32 << 32;
    }
    block_barrier();

    for (;;) {
        const Rank least = bound;
        const float top = peak;
        float total = 0;
        each_logit(logits, [&](float logit, int column) {
            total += power_of_two((logit - top) * LOG2_E);
            if (rank_of(logit, column) >= least)
                if (const int index = count_up(&found); index < THREADS) ranks[index] = rank_of(logit, column);
        });
        total = sum_of_block<THREADS / 32>(total);
        const int count = found,
                  above = thread < count ? count_above(ranks, min(count, (int)THREADS), ranks[thread]) : TOP;
        if (count <= THREADS) {
            if (thread == 0) given.logsumexp[row] = logf(total) + top;
            if (above < TOP) {
                const int column = index_of(ranks[thread]);
                given.top_ids[row * TOP + above] = given.ids ? given.ids[column] : column;
                given.top_logits[row * TOP + above] = logits[column];
            }
            break;
        }
        block_barrier();
        if (above == TOP - 1) bound = ranks[thread], found = 0;
        block_barrier();
    }
    if (given.columns) _Pragma("unroll 8") for (int token = thread; token < given.vocabulary; token += THREADS) {
            const int column = given.columns[token];
            given.all_logits[row * given.vocabulary + token] = column < WIDTH ? logits[column] : (float)given.left_out;
        }
}
