// All that differs between instruction sets. The rest is written in the vector extensions of GCC and Clang.
//
// LANES        floats or 32-bit integers in a vector
// TILE_VECTORS vectors of outputs, and
// TILE_ROWS    rows, whose sums a product keeps in registers
// SUMS         vectors that attention keeps in registers
// BYTE_ZERO    what is added to an 8-bit weight, where the dot product takes unsigned ones
// dot          adds to each lane its 4 weights times 4 inputs, for `planes` vectors of weights and consecutive inputs
// PLANES       how many `dot` is given at once
// dot_pair     as `dot` for two rows at once, where there is a matrix instruction. `untangle` then parts their sums
// fused        a * b + c, rounded once
// larger       of two floats. With a NaN it may give either
// swap         exchanges the lanes that are `stride` apart
#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(SCALAR)
enum { LANES = 1, TILE_VECTORS = 1, TILE_ROWS = 1, SUMS = 4, BYTE_ZERO = 64 };
#elif defined(__AVX512VNNI__)
enum { LANES = 16, TILE_VECTORS = 2, TILE_ROWS = 12, SUMS = 16, BYTE_ZERO = 64 };
#elif defined(__AVX512BW__)
enum { LANES = 16, TILE_VECTORS = 2, TILE_ROWS = 8, SUMS = 16, BYTE_ZERO = 64 };
#elif defined(__AVXVNNI__)
enum { LANES = 8, TILE_VECTORS = 2, TILE_ROWS = 6, SUMS = 8, BYTE_ZERO = 64 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_VECTORS = 1, TILE_ROWS = 8, SUMS = 8, BYTE_ZERO = 64 };
#elif defined(__ARM_FEATURE_DOTPROD)
enum { LANES = 4, TILE_VECTORS = 2, TILE_ROWS = 8, SUMS = 16, BYTE_ZERO = 0 };
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE Floats splat(float x) { return x - (Floats){0}; }

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

INLINE int32_t four_bytes(const void *from) {
    int32_t x;
    memcpy(&x, from, sizeof x);
    return x;
}

#if defined(SCALAR)

#define PLANES(bits) 1
INLINE Ints dot(Ints sums, const Bits *weights, const int8_t *x, int planes) {
    for (int i = 0; i < 4 * planes; i++) sums[0] += (int)(weights[i / 4][0] >> i % 4 * 8 & 255) * x[i];
    return sums;
}
INLINE void store_low_bytes(int8_t *to, Ints x) { *to = (int8_t)x[0]; }
INLINE Floats fused(Floats a, Floats b, Floats c) { return splat(fmaf(a[0], b[0], c[0])); }
INLINE Floats larger(Floats a, Floats b) { return a[0] > b[0] ? a : b; }
INLINE Floats swap(Floats x, int stride) { return (void)stride, x; }
INLINE Floats load_halves(const Half *from) {
    int exponent = *from >> 10 & 31, fraction = *from & 1023;
    float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return splat(*from >> 15 ? -size : size);
}
INLINE void store_halves(Half *to, Floats x) {
    float size = fabsf(x[0]);
    if (size < 65520) {
        int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
        *to = (exponent + 14) * 1024 + (int)rintf(ldexpf(size, 10 - exponent));
    } else {
        *to = isnan(size) ? 0x7e00 : 0x7c00;
    }
    *to |= signbit(x[0]) ? 0x8000 : 0;
}

#elif defined(__x86_64__)

#include <immintrin.h>
#ifdef __AVX512BW__
#define X86(name) _mm512_##name
typedef __m512i Raw;
typedef __m256i RawHalves;
#else
#define X86(name) _mm256_##name
typedef __m256i Raw;
typedef __m128i RawHalves;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define PLANES(bits) 1
INLINE Ints dot(Ints sums, const Bits *weights, const int8_t *x, int planes) {
    (void)planes;
#ifdef __AVX512VNNI__
    return (Ints)_mm512_dpbusd_epi32((Raw)sums, (Raw)*weights, X86(set1_epi32)(four_bytes(x)));
#else
    return (Ints)_mm256_dpbusd_avx_epi32((Raw)sums, (Raw)*weights, X86(set1_epi32)(four_bytes(x)));
#endif
}
#else
#define PLANES(bits) ((bits) == 4 ? 4 : (bits) == 6 ? 2 : 1)  // whose products fit in 16 bits together
INLINE Ints dot(Ints sums, const Bits *weights, const int8_t *x, int planes) {
    Raw pairs = {0};
    UNROLL for (int i = 0; i < planes; i++) {
        pairs = X86(add_epi16)(pairs, X86(maddubs_epi16)((Raw)weights[i], X86(set1_epi32)(four_bytes(x + 4 * i))));
    }
    return sums + (Ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
}
#endif

INLINE void store_low_bytes(int8_t *to, Ints x) {
#ifdef __AVX512BW__
    __m128i bytes = _mm512_cvtepi32_epi8((Raw)x);
#else
    Raw gathered = _mm256_shuffle_epi8((Raw)x, _mm256_set1_epi32(0x0c080400));
    __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1));
#endif
    memcpy(to, &bytes, LANES);
}
INLINE Floats fused(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats swap(Floats x, int stride) {
    Ints from = lane_numbers() ^ stride;
#ifdef __AVX512BW__
    return _mm512_permutexvar_ps((Raw)from, x);
#else
    return _mm256_permutevar8x32_ps(x, (Raw)from);
#endif
}
INLINE Floats load_halves(const Half *from) {
    RawHalves halves;
    memcpy(&halves, from, sizeof halves);
    return X86(cvtph_ps)(halves);
}
INLINE void store_halves(Half *to, Floats x) {
    RawHalves halves = X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &halves, sizeof halves);
}

#else

#include <arm_neon.h>
#define PLANES(bits) 4
INLINE Ints dot(Ints sums, const Bits *weights, const int8_t *x, int planes) {
    (void)planes;
    int8x16_t inputs = vld1q_s8(x);
    int32x4_t total = vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)weights[0], inputs, 0);
    total = vdotq_laneq_s32(total, (int8x16_t)weights[1], inputs, 1);
    total = vdotq_laneq_s32(total, (int8x16_t)weights[2], inputs, 2);
    return (Ints)vdotq_laneq_s32(total, (int8x16_t)weights[3], inputs, 3);
}
#ifdef __ARM_FEATURE_MATMUL_INT8
#define PAIRED_ROWS(rows) ((rows) < 4 ? 0 : (rows) / 2 * 2)  // fewer would not repay rearranging the weights
// `smmla` multiplies 2 rows by 2 outputs over 8 inputs. So `low` gets both rows' outputs 0 and 1, and `high` 2 and 3.
INLINE void dot_pair(Ints *low, Ints *high, const Bits *weights, const int8_t *x) {
    int64x2_t first = (int64x2_t)vld1q_s8(x), second = (int64x2_t)vld1q_s8(x + GROUP);
    UNROLL for (int half = 0; half < 2; half++) {
        int8x16_t inputs = (int8x16_t)(half ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
        uint32x4_t even = (uint32x4_t)weights[2 * half], odd = (uint32x4_t)weights[2 * half + 1];
        *low = (Ints)vmmlaq_s32((int32x4_t)*low, inputs, (int8x16_t)vzip1q_u32(even, odd));
        *high = (Ints)vmmlaq_s32((int32x4_t)*high, inputs, (int8x16_t)vzip2q_u32(even, odd));
    }
}
INLINE void untangle(Ints *low, Ints *high) {
    int64x2_t a = (int64x2_t)*low, b = (int64x2_t)*high;
    *low = (Ints)vzip1q_s64(a, b);
    *high = (Ints)vzip2q_s64(a, b);
}
#endif
INLINE void store_low_bytes(int8_t *to, Ints x) {
    int8x8_t bytes = vqtbl1_s8((int8x16_t)x, vcreate_u8(0x0c080400));
    memcpy(to, &bytes, LANES);
}
INLINE Floats fused(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats larger(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats swap(Floats x, int stride) {
    return (Floats)(stride == 1 ? vrev64q_f32((float32x4_t)x) : vextq_f32((float32x4_t)x, (float32x4_t)x, 2));
}
INLINE Floats load_halves(const Half *from) { return (Floats)vcvt_f32_f16((float16x4_t)vld1_u16(from)); }
INLINE void store_halves(Half *to, Floats x) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32((float32x4_t)x)); }

#endif

#ifndef PAIRED_ROWS
#define PAIRED_ROWS(rows) 0
#define dot_pair(low, high, weights, x) ((void)0)
#define untangle(low, high) ((void)0)
#endif

// Adding it rounds a float to an integer, which is then in the low bits.
#define ROUNDER 0x1.8p23f

INLINE Floats choose(Ints where, Floats then, Floats otherwise) {
    return (Floats)((where & (Ints)then) | (~where & (Ints)otherwise));
}

INLINE Floats largest_in_every_lane(Floats x) {
    UNROLL for (int stride = 1; stride < LANES; stride *= 2)
        x = larger(x, swap(x, stride));
    return x;
}

// Fewer than a vector's floats are padded with zeros.
INLINE Floats load_some(const float *from, size_t count) {
    if (count >= LANES) return load(from);
    float padded[LANES] = {0};
    memcpy(padded, from, count * sizeof(float));
    return load(padded);
}

// To within 3e-7 of itself, from -60 to 60. Below that it is exactly 0, and above it stops growing. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < splat(-60);
    x = choose(vanishes | (x > splat(60)), splat(60), x);
    Floats rounded = fused(x, splat(1.44269504f), splat(ROUNDER));
    Floats twos = rounded - ROUNDER;
    x = fused(twos, splat(-0.693145752f), x);  // log 2, in two parts
    x = fused(twos, splat(-1.42860677e-6f), x);
    const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 720.f);
    UNROLL for (int i = 0; i < 6; i++)
        series = fused(series, x, splat(taylor[i]));
    return choose(vanishes, splat(0), series * (Floats)(((Bits)rounded + 127) << 23));
}

// `address` need not be valid.
INLINE void prefetch(uintptr_t address, int bytes) {
    UNROLL for (int i = 0; i < bytes; i += 64)
        __builtin_prefetch((const void *)(address + i));
}
