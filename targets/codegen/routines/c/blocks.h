/* Weights of 4 or 8 bits with a scale for each block of the depth, and what a GEMM with them is given.
 *
 * A panel is two vectors of columns. For each block it has a heading, and then the quantized values, made unsigned.
 * A word of those holds four neighbours along the depth in its bytes; with 4 bits, their high halves hold the next four. */
#pragma once
#include "microkernel.h"

#define BLOCK 32
#define PANEL_COLUMNS (2 * LANES)

/* A heading is so many vectors: the two columns' scales as bfloat16 in the halves of each word; or as float32; or those,
 * and then what each column's zero point adds for a row that sums to 1. */
enum { SHORT_SCALES = 1, SCALES = 2, SCALES_AND_ZEROS = 4 };

typedef struct {
  int bits, heading, passes;
} block_form;

typedef struct {
  const job *job;
  tile_function *finish;
  task_range *tasks;
  const i8 *quants;
  const f32 *scales;
  const i32 *starts, *panels; /* a block's sums start from what cancels a common zero point; or else that is its own sum */
  i64 rows, columns, blocks;
  i64 passes, shares; /* a task is one panel for one share of the rows */
} block_gemm;

INLINE i64 words_in_block(const block_form form) { return (form.heading + 2 * form.bits) * LANES; }

INLINE f32v scales_of(const block_form form, const i32 *block, const int v) {
  const i32v packed = load_i32(block + v % form.heading * LANES, LANES);
  return AS(f32v, form.heading != SHORT_SCALES ? packed : v ? packed & ~0xffff : packed << 16);
}

INLINE i64 first_row(const block_gemm *p, i64 share) { return share * p->rows / p->shares; }
