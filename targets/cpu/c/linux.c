/* The host for Linux. */
#include "program.c"

#define STEADY_CLOCK 1 /* CLOCK_MONOTONIC */
#include "posix.h"

int madvise(void *memory, size_t size, int advice);
unsigned long getauxval(unsigned long type);

#define prefer_huge_pages(memory, size) madvise(memory, size, 14 /* MADV_HUGEPAGE */)
#define HAS_NEON_DOT (getauxval(16 /* AT_HWCAP */) >> 20 & 1)

#include "interface.h"
