// Hidden states on their way into the pages, or if RECALLS out of them, for a head. They take a page's first lines.
// A block has a part of one row.
struct Arguments {
    float *states;  // [rows, width]
    const Row *row_table;
    Half *const *pages;
    const Long *slots;  // to recall. Without them, each row's parent's
    Long width, pages_each;
    double scale;
};

KERNEL(256, 1)(Arguments given) {
    const int row = blockIdx.x, channel = blockIdx.y * 256 + threadIdx.x;
    let_next_kernel_start();
    await_inputs();
    if (channel >= given.width) return;
    const Row own = given.row_table[row];
    const int slot = !RECALLS      ? own.start + own.number
                     : given.slots ? given.slots[row]
                                   : max(own.start + own.parent, 0);
    // A guess may ask for a state that the target has no page for yet. The head's graph discards what it gets.
    Half *page = own.rows && slot / PAGE < given.pages_each ? given.pages[own.sequence * given.pages_each + slot / PAGE]
                                                            : nullptr;
    float &state = given.states[row * given.width + channel];
    if (RECALLS) state = page ? low(*in_page(page, 0, slot, channel)) * (float)given.scale : 0;
    else if (page) *in_page(page, 0, slot, channel) = pack(state * (float)given.scale, 0);
}
