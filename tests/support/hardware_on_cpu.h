// engines/cuda_kernels/hardware.h for a C++ compiler, and a launch. A block's threads are fibers, which meet at
// barriers, shuffles and mma. Blocks and warps run in a shuffled order, a warp for as long as it can, and an
// asynchronous copy lands only when it is awaited. So a missing barrier or wait gives a wrong result. It says nothing
// of speed.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define KERNEL(threads, blocks)       \
    enum { BLOCK_THREADS = threads }; \
    static void run
#define SHARED static
#define __align__(bytes) alignas(bytes)
#define REQUIRE(condition) ((condition) || (fprintf(stderr, "a kernel broke this: %s\n", #condition), abort(), 0))

typedef unsigned short Half;
typedef unsigned Pair;
struct alignas(16) Chunk {
    Pair at[4];
};
static struct {
    unsigned x, y, z;
} threadIdx, blockIdx, gridDim;

namespace on_cpu {
// Stacks that were a power of two apart would all meet in one set of the processor's cache.
enum { STACK = (1 << 16) - 320, MOST_COPIES = 128 };
struct Copy {
    Chunk *to;
    const Chunk *from;
    int batch;
};
struct Meeting {
    int arrived, round;
};
struct Fiber {
    ucontext_t context;
    void *resume[5];
    bool ended, has_awaited;
    int batches, copy_count;
    Copy copies[MOST_COPIES];
};
static Fiber fibers[1024], scheduler;
static Meeting warps[32], block;
static int running, progress;
static void *shared;

// swapcontext makes a system call, but it is the switch that the address sanitizer understands.
#ifdef __SANITIZE_ADDRESS__
static void switch_to(Fiber &from, Fiber &to) { swapcontext(&from.context, &to.context); }
static void prepare(Fiber &fiber, void entry(), char *stack) {
    static ucontext_t model;
    if (static bool is_made; !is_made) getcontext(&model), is_made = true;
    fiber.context = model, fiber.context.uc_stack = {stack, 0, STACK};
    makecontext(&fiber.context, entry, 0);
}
#else
// GCC's jump buffer holds the frame, the address and the stack pointer. On x86, a call would have pushed one word.
static void prepare(Fiber &fiber, void entry(), char *stack) {
    fiber.resume[0] = nullptr, fiber.resume[1] = (void *)entry, fiber.resume[2] = stack + STACK;
#ifdef __x86_64__
    fiber.resume[2] = stack + STACK - sizeof(void *);
#endif
}
__attribute__((noinline)) static void jump(Fiber &to) { __builtin_longjmp(to.resume, 1); }
__attribute__((noinline)) static void switch_to(Fiber &from, Fiber &to) {
    if (!__builtin_setjmp(from.resume)) jump(to);
}
#endif

static void meet(Meeting &meeting, const int &threads) {
    const int round = meeting.round;
    meeting.arrived++, progress++;
    while (meeting.round == round) {
        if (meeting.arrived == threads) meeting = {0, round + 1}, progress++;
        else switch_to(fibers[threadIdx.x], scheduler);
    }
}

// What every lane of this warp gave. Two buffers take turns, since a lane can be one meeting ahead.
template <class T> static const T *gather(const T &own) {
    static T given[2][1024];
    T *buffer = given[warps[threadIdx.x / 32].round % 2];
    buffer[threadIdx.x] = own;
    meet(warps[threadIdx.x / 32], 32);
    return buffer + threadIdx.x / 32 * 32;
}

template <class To, class From> static To cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
static float from_half(Half half) { return cast<_Float16>(half); }
static Half to_half(float number) { return cast<Half>((_Float16)number); }
}  // namespace on_cpu

template <class A, class B> DEVICE auto min(A a, B b) { return a < b ? +a : +b; }
template <class A, class B> DEVICE auto max(A a, B b) { return a < b ? +b : +a; }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE unsigned bits_of(float number) { return on_cpu::cast<unsigned>(number); }

#if BFLOAT16
DEVICE float low(Pair pair) { return on_cpu::cast<float>(pair << 16); }
DEVICE Half narrowed(float x) { return x != x ? 0x7fff : bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1) >> 16; }
#else
DEVICE float low(Pair pair) { return on_cpu::from_half(pair); }
DEVICE Half narrowed(float x) { return on_cpu::to_half(x); }
#endif
DEVICE Pair pack(float low, float high) { return narrowed(low) | (Pair)narrowed(high) << 16; }
DEVICE Pair dequantize(Pair value, Pair zero, Pair scale) {
    return pack((low(value) - low(zero)) * low(scale), (low(value >> 16) - low(zero >> 16)) * low(scale >> 16));
}
DEVICE unsigned mask_and_set(unsigned bits, unsigned mask, unsigned others) { return bits & mask | others; }
DEVICE unsigned pick_bytes(unsigned first, unsigned second, unsigned which) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++)
        picked |= (unsigned)(((unsigned long long)second << 32 | first) >> 8 * (which >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}
DEVICE float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float sine(float angle) { return REQUIRE(fabsf(angle) < 3.2f), sinf(angle); }
DEVICE float cosine(float angle) { return cosf(angle); }

__attribute__((noinline)) static void mma(float (&sums)[4], const Pair (&a)[4], Pair b0, Pair b1) {
    struct Operands {
        float a[2][4], b[4];
    } own;  // the four k of this lane
    for (int k = 0; k < 4; k++) {
        for (int row = 0; row < 2; row++) own.a[row][k] = low(a[k / 2 * 2 + row] >> k % 2 * 16);
        own.b[k] = low((k < 2 ? b0 : b1) >> k % 2 * 16);
    }
    const Operands *all = on_cpu::gather(own);
    const int quad = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        float by_k[4] = {};
        for (int lane = 0; lane < 4; lane++)
            for (int k = 0; k < 4; k++)
                by_k[k] += all[4 * quad + lane].a[i / 2][k] * all[4 * (2 * t + i % 2) + lane].b[k];
        sums[i] += by_k[0] + by_k[1] + (by_k[2] + by_k[3]);
    }
}
__attribute__((noinline)) static Pair transpose(Pair pair) {
    const Pair *all = on_cpu::gather(pair);
    const int quad = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto at = [&](int row) { return all[4 * row + quad / 2] >> quad % 2 * 16 & 0xffff; };
    return at(2 * t) | at(2 * t + 1) << 16;
}
template <class T> __attribute__((noinline)) static T from_lane_xor(T own, int mask) {
    return on_cpu::gather(own)[threadIdx.x % 32 ^ mask];
}
DEVICE void warp_barrier() { on_cpu::gather(0); }
DEVICE void block_barrier() { on_cpu::meet(on_cpu::block, on_cpu::running); }
DEVICE int count_up(int *counter) { return (*counter)++; }
DEVICE bool arrives_last(unsigned *counter, int blocks) { return (*counter = (*counter + 1) % blocks) == 0; }
DEVICE float read_from_other_block(const float *from) { return *from; }
DEVICE void prefetch(const void *from) { (void)*(const volatile char *)from; }
template <class T> DEVICE T *shared_memory() { return (T *)on_cpu::shared; }

__attribute__((noinline)) static void start_copy(Chunk *to, const Chunk *from, bool is_there = true) {
    on_cpu::Fiber &own = on_cpu::fibers[threadIdx.x];
    REQUIRE(own.copy_count < on_cpu::MOST_COPIES && ((size_t)to | (size_t)from) % 16 == 0);
    own.copies[own.copy_count++] = {to, is_there ? from : nullptr, own.batches};
    memset(to, 0xff, sizeof *to);
}
DEVICE void end_batch_of_copies() { on_cpu::fibers[threadIdx.x].batches++; }
template <int LATEST> __attribute__((noinline)) static void await_copies_but() {
    on_cpu::Fiber &own = on_cpu::fibers[threadIdx.x];
    int left = 0;
    for (int i = 0; i < own.copy_count; i++) {
        const on_cpu::Copy copy = own.copies[i];
        if (copy.batch < own.batches - LATEST) *copy.to = copy.from ? *copy.from : Chunk{};
        else own.copies[left++] = copy;
    }
    own.copy_count = left;
}
DEVICE void let_next_kernel_start() {}
DEVICE void await_inputs() { on_cpu::fibers[threadIdx.x].has_awaited = true; }

#include SOURCE

namespace on_cpu {
static Arguments arguments;

static void shuffle(int *order, int count, unsigned &seed) {
    for (int i = 0; i < count; i++) {
        const int other = rand_r(&seed) % (i + 1);
        order[i] = order[other], order[other] = i;
    }
}

static void run_fiber() {
    run(arguments);
    fibers[threadIdx.x].ended = true, running--, progress++;
    switch_to(fibers[threadIdx.x], scheduler);
}

// True if any thread awaited its inputs.
static bool run_block(char *stacks, unsigned &seed) {
    for (int i = 0; i < BLOCK_THREADS; i++) {
        Fiber &fiber = fibers[i];
        fiber.ended = fiber.has_awaited = false, fiber.batches = fiber.copy_count = 0;
        prepare(fiber, run_fiber, stacks + i * STACK);
    }
    for (running = BLOCK_THREADS; running;) {
        const int at_start = progress;
        int order[32] = {};
        shuffle(order, BLOCK_THREADS / 32, seed);
        for (int turn = 0; turn < BLOCK_THREADS / 32; turn++)
            for (int before = progress - 1, reversed = rand_r(&seed) % 2 * 31; before != progress;) {
                before = progress;
                for (int lane = 0; lane < 32; lane++)
                    if (threadIdx.x = 32 * order[turn] + (lane ^ reversed); !fibers[threadIdx.x].ended)
                        switch_to(scheduler, fibers[threadIdx.x]);
            }
        REQUIRE(progress != at_start && "some threads wait for others that never come");
    }
    bool has_awaited = false;
    for (int i = 0; i < BLOCK_THREADS; i++) has_awaited |= fibers[i].has_awaited;
    return has_awaited;
}
}  // namespace on_cpu

extern "C" const int argument_bytes = sizeof(Arguments);

extern "C" void launch(unsigned x, unsigned y, unsigned z, int threads, int shared_bytes, const Arguments *given,
                       char *stacks, unsigned seed) {
    using namespace on_cpu;
    REQUIRE(threads == BLOCK_THREADS);
    arguments = *given, gridDim = {x, y, z};
    int *order = (int *)calloc(x * y * z, sizeof(int));
    shuffle(order, x * y * z, seed);
    shared = malloc(shared_bytes);
    bool has_awaited = false;
    for (unsigned i = 0; i < x * y * z; i++) {
        blockIdx = {order[i] % x, order[i] / x % y, order[i] / x / y};
        memset(shared, 0xff, shared_bytes);
        has_awaited |= run_block(stacks, seed);
    }
    REQUIRE(has_awaited);
    free(shared), free(order);
}
