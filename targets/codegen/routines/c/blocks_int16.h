/* A GEMM of many 16-bit rows and the weights of blocks.h, for AVX2.
 *
 * Two passes there spend a fifth of their time on unpacking. So a task unpacks a chunk of its panel to int16 once, and
 * all its rows multiply that in one pass. Each block's integer sums are those of two passes, and so are the results. */
#pragma once
#include "blocks.h"

#if DOT_OF_TWO_VECTORS
#define UNPACKING_ROWS 12 /* or more, which makes tiles of 4 to 6 */
#define UNPACKED_TILE_ROWS 6
#define CHUNK_BLOCKS 12
#define SHARE_ROWS (22 * UNPACKED_TILE_ROWS)

/* Scratch that has grown during a call is aligned only as malloc's memory is. */
typedef f32v_unaligned two_vectors[2];
typedef struct {
  two_vectors weights[CHUNK_BLOCKS][BLOCK / 2], headings[CHUNK_BLOCKS][2], totals[SHARE_ROWS];
} unpacked_room;

INLINE int unpacks(i64 rows) { return rows >= UNPACKING_ROWS; }
static i64 block_gemm_scratch(void) { return sizeof(unpacked_room); }

/* A word of int16 pairs the first and third of four neighbours, or the second and fourth. So the weights need no shuffle. */
INLINE void store_paired(i16 *to, i32v x) { store_i16(to, CONVERT(__builtin_shufflevector(x, x, 0, 2, 1, 3, 4, 6, 5, 7), i16v), LANES); }

INLINE void unpack_block(const block_form form, const i32 *block, two_vectors weights[], two_vectors heading[]) {
  UNROLLED for (int v = 0; v < 2; v++) {
    heading[0][v] = scales_of(form, block, v);
    if (form.heading == SCALES_AND_ZEROS) heading[1][v] = load_f32((const f32 *)block + (2 + v) * LANES, LANES);
    UNROLLED for (int k = 0; k < BLOCK / 2; k++) {
      const i32v packed = load_i32(block + (form.heading + k * form.bits / 16 * 2 + v) * LANES, LANES);
      const int shift = k % 2 * 8 + (form.bits == 4 && k & 2 ? 4 : 0);
      weights[k][v] = AS(f32v, packed >> shift & 0x10001 * ((1 << form.bits) - 1));
    }
  }
}

/* `at` counts the blocks of all the rows, up to the tile's first. */
INLINE void multiply_unpacked(const int has_zeros, const int rows, const block_gemm *p, const unpacked_room *own, two_vectors totals[],
                              i64 at, i64 count) {
  const i64 blocks = p->blocks, stride = blocks * BLOCK / 2;
  for (i64 block = 0; block < count; block++, at++) {
    const word *x = (const word *)p->quants + at * BLOCK / 2;
    f32v sums[UNPACKED_TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = has_zeros ? 0 : AS(f32, p->starts[at + r * blocks]);
    UNROLLED for (int k = 0; k < BLOCK / 2; k++) {
      const f32v weights[2] = {own->weights[block][k][0], own->weights[block][k][1]};
      UNROLLED for (int r = 0; r < rows; r++) dot_int16_twice(sums[r], x + r * stride + k, weights);
    }
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2; v++) {
        const f32 scale = p->scales[at + r * blocks];
        totals[r][v] += CONVERT(AS(i32v, sums[r][v]), f32v) * (own->headings[block][0][v] * scale);
        if (has_zeros) totals[r][v] += own->headings[block][1][v] * (scale * p->starts[at + r * blocks]);
      }
  }
}

#define UNPACKED_CASE(r) \
  if (rows == r) multiply_unpacked(form.heading == SCALES_AND_ZEROS, r, p, own, own->totals + row - first, at, count); \
  else

INLINE void unpacking_tasks(const block_form form, const block_gemm *p, i64 begin, i64 end, unpacked_room *own) {
  const i64 panels = ceil_div(p->columns, PANEL_COLUMNS), words = words_in_block(form);
  for (i64 task = begin; task < end; task++) {
    const i64 first = first_row(p, task / panels), past = first_row(p, task / panels + 1), column = task % panels * PANEL_COLUMNS;
    const i64 tiles = ceil_div(past - first, UNPACKED_TILE_ROWS), ahead_step = round_up(ceil_div(CHUNK_BLOCKS * words * 4, tiles), 64);
    const i32 *panel = p->panels + task % panels * p->blocks * words;
    for (i64 row = 0; row < past - first; row++) own->totals[row][0] = own->totals[row][1] = 0;
    for (i64 block = 0, count; (count = min(CHUNK_BLOCKS, p->blocks - block)); block += count) {
      for (i64 i = 0; i < count; i++, panel += words) unpack_block(form, panel, own->weights[i], own->headings[i]);
      const char *ahead = (const char *)panel;
      for (i64 row = first, rows, left = tiles; left; left--, row += rows) {
        for (const char *const stop = ahead + ahead_step; ahead < stop; ahead += 64) __builtin_prefetch(ahead, 0, 2);
        const i64 at = row * p->blocks + block;
        rows = ceil_div(past - row, left);
        UNPACKED_CASE(4) UNPACKED_CASE(5) UNPACKED_CASE(6) __builtin_trap();
      }
    }
    p->finish(p->job, (tile){(f32 *)own->totals, PANEL_COLUMNS, 0, first, past - first, column, min(PANEL_COLUMNS, p->columns - column)});
  }
}

#else
#define SHARE_ROWS 0
#define unpacks(rows) 0
#define block_gemm_scratch() 0
#define store_paired(...) __builtin_trap()
#define unpacking_tasks(...) __builtin_trap()
#endif
