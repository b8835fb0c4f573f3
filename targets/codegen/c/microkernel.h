/* The microkernel: a tile of up to TILE_ROWS by TILE_VECTORS sums that stay in registers. */
#pragma once
#include "dot.h"
#include "job.h"

#define TILE_COLUMNS (TILE_VECTORS * LANES)

/* A MIXED_INT8 panel is one run, with a schedule: these, and then the first word of each step. See ir/formats.py. */
enum { END_OF_SMALL, END_OF_PLAIN, SCHEDULE_HEAD };

typedef struct {
  const word *const *rows; /* the run of tap t in row r is at rows[r * row_stride + t] + skip */
  i64 row_stride, taps, skip, depth;
  const word *panel; /* taps * depth rows of whole vectors */
  f32 *sums;
  i64 sums_stride;
  int resume;        /* add to the sums, in place of starting from zero */
  const char *ahead; /* weights that are wanted soon, fetched `ahead_step` bytes for each step of the depth */
  i64 ahead_step;
  int is_alone;      /* no other tile fetches any of them */
  int is_repeated;   /* in a loop, whose turns read the same weights */
  const f32 *units;  /* of row r at [r * unit_stride]. They make floats of the sums of SCALED_INT16: see int16.h */
  i64 unit_stride;
  const u16 *schedule; /* with one, `depth` is the panel's whole depth */
} tile_gemm;

typedef void microkernel(int rows, int vectors, const tile_gemm *);
/* What words hold. From INT16 on, the sums are int32. */
typedef enum { FP32, SCALED_INT16, INT16, INT8, ANY_INT8, SMALL_INT8, MIXED_INT8 } format;

/* Whether int8 is multiplied as int16. Its rows have then been widened, and its weights are as they are loaded. Each word
 * takes two steps, with a whole word of the row and half of the weights' words in each. */
#if DOT_BY_INT16
#define WIDENS(kind) ((kind) > INT16)
#else
#define WIDENS(kind) ((kind) == ANY_INT8)
#endif
INLINE int steps_per_word(const format kind) { return 1 + WIDENS(kind); }
INLINE int uses_int16(const format kind) { return kind == SCALED_INT16 || kind == INT16 || WIDENS(kind); }

INLINE f32v load_weights(const format kind, const word *p) {
  return WIDENS(kind) ? AS(f32v, CONVERT(*(const narrow_weights *)p, int16v)) : load_f32(p, LANES);
}

INLINE f32v accumulate(const format kind, f32v sum, const word *x, f32v weights) {
  if (kind == FP32) return sum + *x * weights;
  const i32v values = AS(i32, *x), w = AS(i32v, weights);
  return AS(f32v, uses_int16(kind) ? dot_int16(AS(i32v, sum), values, w) : dot(AS(i32v, sum), values, w));
}

#if DOT_OF_TWO_WORDS
/* With two words of weights in registers, there is room for the sums of only half a tile. AVX-512 has the loads to
 * spare for reading them again in each row, which gives MiniLM 7%. */
#define REREADS (LANES == 16)
#define ROWS_TOGETHER (REREADS ? TILE_ROWS : 3)

/* Words k and k + 1, by the instructions that are exact for weights of this kind. */
INLINE void multiply_two_words(const format kind, const int rows, const int vectors, i32v sums[][TILE_VECTORS], const word *run[],
                               const i32 *panel, i64 k) {
  panel += k * vectors * LANES;
  UNROLLED for (int r = 0; r < rows; r++) {
    if (REREADS) __asm__ volatile("" : "+r"(panel)); /* or clang would keep them */
    const i32v x[2] = {AS(i32, run[r][k]), AS(i32, run[r][k + 1])};
    UNROLLED for (int v = 0; v < vectors; v++) {
      const i32v first = load_i32(panel + v * LANES, LANES), second = load_i32(panel + (vectors + v) * LANES, LANES);
      sums[r][v] = kind == SMALL_INT8 ? dot_two(sums[r][v], x, first, second)
                   : kind == INT8     ? dot(dot(sums[r][v], x[0], first), x[1], second)
                                      : dot_any(dot_any(sums[r][v], x[0], first), x[1], second);
    }
  }
}

INLINE void multiply_by_twos(const format kind, const int first, const int rows, const int vectors, const tile_gemm *p) {
  i32v sums[TILE_ROWS][TILE_VECTORS] = {0};
  i32 *const out = (i32 *)p->sums + first * p->sums_stride;
  const i64 stride = p->sums_stride, depth = p->depth, ahead_step = p->ahead_step << REREADS;
  const i32 *panel = (const i32 *)p->panel;
  const u16 *const schedule = p->schedule;
  const i64 half = p->taps * depth / 2 * ahead_step;
  const char *ahead = p->ahead + (first ? half : 0);
  if (p->resume)
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = load_i32(out + r * stride + v * LANES, LANES);
  for (i64 tap = 0; tap < p->taps; tap++, panel += depth * vectors * LANES) {
    const word *run[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) run[r] = p->rows[(first + r) * p->row_stride + tap] + p->skip;
    i64 step = 0;
    for (const i64 small = kind == SMALL_INT8 ? depth / 2 : schedule[END_OF_SMALL]; step < small; step++, ahead += ahead_step) {
      __builtin_prefetch(ahead, 0, 2);
      if (REREADS) __builtin_prefetch(ahead + 64, 0, 2);
      if (!REREADS && !first && rows < ROWS_TOGETHER) __builtin_prefetch(ahead + half, 0, 2); /* no other rows will */
      multiply_two_words(SMALL_INT8, rows, vectors, sums, run, panel, kind == SMALL_INT8 ? 2 * step : schedule[SCHEDULE_HEAD + step]);
    }
    if (kind == SMALL_INT8) continue;
    for (; step < schedule[END_OF_PLAIN]; step++, ahead += ahead_step) {
      __builtin_prefetch(ahead, 0, 2);
      multiply_two_words(INT8, rows, vectors, sums, run, panel, schedule[SCHEDULE_HEAD + step]);
    }
    for (; step < depth / 2; step++) multiply_two_words(ANY_INT8, rows, vectors, sums, run, panel, schedule[SCHEDULE_HEAD + step]);
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++) store_i32(out + r * stride + v * LANES, sums[r][v], LANES);
}
#endif

/* What stays in registers while a tile goes down the depth. */
typedef struct {
  f32v sums[TILE_ROWS][TILE_VECTORS];
  i32v of_zeros[TILE_VECTORS];
  const word *run[TILE_ROWS], *panel;
  const char *ahead;
} cursor;

INLINE void multiply_step(const format kind, const int rows, const int vectors, cursor *c, __SIZE_TYPE__ k) {
  f32v weights[TILE_VECTORS];
  UNROLLED for (int v = 0; v < vectors; v++, c->panel += LANES / steps_per_word(kind)) weights[v] = load_weights(kind, c->panel);
#if DOT_OF_TWO_VECTORS
  if (vectors == 2 && uses_int16(kind)) {
    UNROLLED for (int r = 0; r < rows; r++) dot_int16_twice(c->sums[r], c->run[r] + k, weights);
    return;
  }
#endif
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++) c->sums[r][v] = accumulate(kind, c->sums[r][v], c->run[r] + k, weights[v]);
#if DOT_OF_ZEROS_COUNTS
  if (kind != FP32) UNROLLED for (int v = 0; v < vectors; v++) c->of_zeros[v] = dot(c->of_zeros[v], 0, AS(i32v, weights[v]));
#endif
}

INLINE void store_sums(const format kind, const int rows, const int vectors, const cursor *c, f32 *out, i64 stride, const f32 *units,
                       i64 unit_stride, const int adds) {
  UNROLLED for (int r = 0; r < rows; r++) {
    const f32v unit = kind == SCALED_INT16 ? units[r * unit_stride] : 0;
    UNROLLED for (int v = 0; v < vectors; v++) {
      const i32v whole = AS(i32v, c->sums[r][v]) - c->of_zeros[v];
      f32 *const at = out + r * stride + v * LANES;
      if (kind != SCALED_INT16) store_i32((i32 *)at, whole, LANES);
      else store_f32(at, adds ? load_f32(at, LANES) + CONVERT(whole, f32v) * unit : CONVERT(whole, f32v) * unit, LANES);
    }
  }
}

/* Some tiles have a better loop than the plain one. It returns how many of the steps it has taken. */
#ifdef __wasm__
/* There is no prefetch, but a load now and then keeps the processor's own going, which gives 15% at 16 rows. The exits
 * keep V8 from loading all the steps' operands first, and spilling them. Beside this loop, its plain one for int8 is a
 * tenth slower. */
INLINE __SIZE_TYPE__ multiply_run(const format kind, const int rows, cursor *c, __SIZE_TYPE__ depth, const tile_gemm *p) {
  const int ahead_step = p->ahead_step;
  if (kind > SCALED_INT16 || WEIGHT_BYTES + DERIVED_BYTES <= NEAR_BYTES || rows < TILE_ROWS || ahead_step < 4 || !depth) return 0;
  for (int left = depth;; left -= 8, c->ahead += 8 * ahead_step) {
    if ((u32)c->ahead >> 16 < __builtin_wasm_memory_size(0)) (void)*(volatile const char *)c->ahead;
    UNROLLED for (int i = 0; i < 8; i++) {
      multiply_step(kind, rows, TILE_VECTORS, c, i);
      if (left == i + 1) return depth;
    }
    UNROLLED for (int r = 0; r < rows; r++) c->run[r] += 8;
  }
}
#else
/* How many bytes ahead a repeated row fetches its weights, which come from the outer caches. */
#define REPEATED_LEAD 1024
INLINE __SIZE_TYPE__ multiply_run(const format kind, const int rows, cursor *c, __SIZE_TYPE__ depth, const tile_gemm *p) {
  const i64 ahead_step = p->ahead_step / steps_per_word(kind), step = sizeof(f32v) / steps_per_word(kind), apart = p->taps * depth * step;
  __SIZE_TYPE__ k = 0;
  /* A lone row waits for memory, which gives a tenth more to several streams than to one. */
  if (rows == 1 && p->is_alone)
    for (; k < depth; k++, c->ahead += step) {
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) __builtin_prefetch(c->ahead + v * apart, 0, 2);
      multiply_step(kind, rows, TILE_VECTORS, c, k);
    }
  /* With its weights in the cache, AVX2's two sums wait for each other. So four rows of the tile take the steps in turn. */
  if (LANES == 8 && TILE_ROWS >= 4 && rows == 1 && p->is_repeated) {
    for (; k + 4 <= depth; k += 4)
      UNROLLED for (int i = 0; i < 4; i++) {
        if (i % steps_per_word(kind) == 0) __builtin_prefetch((const char *)c->panel + REPEATED_LEAD);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++, c->panel += LANES / steps_per_word(kind))
          c->sums[i][v] = accumulate(kind, c->sums[i][v], c->run[0] + k + i, load_weights(kind, c->panel));
      }
    UNROLLED for (int i = 1; i < 4; i++)
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        const f32v part = c->sums[i][v], sum = c->sums[0][v];
        c->sums[0][v] = kind == FP32 ? sum + part : AS(f32v, AS(i32v, sum) + AS(i32v, part)), c->sums[i][v] = 0;
      }
  }
  /* Where many tiles share the fetching, each has little of it to do. */
  if (UNROLLED_STEPS > 1 && rows == TILE_ROWS && ahead_step <= 32)
    for (; k < depth / UNROLLED_STEPS * UNROLLED_STEPS; k += UNROLLED_STEPS, c->ahead += UNROLLED_STEPS * ahead_step)
      UNROLLED for (int i = 0; i < UNROLLED_STEPS; i++) {
        if (i % 2 == 0) __builtin_prefetch(c->ahead + 32 * i, 0, 2);
        multiply_step(kind, rows, TILE_VECTORS, c, k + i);
      }
  return k;
}
#endif

INLINE void multiply_tile_of(const format kind, const int rows, const int vectors, const int prefetches, const tile_gemm *p) {
#if DOT_OF_TWO_WORDS
  if (kind >= SMALL_INT8) {
    multiply_by_twos(kind, 0, min(rows, ROWS_TOGETHER), vectors, p);
    if (rows > ROWS_TOGETHER) multiply_by_twos(kind, ROWS_TOGETHER, rows - ROWS_TOGETHER, vectors, p);
    return;
  }
#endif
  cursor c = {.panel = p->panel, .ahead = p->ahead};
  const i64 ahead_step = p->ahead_step / steps_per_word(kind);
  const __SIZE_TYPE__ depth = p->depth * steps_per_word(kind);
  if (p->resume && kind != SCALED_INT16)
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < vectors; v++) c.sums[r][v] = load_f32(p->sums + r * p->sums_stride + v * LANES, LANES);

  for (i64 tap = 0; tap < p->taps; tap++) {
    UNROLLED for (int r = 0; r < rows; r++) c.run[r] = p->rows[r * p->row_stride + tap] + p->skip * steps_per_word(kind);
    __SIZE_TYPE__ k = prefetches && vectors == TILE_VECTORS ? multiply_run(kind, rows, &c, depth, p) : 0;
    _Pragma("clang loop unroll(disable)") for (; k < depth; k++, c.ahead += ahead_step) {
      if (prefetches) __builtin_prefetch(c.ahead, 0, 2);
      if (prefetches && vectors * sizeof(f32v) > 128) __builtin_prefetch(c.ahead + 64, 0, 2);
      multiply_step(kind, rows, vectors, &c, k);
    }
  }
  if (p->resume && kind == SCALED_INT16) store_sums(kind, rows, vectors, &c, p->sums, p->sums_stride, p->units, p->unit_stride, 1);
  else store_sums(kind, rows, vectors, &c, p->sums, p->sums_stride, p->units, p->unit_stride, 0);
}

/* One copy for each size of tile, so that edges cost only what they compute. TILE_WIDTHS has a bit for each number of
 * vectors that the program can ask for. */
#define TILE_CASE(r, v) \
  if (r <= TILE_ROWS && TILE_WIDTHS >> v & 1 && rows == r && vectors == v) return multiply_tile_of(kind, r, v, 1, p);
#define TILE_CASES(r) TILE_CASE(r, 4) TILE_CASE(r, 3) TILE_CASE(r, 2) TILE_CASE(r, 1)
_Static_assert(TILE_ROWS <= 6 && TILE_VECTORS <= 4, "a larger tile needs more cases");

#define MICROKERNEL(name, of)                                                                \
  static __attribute__((noinline)) void name(int rows, int vectors, const tile_gemm *p) { \
    const format kind = of;                                                                \
    TILE_CASES(6) TILE_CASES(5) TILE_CASES(4) TILE_CASES(3) TILE_CASES(2) TILE_CASES(1)      \
    __builtin_trap();                                                                        \
  }
MICROKERNEL(multiply_fp32, FP32)
MICROKERNEL(multiply_scaled_int16, SCALED_INT16)
MICROKERNEL(multiply_int16, INT16)
MICROKERNEL(multiply_int8, INT8)
MICROKERNEL(multiply_any_int8, ANY_INT8)
MICROKERNEL(multiply_small_int8, SMALL_INT8)
MICROKERNEL(multiply_mixed_int8, MIXED_INT8)

/* The rows of the next tile, when `left` remain for `tiles`. Even tiles avoid a last one too thin to hide latency. */
INLINE int even_share(i64 left, i64 tiles) { return left > tiles * (TILE_ROWS - 1) ? TILE_ROWS : ceil_div(left, tiles); }
