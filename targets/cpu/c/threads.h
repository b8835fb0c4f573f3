/* The thread pool, on the host's threads and events. */
#pragma once

typedef struct {
  event alarm;
  thread handle;
  int process;
} system_thread;

#include "pool.h"

INLINE void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("yield");
#endif
}

/* The child has no workers, and an alarm that one was using may never be free again. */
static int was_forked(const pool *pool) { return pool->members[0].thread.process != process_id(); }
static void sleep_until_woken(member *self) { await_event(&self->thread.alarm); }

static void raise_alarm(member *worker) {
  if (!was_forked(worker->pool)) set_event(&worker->thread.alarm);
}

static void wait_for_slow_workers(pool *pool) {
  if (was_forked(pool)) pool->working = 0; /* the fork caught a worker looking for tasks */
  else yield_core();
}

static void stop_pool(pool *pool) {
  pool->stopping = 1;
  for (int i = 1; i < pool->threads && !was_forked(pool); i++) {
    system_thread *worker = &pool->members[i].thread;
    set_event(&worker->alarm);
    join_thread(worker->handle);
    close_event(&worker->alarm);
  }
  free_aligned(pool);
}

static pool *start_pool(int threads) {
  const size_t bytes = sizeof(pool) + threads * sizeof(member);
  pool *pool = allocate_aligned(64, bytes);
  if (!pool) return 0;
  __builtin_memset(pool, 0, bytes);
  pool->members[0].thread.process = process_id();
  for (pool->threads = 1; pool->threads < threads; pool->threads++) {
    member *worker = &pool->members[pool->threads];
    worker->pool = pool;
    if (!open_event(&worker->thread.alarm)) return stop_pool(pool), NULL;
    if (!start_thread(&worker->thread.handle, work, worker)) return close_event(&worker->thread.alarm), stop_pool(pool), NULL;
  }
  return pool;
}
