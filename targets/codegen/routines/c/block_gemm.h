/* GEMMs of integer rows and the weights of blocks.h, where both have a scale for each block of the depth.
 *
 * A row's block is 8-bit values, or 16-bit ones in two passes: their high bytes and then their low ones, both signed.
 * Where `unpacks` holds for the count of rows, 16-bit values lie as blocks_int16.h wants them instead. */
#pragma once
#include "blocks.h"
#include "blocks_int16.h"

#define BLOCK_TILE_ROWS (TILE_ROWS * TILE_VECTORS / 4) /* each sum is in registers twice */
#define PANEL_ROWS (16 * BLOCK_TILE_ROWS)

/* What each weight loses to an instruction that takes it as signed. */
#if DOT_OF_ZEROS_COUNTS
#define LOST_BY_DOT 128
#else
#define LOST_BY_DOT 0
#endif

/* How many bytes ahead a lone tile fetches its own panel. Skylake gains 40%, since it does not overlap the unpacking with
 * the wait by itself, and Zen 5 gains 15%. */
#if DOT_BY_PAIRS
#define LONE_LEAD 4096
#elif DOT_BY_VNNI
#define LONE_LEAD 8192
#else
#define LONE_LEAD 0
#endif

#if DOT_BY_PAIRS
/* A whole block's products with nibbles fit 16 bits: 16 * 15 * 128. So a byte is taken as two nibbles too. */
INLINE void sum_block(const int bits, const int rows, const word *x, i64 stride, const i32 *quants, i32v sums[][2]) {
  UNROLLED for (int half = 0; half < bits / 4; half++) {
    int16v parts[BLOCK_TILE_ROWS][2] = {0};
    UNROLLED for (int k = 0; k < 8; k++) {
      const int high = bits == 8 ? half : k % 2, at = bits == 8 ? k : k / 2;
      UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) {
          const i32v nibbles = load_i32(quants + (2 * at + v) * LANES, LANES) >> 4 * high & 0x0f0f0f0f;
          parts[r][v] += dot_pairs(nibbles, AS(i32, x[r * stride + k]));
          __asm__("" : "+v"(parts[r][v])); /* or clang reorders the sums, and spills their terms */
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = dot_int16(sums[r][v], AS(i32v, parts[r][v]), 0x10001 << 4 * half);
    if (bits == 8 && rows > 1) __asm__("" : "+r"(quants), "+r"(x)); /* or clang keeps both for the other half, and spills them */
  }
}
#else
INLINE void sum_block(const int bits, const int rows, const word *x, i64 stride, const i32 *quants, i32v sums[][2]) {
  /* A lone row has the registers to sum the high nibbles apart, and so shifts them only once. */
  if (!LOST_BY_DOT && rows == 1 && bits == 4) {
    UNROLLED for (int v = 0; v < 2; v++) {
      i32v high = 0;
      UNROLLED for (int k = 0; k < bits; k++) {
        const i32v w = load_i32(quants + (2 * k + v) * LANES, LANES);
        sums[0][v] = dot_any(sums[0][v], w & 0x0f0f0f0f, AS(i32, x[2 * k]));
        high = dot_any(high, w & ~0x0f0f0f0f, AS(i32, x[2 * k + 1]));
      }
      sums[0][v] += high >> 4;
    }
    return;
  }
  UNROLLED for (int k = 0; k < bits; k++)
    UNROLLED for (int r = 0; r < rows; r++) {
      const word *run = x + r * stride + k * 8 / bits;
      UNROLLED for (int v = 0; v < 2; v++) {
        const i32v w = load_i32(quants + (2 * k + v) * LANES, LANES);
        sums[r][v] = dot_any(sums[r][v], bits == 8 ? w : w & 0x0f0f0f0f, AS(i32, run[0]));
        if (bits == 4) sums[r][v] = dot_any(sums[r][v], w >> 4 & 0x0f0f0f0f, AS(i32, run[1]));
      }
    }
}
#endif

INLINE void multiply_blocks_of(const block_form form, const int rows, const block_gemm *p, i64 row, const i32 *panel,
                               const char *ahead, i64 ahead_step, f32 *out) {
  f32v totals[BLOCK_TILE_ROWS][2] = {0};
  const i64 blocks = p->blocks, step = form.passes * BLOCK / 4;
  const word *x = (const word *)p->quants + row * blocks * step;
  const f32 *scales = p->scales + row * blocks;
  const i32 *starts = p->starts + row * blocks;
  for (i64 block = 0; block < blocks; block++, x += step, panel += words_in_block(form), ahead += ahead_step) {
    for (i64 byte = 0; byte < ahead_step; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
    if (LONE_LEAD && !ahead_step)
      UNROLLED for (int byte = 0; byte < words_in_block(form) * 4; byte += 64) __builtin_prefetch((char *)panel + LONE_LEAD + byte);
    i32v sums[BLOCK_TILE_ROWS][2] = {0};
    const i32 *quants = panel + form.heading * LANES;
    if (form.passes == 2) {
      sum_block(form.bits, rows, x, blocks * step, quants, sums);
      __asm__("" : "+r"(quants)); /* or clang keeps the unpacked weights for the second pass, and spills them */
    }
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2; v++)
        sums[r][v] = (sums[r][v] << 8) + (form.heading == SCALES_AND_ZEROS ? LOST_BY_DOT : 1) * starts[r * blocks + block];
    sum_block(form.bits, rows, x + step - BLOCK / 4, blocks * step, quants, sums);
    UNROLLED for (int v = 0; v < 2; v++) {
      const f32v own = scales_of(form, panel, v);
      UNROLLED for (int r = 0; r < rows; r++) {
        const f32 scale = scales[r * blocks + block];
        totals[r][v] += CONVERT(sums[r][v], f32v) * (own * scale);
        if (form.heading == SCALES_AND_ZEROS) totals[r][v] += load_f32((const f32 *)panel + (2 + v) * LANES, LANES) * (scale * starts[r * blocks + block]);
      }
    }
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < 2; v++) store_f32(out + (2 * r + v) * LANES, totals[r][v], LANES);
}

#define BLOCK_CASE(r) \
  if (r <= BLOCK_TILE_ROWS && count == r) multiply_blocks_of(form, r, p, row, panel, ahead, ahead_step, sums);

/* While a task's tiles use its panel, together they fetch the next. */
INLINE void block_tasks(const block_form form, const block_gemm *p, i64 begin, i64 end) {
  const i64 panels = ceil_div(p->columns, PANEL_COLUMNS), words = p->blocks * words_in_block(form);
  f32 sums[BLOCK_TILE_ROWS * PANEL_COLUMNS];
  for (i64 task = begin; task < end; task++) {
    const i64 first = first_row(p, task / panels), past = first_row(p, task / panels + 1), column = task % panels * PANEL_COLUMNS;
    const i64 tiles = ceil_div(past - first, BLOCK_TILE_ROWS);
    const i64 ahead_step = tiles > 1 ? ceil_div(words_in_block(form) * 4, tiles) : 0;
    const i32 *panel = p->panels + task % panels * words;
    const char *ahead = (const char *)(panel + words);
    for (i64 row = first, count, left = tiles; left; left--, row += count, ahead += p->blocks * ahead_step) {
      count = ceil_div(past - row, left);
      BLOCK_CASE(1) BLOCK_CASE(2) BLOCK_CASE(3) BLOCK_CASE(4) BLOCK_CASE(5) BLOCK_CASE(6)
      p->finish(p->job, (tile){sums, PANEL_COLUMNS, 0, row, count, column, min(PANEL_COLUMNS, p->columns - column)});
    }
  }
}

/* A function for each form. Only those that a kernel names are compiled. */
#define BLOCK_TASKS(bits, heading, passes)                                                                 \
  static void block_tasks_##bits##_##heading##_##passes(const void *context, i64 begin, i64 end, void *scratch) { \
    const block_gemm *p = context;                                                                         \
    const block_form form = {bits, heading, passes};                                                       \
    passes == 2 && unpacks(p->rows) ? unpacking_tasks(form, p, begin, end, scratch) : block_tasks(form, p, begin, end); \
  }
#define BLOCK_HEADINGS(bits, passes) BLOCK_TASKS(bits, 1, passes) BLOCK_TASKS(bits, 2, passes) BLOCK_TASKS(bits, 4, passes)
BLOCK_HEADINGS(4, 1) BLOCK_HEADINGS(4, 2) BLOCK_HEADINGS(8, 1) BLOCK_HEADINGS(8, 2)

INLINE void run_block_gemm(block_gemm p) {
  if (!p.rows) return;
  const i64 panels = ceil_div(p.columns, PANEL_COLUMNS), work = max(p.rows, TILE_ROWS) * panels * p.blocks * BLOCK;
  p.shares = ceil_div(p.rows, p.passes == 2 && unpacks(p.rows) ? SHARE_ROWS : PANEL_ROWS);
  parallel_for(p.job, p.tasks, &p, p.shares * panels, work);
}

/* One block of floats as 16-bit values. It also writes the block's scale, and its sum times `factor`. */
INLINE void quantize_block(const job *job, i64 block, i8 *quants, const f32 *scales, const i32 *starts, const f32 *x, i64 factor, i64 rows) {
  f32v peak = 1e-30f;
  i32v sum = 0;
  x += block * BLOCK, quants += 2 * block * BLOCK;
  UNROLLED for (int i = 0; i < BLOCK; i += LANES) peak = maximum_f32(peak, __builtin_elementwise_abs(load_f32(x + i, LANES)));
  /* As integers, NaN is larger than any other size. */
  const f32 scale = AS(f32, __builtin_reduce_max(AS(i32v, peak))) * (1.0f / (127 * 256 + 127)), inverse = 1 / scale;
  UNROLLED for (int i = 0; i < BLOCK; i += LANES) {
    const i32v whole = nearest_i32(load_f32(x + i, LANES) * inverse);
    if (unpacks(rows)) {
      store_paired((i16 *)quants + i, whole);
    } else {
      store_i8(quants + i, CONVERT((whole + 128) >> 8, i8v), LANES);
      store_i8(quants + BLOCK + i, CONVERT(whole, i8v), LANES);
    }
    sum += whole;
  }
  ((f32 *)scales)[block] = scale, ((i32 *)starts)[block] = __builtin_reduce_add(sum) * factor;
}

/* One column of weights with a common zero point, as a row of floats: an embedding. */
static void unpack_column(const job *job, i64 row, f32 *out, const i32 *panels, const i64 *columns, i64 bits, i64 heading,
                          i64 shift, i64 blocks) {
  const i64 column = columns[row], v = column / LANES % 2, each = words_in_block((block_form){bits, heading});
  const i32 *words = panels + column / PANEL_COLUMNS * blocks * each + column % LANES;
  out += row * blocks * BLOCK;
  for (i64 block = 0; block < blocks; block++, words += each) {
    const f32 scale = AS(f32, heading == SHORT_SCALES ? (u32)words[0] >> 16 * v << 16 : (u32)words[v * LANES]);
    for (int k = 0; k < BLOCK; k++) {
      const u32 word = words[(heading + 2 * (k * bits / 32) + v) * LANES] >> (k % 4 * 8 + (bits == 4 ? k & 4 : 0));
      *out++ = (i32)((word & ((1 << bits) - 1)) + shift) * scale;
    }
  }
}
