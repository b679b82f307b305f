// bcryptprimitives.dll for Wine 8, which lacks it. Rust's standard library, and so `tokenizers`, takes random bytes from it.
#include <stddef.h>

__declspec(dllimport) unsigned char SystemFunction036(void *bytes, unsigned long count);  // RtlGenRandom

__declspec(dllexport) int ProcessPrng(void *bytes, size_t count) { return SystemFunction036(bytes, count); }
