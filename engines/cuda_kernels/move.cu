// Moves a tree's accepted rows to the slots of their positions, in every line. A thread has one chunk of a slot, and
// the rows ascend, so nothing is read after it has been overwritten.
struct Arguments {
    Half *const *pages;  // of one sequence
    Long start, lines;
    unsigned long long rows;  // a bit for each that is accepted
};

KERNEL(128, 1)(Arguments given) {
    const int channel = 8 * (blockIdx.x * 128 + threadIdx.x);
    await_inputs();
    if (channel >= given.lines * LINE) return;
    auto chunk = [&](int slot) { return (Chunk *)in_page(given.pages[slot / PAGE], 0, slot, channel); };
    int kept = 0, row = 0;
    for (unsigned long long rest = given.rows; rest; rest >>= 1, row++) {
        if (rest % 2 && kept != row) *chunk(given.start + kept) = *chunk(given.start + row);
        kept += rest % 2;
    }
}
