// What all kernels share. Each shape is compiled by itself, with its sizes as macros.
//
// One rule holds everywhere: the order of a row's sums follows from the model's shape and the row's position alone.
// So its bits don't depend on the pass's width, on its slot, or on how a launch is cut into blocks.
//
// Every field of a kernel's `Arguments` has eight bytes. Python reads their names from the source.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

typedef long long Long;

DEVICE float high(Pair pair) { return low(pair >> 16); }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE int lane_index() { return threadIdx.x % 32; }
// In mma's fragments, four lanes make a quad. PTX's manual calls these two groupID and threadID_in_group.
DEVICE int quad_index() { return lane_index() / 4; }
DEVICE int index_in_quad() { return threadIdx.x % 4; }

// Over the lanes that differ in the bits from FIRST up to, but without, END. Each of them gets the result.
template <int FIRST = 1, int END = 32> DEVICE float sum_of_lanes(float x) {
    _Pragma("unroll") for (int bit = FIRST; bit < END; bit *= 2) x += from_lane_xor(x, bit);
    return x;
}
template <int END = 32, class T> DEVICE T max_of_lanes(T x) {
    _Pragma("unroll") for (int bit = 1; bit < END; bit *= 2) x = max(x, from_lane_xor(x, bit));
    return x;
}

template <int WARPS> DEVICE float sum_of_block(float x) {
    SHARED float of_warps[WARPS];
    x = sum_of_lanes(x);
    block_barrier();  // an earlier call may still be reading
    if (lane_index() == 0) of_warps[warp_index()] = x;
    block_barrier();
    return sum_of_lanes(lane_index() < WARPS ? of_warps[lane_index()] : 0);
}

// A key that sorts by `number`, and then puts the lower `index` first. Even a NaN has its place.
typedef unsigned long long Rank;
DEVICE unsigned in_order(float number) { return bits_of(number) ^ ((int)bits_of(number) >> 31 | 1u << 31); }
DEVICE Rank rank_of(float number, int index) { return (Rank)in_order(number) << 32 | ~(unsigned)index; }
DEVICE int index_of(Rank rank) { return ~(unsigned)rank; }

constexpr float LOG2_E = 1.442695041f;

// A line of `row_table`: see engines/bundle/paging.py.
struct Row { int sequence, start, number, rows, parent, is_tree; };

// A page is [lines, PAGE slots, LINE channels]. A sequence's part of the page table holds the addresses of its pages.
enum { PAGE = 64, LINE = 32 };
DEVICE Half *in_page(Half *page, int first_line, int slot, int channel) {
    return page + ((first_line + channel / LINE) * PAGE + slot % PAGE) * LINE + channel % LINE;
}
