/* Lets Python handle its signals during a long call, as an extension module would. No handler is installed: the
 * program's own run, and the call ends only if one of them raises, as the usual one for Ctrl-C does. */
#pragma once

/* Taking the GIL from a busy thread takes 5 ms, which is 2.5% of this. */
#define SIGNAL_INTERVAL 200000000

/* The loader hands these over, so that the library imports nothing of Python's. */
typedef struct {
  int (*check_signals)(void);
  void (*restore_thread)(void *);
  void *(*save_thread)(void);
  u64 main_thread; /* the one that runs handlers */
} python;

typedef struct caller {
  const python *python;
  void *thread_state;
  i64 last_check; /* 0 until the first poll, so that a short call reads no clock */
} caller;

static void poll_host(const job *job) {
  static const fault interrupted = {"the call was interrupted", ""};
  caller *caller = job->state->caller;
  if (!caller || caller->python->main_thread != thread_id() || has_failed(job)) return;
  const i64 now = nanoseconds();
  caller->last_check = caller->last_check ?: now;
  if (now - caller->last_check < SIGNAL_INTERVAL) return;
  caller->last_check = now;
  const int process = process_id();
  caller->python->restore_thread(caller->thread_state);
  /* The child of a handler that forks has lost the workers, and the tasks that they had begun. */
  if (caller->python->check_signals() || process_id() != process) fail(job, &interrupted, 0, 0);
  caller->python->save_thread();
}
