/* The host for macOS. */
#include "program.c"

#define STEADY_CLOCK 8 /* CLOCK_UPTIME_RAW: CLOCK_MONOTONIC ticks only each microsecond */
#include "posix.h"

/* On x86-64 clang clears memory through this name, which no header of Apple's promises. */
void *memset(void *memory, int value, size_t size);
__attribute__((used)) void __bzero(void *memory, size_t size) { memset(memory, 0, size); }

#define prefer_huge_pages(memory, size) (void)0
#define HAS_NEON_DOT 1
/* The kernel turns a thread's AVX-512 registers on at their first use, and until then says that they are off. */
#define ENABLES_AVX512_LAZILY 1

#include "interface.h"
