// All that the kernels ask of the hardware, from sm 80 on. It includes nothing, so NVRTC needs no CUDA headers.
// tests/support/hardware_on_cpu.h has the same names for a C++ compiler.
#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void run
#define SHARED __shared__

typedef unsigned short Half;  // a number of the working type: float16, or bfloat16 if BFLOAT16 is set
typedef unsigned Pair;        // two of them
struct __align__(16) Chunk {
    Pair at[4];
};

#if BFLOAT16
#define WORKING_TYPE "bf16"
DEVICE float low(Pair pair) { return __uint_as_float(pair << 16); }
#else
#define WORKING_TYPE "f16"
DEVICE float low(Pair pair) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"((Half)pair));
    return number;
}
#endif

DEVICE Pair pack(float low, float high) {
    Pair pair;
    asm("cvt.rn." WORKING_TYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// (value - zero) * scale, in float16.
DEVICE Pair dequantize(Pair value, Pair zero, Pair scale) {
    asm("sub.rn.f16x2 %0, %0, %1; mul.rn.f16x2 %0, %0, %2;" : "+&r"(value) : "r"(zero), "r"(scale));
    return value;
}

// (bits & mask) | others, in one instruction.
DEVICE unsigned mask_and_set(unsigned bits, unsigned mask, unsigned others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
}

// Each digit of `which` picks one of the eight bytes.
DEVICE unsigned pick_bytes(unsigned first, unsigned second, unsigned which) {
    return __byte_perm(first, second, which);
}
DEVICE unsigned bits_of(float number) { return __float_as_uint(number); }
DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float sine(float angle) { return __sinf(angle); }  // for angles from -pi to pi
DEVICE float cosine(float angle) { return __cosf(angle); }

// sums[16 x 8] += a[16 x 16] b[16 x 8], in the fragments of PTX's mma. A result depends on its row and column alone.
DEVICE void mma(float (&sums)[4], const Pair (&a)[4], Pair b0, Pair b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." WORKING_TYPE "." WORKING_TYPE
        ".f32"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Of the 8 x 8 matrix in which each four lanes hold a row.
DEVICE Pair transpose(Pair pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

template <class T> DEVICE T from_lane_xor(T own, int mask) { return __shfl_xor_sync(~0u, own, mask); }
DEVICE void warp_barrier() { __syncwarp(); }
DEVICE void block_barrier() { __syncthreads(); }
DEVICE int count_up(int *counter) { return atomicAdd(counter, 1); }  // returns the count before

// Counts a block in, with its writes. True for the last of `blocks`, which leaves the counter at zero.
DEVICE bool arrives_last(unsigned *counter, int blocks) {
    __threadfence();
    const bool is_last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
    return is_last;
}
DEVICE float read_from_other_block(const float *from) { return __ldcg(from); }
DEVICE void prefetch(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// The shared memory that the launch asked for.
template <class T> DEVICE T *shared_memory() {
    extern __shared__ Chunk chunks[];
    return (T *)chunks;
}

// Starts a copy to shared memory. It writes zeros unless `is_there`.
DEVICE void start_copy(Chunk *to, const Chunk *from, bool is_there = true) {
    const unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(16 * is_there)
                 : "memory");
}
DEVICE void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST> DEVICE void await_copies_but() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// From sm 90 on, a kernel starts while earlier ones run. Until `await_inputs` it may read only what none of them
// writes, such as weights, and must write no global memory. At least one of its blocks must get that far.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
