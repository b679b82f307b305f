// Which variants this processor runs.
#include "kernels.h"

#define OFFER(name, runs)                                             \
    DECLARE_VARIANT(name);                                            \
    static const Variant name = {#name, name##_pack, TASKS_OF(name)}; \
    if ((runs) && !index--) return &name

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    bool avx2, avx_vnni, avx512, avx512_vnni;
} Features;

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static Features features(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return (Features){0};
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the operating system keeps
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return (Features){0};
    Features has = {.avx2 = has_all(saved, 0x06) && has_all(b, bit_AVX2)};
    has.avx512 =
        has.avx2 && has_all(saved, 0xe6) && has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    has.avx512_vnni = has.avx512 && c >> 11 & 1;
    has.avx_vnni = has.avx2 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    return has;
}

#elif defined(__aarch64__)

typedef struct {
    bool dot_product, i8mm;
} Features;

#if defined(__linux__)
#include <sys/auxv.h>
enum { ASIMDDP_BIT = 20, I8MM_BIT = 13 };
static Features features(void) {
    return (Features){getauxval(AT_HWCAP) >> ASIMDDP_BIT & 1, getauxval(AT_HWCAP2) >> I8MM_BIT & 1};
}
#elif defined(_WIN32)
__declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);  // windows.h would clash with our names
enum { PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43 };
static Features features(void) {
    return (Features){.dot_product = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)};
}
#elif defined(__APPLE__)
static Features features(void) { return (Features){.dot_product = true}; }  // as every Mac has
#else
static Features features(void) { return (Features){0}; }
#endif

#endif

const Variant *variant_at(size_t index) {
#if defined(__x86_64__)
    Features has = features();
    OFFER(avx512_vnni, has.avx512_vnni);
    OFFER(avx_vnni, has.avx_vnni);
    OFFER(avx512, has.avx512);
    OFFER(avx2, has.avx2);
#elif defined(__aarch64__)
    Features has = features();
    OFFER(arm_i8mm, has.dot_product && has.i8mm);
    OFFER(arm_dot, has.dot_product);
#endif
    OFFER(scalar, true);
    return NULL;
}
