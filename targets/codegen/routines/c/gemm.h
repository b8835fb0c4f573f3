/* MatMul and Conv. A task multiplies one macrotile of rows by one panel of weights, a chunk of the depth at a time. */
#pragma once
#include "int16.h"
#include "job.h"
#include "microkernel.h"

#define MACROTILE_ROWS (36 * TILE_ROWS)
/* Every panel reads a macrotile's rows again, so long ones come in smaller macrotiles, which gives a tenth at 197 rows of 768.
 * With fewer than this, reading the weights more often loses as much. */
#define SMALLEST_MACROTILE 132
/* Small tiles wait until they have this many sums, so that each call of the epilogue has enough to do. */
#define FINISHED_TOGETHER 384
/* With this many rows for each weight that it reads, a thread does not wait for memory. */
#define OWN_ROWS 48
/* Weights up to this size stay in some cache from one turn of a loop to the next. Fetching the next panel only slows them. */
#define REPEATED_BYTES (4 << 20)

/* Points the runs of `words` at 16-bit copies, as `round_rows` does for floats. */
static void widen_rows(const word **runs, i64 count, i64 taps, i64 words, const void *zeros, f32 *to, i64 room, f32 *units) {
  for (const word **end = runs + count * taps; runs < end; *runs++ = to, to += room) {
    const word *run = *runs;
    int at = 0;
    for (; at + LANES / 2 <= words; at += LANES / 2) store_f32(to + 2 * at, AS(f32v, CONVERT(*(const narrow_activations *)(run + at), int16v)), LANES);
    for (at *= 4; at < 4 * words; at++) ((u16 *)to)[at] = ((const u8 *)run)[at];
  }
}

typedef struct gemm gemm;
typedef void macrotile_function(const gemm *, const word *const *rows, const f32 *units, const word *panel, f32 *sums, tile where);

/* The rarer functions are named by the kernels that need them, so that other programs leave them out. */
struct gemm {
  const job *job;
  microkernel *multiply;
  row_function *locate;
  const word *(*weights)(const job *, i64 batch);
  tile_function *finish;
  void (*settle_rows)(const job *, const tile_gemm *, i64 batch, i64 row);
  i64 batches, rows, columns, taps, depth; /* each row is `taps` runs of `depth` words */
  const void *zeros;                       /* if given, the runs that start here are skipped */
  macrotile_function *skipping;            /* by this */
  __typeof__(round_rows) *copy;            /* if a task first rounds or widens its rows, which all its panels then use */
  int length, room;                        /* of a run before that, and after */
  i64 is_repeated, turn;                   /* it is in a loop, whose turns read the same weights */
  task_range *gemv;                        /* for a lone row there */
  const u16 *schedules;                    /* one for each panel, if the microkernel takes any */
  i64 by_rows, macrotiles, macrotile_rows, panels, chunk_taps, chunk_depth;
};

/* A thread gets its tasks a few at a time, and keeps the rows of a macrotile from one range of them to the next.
 * So `run_gemm` resets `located` for every thread, and nothing else may use the scratch until it returns. */
typedef struct {
  i64 located, unused[7];
  f32 sums[MACROTILE_ROWS * TILE_COLUMNS], units[2 * MACROTILE_ROWS]; /* twice as many keeps the copies aligned */
  const word *rows[];                                                 /* and then any copies of them */
} gemm_room;

static i64 gemm_scratch(i64 taps, i64 room) { return sizeof(gemm_room) + MACROTILE_ROWS * taps * (room * sizeof(f32) + sizeof(f32 *)); }

INLINE const u16 *schedule_at(const u16 *schedules, i64 depth, i64 column) {
  return schedules ? schedules + column / TILE_COLUMNS * (SCHEDULE_HEAD + depth / 2) : 0;
}

/* `where` gives the macrotile's rows and the panel's columns. */
static void multiply_macrotile(const gemm *p, const word *const *rows, const f32 *units, const word *panel, f32 *sums, const tile where) {
  const int vectors = ceil_div(where.columns, LANES);
  const i64 tiles = ceil_div(where.rows, TILE_ROWS);
  const int one_chunk = p->chunk_taps == p->taps && p->chunk_depth >= p->depth;
  tile_gemm t = {.row_stride = p->taps, .panel = panel, .sums_stride = TILE_COLUMNS, .unit_stride = 1, .is_alone = tiles == 1 && !p->is_repeated};
  t.schedule = schedule_at(p->schedules, p->depth, where.column);
  /* While the tiles use one chunk of weights, together they fetch the next. */
  t.ahead_step = p->is_repeated ? 0 : min(128, ceil_div(vectors * sizeof(f32v), tiles));

  for (i64 tap = 0; tap < p->taps; tap += t.taps) {
    t.taps = min(p->chunk_taps, p->taps - tap);
    t.skip = 0;
    do {
      t.depth = min(p->chunk_depth, p->depth - t.skip);
      const word *next = t.panel + t.taps * t.depth * vectors * LANES;
      const int last = tap + t.taps == p->taps && t.skip + t.depth == p->depth;
      t.ahead = (const char *)next;
      for (i64 row = 0, finished = 0, left = tiles; left; left--) {
        const int count = even_share(where.rows - row, left);
        t.rows = rows + row * p->taps + tap, t.units = units + row;
        t.sums = sums + (one_chunk ? row - finished : row) * TILE_COLUMNS;
        p->multiply(count, vectors, &t);
        t.ahead += t.taps * t.depth * t.ahead_step;
        row += count;
        if (last && (left == 1 || (row - finished) * TILE_COLUMNS >= FINISHED_TOGETHER)) {
          f32 *values = one_chunk ? sums : sums + finished * TILE_COLUMNS;
          p->finish(p->job, (tile){values, TILE_COLUMNS, where.batch, where.row + finished, row - finished, where.column, where.columns});
          finished = row;
        }
      }
      t.panel = next;
      t.resume = 1;
      t.skip += t.depth;
    } while (t.skip < p->depth);
  }
}

/* The same, where much is padding. For each tap, tiles cover the stretches of rows that are real, and no others. */
static void multiply_real_rows(const gemm *p, const word *const *rows, const f32 *units, const word *panel, f32 *sums, tile where) {
  const int vectors = ceil_div(where.columns, LANES);
  tile_gemm t = {.row_stride = p->taps, .taps = 1, .panel = panel, .sums_stride = TILE_COLUMNS, .resume = 1, .unit_stride = 1};
  t.schedule = schedule_at(p->schedules, p->depth, where.column);
  for (i64 at = 0; at < where.rows * TILE_COLUMNS; at += LANES) store_f32(sums + at, 0, LANES);
  for (i64 tap = 0; tap < p->taps; tap++) {
    i64 real = 0;
    for (i64 row = 0; row < where.rows; row++) real += rows[row * p->taps + tap] != p->zeros;
    t.ahead_step = min(128, ceil_div(vectors * sizeof(f32v), max(real / TILE_ROWS, 1)));
    for (t.skip = 0; t.skip < p->depth; t.skip += t.depth, t.panel += t.depth * vectors * LANES) {
      t.depth = min(p->chunk_depth, p->depth - t.skip), t.ahead = (const char *)(t.panel + t.depth * vectors * LANES);
      for (i64 row = 0, past = 0; row < where.rows; row = ++past) {
        while (past < where.rows && rows[past * p->taps + tap] != p->zeros) past++;
        for (i64 count, left = ceil_div(past - row, TILE_ROWS); left; left--, row += count, t.ahead += t.depth * t.ahead_step) {
          t.rows = rows + row * p->taps + tap, t.units = units + row, t.sums = sums + row * TILE_COLUMNS;
          p->multiply(count = even_share(past - row, left), vectors, &t);
        }
      }
    }
  }
  where.values = sums, where.stride = TILE_COLUMNS;
  p->finish(p->job, where);
}

/* TILE_ROWS whole rows, with the epilogue inside the microkernel. */
INLINE void settle_rows(const format kind, const i64 columns, tile_function settle, const job *job, const tile_gemm *given,
                        i64 batch, i64 row) {
  f32 sums[TILE_ROWS * TILE_COLUMNS];
  const i64 rest = columns % TILE_COLUMNS;
  tile_gemm t = {.rows = given->rows, .row_stride = given->taps, .taps = given->taps, .depth = given->depth, .panel = given->panel,
                 .sums = sums, .sums_stride = TILE_COLUMNS, .units = given->units, .unit_stride = 1, .schedule = given->schedule};
  for (i64 column = 0; column < columns - rest; column += TILE_COLUMNS) {
    multiply_tile_of(kind, TILE_ROWS, TILE_VECTORS, 0, &t);
    settle(job, (tile){sums, TILE_COLUMNS, batch, row, TILE_ROWS, column, TILE_COLUMNS});
    t.panel += t.taps * t.depth * TILE_COLUMNS, t.schedule = schedule_at(t.schedule, t.depth, TILE_COLUMNS);
  }
  if (!rest) return;
  multiply_tile_of(kind, TILE_ROWS, ceil_div(rest, LANES), 0, &t);
  settle(job, (tile){sums, TILE_COLUMNS, batch, row, TILE_ROWS, columns - rest, rest});
}

/* With weights that stay near, a few whole rows at a time, so that the epilogue goes through memory in order. */
static void multiply_whole_rows(const gemm *p, const word *const *rows, const f32 *units, const word *weights, f32 *sums, tile where) {
  const i64 room = round_up(p->columns, LANES), first = where.row, past = first + where.rows;
  tile_gemm t = {.row_stride = p->taps, .taps = p->taps, .depth = p->depth, .sums_stride = room, .ahead = (char *)sums, .unit_stride = 1};
  where.values = sums, where.stride = room, where.columns = p->columns;
  for (i64 row = first, left = ceil_div(where.rows, TILE_ROWS); left; left--) {
    const int count = p->settle_rows ? min(TILE_ROWS, past - row) : even_share(past - row, left);
    t.rows = rows + (row - first) * p->taps, t.units = units + (row - first);
    if (p->settle_rows && count == TILE_ROWS && row == where.row) {
      t.panel = weights, t.schedule = p->schedules;
      p->settle_rows(p->job, &t, where.batch, row);
      where.row = row += count;
      continue;
    }
    for (i64 column = 0; column < room; column += TILE_COLUMNS) {
      t.panel = weights + column * p->taps * p->depth, t.sums = sums + (row - where.row) * room + column;
      t.schedule = schedule_at(p->schedules, p->depth, column);
      p->multiply(count, min(TILE_COLUMNS, room - column) / LANES, &t);
    }
    where.rows = (row += count) - where.row;
    if (left == 1 || where.rows * room >= FINISHED_TOGETHER) p->finish(p->job, where), where.row = row;
  }
}

INLINE void locate_macrotile(const gemm *p, gemm_room *own, i64 macrotile, const tile where) {
  if (macrotile == own->located) return;
  own->located = macrotile;
  p->locate(p->job, where.batch, where.row, where.rows, own->rows);
  if (p->copy) p->copy(own->rows, where.rows, p->taps, p->length, p->zeros, (f32 *)(own->rows + MACROTILE_ROWS * p->taps), p->room, own->units);
}

/* Every other turn goes backwards, and so starts with the weights that are still in the cache. */
INLINE i64 task_in_turn(const gemm *p, i64 begin, i64 end, i64 step) { return p->is_repeated && p->turn % 2 ? begin + end - 1 - step : step; }

/* GEMV in a loop, as in a recurrent layer. A panel takes a fifth of a microsecond, so nothing else is done between two. */
static void repeated_gemv_tasks(const void *context, i64 begin, i64 end, void *scratch) {
  const gemm *p = context;
  gemm_room *own = scratch;
  const i64 first = begin * TILE_COLUMNS, past = min(end * TILE_COLUMNS, p->columns);
  const tile where = {own->sums, past - first, 0, p->job->first_pixel, 1, first, past - first};
  const word *weights = p->weights(p->job, 0);
  locate_macrotile(p, own, 0, where);
  tile_gemm t = {.rows = own->rows, .row_stride = p->taps, .taps = p->taps, .depth = p->depth, .is_repeated = 1, .units = own->units};
  t.ahead = scratch; /* which is in the cache already, so that nothing is fetched */
  for (i64 step = begin; step < end; step++) {
    const i64 column = task_in_turn(p, begin, end, step) * TILE_COLUMNS;
    t.panel = weights + column * p->taps * p->depth, t.sums = own->sums + column - first;
    t.schedule = schedule_at(p->schedules, p->depth, column);
    p->multiply(1, ceil_div(min(TILE_COLUMNS, past - column), LANES), &t);
  }
  p->finish(p->job, where);
}

static void gemm_tasks(const void *context, i64 begin, i64 end, void *scratch) {
  const gemm *p = context;
  gemm_room *own = scratch;
  for (i64 step = begin; step < end; step++) {
    const i64 task = task_in_turn(p, begin, end, step);
    const i64 macrotile = task / p->panels, column = task % p->panels * TILE_COLUMNS;
    const i64 batch = macrotile / p->macrotiles, done = macrotile % p->macrotiles * p->macrotile_rows, row = p->job->first_pixel + done;
    const tile where = {0, 0, batch, row, min(p->macrotile_rows, p->rows - done), column, min(TILE_COLUMNS, p->columns - column)};
    locate_macrotile(p, own, macrotile, where);
    const word *weights = p->weights(p->job, batch) + column * p->taps * p->depth;
    (p->by_rows ? multiply_whole_rows : p->skipping ?: multiply_macrotile)(p, own->rows, own->units, weights, own->sums, where);
  }
}

static __attribute__((noinline)) void run_gemm(gemm p) {
  p.rows = p.job->pixels ?: p.rows;
  if (!p.batches || !p.rows || !p.columns) return;
  const i64 tiles = ceil_div(p.rows, TILE_ROWS), threads = threads_of(p.job);
  const i64 weight_bytes = p.taps * p.depth * p.columns * sizeof(word), shares = ceil_div(threads, p.batches);
  const int rows_fit = round_up(p.columns, LANES) * TILE_ROWS + FINISHED_TOGETHER <= MACROTILE_ROWS * TILE_COLUMNS;
  p.by_rows = weight_bytes <= NEAR_BYTES && p.rows >= OWN_ROWS * shares && rows_fit;
  p.is_repeated &= tiles == 1 && weight_bytes <= REPEATED_BYTES;
  p.panels = p.by_rows ? 1 : ceil_div(p.columns, TILE_COLUMNS);
  const i64 near_rows = NEAR_BYTES / max(p.taps * p.depth * sizeof(word), 1);
  p.macrotiles = ceil_div(p.rows, min(max(near_rows, SMALLEST_MACROTILE), MACROTILE_ROWS));
  /* A thread that keeps to its own rows from kernel to kernel finds them in its own cache. */
  if (p.rows >= OWN_ROWS * shares) p.macrotiles = round_up(p.macrotiles, shares);
  /* Smaller macrotiles read the weights more often, so cut them only until the threads' shares are even. */
  for (i64 tasks; tasks = p.batches * p.macrotiles * p.panels, tasks % threads && tasks < 8 * threads && p.macrotiles < tiles / 2;)
    p.macrotiles++;
  p.macrotile_rows = ceil_div(tiles, p.macrotiles) * TILE_ROWS;
  p.macrotiles = ceil_div(p.rows, p.macrotile_rows);
  /* A chunk is whole taps, or an even part of one. It does not depend on the threads, so neither does the result.
   * A schedule covers the whole depth. */
  p.chunk_taps = max(1, min(p.taps, CHUNK_DEPTH / max(p.depth, 1)));
  p.chunk_depth = p.depth > CHUNK_DEPTH && !p.schedules ? round_up(ceil_div(p.depth, ceil_div(p.depth, CHUNK_DEPTH)), 2) : p.depth;
  const i64 work = p.batches * max(p.rows, TILE_ROWS) * ceil_div(p.columns, LANES) * p.taps * p.depth;
  for (int i = 0; i < threads; i++) ((gemm_room *)(p.job->scratch + i * p.job->scratch_bytes))->located = -1;
  const int is_gemv = p.is_repeated && p.batches * p.rows == 1 && p.panels <= MACROTILE_ROWS;
  parallel_for(p.job, is_gemv ? p.gemv : gemm_tasks, &p, p.batches * p.macrotiles * p.panels, work);
}
