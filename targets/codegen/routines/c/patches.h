/* Convolutions that make a small rectangle of pixels at a time, from pointers to the pixels of its patch. */
#pragma once
#include "job.h"

typedef struct patches {
  const job *job;
  row_function *locate; /* a row is a rectangle, and its taps are its patch */
  const word *(*weights)(const job *, i64 batch);
  tile_function *finish;
  void (*compute)(const struct patches *, tile rectangles, void *scratch);
  i64 pixels, height, width, channels, columns; /* of the output, but for the input's channels */
  i64 batches;                                  /* the convolution's groups, each of which has those channels and columns */
  i64 rows, across, taps;                       /* of a rectangle */
  i64 is_int8;
  const f32 *units;                             /* of weights in SCALED_INT16, by panel, tap and column */
  i64 count, macrotile, groups;                     /* a task has `macrotile` of the rectangles, and one group of columns */
} patches;

/* Hands a rectangle's values to the epilogue, without what hangs over the image's edge. */
static void finish_rectangle(const patches *p, i64 batch, u32 number, f32 *values, i64 stride, i64 column, i64 columns) {
  const u32 per_line = ceil_div(p->width, p->across), lines = ceil_div(p->height, p->rows), line = number / per_line;
  const i64 x = number % per_line * p->across, y = line % lines * p->rows, top = line / lines * p->height + y;
  for (i64 i = 0; i < min(p->rows, p->height - y); i++, values += p->across * stride)
    p->finish(p->job, (tile){values, stride, batch, (top + i) * p->width + x, min(p->across, p->width - x), column, columns});
}

static void patch_tasks(const void *context, i64 begin, i64 end, void *scratch) {
  const patches *p = context;
  const i64 width = round_up(ceil_div(p->columns, p->groups), TILE_VECTORS * LANES);
  for (i64 task = begin; task < end; task++) {
    const i64 share = task / p->groups, first = share / p->batches * p->macrotile, column = task % p->groups * width;
    const tile where = {0, 0, share % p->batches, first, min(p->macrotile, p->count - first), column, min(width, p->columns - column)};
    if (column < p->columns) p->compute(p, where, scratch);
  }
}

INLINE i64 count_rectangles(const patches *p) {
  return p->pixels / (p->height * p->width) * ceil_div(p->height, p->rows) * ceil_div(p->width, p->across);
}
