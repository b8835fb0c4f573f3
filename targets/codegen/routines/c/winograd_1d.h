/* Convolutions along a line in the Winograd domain, where 4 outputs of r taps take r + 3 multiplications.
 *
 * With a dilation, a line is that many interleaved ones, and a block has a tile for each: 4 * dilation outputs in a row.
 * A long filter is cut into pieces of 4 taps. Each piece reads the tile one block further on, so all of them share
 * the input's transform, and their products are added up in the domain. */
#pragma once
#include "int16.h"
#include "microkernel.h"

#define TILE_OUTPUTS 4
#define MOST_POINTS 8
#define TASK_TILES 36

typedef struct {
  format kind;
  int points, pieces, dilation;
  f32 into[MOST_POINTS][MOST_POINTS], out_of[TILE_OUTPUTS][MOST_POINTS];
} line_form;

typedef struct {
  const job *job;
  task_range *tasks;
  row_function *locate; /* a batch is a line, a row is a tile, and its taps are its inputs */
  const word *(*weights)(const job *, i64 batch);
  tile_function *finish;
  i64 lines, length, channels, columns, dilation, depth; /* a column has about `depth` words of weights */
  const f32 *units;                                      /* of SCALED_INT16, by panel, point and column */
  i64 blocks, shares, groups; /* a task has `blocks` of one line, and one group of columns */
} line_convolution;

static i64 winograd_1d_scratch(i64 points, i64 pieces, i64 dilation, i64 channels) {
  const i64 tiles = max(TASK_TILES, dilation), inputs = tiles + (pieces - 1) * dilation;
  const i64 floats = inputs * (points * round_up(channels, LANES) + LANES + MOST_POINTS) +
                     tiles * (points + 1 + TILE_OUTPUTS) * TILE_COLUMNS;
  return floats * sizeof(f32) + tiles * pieces * sizeof(word *);
}

INLINE f32v weighted_sum(const f32 *factors, const f32v *terms, const int count) {
  f32v sum = -0.0f; /* which adds nothing, so the first term needs no instruction */
  UNROLLED for (int i = 0; i < count; i++)
    if (factors[i]) sum += factors[i] * terms[i];
  return sum;
}

INLINE void line_tasks(const line_form *const form, const line_convolution *p, i64 begin, i64 end, f32 *scratch) {
  const int n = form->points, pieces = form->pieces, d = form->dilation, rounds = form->kind == SCALED_INT16;
  const i64 room = round_up(p->channels, LANES), most = max(TASK_TILES, d), halo = (pieces - 1) * d;
  /* A vector more keeps the tiles out of each other's cache sets. */
  const i64 input_step = n * room + LANES, sums_step = n * TILE_COLUMNS + LANES;
  f32 *const sums = scratch + (most + halo) * input_step, *const values = sums + most * sums_step;
  f32 *const units = values + most * TILE_OUTPUTS * TILE_COLUMNS;
  const word **rows = (const word **)(units + (most + halo) * MOST_POINTS), *inputs[MOST_POINTS];
  for (i64 i = 0; i < most * pieces; i++) rows[i] = scratch + (i / pieces + i % pieces * d) * input_step;
  const i64 width = round_up(ceil_div(p->columns, p->groups), TILE_COLUMNS);

  for (i64 task = begin; task < end; task++) {
    const i64 line = task / p->groups / p->shares, block = task / p->groups % p->shares * p->blocks, left = task % p->groups * width;
    const i64 first = block * d * TILE_OUTPUTS, outputs = min(p->blocks * d * TILE_OUTPUTS, p->length - first);
    const i64 count = ceil_div(outputs, d * TILE_OUTPUTS) * d, row_tiles = ceil_div(count, TILE_ROWS);
    for (i64 i = 0; i < count + halo; i++) {
      p->locate(p->job, line, block * d + i, 1, inputs);
      for (i64 c = 0; c < p->channels; c += LANES) {
        const i64 at = min(c, p->channels - LANES); /* the last vector overlaps the one before */
        f32v x[MOST_POINTS];
        UNROLLED for (int k = 0; k < n; k++) x[k] = load_f32(inputs[k] + at, LANES);
        UNROLLED for (int k = 0; k < n; k++) store_f32(scratch + i * input_step + k * room + at, weighted_sum(form->into[k], x, n), LANES);
      }
      for (int k = 0; rounds && k < n; k++) inputs[k] = scratch + i * input_step + k * room;
      if (rounds) round_rows(inputs, n, 1, p->channels, 0, scratch + i * input_step, room, units + i * n);
    }
    /* Each piece's rows have units of their own, so in int16 the pieces take turns. */
    tile_gemm t = {.row_stride = pieces, .taps = rounds ? 1 : pieces, .sums_stride = sums_step, .unit_stride = n};
    t.depth = rounds ? words_for(p->channels) : p->channels;
    for (i64 column = left; column < min(left + width, p->columns); column += TILE_COLUMNS) {
      const int columns = min(TILE_COLUMNS, p->columns - column), vectors = ceil_div(columns, LANES);
      t.panel = p->weights(p->job, 0) + column * n * pieces * t.depth;
      /* While the tiles use one point's weights, together they fetch the next. */
      t.ahead_step = min(128, ceil_div(vectors * sizeof(f32v), row_tiles));
      for (int k = 0; k < n; k++)
        for (int piece = 0; piece < pieces; piece += t.taps) {
          const word *next = t.panel + t.taps * t.depth * vectors * LANES;
          t.skip = k * room, t.ahead = (const char *)next, t.resume = piece > 0;
          for (i64 row = 0, tiles = row_tiles, taken; tiles; tiles--, row += taken, t.ahead += t.taps * t.depth * t.ahead_step) {
            t.rows = rows + row * pieces + piece, t.sums = sums + row * sums_step + k * TILE_COLUMNS, t.units = units + (row + piece * d) * n + k;
            (rounds ? multiply_scaled_int16 : multiply_fp32)(taken = even_share(count - row, tiles), vectors, &t);
          }
          t.panel = next;
        }
      for (u32 i = 0; i < count; i++)
        for (int c = 0; c < columns; c += LANES) {
          f32v x[MOST_POINTS];
          f32 *const out = values + (i / d * d * TILE_OUTPUTS + i % d) * vectors * LANES + c;
          UNROLLED for (int k = 0; k < n; k++) x[k] = load_f32(sums + i * sums_step + k * TILE_COLUMNS + c, LANES);
          UNROLLED for (int k = 0; rounds && k < n; k++) x[k] *= load_f32(p->units + column * n + k * TILE_COLUMNS + c, LANES);
          UNROLLED for (int k = 0; k < TILE_OUTPUTS; k++) store_f32(out + k * d * vectors * LANES, weighted_sum(form->out_of[k], x, n), LANES);
        }
      p->finish(p->job, (tile){values, vectors * LANES, 0, line * p->length + first, outputs, column, columns});
    }
  }
}

static __attribute__((noinline)) void run_winograd_1d(line_convolution p) {
  const i64 blocks = ceil_div(p.length, p.dilation * TILE_OUTPUTS), threads = threads_of(p.job);
  p.blocks = max(TASK_TILES / p.dilation, 1), p.shares = ceil_div(blocks, p.blocks);
  if (p.shares <= 4) p.blocks = ceil_div(blocks, p.shares);
  /* Each group transforms the input again, so there are only as many as make the threads' shares even. */
  const i64 tasks = p.lines * p.shares, panels = ceil_div(p.columns, TILE_COLUMNS);
  for (p.groups = 1; tasks * p.groups % threads && tasks * p.groups < 8 * threads && p.groups < panels;) p.groups++;
  parallel_for(p.job, p.tasks, &p, tasks * p.groups, p.lines * blocks * p.dilation * p.depth * ceil_div(p.columns, LANES));
}
