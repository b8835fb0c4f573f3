/* Transposes and sums a square of vectors. Lane by lane in C, clang would move one float at a time. */
#pragma once
#include "vector.h"

#define ZIP_2(i) i, LANES + i
#define ZIP_4(i) ZIP_2(i), ZIP_2(i + 1)
#define ZIP_8(i) ZIP_4(i), ZIP_4(i + 2)
#define ZIP_16(i) ZIP_8(i), ZIP_8(i + 4)
#define ZIP_OF(lanes, i) ZIP_##lanes(i)
#define ZIP(a, b, lanes, first) __builtin_shufflevector(a, b, ZIP_OF(lanes, first))

/* By interleaving the first half of the vectors with the second, once for each bit of a lane's number. */
INLINE void transpose(f32v square[LANES]) {
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
    f32v next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = ZIP(square[i], square[i + LANES / 2], LANES, 0);
      next[2 * i + 1] = ZIP(square[i], square[i + LANES / 2], LANES, LANES / 2);
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}

/* A cache line of floats, as `BLOCK_ROWS` in emit/function.py. */
#define BLOCK_ROWS 16

/* Lane i of vector n gets lines[i][n]. */
static __attribute__((noinline)) void load_transposed(f32v to[BLOCK_ROWS], int count, const f32 *const lines[], int lanes) {
  for (int first = 0; first < count; first += LANES) {
    f32v square[LANES];
    if (lanes == LANES && count - first >= LANES) UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_f32(lines[i] + first, LANES);
    else for (int i = 0; i < LANES; i++) square[i] = load_f32(lines[min(i, lanes - 1)] + first, min(count - first, LANES));
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) to[first + i] = square[i];
  }
}

/* Lane i gets the sum of vector i. It overwrites the square. */
INLINE f32v sums_of_lanes(f32v square[LANES]) {
  UNROLLED for (int half = LANES / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; i++)
      square[i] = ZIP(square[i], square[i + half], LANES, 0) + ZIP(square[i], square[i + half], LANES, LANES / 2);
  return square[0];
}
