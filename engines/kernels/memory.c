// Memory for packed weights. On huge pages they are read about a sixth faster, so small matrices share some.
#define _DEFAULT_SOURCE

#include <stdatomic.h>
#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "operators.h"

enum { HUGE_PAGE = 2 << 20, MOST_SHARED = 2 * HUGE_PAGE, SHARED_REGION = 16 * HUGE_PAGE };

struct Region {
    size_t users;
    uint8_t *next, *end;
};

static Region *shared;
static atomic_flag busy = ATOMIC_FLAG_INIT;

#ifdef __linux__
// For the whole pages among these bytes. It is only a hint, so it may fail.
static void advise(void *address, size_t bytes, int advice) {
    size_t page = sysconf(_SC_PAGESIZE), before = -(uintptr_t)address % page;
    if (bytes >= before + page) madvise(aligned(address, page), (bytes - before) / page * page, advice);
}
#else
#define advise(address, bytes, advice) ((void)(address), (void)(bytes))
#endif

static Region *new_region(size_t bytes) {
    Region *region = malloc(sizeof(Region) + HUGE_PAGE + bytes);
    if (!region) return NULL;
    uint8_t *start = aligned(region + 1, HUGE_PAGE);
    *region = (Region){.next = start, .end = start + bytes};
    advise(start, bytes, MADV_HUGEPAGE);
    return region;
}

uint8_t *reserve(size_t bytes, Region **owner) {
    bytes = ceil_div(bytes, CACHE_LINE) * CACHE_LINE;
    while (atomic_flag_test_and_set(&busy)) continue;
    Region *region = shared;
    if (bytes > MOST_SHARED) {
        region = new_region(bytes);
    } else if (!region || bytes > (size_t)(region->end - region->next)) {
        region = shared = new_region(SHARED_REGION);
    }
    uint8_t *start = region ? region->next : NULL;
    if (region) {
        region->next += bytes;
        region->users++;
    }
    atomic_flag_clear(&busy);
    *owner = region;
    return start;
}

void release(Region *owner) {
    while (atomic_flag_test_and_set(&busy)) continue;
    bool unused = owner && !--owner->users;
    if (unused && owner == shared) shared = NULL;
    atomic_flag_clear(&busy);
    if (unused) free(owner);
}

void discard(void *address, size_t bytes) { advise(address, bytes, MADV_DONTNEED); }
