/* Depthwise convolution of a strip of pixels, whose sums stay in registers while each input is read once for a line of
 * the kernel. A group of a few channels does that for each of them. int8 is multiplied as floats, which is exact for a
 * sum of up to 256 terms. */
#pragma once
#include "patches.h"

#define LONGEST_STRIP 8
#define WIDEST_WINDOW 7

typedef struct {
  int is_int8, lines, window, step, dilation, across;
  int group; /* its channels, and as many features. It divides LANES, or is a multiple of it */
} strip_form;

static i64 depthwise_scratch(i64 taps) { return taps * sizeof(word *); }

/* For each of the features from `c` on, that channel of its own group. */
INLINE f32v load_member(const strip_form form, const word *pixel, i64 c, const int member) {
  if (!form.is_int8 && form.group >= LANES) return pixel[c - c % form.group + member];
  const f32v x = form.is_int8 ? CONVERT(CONVERT(load_u8((const u8 *)pixel + c, LANES), i32v), f32v) : load_f32(pixel + c, LANES);
  f32v members;
  UNROLLED for (int lane = 0; lane < LANES; lane++) members[lane] = x[lane - lane % form.group + member];
  return members;
}

INLINE void add_member(const strip_form form, const word *const *pixels, const f32 *weights, i64 c, const int member, f32v *sums) {
  f32v w[WIDEST_WINDOW];
  UNROLLED for (int k = 0; k < form.window; k++) w[k] = load_f32(weights + (member * form.window + k) * LANES, LANES);
  UNROLLED for (int i = 0; i <= (form.across - 1) * form.step + (form.window - 1) * form.dilation; i++) {
    const f32v x = load_member(form, pixels[i], c, member);
    UNROLLED for (int k = 0; k < form.window; k++) {
      const int start = i - k * form.dilation;
      if (start >= 0 && start % form.step == 0 && start / form.step < form.across) sums[start / form.step] += x * w[k];
    }
  }
}

INLINE void depthwise_vector(const strip_form form, const word *const *pixels, const f32 *weights, i64 c, f32 *values) {
  const int span = (form.across - 1) * form.step + (form.window - 1) * form.dilation + 1;
  f32v sums[LONGEST_STRIP] = {0};
  for (int line = 0; line < form.lines; line++, pixels += span, weights += form.group * form.window * LANES) {
    if (!form.is_int8 && form.group >= LANES)
      for (int member = 0; member < form.group; member++) add_member(form, pixels, weights, c, member, sums);
    else
      UNROLLED for (int member = 0; member < form.group; member++) {
        if (member) __asm__ volatile("" ::: "memory"); /* or clang would keep the strip's inputs, and spill the sums */
        add_member(form, pixels, weights, c, member, sums);
      }
  }
  UNROLLED for (int i = 0; i < form.across; i++)
    store_f32(values + i * LANES, form.is_int8 ? AS(f32v, CONVERT(sums[i], i32v)) : sums[i], LANES);
}

/* One line. The last vector of a pixel overlaps the one before. */
INLINE void depthwise_macrotile(const strip_form form, tile_function settle, const patches *p, i64 first, i64 count, void *scratch) {
  const word **pixels = scratch, *weights = p->weights(p->job, 0);
  const i64 across = form.across, channels = p->channels, width = p->width, line = p->job->first_pixel / width + first / p->macrotile;
  for (i64 strip = 0; strip < count; strip++) {
    const i64 left = width - strip * across, pixel = line * width + strip * across;
    p->locate(p->job, 0, line * p->macrotile + strip, 1, pixels);
    for (i64 c = 0; c < channels; c += LANES) {
      f32 values[LONGEST_STRIP * LANES], spilled[LONGEST_STRIP * LANES];
      const i64 at = min(c, channels - LANES);
      depthwise_vector(form, pixels, weights + c * form.lines * form.group * form.window, at, values);
      if (left >= across) {
        settle(p->job, (tile){values, LANES, 0, pixel, across, at, LANES});
        continue;
      }
      UNROLLED for (int i = 0; i < across; i++) store_f32(spilled + i * LANES, load_f32(values + i * LANES, LANES), LANES);
      p->finish(p->job, (tile){spilled, LANES, 0, pixel, left, at, LANES});
    }
  }
}

static __attribute__((noinline)) void run_depthwise(patches p) {
  p.macrotile = ceil_div(p.width, p.across), p.groups = 1, p.count = (p.job->pixels ?: p.pixels) / p.width * p.macrotile;
  if (p.count) parallel_for(p.job, patch_tasks, &p, p.count / p.macrotile, p.count * p.taps * 4 * p.channels / LANES);
}
