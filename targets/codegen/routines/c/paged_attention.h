/* Attention over a cache in pages. Any keys and values are written to their pages first, and then any queries attend up
 * to their positions. Cross-attention does the first in the encoder's program, and the second in each step.
 *
 * A page holds PAGE_TOKENS tokens of one sequence. Each layer and head has its keys and then its values there, already
 * packed as the microkernel reads them. */
#pragma once
#include "attention.h"

#define KEY_PANEL (2 * LANES)

typedef struct {
  f32 *results, *cache;
  const f32 *queries, *keys, *values;
  const f32 *bias; /* for each head, by distance from the greatest down to 0 */
  const i64 *positions, *sequences, *pages;
  i64 tokens, table_width, page_floats, heads, key_heads, depth, distances;
  f32 scale;
} paged;

static const fault BAD_PAGE = {"the table of pages does not fit the tokens or the cache", ": %lld is not below %lld"};

static i64 paged_scratch(i64 table_width, i64 depth) {
  return TILE_ROWS * (table_width * PAGE_TOKENS + round_up(depth, LANES)) * sizeof(f32);
}

/* The keys of the page that holds this position of a token's sequence. */
INLINE f32 *page_of(const paged *a, i64 token, i64 position, i64 head) {
  const i64 page = a->pages[a->sequences[token] * a->table_width + position / PAGE_TOKENS];
  return a->cache + page * a->page_floats + head * PAGE_TOKENS * (a->depth + round_up(a->depth, LANES));
}

static void remember_tasks(const void *context, i64 begin, i64 end, void *scratch) {
  const paged *a = context;
  for (i64 task = begin; task < end; task++) {
    const i64 head = task / a->tokens, token = task % a->tokens, slot = a->positions[token] % PAGE_TOKENS;
    const i64 from = (token * a->key_heads + head) * a->depth;
    f32 *keys = page_of(a, token, a->positions[token], head), *values = keys + PAGE_TOKENS * a->depth;
    keys += slot / KEY_PANEL * KEY_PANEL * a->depth + slot % KEY_PANEL;
    for (i64 k = 0; k < a->depth; k++) keys[k * KEY_PANEL] = a->keys[from + k];
    for (i64 first = 0; first < a->depth; first += TILE_COLUMNS) {
      const i64 count = min(TILE_COLUMNS, a->depth - first);
      f32 *row = values + first * PAGE_TOKENS + slot * round_up(count, LANES);
      FOR_VECTORS(i, 0, count, store_f32(row + i, load_f32(a->values + from + first + i, lanes), LANES);)
    }
  }
}

/* Rows count the queries that share this head of keys, token after token from `token` on. */
static void attend_rows(const paged *a, i64 token, i64 head, i64 first_row, int count, f32 *scores) {
  const i64 group = a->heads / a->key_heads, room = a->table_width * PAGE_TOKENS, width = round_up(a->depth, LANES);
  const i64 length = a->positions[token + (first_row + count - 1) / group] + 1;
  f32 *results = scores + TILE_ROWS * room;
  const f32 *rows[TILE_ROWS];
  i64 places[TILE_ROWS];
  for (int r = 0; r < count; r++) {
    places[r] = ((token + (first_row + r) / group) * a->heads + head * group + (first_row + r) % group) * a->depth;
    rows[r] = a->queries + places[r];
  }

  tile_gemm t = {rows, 1, 1, .depth = a->depth, .sums_stride = room, .ahead_step = KEY_PANEL * sizeof(f32)};
  for (i64 key = 0; key < length; key += KEY_PANEL) {
    t.panel = page_of(a, token, key, head) + key % PAGE_TOKENS * a->depth, t.sums = scores + key;
    t.ahead = (const char *)(t.panel + PAGE_TOKENS * a->depth); /* the values, which are read next */
    multiply_fp32(count, KEY_PANEL / LANES, &t);
  }
  f32 scales[TILE_ROWS];
  for (int r = 0; r < count; r++) {
    f32 *row = scores + r * room;
    const i64 seen = a->positions[token + (first_row + r) / group] + 1;
    for (i64 i = 0; i < seen; i += LANES) store_f32(row + i, load_f32(row + i, LANES) * a->scale, LANES);
    if (a->bias) {
      const f32 *bias = a->bias + (head * group + (first_row + r) % group + 1) * a->distances - seen;
      FOR_VECTORS(i, 0, seen, store_f32(row + i, load_f32(row + i, LANES) + load_f32(bias + i, lanes), LANES);)
    }
    exponentiate(row, room, 1, seen, scales + r);
    for (i64 i = seen; i < length; i++) row[i] = 0;
    rows[r] = row;
  }
  t.sums_stride = width, t.ahead_step = 0;
  for (t.skip = 0; t.skip < length; t.skip += PAGE_TOKENS, t.resume = 1)
    for (i64 first = 0; first < width; first += TILE_COLUMNS) {
      t.panel = page_of(a, token, t.skip, head) + (a->depth + first) * PAGE_TOKENS, t.sums = results + first;
      t.depth = min(PAGE_TOKENS, length - t.skip);
      multiply_fp32(count, min(TILE_COLUMNS, width - first) / LANES, &t);
    }
  for (int r = 0; r < count; r++)
    FOR_VECTORS(i, 0, a->depth, {
      store_f32(a->results + places[r] + i, load_f32(results + r * width + i, LANES) * scales[r], lanes);
    })
}

/* Tokens that read the same pages go in runs that fill a tile. The task of a run's first token does all of it. */
INLINE int continues_run(const paged *a, i64 token, i64 run) {
  return token % run && a->sequences[token] == a->sequences[token - 1] && a->positions[token] >= a->positions[token - 1];
}

static void attend_tasks(const void *context, i64 begin, i64 end, void *scratch) {
  const paged *a = context;
  const i64 group = a->heads / a->key_heads, run = max(TILE_ROWS / group, 1);
  for (i64 task = begin; task < end; task++) {
    const i64 head = task / a->tokens, token = task % a->tokens;
    if (continues_run(a, token, run)) continue;
    i64 rows = group;
    for (i64 next = token + 1; next < a->tokens && continues_run(a, next, run); next++) rows += group;
    for (i64 row = 0, count, left = ceil_div(rows, TILE_ROWS); left; left--, row += count)
      attend_rows(a, token, head, row, count = even_share(rows - row, left), scratch);
  }
}

INLINE int are_below(const job *job, const i64 *numbers, i64 count, i64 limit) {
  for (i64 i = 0; i < count; i++)
    if ((u64)numbers[i] >= limit) return fail(job, &BAD_PAGE, numbers[i], limit), 0;
  return 1;
}

static __attribute__((noinline)) void paged_attention(
    const job *job, f32 *results, const f32 *queries, const f32 *keys, const f32 *values, const i64 *positions,
    const i64 *sequences, const i64 *pages, const f32 *cache, const f32 *bias, const f32 *scale, i64 tokens, i64 table_rows,
    i64 table_width, i64 pool, i64 page_floats, i64 layer_offset, i64 heads, i64 key_heads, i64 depth, i64 distances) {
  if (!are_below(job, sequences, tokens, table_rows) || !are_below(job, positions, tokens, table_width * PAGE_TOKENS) ||
      !are_below(job, pages, table_rows * table_width, pool) || (bias && !are_below(job, positions, tokens, distances)))
    return;
  const paged a = {results, (f32 *)cache + layer_offset, queries, keys, values, bias, positions, sequences, pages,
                   tokens, table_width, page_floats, heads, key_heads, depth, distances, *scale};
  if (keys) parallel_for(job, remember_tasks, &a, key_heads * tokens, key_heads * tokens * depth * 4);
  if (!queries) {
    *results = 0;
    return;
  }
  i64 seen = 0;
  for (i64 token = 0; token < tokens; token++) seen += positions[token] + 1;
  /* One token's share is bound by memory, which takes longer than its instructions say. */
  parallel_for(job, attend_tasks, &a, key_heads * tokens, seen * (heads + 8 * key_heads) * depth * 2 / LANES);
}
