// Chooses each row's experts, and sorts the choices by expert into jobs for product_narrow.cu. It is one block.
//
// Choice CHOSEN r + k is row r's k-th expert. A job is an expert and up to JOB_ROWS choices, and -1 stands for none.
// Which job a choice lands in varies from run to run, and changes no result.
struct Arguments {
    const float *logits;  // [rows, EXPERTS]
    const Row *row_table;
    float *shares;  // by choice
    int *jobs;      // [job_count, 1 + JOB_ROWS]
    int *tickets;   // by choice: its expert + EXPERTS times the number of choices that came to that expert before it
    Long rows, job_count;
};

enum { WARPS = 16, THREADS = 32 * WARPS, TURNS = (EXPERTS + 31) / 32 };

KERNEL(THREADS, 1)(Arguments given) {
    SHARED int counts[EXPERTS], first_jobs[EXPERTS];
    const int lane = lane_index();
    let_next_kernel_start();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    await_inputs();
    for (int i = threadIdx.x; i < given.job_count * (1 + JOB_ROWS); i += THREADS) given.jobs[i] = -1;
    block_barrier();

    for (int row = warp_index(); row < given.rows; row += WARPS) {
        const float *logits = given.logits + row * EXPERTS;
        Rank ranks[TURNS];
        EACH(turn, TURNS)
            ranks[turn] = 32 * turn + lane < EXPERTS ? rank_of(logits[32 * turn + lane], 32 * turn + lane) : 0;
        int best = 0, own = 0;  // lane k keeps the k-th expert
        for (int k = 0; k < CHOSEN; k++) {
            Rank highest = 0;
            EACH(turn, TURNS) highest = max(highest, ranks[turn]);
            highest = max_of_lanes(highest);
            EACH(turn, TURNS)
                if (ranks[turn] == highest) ranks[turn] = 0;
            if (k == 0) best = index_of(highest);
            if (k == lane) own = index_of(highest);
        }
        auto weight = [&](int expert) { return power_of_two((logits[expert] - logits[best]) * LOG2_E); };
        float total = RENORMALIZES && lane < CHOSEN ? weight(own) : 0;
        if (!RENORMALIZES)
            EACH(turn, TURNS)
                if (32 * turn + lane < EXPERTS) total += weight(32 * turn + lane);
        total = sum_of_lanes(total);
        if (const bool is_padding = !given.row_table[row].rows; lane < CHOSEN) {
            given.shares[row * CHOSEN + lane] = is_padding ? 0 : weight(own) / total;
            given.tickets[row * CHOSEN + lane] = is_padding ? -1 : own + EXPERTS * count_up(counts + own);
        }
    }
    block_barrier();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        int first = 0;
        for (int earlier = 0; earlier < expert; earlier++) first += (counts[earlier] + JOB_ROWS - 1) / JOB_ROWS;
        first_jobs[expert] = first;
    }
    block_barrier();
    for (int choice = threadIdx.x; choice < given.rows * CHOSEN; choice += THREADS) {
        if (given.tickets[choice] < 0) continue;
        const int expert = given.tickets[choice] % EXPERTS, number = given.tickets[choice] / EXPERTS;
        int *job = given.jobs + (first_jobs[expert] + number / JOB_ROWS) * (1 + JOB_ROWS);
        job[1 + number % JOB_ROWS] = choice;
        if (number % JOB_ROWS == 0) job[0] = expert;
    }
}
