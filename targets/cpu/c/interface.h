/* The interface of ilc.h: threads, arenas and error messages around the generated program.
 *
 * A host includes it last. It first defines what posix.h does, and `prefer_huge_pages`. */
#include "library.h"
#include "processor.h"
#include "python.h"
#include "threads.h"

#define ILC_API EXPORTED
#include "ilc.h"

/* Calls leave their arenas for the next ones. More calls at once than this allocate their own each time. */
#define SPARE_ARENAS 64
/* A larger arena stays only while calls keep needing it. Freeing one this large gives it back to the system. */
#define LARGE_ARENA (32 << 20)
#define HUGE_PAGE (2 << 20)

typedef struct {
  i64 bytes;
  allocation allocations[ALLOCATION_COUNT + 1]; /* for sizes that depend on data. New ones would fault on every page */
  _Alignas(ARENA_ALIGNMENT) char memory[];
} arena;

struct ilc_model {
  _Alignas(64) const char *weights;
  char *derived;
  pool *pool;
  _Atomic i64 draws;
  timer *timers;
  python python;
  _Atomic i64 last_need; /* the bytes of arena that the last call used */
  arena *_Atomic spare[SPARE_ARENAS];
};

static void time_steps(ilc_model *model, int64_t *timers) { model->timers = (timer *)timers; }

static char *regrow(char *data, i64 old_bytes, i64 bytes) { return realloc(data, bytes); }

static i64 publish(const job *job, const void *data, i64 bytes) {
  void *copy = realloc(0, max(bytes, 1));
  if (copy) __builtin_memcpy(copy, data, bytes);
  else fail(job, &NO_MEMORY, bytes, 0);
  return (i64)copy;
}

static void free_result(ilc_result *result) {
  free((void *)result->address);
  result->address = 0;
}

static int report(const failure *failure, char *error) {
  if (failure->fault && error) {
    const int used = snprintf(error, ILC_ERROR_SIZE, "%.*s", ILC_ERROR_SIZE - 128, failure->fault->subject);
    snprintf(error + used, ILC_ERROR_SIZE - used, failure->fault->numbers, failure->first, failure->second);
  }
  return failure->fault != 0;
}

static int refuse(const char *subject, const char *numbers, i64 first, i64 second, char *error) {
  return report(&(failure){&(fault){subject, numbers}, first, second}, error);
}

static void *allocate(i64 bytes) {
  const i64 alignment = bytes > HUGE_PAGE / 2 ? HUGE_PAGE : ARENA_ALIGNMENT, whole = round_up(bytes, alignment);
  void *memory = allocate_aligned(alignment, whole);
  if (memory && alignment == HUGE_PAGE) prefer_huge_pages(memory, whole);
  return memory;
}

static void free_arena(arena *unwanted) {
  for (int i = 0; unwanted && i <= ALLOCATION_COUNT; i++) free(unwanted->allocations[i].data);
  free_aligned(unwanted);
}

/* Up to LARGE_ARENA bytes of them, since the next call's needs are not known. */
static void keep_allocations(arena *keeper, const state *state) {
  for (i64 i = 0, room = LARGE_ARENA; i <= ALLOCATION_COUNT; i++) {
    allocation each = state->allocations[i];
    if (each.bytes > room) free(each.data), each = (allocation){0};
    keeper->allocations[i] = each, room -= each.bytes;
  }
}

static arena *take_arena(ilc_model *model, i64 bytes) {
  arena *found = 0;
  for (int i = 0; i < SPARE_ARENAS && !found; i++)
    if (model->spare[i]) found = __c11_atomic_exchange(&model->spare[i], 0, __ATOMIC_ACQUIRE);
  if (found && found->bytes >= bytes) return found;
  free_arena(found);
  found = bytes >= 0 ? allocate(sizeof(arena) + bytes) : 0;
  if (found) *found = (arena){bytes};
  return found;
}

static void leave_arena(ilc_model *model, arena *used) {
  for (int i = 0; i < SPARE_ARENAS && used; i++)
    if (!model->spare[i]) used = __c11_atomic_exchange(&model->spare[i], used, __ATOMIC_ACQ_REL);
  free_arena(used);
}

static int is_oversized(const arena *held, i64 need) { return held && held->bytes > max(LARGE_ARENA, 2 * need); }

static void return_arena(ilc_model *model, arena *used, i64 need) {
  const i64 before = __c11_atomic_exchange(&model->last_need, need, __ATOMIC_RELAXED), lasting = min(before, need);
  for (int i = 0; i < SPARE_ARENAS && before > max(LARGE_ARENA / 2, need); i++) {
    arena *spare = __c11_atomic_exchange(&model->spare[i], 0, __ATOMIC_ACQUIRE);
    is_oversized(spare, lasting) ? free_arena(spare) : leave_arena(model, spare);
  }
  is_oversized(used, lasting) ? free_arena(used) : leave_arena(model, used);
}

static __attribute__((noinline)) void close_model(ilc_model *model) {
  stop_pool(model->pool);
  for (int i = 0; i < SPARE_ARENAS; i++) free_arena(model->spare[i]);
  free_aligned(model->derived);
  free_aligned(model);
}

static __attribute__((noinline)) ilc_model *open_model(const void *weights, size_t size, int threads, char *error) {
  if (size != WEIGHT_BYTES) return refuse("wrong weights", ": %lld bytes, not %lld", size, WEIGHT_BYTES, error), NULL;
  if (threads < 1 || threads > MAX_THREADS)
    return refuse("wrong number of threads", ": %lld, not 1 to %lld", threads, MAX_THREADS, error), NULL;
  ilc_model *model = allocate_aligned(_Alignof(ilc_model), sizeof(ilc_model));
  pool *pool = model ? start_pool(threads) : 0;
  if (!pool) return free_aligned(model), refuse("the system refuses", " to start %lld threads", threads, 0, error), NULL;
  *model = (ilc_model){weights, allocate(DERIVED_BYTES + 1), pool};
  if (!model->derived) return close_model(model), refuse("out of memory", ": the weights need %lld bytes", DERIVED_BYTES, 0, error), NULL;
  derive_constants(pool, pool->threads, weights, model->derived);
  return model;
}

static __attribute__((noinline)) int find_shapes(const int64_t *dims, int64_t *sizes, char *error) {
  const job job = {.dims = (i64 *)dims, .failure = &(failure){0}};
  check_sizes(&job);
  if (!job.failure->fault) tensor_shapes(&job, (i64 *)sizes);
  return report(job.failure, error);
}

static int run_call(ilc_model *model, const int64_t *dims, const void *const *inputs, void *const *outputs, char *error,
                    caller *caller) {
  state state;
  start_call(&state, model->timers, IS_RANDOM ? model->draws += DRAWS_PER_CALL : 0);
  state.caller = caller;
  const job job = {.dims = (i64 *)dims, .failure = &(failure){0}, .pool = model->pool, .threads = model->pool->threads,
                   .patience = PATIENCE};
  check_sizes(&job);
  if (job.failure->fault) return report(job.failure, error);
  plan plan;
  make_plan(&job, &plan);
  arena *arena = take_arena(model, plan.bytes);
  if (!arena) return refuse("out of memory", ": inputs of these sizes need %lld bytes", plan.bytes, 0, error);
  for (int i = 0; i <= ALLOCATION_COUNT; i++) state.allocations[i] = arena->allocations[i];
  run_steps(job, &state, &plan, arena->memory, model->weights, model->derived, inputs, outputs);
  keep_allocations(arena, &state);
  return_arena(model, arena, plan.bytes);
  lap(&state, OUTSIDE_STEPS);
  return report(job.failure, error);
}

/* Each function has a second name, which ends in this build's TAG, so that a program can link several models. */
#define JOINED(name, tag) name##_##tag
#define TAGGED(name, tag) JOINED(name, tag)
#define EXPORT(result, name, parameters, ...)      \
  EXPORTED result name parameters { __VA_ARGS__; } \
  EXPORTED result TAGGED(name, TAG) parameters { __VA_ARGS__; }

EXPORT(BASELINE ilc_model *, ilc_open, (const void *weights, size_t size, int threads, char *error),
       return refuses_processor(error) ? 0 : open_model(weights, size, threads, error))
EXPORT(BASELINE int, ilc_shapes, (const int64_t *dims, int64_t *sizes, char *error),
       return refuses_processor(error) || find_shapes(dims, sizes, error))
EXPORT(int, ilc_run, (ilc_model *model, const int64_t *dims, const void *const *inputs, void *const *outputs, char *error),
       return run_call(model, dims, inputs, outputs, error, 0))
EXPORT(void, ilc_free, (ilc_result *result), free_result(result))
EXPORT(void, ilc_time_steps, (ilc_model *model, int64_t *timers), time_steps(model, timers))
EXPORT(BASELINE void, ilc_close, (ilc_model *model), if (model) close_model(model))

/* These two are for ilc's own loader. */
EXPORTED void ilc_attach_python(ilc_model *model, const python *python) { model->python = *python; }

/* It is called with the GIL. If a signal's handler raises, it fails with that exception set. */
EXPORTED int ilc_run_with_python(ilc_model *model, const int64_t *dims, const void *const *inputs, void *const *outputs, char *error) {
  caller caller = {&model->python, model->python.save_thread()};
  const int failed = run_call(model, dims, inputs, outputs, error, model->python.main_thread == thread_id() ? &caller : 0);
  model->python.restore_thread(caller.thread_state);
  return failed;
}
