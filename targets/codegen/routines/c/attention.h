/* Attention. A task packs one head's keys and values, then takes its queries a tile at a time, so that only
 * TILE_ROWS rows of scores exist at once.
 *
 * Under an error budget both GEMMs may run on 16-bit integers, as int16.h scales them. */
#pragma once
#include "int16.h"
#include "job.h"
#include "math.h"
#include "microkernel.h"
#include "shuffles.h"

typedef struct {
  const job *job;
  row_function *locate_queries, *locate_keys, *locate_values;
  tile_function *score, *finish;
  task_range *in_int16; /* if it may */
  const i64 *lengths;   /* if given, each `heads` batches have only that many keys */
  i64 heads, cuts_queries; /* and, with the second, only that many queries. The other results are not written */
  i64 batches, queries, width, keys, depth; /* a key has `depth` floats, and a value `width` */
  i64 macrotiles, macrotile_rows;
} attention;

#define MOST_KEYS_IN_INT16 4096 /* which leaves equal weights 9 bits */
#define WIDEST_SPREAD 64        /* of the norms of a head's keys, or of its values, in int16 */

static i64 attention_scratch(i64 keys, i64 depth, i64 width) {
  const i64 key_room = round_up(keys, LANES), value_room = round_up(width, LANES);
  const i64 floats = (depth + TILE_ROWS) * key_room + (keys + TILE_ROWS) * value_room + TILE_ROWS * round_up(depth, LANES);
  return floats * sizeof(f32) + keys * sizeof(f32 *);
}

/* A head's rows lie too far apart for the processor to fetch them ahead by itself. */
INLINE void fetch_rows(const f32 *const *rows, i64 count, i64 length) {
  for (i64 at = 0; at < length; at += 64 / sizeof(f32))
    for (i64 row = 0; row < count; row++) __builtin_prefetch(rows[row] + at, 0, 2);
}

/* What brings columns of `count` elements within COLUMN_NORM. It is NaN unless they are finite, and so are the results. */
INLINE f32 column_factor(i64 count, f32 squares, i32v peaks) {
  const f32 peak = AS(f32v, ACROSS_LANES(larger_i32, peaks))[0], largest = (LARGEST_INT16 - 1) / peak;
  const f32 factor = before_rounding(COLUMN_NORM, count) / __builtin_sqrtf(squares);
  return factor < largest ? factor : largest;
}

/* Of some rows: their largest element, and the least and the most that one's squares add up to. Rows of zeros have no least. */
typedef struct {
  i32v peak;
  f32 least, most;
} spread;

static spread spread_of(const f32 *const *rows, i64 count, i64 length) {
  i32v peak = LEAST_PEAK;
  f32v least = INFINITE, most = 0;
  for (i64 first = 0; first < count; first += LANES) {
    f32v squares[LANES] = {0};
    FOR_VECTORS(i, 0, length, UNROLLED for (int r = 0; r < LANES; r++) {
      const f32v x = load_f32(rows[min(first + r, count - 1)] + i, lanes);
      squares[r] += x * x, peak = raise_peak(peak, x);
    })
    const f32v totals = sums_of_lanes(squares);
    least = smaller_f32(least, totals > 0 ? totals : least), most = larger_f32(most, totals);
  }
  return (spread){peak, ACROSS_LANES(smaller_f32, least)[0], ACROSS_LANES(larger_f32, most)[0]};
}

/* Rows that share a factor. One that a mask hides may be anything, and must not cost the others their precision. */
INLINE int is_even(const spread rows) { return IS_TRUSTED(rows.most) && rows.most <= rows.least * (WIDEST_SPREAD * WIDEST_SPREAD); }

/* The columns of the values run across the keys. */
INLINE f32 most_column_squares(const attention *a, const f32 *const *values) {
  f32v most = 0;
  FOR_VECTORS(i, 0, a->width, {
    f32v squares = 0;
    for (i64 key = 0; key < a->keys; key++) squares += load_f32(values[key] + i, lanes) * load_f32(values[key] + i, lanes);
    most = larger_f32(most, squares);
  })
  return ACROSS_LANES(larger_f32, most)[0];
}

/* The keys become the columns of panels. */
INLINE void pack_keys(const int is_int16, const attention *a, const f32 *const *keys, f32v factor, f32 *panel) {
  const i64 depth = is_int16 ? words_for(a->depth) : a->depth;
  for (i64 first = 0; first < a->keys; first += TILE_COLUMNS) {
    const i64 count = min(TILE_COLUMNS, a->keys - first), room = round_up(count, LANES);
    for (i64 key = 0; key < room; key += LANES) {
      FOR_VECTORS(k, 0, depth, {
        f32v square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
          const f32 *own = keys[first + min(key + i, count - 1)];
          square[i] = is_int16 ? load_pairs(own, k, a->depth, factor) : load_f32(own + k, lanes);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++)
          if (i < lanes) store_f32(panel + (k + i) * room + key, square[i], LANES);
      })
    }
    panel += depth * room;
  }
}

INLINE void pack_values(const int is_int16, const attention *a, const f32 *const *values, f32v factor, f32 *panel) {
  const i64 rows = is_int16 ? words_for(a->keys) : a->keys;
  for (i64 first = 0; first < a->width; first += TILE_COLUMNS)
    for (i64 row = 0; row < rows; row++) {
      const i64 key = is_int16 ? row + row / LANES * LANES : row, partner = min(key + LANES, a->keys - 1);
      FOR_VECTORS(i, first, min(first + TILE_COLUMNS, a->width), {
        const f32v own = load_f32(values[key] + i, lanes);
        store_f32(panel, is_int16 ? pair(own, load_f32(values[partner] + i, lanes), factor) : own, LANES);
        panel += LANES;
      })
    }
}

/* sums = rows @ panels, with the rows of `sums` rounded up to whole vectors. int16 comes with a unit for each row. */
INLINE void multiply_rows(const f32 *const *rows, int count, i64 depth, const f32 *panels, i64 columns, f32 *sums,
                          const f32 *units) {
  tile_gemm t = {.rows = rows, .row_stride = 1, .taps = 1, .ahead = (const char *)sums, .units = units, .unit_stride = 1};
  t.depth = units ? words_for(depth) : depth, t.sums_stride = round_up(columns, LANES);
  for (i64 first = 0; first < columns; first += TILE_COLUMNS) {
    t.panel = panels + first * t.depth;
    t.sums = sums + first;
    (units ? multiply_scaled_int16 : multiply_fp32)(count, ceil_div(min(TILE_COLUMNS, columns - first), LANES), &t);
  }
}

/* Turns a tile's scores into weights, and finds what makes each sum to 1. That is infinite for a row that is all -inf.
 * Each step goes through all the rows, so that the processor has others to work on while one waits. */
INLINE void exponentiate(f32 *scores, i64 stride, int rows, i64 count, f32 *scales) {
  f32v totals[TILE_ROWS];
  f32 peaks[TILE_ROWS];
  for (int r = 0; r < rows; r++) {
    f32v peak = -0x1.fffffep127f;
    FOR_VECTORS(i, 0, count, {
      const f32v x = first_lanes(lanes) ? load_f32(scores + r * stride + i, LANES) : peak;
      peak = x > peak ? x : peak;
    })
    peaks[r] = ACROSS_LANES(larger_f32, peak)[0];
  }
  for (int r = 0; r < rows; r++) {
    f32v peak = peaks[r], total = 0;
    FOR_VECTORS(i, 0, count, {
      const f32v weights = first_lanes(lanes) ? exp_of_difference(load_f32(scores + r * stride + i, LANES) - peak) : 0;
      store_f32(scores + r * stride + i, weights, LANES);
      total += weights;
    })
    totals[r] = total;
  }
  for (int r = 0; r < rows; r++) scales[r] = 1 / ACROSS_LANES(add_f32, totals[r])[0];
}

/* A row with no weights gives 0 if it is the mask that hides every key, and NaN if the dot products themselves were -inf.
 * Scoring products of 0 tells which, and `weights` are all 0 before and after. */
static f32 scale_of_empty_row(const attention *a, f32 *weights, i64 batch, i64 row) {
  int masked = 1;
  a->score(a->job, (tile){weights, 0, batch, row, 1, 0, a->keys});
  for (i64 key = 0; key < a->keys; key++) {
    masked &= weights[key] == -INFINITE;
    weights[key] = 0;
  }
  return masked ? 0 : NOT_A_NUMBER;
}

/* The problem as one batch has it. */
INLINE attention cut_to_length(const attention *whole, i64 batch) {
  attention a = *whole;
  if (a.lengths) a.keys = max(0, min(a.keys, a.lengths[batch / a.heads]));
  if (a.cuts_queries) a.queries = min(a.queries, a.keys);
  return a;
}

static task_range attend_in_fp32;

INLINE void attention_tasks(const int is_int16, const attention *whole, i64 begin, i64 end, void *scratch) {
  const i64 most_keys = round_up(whole->keys, LANES), value_room = round_up(whole->width, LANES), query_room = round_up(whole->depth, LANES);
  f32 *keys = scratch, *values = keys + whole->depth * most_keys, *scores = values + whole->keys * value_room;
  f32 *results = scores + TILE_ROWS * most_keys, *narrowed = results + TILE_ROWS * value_room, units[TILE_ROWS], scales[TILE_ROWS];
  const f32 **located = (const f32 **)(narrowed + TILE_ROWS * query_room), *queries[TILE_ROWS], *weights[TILE_ROWS];
  f32 key_factor = 1, value_factor = 1;

  for (i64 task = begin; task < end; task++) {
    const i64 batch = task / whole->macrotiles, first = task % whole->macrotiles * whole->macrotile_rows;
    const attention own = cut_to_length(whole, batch), *a = &own;
    const i64 past = min(first + a->macrotile_rows, a->queries), key_room = round_up(a->keys, LANES);
    if (first >= past) continue;
    for (int r = 0; r < TILE_ROWS; r++) weights[r] = scores + r * key_room;
    if (task == begin || first == 0) {
      a->locate_keys(a->job, batch, 0, a->keys, located);
      fetch_rows(located, a->keys, a->depth);
      const spread of_keys = is_int16 ? spread_of(located, a->keys, a->depth) : (spread){0};
      if (is_int16) key_factor = column_factor(a->depth, of_keys.most, of_keys.peak);
      pack_keys(is_int16, a, located, key_factor, keys);
      a->locate_values(a->job, batch, 0, a->keys, located);
      fetch_rows(located, a->keys, a->width);
      const spread of_values = is_int16 ? spread_of(located, a->keys, a->width) : (spread){0};
      if (is_int16 && !(is_even(of_keys) && is_even(of_values))) {
        const i64 next_head = min(end, (batch + 1) * whole->macrotiles);
        attend_in_fp32(whole, task, next_head, scratch);
        task = next_head - 1;
        continue;
      }
      if (is_int16) value_factor = column_factor(a->keys, most_column_squares(a, located), of_values.peak);
      pack_values(is_int16, a, located, value_factor, values);
    }
    for (i64 row = first, left = ceil_div(past - first, TILE_ROWS); left; left--) {
      if (a->keys > 1024 && !is_wanted(a->job)) return; /* one head can take seconds */
      const int count = even_share(past - row, left);
      a->locate_queries(a->job, batch, row, count, queries);
      if (is_int16) round_rows(queries, count, 1, a->depth, 0, narrowed, query_room, units);
      for (int r = 0; is_int16 && r < count; r++) units[r] *= COLUMN_NORM / key_factor;
      multiply_rows(queries, count, a->depth, keys, a->keys, scores, is_int16 ? units : 0);
      if (a->keys) a->score(a->job, (tile){scores, key_room, batch, row, count, 0, a->keys});
      exponentiate(scores, key_room, count, a->keys, scales);
      for (int r = 0; r < count; r++)
        if (scales[r] == INFINITE) scales[r] = a->keys ? scale_of_empty_row(a, scores + r * key_room, batch, row + r) : 0;
      if (is_int16) round_rows(weights, count, 1, a->keys, 0, scores, key_room, units);
      for (int r = 0; is_int16 && r < count; r++) units[r] *= scales[r] * (COLUMN_NORM / value_factor);
      multiply_rows(weights, count, a->keys, values, a->width, results, is_int16 ? units : 0);
      for (int r = 0; !is_int16 && r < count; r++)
        for (f32 *p = results + r * value_room; p < results + (r + 1) * value_room; p += LANES)
          store_f32(p, load_f32(p, LANES) * scales[r], LANES);
      a->finish(a->job, (tile){results, value_room, batch, row, count, 0, a->width});
      row += count;
    }
  }
}

INLINE f32v dot_by_lane(const f32 *x, const f32 *y, i64 length) {
  f32v sum = 0;
  FOR_VECTORS(i, 0, length, { sum += load_f32(x + i, lanes) * load_f32(y + i, lanes); })
  return sum;
}

/* Cached keys and values come from memory. Fetching this many rows ahead gives Whisper's decoder 5% on Zen 3. */
#define LONE_QUERY_LEAD 16

/* For a lone query, as in decoding: packing a head would take several times as long as reading it where it lies. */
static void attend_unpacked(const void *context, i64 begin, i64 end, void *scratch) {
  const attention *whole = context;
  f32 *scores = scratch, *results = scores + round_up(whole->keys, LANES), scale;
  const f32 **rows = (const f32 **)(results + round_up(whole->width, LANES)), *query;
  for (i64 batch = begin; batch < end; batch++) {
    const attention own = cut_to_length(whole, batch), *a = &own;
    a->locate_queries(a->job, batch, 0, 1, &query);
    a->locate_keys(a->job, batch, 0, a->keys, rows);
    for (i64 key = 0; key < a->keys; key += LANES) {
      f32v square[LANES], total = 0;
      fetch_rows(rows + key + LONE_QUERY_LEAD, min(LANES, a->keys - key - LONE_QUERY_LEAD), a->depth);
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = dot_by_lane(query, rows[min(key + i, a->keys - 1)], a->depth);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) total += square[i];
      store_f32(scores + key, total, LANES);
    }
    a->score(a->job, (tile){scores, 0, batch, 0, 1, 0, a->keys});
    exponentiate(scores, 0, 1, a->keys, &scale);
    if (scale == INFINITE) scale = scale_of_empty_row(a, scores, batch, 0);
    a->locate_values(a->job, batch, 0, a->keys, rows);
    FOR_VECTORS(i, 0, a->width, { store_f32(results + i, 0, LANES); })
    for (i64 key = 0; key < a->keys; key += 4) {
      fetch_rows(rows + key + LONE_QUERY_LEAD, min(4, a->keys - key - LONE_QUERY_LEAD), a->width);
      FOR_VECTORS(i, 0, a->width, {
        f32v sum = 0;
        UNROLLED for (int k = 0; k < 4; k++)
          if (key + k < a->keys) sum += scores[key + k] * load_f32(rows[key + k] + i, lanes);
        store_f32(results + i, load_f32(results + i, LANES) + sum * scale, LANES);
      })
    }
    a->finish(a->job, (tile){results, 0, batch, 0, 1, 0, a->width});
  }
}

static void attend_in_fp32(const void *a, i64 begin, i64 end, void *scratch) { attention_tasks(0, a, begin, end, scratch); }
static void attend_in_int16(const void *a, i64 begin, i64 end, void *scratch) { attention_tasks(1, a, begin, end, scratch); }

static __attribute__((noinline)) void run_attention(attention a) {
  if (!a.batches || !a.queries || !a.width) return;
  /* Each macrotile of a head packs it again, so heads are cut only when there are too few to share out. */
  const i64 wanted = a.job->threads > 1 ? ceil_div(4 * a.job->threads, a.batches) : 1;
  a.macrotile_rows = round_up(ceil_div(a.queries, wanted), 4 * TILE_ROWS);
  a.macrotiles = ceil_div(a.queries, a.macrotile_rows);
  const i64 work = a.batches * (a.queries + LANES) * ceil_div(a.keys, LANES) * (a.depth + a.width + 20);
  if (a.queries == 1 && a.keys) return parallel_for(a.job, attend_unpacked, &a, a.batches, work / 4);
  parallel_for(a.job, a.in_int16 && a.keys <= MOST_KEYS_IN_INT16 ? a.in_int16 : attend_in_fp32, &a, a.batches * a.macrotiles, work);
}
