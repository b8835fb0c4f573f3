/* A forward FFT of mixed radix, in Stockham's order, which needs no bit reversal. Each lane has a row of its own. */
#pragma once
#include "job.h"

typedef struct {
  f32v re, im;
} complex;

static i64 fft_scratch(i64 count) { return 2 * count * sizeof(complex); }

INLINE complex turned(complex x, const f32 *root) {
  return (complex){x.re * root[0] - x.im * root[1], x.re * root[1] + x.im * root[0]};
}

/* Splits `stride` interleaved transforms into `radix` times as many. `roots` are the `count` roots of unity. */
INLINE void fft_stage(const int radix, complex *to, const complex *from, const f32 *roots, i64 count, i64 stride) {
  const i64 part = count / radix;
  for (i64 first = 0; first < part; first += stride)
    for (i64 at = 0; at < stride; at++) {
      complex x[radix];
      UNROLLED for (int j = 0; j < radix; j++) x[j] = from[first + at + j * part];
      UNROLLED for (int k = 0; k < radix; k++) {
        complex sum = x[0];
        UNROLLED for (int j = 1; j < radix; j++) {
          /* Quarter turns need no multiplies. */
          const int step = j * k % radix, quarters = 4 * step % radix ? -1 : 4 * step / radix;
          const complex y = quarters == 0   ? x[j]
                            : quarters == 1 ? (complex){x[j].im, -x[j].re}
                            : quarters == 2 ? (complex){-x[j].re, -x[j].im}
                            : quarters == 3 ? (complex){-x[j].im, x[j].re}
                                            : turned(x[j], roots + 2 * step * part);
          sum.re += y.re, sum.im += y.im;
        }
        to[first * radix + k * stride + at] = k ? turned(sum, roots + 2 * k * first) : sum;
      }
    }
}

/* The result is in one of the two halves of `room`, the first of which holds the input. */
static const complex *fft_stages(complex *room, const f32 *roots, i64 count) {
  complex *from = room, *to = room + count;
  for (i64 stride = 1; stride < count;) {
    const i64 left = count / stride;
#define STAGE(radix) if (left % radix == 0) fft_stage(radix, to, from, roots, count, stride), stride *= radix
    STAGE(4); else STAGE(2); else STAGE(3); else STAGE(5); else STAGE(7);
#undef STAGE
    complex *const written = to;
    to = from, from = written;
  }
  return from;
}

/* x is [rows, given, parts], and y is [rows, bins, 2]. A real row of even length goes as half as many complex numbers. */
static void fft(const job *job, i64 task, f32 *y, const f32 *x, const f32 *roots, const f32 *inner_roots, i64 rows,
                i64 given, i64 parts, i64 count, i64 inner, i64 bins, complex *room) {
  const i64 first = task * LANES, lanes = min(LANES, rows - first), length = min(given, count) * parts;
  const i64 step = inner == count && parts == 1 ? 2 : 1;
  f32v *const values = (f32v *)room;
  for (i64 i = 0; i < 2 * inner; i++) values[i] = 0;
  for (i64 lane = 0; lane < lanes; lane++)
    for (i64 i = 0; i < length; i++) ((f32 *)(values + i * step))[lane] = x[(first + lane) * given * parts + i];
  const complex *const z = fft_stages(room, inner_roots, inner);
  for (i64 k = 0; k < bins; k++) {
    const i64 at = k < inner ? k : k - inner;
    complex bin = z[at];
    if (inner < count) {
      const complex mirror = z[at ? inner - at : 0], odd = turned((complex){bin.im + mirror.im, mirror.re - bin.re}, roots + 2 * k);
      bin = (complex){(bin.re + mirror.re + odd.re) * 0.5f, (bin.im - mirror.im + odd.im) * 0.5f};
    }
    for (i64 lane = 0; lane < lanes; lane++) {
      f32 *const to = y + ((first + lane) * bins + k) * 2;
      to[0] = bin.re[lane], to[1] = bin.im[lane];
    }
  }
}
