/* The most that one core does: in multiply-adds on registers, and in reading memory. */
#include "program.c"

#include "dot.h"
#include "library.h"

/* Enough independent sums to fill the pipelines, and few enough to stay in registers. */
#define SUMS 12
#if __x86_64__
#define IN_REGISTER "+v"
#elif __aarch64__
#define IN_REGISTER "+w"
#else
#define IN_REGISTER "+r"
#endif

/* Each returns how many operations it has done. `out` has room for two vectors, and keeps the work alive. */
EXPORTED i64 multiply_fp32(i64 rounds, f32 *out) {
  f32v sums[SUMS];
  const f32v x = load_f32(out, LANES);
  UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = i;
  for (i64 round = 0; round < rounds; round++)
    UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * x + x;
  UNROLLED for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
  store_f32(out, sums[0], LANES);
  return rounds * SUMS * LANES * 2;
}

INLINE i64 multiply_integers(const int in_word, i64 rounds, i32 *out) {
  i32v sums[SUMS], x = load_i32(out, LANES), w = load_i32(out + LANES, LANES);
  UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = i;
  for (i64 round = 0; round < rounds; round++)
    UNROLLED for (int i = 0; i < SUMS; i++) {
      __asm__ volatile("" : IN_REGISTER(x), IN_REGISTER(w)); /* or clang would multiply them once */
#if DOT_OF_TWO_WORDS
      if (in_word == 4) sums[i] = dot_two(sums[i], (i32v[]){x, w}, w, x);
      else
#endif
        sums[i] = in_word == 4 ? dot(dot(sums[i], x, w), w, x) : dot_int16(dot_int16(sums[i], x, w), w, w);
    }
  UNROLLED for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
  store_i32(out, sums[0], LANES);
  return rounds * SUMS * LANES * 4 * in_word;
}

EXPORTED i64 multiply_int8(i64 rounds, i32 *out) { return multiply_integers(4, rounds, out); }
EXPORTED i64 multiply_int16(i64 rounds, i32 *out) { return multiply_integers(2, rounds, out); }

/* It returns the bytes read. Four streams keep more requests in flight than one. */
EXPORTED i64 read_memory(i64 rounds, i32 *data, i64 bytes) {
  const i64 part = bytes / sizeof(i32v) / 4 * LANES;
  i32v sums[4] = {0};
  for (i64 round = 0; round < rounds; round++) {
    for (i64 at = 0; at < part; at += LANES)
      UNROLLED for (int i = 0; i < 4; i++) sums[i] += load_i32(data + i * part + at, LANES);
    store_i32(data, sums[0] + sums[1] + sums[2] + sums[3], LANES);
  }
  return rounds * part * 4 * sizeof(i32);
}
