/* What c_export.py links with an export.

     c_export WEIGHTS RUNS   checks that each run in that file gives the outputs stored with it
     c_export WEIGHTS        times a call of a model whose three tensors have one type */

#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "the_model.h"

enum { MOST_TENSORS = 256, BATCHES = 201, CALLS = 100 };

static void require(int holds, const char *complaint) {
  if (holds) return;
  fprintf(stderr, "%s\n", complaint);
  exit(EXIT_FAILURE);
}

#define MUST(call) require((call) == ROCFUSE_OK, rocfuse_last_error())

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int number_from(FILE *file) {
  int64_t number;
  require(fread(&number, sizeof number, 1, file) == 1, "the file of runs is cut short");
  return (int)number;
}

/* The tensors have their types already. */
static void read_tensors(FILE *file, rocfuse_tensor *tensors, int count) {
  for (rocfuse_tensor *x = tensors; x < tensors + count; x++) {
    for (int axis = 0; axis < x->rank; axis++) x->shape[axis] = number_from(file);
    const size_t bytes = (size_t)rocfuse_bytes(x);
    x->data = realloc(x->data, bytes + !bytes);
    require(x->data && fread(x->data, 1, bytes, file) == bytes, "the file of runs is cut short");
  }
}

static void check(const char *weights, FILE *file) {
  static rocfuse_tensor inputs[MOST_TENSORS], expected[MOST_TENSORS], outputs[MOST_TENSORS];
  const int ins = number_from(file), outs = number_from(file), runs = number_from(file);
  rocfuse_session *session;
  require(ins <= MOST_TENSORS && outs <= MOST_TENSORS, "the model has too many tensors");
  MUST(rocfuse_describe(&the_model, inputs, ins));
  MUST(rocfuse_shapes(&the_model, inputs, ins, expected, outs));
  MUST(rocfuse_create(&the_model, weights, 0, &session));
  for (int run = 0; run < runs; run++) {
    read_tensors(file, inputs, ins);
    read_tensors(file, expected, outs);
    for (int i = 0; i < outs; i++) outputs[i].memory = ROCFUSE_HOST_RESULT;
    MUST(rocfuse_run(session, inputs, ins, outputs, outs, NULL));
    for (int i = 0; i < outs; i++) {
      const size_t shape_bytes = (size_t)outputs[i].rank * sizeof(int64_t);
      require(!memcmp(outputs[i].shape, expected[i].shape, shape_bytes), "a shape differs");
      const size_t bytes = (size_t)rocfuse_bytes(&outputs[i]);
      require(!memcmp(outputs[i].data, expected[i].data, bytes), "an output differs");
    }
  }
  MUST(rocfuse_destroy(session));
  printf("the same bits in %d runs\n", runs);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Three more sessions lend their results, so that this needs no vendor's allocator. */
static void time_calls(const char *weights) {
  static rocfuse_tensor on_host[2], on_gpu[3];
  rocfuse_session *sessions[4];
  double queued[BATCHES], waited[BATCHES];
  MUST(rocfuse_describe(&the_model, on_host, 2));
  on_host[0].data = on_host[1].data = calloc((size_t)rocfuse_bytes(on_host), 1);
  for (int i = 0; i < 4; i++) MUST(rocfuse_create(&the_model, weights, 0, &sessions[i]));
  for (int i = 0; i < 3; i++) {
    on_gpu[i].memory = ROCFUSE_DEVICE_RESULT;
    MUST(rocfuse_run(sessions[i], on_host, 2, &on_gpu[i], 1, NULL));
    on_gpu[i].memory = ROCFUSE_DEVICE;
  }
  for (int batch = 0; batch < BATCHES; batch++) {
    double start = microseconds();
    for (int i = 0; i < CALLS; i++) MUST(rocfuse_run(sessions[3], on_gpu, 2, &on_gpu[2], 1, NULL));
    queued[batch] = (microseconds() - start) / CALLS;
    MUST(rocfuse_wait(sessions[3]));
    start = microseconds();
    MUST(rocfuse_run(sessions[3], on_gpu, 2, &on_gpu[2], 1, NULL));
    MUST(rocfuse_wait(sessions[3]));
    waited[batch] = microseconds() - start;
  }
  qsort(queued, BATCHES, sizeof *queued, ascending);
  qsort(waited, BATCHES, sizeof *waited, ascending);
  printf("%.2f us of host time a call, and %.1f us with a wait\n", queued[BATCHES / 2],
         waited[BATCHES / 2]);
  for (int i = 0; i < 4; i++) MUST(rocfuse_destroy(sessions[i]));
  free(on_host[0].data);
}

int main(int argc, char **argv) {
  FILE *runs = argc == 3 ? fopen(argv[2], "rb") : NULL;
  require(argc == 2 || runs, "usage: c_export WEIGHTS [RUNS]");
  if (!runs) {
    time_calls(argv[1]);
  } else {
    check(argv[1], runs);
    fclose(runs);
  }
  return EXIT_SUCCESS;
}
