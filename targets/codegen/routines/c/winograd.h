/* Convolutions of 3 x 3 in the Winograd domain, where m x m pixels take (m + 2)**2 multiplications in place of 9 m**2.
 *
 * The points are 0, +-NEAR, +-FAR and infinity for m = 4, and 0, +-1 and infinity for m = 2. The weights are
 * transformed when they are packed: see winograd.py. int8 has the transforms of winograd_int8.h, and then
 * a word is two channels. SCALED_INT16 transforms floats, and rounds each row of the domain by its own norm. */
#pragma once
#include "int16.h"
#include "microkernel.h"
#include "patches.h"
#include "winograd_int8.h"

#define NEAR 0.625f
#define FAR 1.5f
#define MOST_RECTANGLES 36
/* A vector more keeps the rectangles out of each other's cache sets. */
#define SPACED(floats) ((floats) + LANES)

/* One line of the domain's filters on int8, or one patch before it is rounded. */
INLINE i64 staged_floats(const format kind, i64 taps, i64 channels) {
  return kind == INT16 ? 6 * SPACED(channels * TILE_COLUMNS) : kind == SCALED_INT16 ? taps * round_up(channels, LANES) : 0;
}

static i64 winograd_scratch(i64 taps, i64 channels, i64 kind) {
  const i64 each = SPACED(taps * round_up(channels, LANES)) + SPACED(taps * TILE_COLUMNS);
  return (MOST_RECTANGLES * each + staged_floats(kind, taps, channels)) * sizeof(f32);
}

/* Both work in place along one axis. */
INLINE void into_domain(const int is_int8, const int m, f32v *d, const int step) {
  if (is_int8) return into_integer_domain((int16v *)d, step);
  const f32v d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
  if (m == 2) {
    d[0] = d2 - d0, d[step] = d2 + d1, d[2 * step] = d2 - d1, d[3 * step] = d3 - d1;
    return;
  }
  const f32 near = NEAR * NEAR, far = FAR * FAR;
  const f32v d4 = d[4 * step], even = d4 - far * d2, odd = d3 - far * d1, far_even = d4 - near * d2, far_odd = d3 - near * d1;
  d[0] = far_even - far * (d2 - near * d0);
  d[step] = even + NEAR * odd, d[2 * step] = even - NEAR * odd;
  d[3 * step] = far_even + FAR * far_odd, d[4 * step] = far_even - FAR * far_odd;
  d[5 * step] = d[5 * step] - near * d3 - far * far_odd;
}

INLINE void out_of_domain(const int is_int8, const int m, f32v *d, const int step) {
  if (is_int8) return out_of_integer_domain((u32v *)d, step);
  const f32v even = d[step] + d[2 * step], odd = d[step] - d[2 * step];
  if (m == 2) {
    d[0] += even, d[step] = odd + d[3 * step];
    return;
  }
  const f32v far_even = d[3 * step] + d[4 * step], far_odd = d[3 * step] - d[4 * step];
  d[0] += even + far_even;
  d[step] = NEAR * odd + FAR * far_odd;
  d[2 * step] = NEAR * NEAR * even + FAR * FAR * far_even;
  d[3 * step] = d[5 * step] + NEAR * NEAR * NEAR * odd + FAR * FAR * FAR * far_odd;
}

INLINE void transform_patch(const int is_int8, const int m, const word *const *pixels, i64 channels, f32 *to, i64 room) {
  const int n = m + 2;
  for (i64 c = 0; c < channels; c += LANES) {
    const i64 at = min(c, channels - LANES); /* the last vector overlaps the one before */
    f32v d[36];
    UNROLLED for (int x = 0; x < n; x++) {
      UNROLLED for (int y = 0; y < n; y++) {
        const narrow_activations *quants = (const narrow_activations *)((const u16 *)pixels[y * n + x] + at);
        d[y * n + x] = is_int8 ? AS(f32v, CONVERT(*quants, int16v)) : load_f32(pixels[y * n + x] + at, LANES);
      }
      into_domain(is_int8, m, d + x, n);
    }
    UNROLLED for (int y = 0; y < n; y++) {
      into_domain(is_int8, m, d + y * n, 1);
      UNROLLED for (int x = 0; x < n; x++) store_f32(to + (y * n + x) * room + at, d[y * n + x], LANES);
    }
  }
}

INLINE void transform_sums(const format kind, const int m, const f32 *sums, const f32 *units, int vectors, f32 *values) {
  const int n = m + 2, is_int8 = kind == INT16;
  for (int c = 0; c < vectors * LANES; c += LANES) {
    f32v d[36];
    UNROLLED for (int x = 0; x < n; x++) {
      UNROLLED for (int y = 0; y < n; y++) {
        d[y * n + x] = load_f32(sums + (y * n + x) * TILE_COLUMNS + c, LANES);
        if (kind == SCALED_INT16) d[y * n + x] *= load_f32(units + (y * n + x) * TILE_COLUMNS + c, LANES);
      }
      out_of_domain(is_int8, m, d + x, n);
    }
    UNROLLED for (int y = 0; y < m; y++) {
      out_of_domain(is_int8, m, d + y * n, 1);
      UNROLLED for (int x = 0; x < m; x++) {
        const f32v sum = is_int8 ? AS(f32v, divide_by_576(AS(u32v, d[y * n + x]))) : d[y * n + x];
        store_f32(values + (y * m + x) * TILE_COLUMNS + c, sum, LANES);
      }
    }
  }
}

INLINE void winograd_macrotile(const format kind, const int m, const patches *p, const tile where, void *scratch) {
  const i64 first = where.row, count = where.rows, end = where.column + where.columns;
  const int taps = (m + 2) * (m + 2), tiles = ceil_div(count, TILE_ROWS), is_int8 = kind == INT16, rounds = kind == SCALED_INT16;
  const i64 depth = rounds ? words_for(p->channels) : p->channels, room = round_up(depth, LANES), stride = SPACED(taps * TILE_COLUMNS);
  const i64 line_step = SPACED(p->channels * TILE_COLUMNS), column_bytes = depth * (is_int8 ? 9 * sizeof(i16) : taps * sizeof(word));
  f32 *const staged = scratch, *const sums = staged + staged_floats(kind, taps, p->channels), units[rounds ? MOST_RECTANGLES * 36 : 1];
  const word *rows[MOST_RECTANGLES], *pixels[36];
  for (int i = 0; i < count; i++) {
    f32 *transformed = sums + count * stride + i * SPACED(taps * room);
    const i64 apart = round_up(p->channels, LANES);
    p->locate(p->job, where.batch, first + i, 1, pixels);
    transform_patch(is_int8, m, pixels, p->channels, rounds ? staged : transformed, apart);
    for (int tap = 0; rounds && tap < taps; tap++) pixels[tap] = staged + tap * apart;
    if (rounds) round_rows(pixels, taps, 1, p->channels, 0, transformed, room, units + i * taps);
    rows[i] = transformed;
  }
  tile_gemm t = {.row_stride = 1, .taps = 1, .depth = depth, .sums_stride = stride, .unit_stride = taps};
  for (i64 column = where.column; column < end; column += TILE_COLUMNS) {
    const int columns = min(TILE_COLUMNS, end - column), vectors = ceil_div(columns, LANES);
    const char *weights = (const char *)p->weights(p->job, where.batch) + column * column_bytes;
    /* While the tiles use one tap's weights, together they fetch the next. On int8, they fetch the next panel. */
    t.ahead_step = min(128, ceil_div(vectors * sizeof(f32v) / (is_int8 ? 8 : 1), tiles));
    t.ahead = weights + TILE_COLUMNS * column_bytes;
    for (int tap = 0; tap < taps; tap++) {
      if (is_int8 && tap % 6 == 0) transform_filters(tap / 6, (const narrow_weights *)weights, t.depth, vectors, staged, line_step);
      t.panel = is_int8 ? staged + tap % 6 * line_step : (const word *)weights + tap * t.depth * vectors * LANES;
      if (!is_int8) t.ahead = (const char *)(t.panel + t.depth * vectors * LANES);
      t.skip = tap * room;
      for (int row = 0, left = tiles, taken; left; left--, row += taken, t.ahead += t.depth * t.ahead_step) {
        t.rows = rows + row, t.sums = sums + row * stride + tap * TILE_COLUMNS;
        if (rounds) t.units = units + row * taps + tap;
        (is_int8 ? multiply_int16 : rounds ? multiply_scaled_int16 : multiply_fp32)(taken = even_share(count - row, left), vectors, &t);
      }
    }
    for (int i = 0; i < count; i++) {
      _Alignas(64) f32 values[16 * TILE_COLUMNS];
      transform_sums(kind, m, sums + i * stride, p->units + (where.batch * round_up(p->columns, TILE_COLUMNS) + column) * taps, vectors, values);
      finish_rectangle(p, where.batch, first + i, values, TILE_COLUMNS, column, columns);
    }
  }
}

#define WINOGRAD(name, kind, m) \
  static void name(const patches *p, tile where, void *scratch) { winograd_macrotile(kind, m, p, where, scratch); }
WINOGRAD(winograd_fp32_2, FP32, 2)
WINOGRAD(winograd_fp32_4, FP32, 4)
WINOGRAD(winograd_scaled_int16_2, SCALED_INT16, 2)
WINOGRAD(winograd_scaled_int16_4, SCALED_INT16, 4)
WINOGRAD(winograd_int16_4, INT16, 4)

static __attribute__((noinline)) void run_winograd(patches p) {
  if (!(p.count = count_rectangles(&p))) return;
  /* Small macrotiles leave room in the cache for weights that fit it. Those that do not are read once for each macrotile. */
  const i64 weights = p.taps * p.channels * p.columns / (p.units ? 2 : 1), threads = threads_of(p.job);
  const i64 wanted = weights * sizeof(f32) < NEAR_BYTES * 2 && !p.is_int8 ? 12 : 24, macrotiles = max(1, (p.count + wanted / 2) / wanted);
  p.macrotile = macrotiles > 4 ? wanted : ceil_div(p.count, macrotiles);
  /* Each group transforms the macrotile again, so there are only as many as make the threads' shares even. */
  const i64 tasks = ceil_div(p.count, p.macrotile) * p.batches, panels = ceil_div(p.columns, TILE_COLUMNS);
  for (p.groups = 1; tasks * p.groups % threads && tasks * p.groups < 8 * threads && p.groups < panels;) p.groups++;
  parallel_for(p.job, patch_tasks, &p, tasks * p.groups, p.batches * p.count * weights / LANES);
}
