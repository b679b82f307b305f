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

// The pair turns as if it were `shift` positions further on.
template <class Arguments> DEVICE Destination destination_of(const Arguments &given, int row, int pair, int shift = 0) {
    // Choices are between values, not branches, so that the reads for several rows overlap.
    const int head = pair / HEAD_PAIRS, in_head = pair % HEAD_PAIRS, position = given.positions[row];
    const bool is_query = head < HEADS, turns = given.frequencies && pair < TURNED_PAIRS;
    const bool is_long = (given.long_rope ? given.long_rope[row] : 0) > 0;
    const float *frequency = given.frequencies + 2 * (is_long * HEAD_PAIRS + in_head);  // and the magnitude
    const float angle = (position + shift) * (turns ? frequency[0] : 0), circles = rintf(angle * 0.159154943f);
    const float rest = fmaf(circles, 1.7484555e-7f, fmaf(circles, -6.28318548f, angle));  // 2 pi, in two parts
    const float magnitude = turns ? frequency[1] : 1,
                scale = is_query && given.query_scales ? given.query_scales[position] : 1;
    Destination found = {nullptr, turns ? cosine(rest) * magnitude * scale : scale,
                         turns ? sine(rest) * magnitude * scale : 0};

    const bool is_centred = given.key_centre && !is_query && pair < TURNED_PAIRS;
    EACH(which, 2)
        found.centre[which] =
            is_centred ? given.key_centre[(head - HEADS) * HEAD_SIZE + which * HEAD_PAIRS + in_head] : 0;
    const Row own = is_query ? Row{} : given.row_table[row];
    const int slot = own.start + own.number;
    Half *page = own.rows && !is_query ? given.pages[own.sequence * given.pages_each + slot / PAGE] : nullptr;
    Pair *cached =
        page ? (Pair *)in_page(page, given.first_line + (head - HEADS) * HEAD_LINES, slot, 2 * in_head) : nullptr;
    found.address = is_query ? (Pair *)given.narrow + row * HEADS * HEAD_PAIRS + pair : cached;
    return found;
}

DEVICE void turn_and_store(const Destination &to, float a, float b) {
    if (to.address)
        *to.address = pack(a * to.cosine - b * to.sine - to.centre[0], b * to.cosine + a * to.sine - to.centre[1]);
}
