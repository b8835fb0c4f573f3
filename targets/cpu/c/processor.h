/* Whether the processor has the instructions that this library was compiled for. A C program has no loader to ask. */
#pragma once

#if __AVX2__
/* For the functions that run before that is known. */
#define BASELINE __attribute__((target("no-avx"), noinline))

enum { FMA = 1 << 12, OSXSAVE = 1 << 27 };                                          /* in ecx of leaf 1 */
enum { AVX2 = 1 << 5, AVX512 = 1 << 16 | 1 << 17 | 1 << 30 | 1u << 31 };            /* in ebx of leaf 7: F, DQ, BW, VL */
enum { VNNI = 1 << 11 };                                                            /* in ecx of leaf 7 */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };                                        /* what the system saves */

#define CPUID(leaf) __asm__ volatile("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(0))
#define HAS(found, wanted) (((found) & (wanted)) == (wanted))

static BASELINE int processor_fits(void) {
  u32 a, b, c, d, saved;
  CPUID(0);
  if (a < 7) return 0;
  CPUID(1);
  if (!HAS(c, FMA | OSXSAVE)) return 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  CPUID(7);
  int fits = HAS(b, AVX2) && HAS(saved, YMM_STATE);
#if __AVX512F__
  fits &= HAS(b, AVX512);
#if !ENABLES_AVX512_LAZILY
  fits &= HAS(saved, ZMM_STATE);
#endif
#endif
#if __AVX512VNNI__
  fits &= HAS(c, VNNI);
#endif
  return fits;
}
#else
#define BASELINE
#if __ARM_FEATURE_DOTPROD
#define processor_fits() HAS_NEON_DOT
#else
#define processor_fits() 1
#endif
#endif

/* In a virtual machine the question takes some microseconds, so the answer is kept. */
static BASELINE int refuses_processor(char *error) {
  static _Atomic int fits;
  if (fits || (fits = processor_fits())) return 0;
  static const char message[] = "this library is for " ISA_NAME ", which this processor lacks. Compile and export the model with another --cpu.";
  for (size_t i = 0; error && i < sizeof message; i++) error[i] = message[i];
  return 1;
}
