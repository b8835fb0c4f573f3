/* Runs an exported model: raw inputs one after another on stdin, raw outputs on stdout.
 *
 *   ilc export model.ilc -o out
 *   cc run_model.c -Iout -Lout -lmodel -pthread -Wl,-rpath,'$ORIGIN/out' -o run_model
 *   ./run_model out/weights.bin SIZE_OF_EACH_DYNAMIC_DIMENSION... <inputs >outputs */
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "model.h"

static void require(int holds, const char *message) {
  if (holds) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

/* Moves `sizes` past the tensor's shape. It gives -1 if that depends on the data. */
static int64_t bytes_of(const ilc_tensor *tensor, const int64_t **sizes) {
  int64_t bytes = tensor->element_bytes;
  for (int axis = 0; axis < tensor->rank; axis++, ++*sizes) bytes = bytes < 0 || **sizes < 0 ? -1 : bytes * **sizes;
  return bytes;
}

int main(int argc, char **argv) {
#ifdef _WIN32
  _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
  char error[ILC_ERROR_SIZE];
  int64_t dims[ILC_DIM_COUNT + 1], shapes[ILC_RANK_TOTAL + 1];
  require(argc == 2 + ILC_DIM_COUNT, "give the weights, and a size for each dynamic dimension");
  for (int i = 0; i < ILC_DIM_COUNT; i++) dims[i] = atoll(argv[2 + i]);
  require(ilc_shapes(dims, shapes, error) == 0, error);

  FILE *file = fopen(argv[1], "rb");
  char *room = malloc(ILC_WEIGHT_BYTES + 64), *weights = room + -(uintptr_t)room % 64;
  require(file && room, "cannot read the weights");
  ilc_model *model = ilc_open(weights, fread(weights, 1, ILC_WEIGHT_BYTES, file), 2, error);
  fclose(file);
  require(model != NULL, error);

  const int64_t *sizes = shapes;
  void *inputs[ILC_INPUT_COUNT + 1], *outputs[ILC_OUTPUT_COUNT];
  int64_t output_bytes[ILC_OUTPUT_COUNT];
  for (int i = 0; i < ILC_INPUT_COUNT; i++) {
    const size_t bytes = bytes_of(&ILC_INPUTS[i], &sizes);
    require(fread(inputs[i] = malloc(bytes), 1, bytes, stdin) == bytes, "the inputs end early");
  }
  for (int i = 0; i < ILC_OUTPUT_COUNT; i++) {
    output_bytes[i] = bytes_of(&ILC_OUTPUTS[i], &sizes);
    outputs[i] = output_bytes[i] < 0 ? calloc(1 + ILC_OUTPUTS[i].rank, sizeof(int64_t)) : malloc(output_bytes[i]);
  }

  require(ilc_run(model, dims, (const void *const *)inputs, outputs, error) == 0, error);
  for (int i = 0; i < ILC_OUTPUT_COUNT; i++) {
    fprintf(stderr, "%s: %s%s\n", ILC_OUTPUTS[i].name, ILC_OUTPUTS[i].type, ILC_OUTPUTS[i].shape);
    if (output_bytes[i] < 0) {
      ilc_result *result = outputs[i];
      sizes = result->shape;
      fwrite((void *)result->address, 1, bytes_of(&ILC_OUTPUTS[i], &sizes), stdout);
      ilc_free(result);
    } else {
      fwrite(outputs[i], 1, output_bytes[i], stdout);
    }
    free(outputs[i]);
  }
  for (int i = 0; i < ILC_INPUT_COUNT; i++) free(inputs[i]);
  ilc_close(model);
  free(room);
  return 0;
}
