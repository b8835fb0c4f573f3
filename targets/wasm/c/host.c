/* The module's interface. Its memory is the stack, the constants, the threads, the weights, what is derived from
 * them, and then one call's tensors and arena. A loader writes `exchange.dims`, calls `prepare`, copies the inputs in,
 * calls `run`, and copies the outputs out. Both functions return 0, or the address of `exchange.failure`. */
#include "program.c"

#include "compression.h"

#define EXPORT(name) __attribute__((export_name(#name))) name
#define PAGE 65536
#define MEMORY_LIMIT (1ll << 32)

#if SHARED
#include "threads.h"
#else
#define THREAD_BYTES 0
#define the_pool() 0
#define thread_count() 1
/* Inlined into every kernel, it would add a kilobyte to the smallest module. */
static __attribute__((noinline)) void parallel_for(const job *job, task_range *run, const void *context, i64 count, i64 work) {
  serial_for(job, run, context, count, work);
}
#endif

/* All of it but `failure` is i64, so that loaders need no table of offsets. An output with a size of -1 depends on the
 * data: after `run`, its address holds the address of its elements, and then its shape. */
static struct {
  i64 dims[DIM_COUNT];
  i64 addresses[TENSOR_COUNT]; /* of the inputs, and then of the outputs */
  i64 sizes[RANK_TOTAL];       /* their shapes, one after another */
  failure failure;
} exchange;

static plan prepared;
static char *arena;
static i64 planned_end, end; /* of the memory in use */
extern char __heap_base;

void *EXPORT(exchange_address)(void) { return &exchange; }
char *EXPORT(weights_address)(void) { return (char *)round_up((u32)&__heap_base + THREAD_BYTES, PAGE); }

/* The file has a `compressed_part`, the defaults of optional inputs, and then the program's own weights. */
static char *program_weights(void) { return weights_address() + PREFIX_BYTES; }
static char *derived_address(void) { return program_weights() + round_up(RESTORING_BYTES(WEIGHT_BYTES), ARENA_ALIGNMENT); }

/* The module has no clock. A host that wants timers puts one in the table of functions, and passes its place or 0. */
static i64 (*clock)(void);
static timer timers[FIRST_STEP + STEP_COUNT + UNKNOWN_COUNT];
timer *EXPORT(time_steps)(i64 (*given)(void)) { return clock = given, timers; }
static i64 nanoseconds(void) { return clock(); }

static job new_job(void) {
  exchange.failure.fault = 0;
  return (job){.dims = exchange.dims, .failure = &exchange.failure, .pool = the_pool(), .threads = thread_count()};
}

static failure *outcome(void) { return exchange.failure.fault ? &exchange.failure : 0; }

/* The slack lets widen_rows read past a tensor. */
static int grow_to(i64 bytes) {
  const i64 missing = ceil_div(bytes + ARENA_ALIGNMENT, PAGE) - __builtin_wasm_memory_size(0);
  return bytes < MEMORY_LIMIT && (missing <= 0 || (i32)__builtin_wasm_memory_grow(0, missing) >= 0);
}

/* Nothing is freed before the next call. Allocations double, so at most half is wasted. */
static char *regrow(char *data, i64 old_bytes, i64 bytes) {
  char *grown = (char *)(u32)end;
  if (!grow_to(end + bytes)) return 0;
  end += round_up(bytes, ARENA_ALIGNMENT);
  __builtin_memcpy(grown, data, old_bytes);
  return grown;
}

static i64 publish(const job *job, const void *data, i64 bytes) { return (u32)data; }

failure *EXPORT(prepare)(void) {
  static const fault no_room = {"out of memory", ": inputs of these sizes need %lld bytes, and a module has at most %lld"};
  const job job = new_job();
  check_sizes(&job);
  if (outcome()) return outcome();
  tensor_shapes(&job, exchange.sizes);
  make_plan(&job, &prepared);

  end = (u32)derived_address() + (i64)DERIVED_BYTES;
  for (int tensor = 0, axis = 0; tensor < TENSOR_COUNT; tensor++) {
    i64 bytes = TENSORS[tensor].element_bytes;
    int is_late = 0;
    for (int i = 0; i < TENSORS[tensor].rank; i++, axis++) bytes *= exchange.sizes[axis], is_late |= exchange.sizes[axis] < 0;
    if (is_late) bytes = (1 + TENSORS[tensor].rank) * sizeof(i64);
    exchange.addresses[tensor] = end;
    end += round_up(bytes, ARENA_ALIGNMENT);
  }
  arena = (char *)(u32)end;
  planned_end = end + prepared.bytes;
  if (!grow_to(planned_end)) return fail(&job, &no_room, planned_end, MEMORY_LIMIT), outcome();
  static int is_set_up;
  if (is_set_up) return 0;
  decompress((u8 *)program_weights(), WEIGHT_BYTES, *(const compressed_part *)weights_address());
  if (SETUP_COUNT) derive_constants(job.pool, job.threads, program_weights(), derived_address());
  is_set_up = 1;
  return 0;
}

/* A module cannot look at the world, so whoever wants to stop a call does it from another thread, by setting
 * `exchange.failure`. Handing a call to a thread is worth it only after `run_briefly` has given up on it. */
static const fault TOO_LONG = {"", ""}; /* no user sees it */
#define BRIEF_WORK (4 * PATIENCE)

static int is_brief;
static i64 draws;

static void poll_host(const job *job) {
  if (is_brief) fail(job, &TOO_LONG, 0, 0);
}

failure *EXPORT(run)(void) {
  void *tensors[TENSOR_COUNT];
  for (int i = 0; i < TENSOR_COUNT; i++) tensors[i] = (void *)(u32)exchange.addresses[i];
  end = planned_end;
  state state;
  start_call(&state, clock ? timers : 0, IS_RANDOM ? draws += DRAWS_PER_CALL : 0);
  job job = new_job();
  job.patience = BRIEF_WORK;
  run_steps(job, &state, &prepared, arena, program_weights(), derived_address(), (const void *const *)tensors, tensors + INPUT_COUNT);
  return outcome();
}

/* As `run`, or -1 if that would take over some milliseconds. The call can then be made again, with the same result. */
i32 EXPORT(run_briefly)(void) {
  const i64 before = draws;
  is_brief = 1;
  const failure *failed = run();
  is_brief = 0;
  if (!failed || failed->fault != &TOO_LONG) return (i32)failed;
  draws = before;
  return -1;
}
