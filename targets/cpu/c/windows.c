/* The host for Windows. It imports from kernel32.dll and the Universal C Runtime, which are part of Windows 10. */
#include "program.c"

#include <stdarg.h>
#include <stddef.h>

typedef void *handle, *thread, *event;
#define FOREVER 0xffffffff

int CloseHandle(handle);
handle CreateEventW(void *security, int is_reset_by_hand, int is_set, const void *name);
handle CreateThread(void *security, size_t stack_bytes, void *(*run)(void *), void *argument, u32 flags, u32 *id);
u32 GetCurrentThreadId(void);
int QueryPerformanceCounter(i64 *ticks);
int QueryPerformanceFrequency(i64 *per_second);
int SetEvent(handle);
int SwitchToThread(void);
u32 WaitForSingleObject(handle, u32 milliseconds);

void _aligned_free(void *memory);
void *_aligned_malloc(size_t size, size_t alignment);
int __stdio_common_vsprintf(u64 options, char *text, size_t size, const char *format, void *locale, va_list);
void free(void *memory);
void *realloc(void *memory, size_t size);

#define allocate_aligned(alignment, size) _aligned_malloc(size, alignment)
#define free_aligned _aligned_free
#define prefer_huge_pages(memory, size) (void)0
#define process_id() 0 /* there is no fork */
#define thread_id GetCurrentThreadId
#define yield_core SwitchToThread

/* That runtime has it only in its headers. */
static int snprintf(char *text, size_t size, const char *format, ...) {
  va_list values;
  va_start(values, format);
  return __stdio_common_vsprintf(2 /* as in C99 */, text, size, format, 0, values);
}

static i64 nanoseconds(void) {
  i64 ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return ticks / rate * 1000000000 + ticks % rate * 1000000000 / rate;
}

static int start_thread(thread *started, void *(*run)(void *), void *argument) { return (*started = CreateThread(0, 0, run, argument, 0, 0)) != 0; }
static void join_thread(thread running) { WaitForSingleObject(running, FOREVER), CloseHandle(running); }

static int open_event(event *e) { return (*e = CreateEventW(0, 0, 0, 0)) != 0; }
static void close_event(event *e) { CloseHandle(*e); }
static void set_event(event *e) { SetEvent(*e); }
static void await_event(event *e) { WaitForSingleObject(*e, FOREVER); }

#include "interface.h"
