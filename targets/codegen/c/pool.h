/* The thread pool. Workers spin briefly after each kernel, and then sleep.
 *
 * Each thread starts on its own part of the tasks and then helps with the others'. The caller waits only for tasks
 * that a worker has begun, so a worker that is asleep, descheduled or lost in a fork costs speed and nothing else.
 *
 * The host defines the type `system_thread` first, and the functions that are declared here. */
#pragma once
#include "job.h"

#define MAX_THREADS 256
/* Handing work over takes about 1 us when the workers are awake: this many vector instructions take 3 or more. */
#define MIN_SHARED_WORK 20000
/* Each part is taken in this many bites, to even out threads that run at different speeds. */
#define BITES 8
/* With this much work the last bites are smaller, so that no thread waits long for another's. */
#define TAPERED_WORK 1000000
/* About 100 us, which outlasts the gaps between a call's kernels. */
#define SPINS 4000
/* While a kernel runs, each spin counts this much less: the next kernel is near, and waking would take longer. */
#define PATIENT_SPINS 8

typedef struct {
  _Alignas(64) _Atomic i64 next;
  i64 end;
  _Atomic int asleep;
  system_thread thread;
  struct pool *pool;
} member;

typedef struct pool {
  _Alignas(64) _Atomic u64 round; /* odd while there are tasks to take */
  task_range *run;
  const void *context;
  char *scratch;
  i64 scratch_bytes, bite, last_bite;
  int threads;
  _Atomic int stopping;
  _Alignas(64) _Atomic int working;
  _Atomic int in_use;
  member members[]; /* the first is the caller */
} pool;

static void sleep_until_woken(member *self);
static void raise_alarm(member *worker);
static void wait_for_slow_workers(pool *pool);
INLINE void relax(void);

/* With a job to poll for, it does that before each bite, and leaves no tasks for anyone if the job has failed. */
static void take_tasks(pool *pool, int self, const job *polled) {
  for (int i = 0; i < pool->threads; i++) {
    member *owner = &pool->members[(self + i) % pool->threads];
    for (i64 left; (left = owner->end - owner->next) > 0;) {
      const i64 bite = max(min(pool->bite, left / 4), pool->last_bite), begin = (owner->next += bite) - bite;
      if (begin >= owner->end) break;
      if (polled && !may_go_on(polled)) owner->next = owner->end;
      else pool->run(pool->context, begin, min(begin + bite, owner->end), pool->scratch + self * pool->scratch_bytes);
    }
  }
}

static void wake(member *worker) {
  if (worker->asleep && __c11_atomic_exchange(&worker->asleep, 0, __ATOMIC_SEQ_CST)) raise_alarm(worker);
}

static void *work(void *argument) {
  member *self = argument;
  pool *pool = self->pool;
  u64 seen = 0;
  for (int spins = SPINS * PATIENT_SPINS; !pool->stopping;) {
    const u64 round = pool->round;
    if (round != seen) {
      pool->working++;
      if (round % 2 && pool->round == round) take_tasks(pool, self - pool->members, 0);
      pool->working--;
      seen = round;
      spins = 0;
    } else if (spins < SPINS * PATIENT_SPINS) {
      spins += round % 2 ? 1 : PATIENT_SPINS;
      relax();
    } else {
      /* Looking again after saying so means that no alarm is missed. A spare one only costs another look. */
      self->asleep = 1;
      if (pool->round == seen && !pool->stopping) sleep_until_woken(self);
      self->asleep = 0;
    }
  }
  return 0;
}

static void parallel_for(const job *job, task_range *run, const void *context, i64 count, i64 work) {
  pool *pool = job->pool;
  /* When another call has the workers, this one runs on its own thread. */
  if (job->threads == 1 || count < 2 || work < MIN_SHARED_WORK || __c11_atomic_exchange(&pool->in_use, 1, __ATOMIC_ACQUIRE))
    return serial_for(job, run, context, count, work);

  pool->run = run;
  pool->context = context;
  pool->scratch = job->scratch;
  pool->scratch_bytes = job->scratch_bytes;
  pool->bite = min(ceil_div(count, pool->threads * BITES), tasks_between_polls(count, work));
  pool->last_bite = work > TAPERED_WORK ? ceil_div(pool->bite, 4) : pool->bite;
  for (int i = 0; i < pool->threads; i++) {
    __c11_atomic_store(&pool->members[i].next, ceil_div(count * i, pool->threads), __ATOMIC_RELAXED);
    pool->members[i].end = ceil_div(count * (i + 1), pool->threads);
  }
  pool->round++;
  for (int i = 1; i < min(pool->threads, count); i++) wake(&pool->members[i]);
  take_tasks(pool, 0, loses_patience(job, work) ? job : 0);
  pool->round++;
  for (int spins = 0; pool->working; spins++) {
    if (spins < SPINS) relax();
    else wait_for_slow_workers(pool), poll_host(job);
  }
  __c11_atomic_store(&pool->in_use, 0, __ATOMIC_RELEASE);
}
