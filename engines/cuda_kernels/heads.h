// The way of queries, keys and values from their projection to attention: RoPE, and the write to the KV cache.
//
// Pair i of a query or key head has its channels i and i + HEAD_SIZE / 2. They are stored side by side, which changes
// no score. The pairs of a value head are neighbours.
enum {
    HEAD_PAIRS = HEAD_SIZE / 2,
    HEAD_LINES = (HEAD_SIZE + LINE - 1) / LINE,
    TURNED_PAIRS = (HEADS + KV_HEADS) * HEAD_PAIRS,  // KV_HEADS is 0 in a layer that reads another's keys and values
};

// It depends on nothing that the pass computes, so it can be worked out before `await_inputs`.
struct Destination {
    Pair *address;  // null for the keys and values of a row of padding
    float cosine, sine, centre[2];
};

template <class Arguments> DEVICE Destination destination_of(const Arguments &given, int row, int pair) {
    const int head = pair / HEAD_PAIRS, in_head = pair % HEAD_PAIRS, position = given.positions[row];
    Destination found = {nullptr, 1, 0, {0, 0}};
    if (given.frequencies && pair < TURNED_PAIRS) {
        const bool is_long = given.long_rope && given.long_rope[row] > 0;
        const float *frequency = given.frequencies + 2 * (is_long * HEAD_PAIRS + in_head);  // and the magnitude
        const float angle = position * frequency[0], turns = rintf(angle * 0.159154943f);
        const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.28318548f, angle));  // 2 pi, in two parts
        found.cosine = cosine(rest) * frequency[1], found.sine = sine(rest) * frequency[1];
    }
    if (head < HEADS) {
        if (given.query_scales) found.cosine *= given.query_scales[position], found.sine *= given.query_scales[position];
        found.address = (Pair *)given.narrow + row * HEADS * HEAD_PAIRS + pair;
        return found;
    }
    if (given.key_centre && pair < TURNED_PAIRS)
        EACH(which, 2) found.centre[which] = given.key_centre[(head - HEADS) * HEAD_SIZE + which * HEAD_PAIRS + in_head];
    if (const Row own = given.row_table[row]; own.rows) {
        const int slot = own.start + own.number;
        Half *page = given.pages[own.sequence * given.pages_each + slot / PAGE];
        found.address = (Pair *)in_page(page, given.first_line + (head - HEADS) * HEAD_LINES, slot, 2 * in_head);
    }
    return found;
}

DEVICE void turn_and_store(const Destination &to, float a, float b) {
    if (to.address) *to.address = pack(a * to.cosine - b * to.sine - to.centre[0], b * to.cosine + a * to.sine - to.centre[1]);
}
