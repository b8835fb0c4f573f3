/* What a kernel is given, and the services that it needs from its host. There is no other state. */
#pragma once
#include "vector.h"

/* `subject` holds the model's own names, so it is printed and never used as a format. `numbers` formats two i64. */
typedef struct {
  const char *subject, *numbers;
} fault;

typedef struct {
  const fault *fault;
  i64 first, second;
} failure;

typedef struct {
  char *data;
  i64 bytes;
} allocation;

/* Totals over calls. The first is of the time outside the steps, the second of the clock alone; then one for each step.
 * After those, `laps` has the value with which each unknown ended the last call. */
typedef struct {
  i64 nanoseconds, laps;
} timer;

/* What the steps between kernels change. */
typedef struct {
  int next;  /* step */
  i64 draws; /* numbers each random tensor. The host starts each call at a number of its own */
  timer *timers; /* if the call is timed */
  i64 last_lap;
  struct caller *caller; /* what the host needs for its polls */
  char *scratch;
  i64 scratch_bytes;
  allocation allocations[ALLOCATION_COUNT + 1]; /* the last is for scratch that has outgrown its plan */
} state;

typedef struct {
  i64 *dims; /* those of the inputs, then the unknowns */
  state *state;
  void *const *operands;
  failure *failure;
  struct pool *pool;
  int threads;
  char *scratch; /* `scratch_bytes` for each thread */
  i64 scratch_bytes;
  i64 first_pixel, pixels; /* if a convolution is to make only some whole lines */
  i64 patience;            /* the work that is left before the next poll. Each thread counts in its own job */
} job;

typedef struct {
  void (*kernel)(const job *);
  int first, count; /* of OPERANDS */
} step;

typedef struct {
  enum { IN_WEIGHTS, IN_DERIVED, IN_SLOT, IN_ALLOCATION, IN_INPUT, IN_OUTPUT, IN_LINE_BUFFER } place;
  i64 position;
} operand;

/* A module with no threads then leaves out the arithmetic of sharing. */
#if defined __wasm__ && !SHARED
#define threads_of(job) 1
#else
#define threads_of(job) (job)->threads
#endif

#define DRAWS_PER_CALL (1ll << 24)

typedef void task_range(const void *context, i64 begin, i64 end, void *scratch);

/* Runs tasks 0 to `count`, on several threads if `work`, in vector instructions, is worth it. */
static void parallel_for(const job *job, task_range *run, const void *context, i64 count, i64 work);
static i64 nanoseconds(void);
/* Like realloc. When a call ends, the host frees its allocations or keeps them for another. */
static char *regrow(char *data, i64 old_bytes, i64 bytes);
/* The address at which the caller finds these bytes after the call. */
static i64 publish(const job *job, const void *data, i64 bytes);

/* The first failure is kept, and ends the call after the present kernel, or at its next poll. */
static __attribute__((noinline, cold)) void fail(const job *job, const fault *fault, i64 first, i64 second) {
  const __typeof__(*fault) *none = 0;
  if (__atomic_compare_exchange_n(&job->failure->fault, &none, fault, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    job->failure->first = first;
    job->failure->second = second;
  }
}

/* The host's chance to fail a call that is no longer wanted. Any of the call's threads may come here. */
static void poll_host(const job *job);

/* The work between two polls: some milliseconds, beside which a routine's start on a new range of tasks is nothing. */
#define PATIENCE (1 << 23)

/* Another thread may be failing it. */
INLINE int has_failed(const job *job) { return __atomic_load_n(&job->failure->fault, __ATOMIC_RELAXED) != 0; }

INLINE int loses_patience(const job *self, i64 work) { return __builtin_expect((((job *)self)->patience -= work) < 0, 0); }

/* Polls. A long task may ask, on any thread. */
INLINE int is_wanted(const job *job) { return poll_host(job), !has_failed(job); }

/* For the caller's thread. A job that has failed stays out of patience, and so starts no more tasks. */
static __attribute__((noinline)) int may_go_on(const job *self) {
  if (!is_wanted(self)) return 0;
  ((job *)self)->patience = PATIENCE;
  return 1;
}

/* Not every step says how much work it is, so each turn of a loop counts as some. Polls are dearer in WebAssembly. */
#ifdef __wasm__
#define JUMP_WORK (PATIENCE / 2048)
#else
#define JUMP_WORK (PATIENCE / 32)
#endif

INLINE void jump(const job *job, int step) {
  job->state->next = step;
  if (loses_patience(job, JUMP_WORK)) may_go_on(job);
}

INLINE i64 tasks_between_polls(i64 count, i64 work) { return work > PATIENCE ? ceil_div(count, work / PATIENCE) : count; }

static __attribute__((noinline)) void run_with_polls(const job *job, task_range *run, const void *context, i64 count, i64 work) {
  const i64 slice = tasks_between_polls(count, work);
  for (i64 begin = 0; begin < count && may_go_on(job); begin += slice) run(context, begin, min(begin + slice, count), job->scratch);
}

/* parallel_for on the caller's thread. */
INLINE void serial_for(const job *job, task_range *run, const void *context, i64 count, i64 work) {
  if (loses_patience(job, work)) run_with_polls(job, run, context, count, work);
  else run(context, 0, count, job->scratch);
}

static const fault NO_MEMORY = {"out of memory", ": a tensor whose size depends on the data needs %lld bytes"};

/* Allocations keep their contents, and grow by doubling, since a loop may add to one in every turn. */
static void reserve(const job *job, int number, f64 wanted) {
  allocation *allocation = &job->state->allocations[number];
  if (wanted <= allocation->bytes) return;
  const i64 bytes = wanted < 0x1p60 ? wanted : 0x1p60, room = max(bytes, 2 * allocation->bytes);
  char *grown = regrow(allocation->data, allocation->bytes, room);
  if (grown) *allocation = (__typeof__(*allocation)){grown, room};
  else fail(job, &NO_MEMORY, bytes, 0);
}

static void reserve_scratch(const job *job, i64 bytes) {
  state *state = job->state;
  if (bytes <= state->scratch_bytes) return;
  state->scratch_bytes = round_up(bytes, 64);
  reserve(job, ALLOCATION_COUNT, (f64)state->scratch_bytes * job->threads);
  state->scratch = state->allocations[ALLOCATION_COUNT].data;
}

INLINE void check(const job *job, const fault *fault, b8v holds, i64v values, i64 limit, int lanes) {
  if (!__builtin_reduce_or(~holds & first_lanes(lanes))) return;
  for (int lane = 0; lane < lanes; lane++)
    if (!holds[lane]) fail(job, fault, values[lane], limit);
}

/* What may be counted on to stay in the second-level cache, beside the other operands. */
#define NEAR_BYTES (320 * 1024)

/* GEMMs go through memory 4 bytes at a time: a float, or four 8-bit integers that need not be aligned. */
typedef f32 word __attribute__((aligned(1)));

/* Results that a routine hands to generated code, while they are still in the nearest cache. */
typedef struct {
  f32 *values;
  i64 stride, batch, row, rows, column, columns;
} tile;

typedef void tile_function(const job *, tile);
/* Writes a pointer for each tap of each of `count` rows. */
typedef void row_function(const job *, i64 batch, i64 first, i64 count, const word **rows);
