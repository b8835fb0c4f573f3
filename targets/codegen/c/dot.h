/* Adds, in each lane, the products of four unsigned bytes `x` and four signed bytes `w`.
 *
 * `dot_any` is exact for all bytes. `dot` is exact if each even weight and the next sum to at most 128 in size, which
 * the compiler checks on the packed weights before it chooses it. */
#pragma once
#include "vector.h"

typedef char int8v __attribute__((vector_size(4 * LANES)));
typedef i16 int16v __attribute__((vector_size(4 * LANES)));
typedef u16 uint16v __attribute__((vector_size(4 * LANES)));
/* The int8 that widens to a vector of int16. */
typedef i8 narrow_weights __attribute__((vector_size(2 * LANES), aligned(1)));
typedef u8 narrow_activations __attribute__((vector_size(2 * LANES), aligned(1)));

/* `dot_int16` does the same for two signed 16-bit numbers on each side, where one instruction can. */

#if DOT_BY_VNNI

INLINE i32v dot_int16(i32v sum, i32v x, i32v w) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
}

INLINE i32v dot_any(i32v sum, i32v x, i32v w) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
}
#define dot dot_any

#elif DOT_BY_PAIRS

#if LANES == 16
#define INSTRUCTION(name) __builtin_ia32_##name##512
#else
#define INSTRUCTION(name) __builtin_ia32_##name##256
#endif

INLINE i32v dot_int16(i32v sum, i32v x, i32v w) { return sum + AS(i32v, INSTRUCTION(pmaddwd)(AS(int16v, x), AS(int16v, w))); }

/* The same for a row of a tile. With every register taken, clang's own order of the steps spills the sums. */
#if LANES == 8
#define DOT_OF_TWO_VECTORS 1
INLINE void dot_int16_twice(f32v sums[2], const f32 *x, const f32v w[2]) {
  f32v first, second;
  __asm__ volatile("vpbroadcastd %4, %3; vpmaddwd %5, %3, %2; vpmaddwd %6, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
                   : "+v"(sums[0]), "+v"(sums[1]), "=&v"(first), "=&v"(second)
                   : "m"(*x), "v"(w[0]), "v"(w[1]));
}
#endif

/* pmaddubsw adds two products in 16 bits, and saturates. */
INLINE int16v dot_pairs(i32v x, i32v w) { return INSTRUCTION(pmaddubsw)(AS(int8v, x), AS(int8v, w)); }
INLINE i32v dot(i32v sum, i32v x, i32v w) { return dot_int16(sum, AS(i32v, dot_pairs(x, w)), 0x10001); }

/* Two words at once, in three multiplications for four. It is exact if, of the four weights in each half of them, the
 * positive ones and the negative ones each sum to at most 128 in size. */
#define DOT_OF_TWO_WORDS 1
INLINE i32v dot_two(i32v sum, const i32v x[2], i32v first, i32v second) {
  return dot_int16(sum, AS(i32v, dot_pairs(x[0], first) + dot_pairs(x[1], second)), 0x10001);
}

/* One product alone always fits. */
INLINE i32v dot_any(i32v sum, i32v x, i32v w) { return dot(dot(sum, x & 0x00ff00ff, w), x & ~0x00ff00ff, w); }

#elif DOT_BY_SIGNED

/* sdot takes signed bytes on both sides, so this gives the products of x - 128. The microkernel takes the rest out. */
#define DOT_OF_ZEROS_COUNTS 1
INLINE i32v dot_any(i32v sum, i32v x, i32v w) {
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x ^ (i32)0x80808080), "w"(w));
  return sum;
}
#define dot dot_any
#define dot_int16(sum, x, w) (__builtin_trap(), sum)

#elif DOT_BY_INT16

/* i32x4.dot_i16x8_s takes two 16-bit numbers in each lane, so `x` has been widened, and weights are as they are loaded.
 * Splitting the bytes in the loop needs more registers than V8 has. */
INLINE i32v dot_any(i32v sum, i32v x, i32v w) {
  return sum + AS(i32v, __builtin_wasm_dot_s_i32x4_i16x8(AS(int16v, x), AS(int16v, w)));
}
#define dot dot_any
#define dot_int16 dot_any

#elif DOT_BY_SHIFTS

INLINE i32v add_pairs(i32v sum, int16v halves) { return sum + (AS(i32v, halves) << 16 >> 16) + (AS(i32v, halves) >> 16); }

INLINE i32v dot_any(i32v sum, i32v x, i32v w) {
  const int16v even = AS(int16v, x & 0x00ff00ff) * (AS(int16v, w) << 8 >> 8);
  const int16v odd = AS(int16v, AS(uint16v, x) >> 8) * (AS(int16v, w) >> 8);
  return add_pairs(add_pairs(sum, even), odd);
}
#define dot dot_any

/* This is slower than float32. It lets a stand-in give the answers of a machine that has the instruction. */
INLINE i32v dot_int16(i32v sum, i32v x, i32v w) { return sum + (x << 16 >> 16) * (w << 16 >> 16) + (x >> 16) * (w >> 16); }

#endif
