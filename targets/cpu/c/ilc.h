/* The interface of a compiled model's shared library.
 *
 * Tensors are dense and row-major, and a bool is one byte. `dims` holds the size of each dynamic dimension.
 * A function that fails returns NULL or a nonzero value, and writes the cause to `error`, which is either NULL or has
 * room for ILC_ERROR_SIZE bytes. ilc_open and ilc_shapes fail on a processor that lacks the library's instructions. */
#ifndef ILC_H
#define ILC_H
#include <stddef.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

#define ILC_ERROR_SIZE 1024
#ifndef ILC_API
#define ILC_API
#endif

typedef struct ilc_model ilc_model;

/* `weights` holds weights.bin until the model is closed, and is fastest when aligned to 64 bytes, as mmap does.
 * `threads` work on each call, the caller among them. */
ILC_API ilc_model *ilc_open(const void *weights, size_t size, int threads, char *error);

/* Writes the shapes of all the inputs and then all the outputs to `sizes`, one after another. A size that
 * depends on the data is -1. */
ILC_API int ilc_shapes(const int64_t *dims, int64_t *sizes, char *error);

/* For an output with such a size, pass ilc_run one of these, zeroed and with room for the output's rank. The data is
 * the caller's until ilc_free, which is safe whether or not the call succeeded. */
typedef struct {
  int64_t address;
  int64_t shape[1];
} ilc_result;

ILC_API void ilc_free(ilc_result *result);

/* Outputs must not overlap each other or the inputs. Several threads may call this at once. */
ILC_API int ilc_run(ilc_model *model, const int64_t *dims, const void *const *inputs, void *const *outputs, char *error);

/* Until `timers` is NULL again, calls must take turns, and add to its pairs of nanoseconds and laps: one for the time
 * outside the steps, one for reading the clock, and one for each of the manifest's `details.steps`. */
ILC_API void ilc_time_steps(ilc_model *model, int64_t *timers);

/* No call may still be running. */
ILC_API void ilc_close(ilc_model *model);

#ifdef __cplusplus
}
#endif
#endif
