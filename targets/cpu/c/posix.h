/* What Linux and macOS share. The process has the C library loaded already, and declaring the little that is needed
 * spares each cold build the 10 seconds that linking against glibc takes. */
#pragma once
#include <stddef.h>

typedef void *thread;
typedef struct {
  long opaque[8]; /* a mutex is 64 bytes on macOS, and less elsewhere */
} mutex, condition;
typedef struct {
  long seconds, nanoseconds;
} timespec;

int clock_gettime(int clock, timespec *now);
void free(void *memory);
int getpid(void);
int posix_memalign(void **memory, size_t alignment, size_t size);
int pthread_cond_destroy(condition *);
int pthread_cond_init(condition *, const void *attributes);
int pthread_cond_signal(condition *);
int pthread_cond_wait(condition *, mutex *);
int pthread_create(thread *, const void *attributes, void *(*run)(void *), void *argument);
int pthread_join(thread, void **result);
int pthread_mutex_destroy(mutex *);
int pthread_mutex_init(mutex *, const void *attributes);
int pthread_mutex_lock(mutex *);
int pthread_mutex_unlock(mutex *);
thread pthread_self(void);
void *realloc(void *memory, size_t size);
int sched_yield(void);
int snprintf(char *text, size_t size, const char *format, ...);

#define free_aligned free
#define process_id getpid
#define yield_core sched_yield

static void *allocate_aligned(size_t alignment, size_t size) {
  void *memory;
  return posix_memalign(&memory, alignment, size) ? 0 : memory;
}

static i64 nanoseconds(void) {
  timespec now;
  clock_gettime(STEADY_CLOCK, &now);
  return now.seconds * 1000000000 + now.nanoseconds;
}

static u64 thread_id(void) { return (u64)pthread_self(); }
static int start_thread(thread *started, void *(*run)(void *), void *argument) { return !pthread_create(started, 0, run, argument); }
static void join_thread(thread running) { pthread_join(running, 0); }

/* macOS has no unnamed semaphores. */
typedef struct {
  mutex lock;
  condition changed;
  int is_set;
} event;

static int open_event(event *e) { return !pthread_mutex_init(&e->lock, 0) && !pthread_cond_init(&e->changed, 0); }
static void close_event(event *e) { pthread_cond_destroy(&e->changed), pthread_mutex_destroy(&e->lock); }

static void set_event(event *e) {
  pthread_mutex_lock(&e->lock);
  e->is_set = 1;
  pthread_mutex_unlock(&e->lock);
  pthread_cond_signal(&e->changed);
}

static void await_event(event *e) {
  pthread_mutex_lock(&e->lock);
  while (!e->is_set) pthread_cond_wait(&e->changed, &e->lock);
  e->is_set = 0;
  pthread_mutex_unlock(&e->lock);
}
