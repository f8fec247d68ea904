/* Runs the model once, on inputs of their typical shapes that are all ones, and shows the results.

     cc *.c -ldl -lm -pthread -o example
     ./example [WEIGHTS] */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "@NAME@.h"

enum { INPUTS = @NAME@_inputs, OUTPUTS = @NAME@_outputs, SHOWN = 6 };

static size_t element_bytes(rocfuse_type type) {
  const rocfuse_tensor scalar = {.type = type};
  return (size_t)rocfuse_bytes(&scalar);
}

static uint64_t bits_of_one(rocfuse_type type) {
  switch (type) {
    case ROCFUSE_F16: return 0x3c00;
    case ROCFUSE_BF16: return 0x3f80;
    case ROCFUSE_F32: return 0x3f800000;
    case ROCFUSE_F64: return 0x3ff0000000000000;
    case ROCFUSE_F8E4M3FN: return 0x38;
    case ROCFUSE_F8E5M2: return 0x3c;
    case ROCFUSE_F8E4M3FNUZ:
    case ROCFUSE_F8E5M2FNUZ: return 0x40;
    default: return 1;
  }
}

/* If there is no memory, the data stays NULL, and the run says so. */
static void fill(rocfuse_tensor *input) {
  const size_t bytes = (size_t)rocfuse_bytes(input), each = element_bytes(input->type);
  const uint64_t one = bits_of_one(input->type);
  char *data = input->data = malloc(bytes);
  for (size_t at = 0; data && at < bytes; at += each) memcpy(data + at, &one, each);
}

/* Elements of any type but F32 are shown by their bits. */
static void show(const rocfuse_tensor *output) {
  const size_t each = element_bytes(output->type), count = (size_t)rocfuse_bytes(output) / each;
  printf("%s [", output->name);
  for (int i = 0; i < output->rank; i++) printf("%s%" PRId64, i ? ", " : "", output->shape[i]);
  printf("]:");
  for (size_t i = 0; i < count && i < SHOWN; i++) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)output->data + i * each, each);
    if (output->type == ROCFUSE_F32) {
      printf(" %g", ((const float *)output->data)[i]);
    } else {
      printf(" 0x%" PRIx64, bits);
    }
  }
  puts(count > SHOWN ? " ..." : "");
}

int main(int argc, char **argv) {
  static rocfuse_tensor inputs[INPUTS + 1], outputs[OUTPUTS + 1]; /* C has no empty arrays. */
  const char *weights = argc > 1 ? argv[1] : "@NAME@.weights";
  rocfuse_session *session = NULL;

  rocfuse_status status = rocfuse_describe(&@NAME@, inputs, INPUTS);
  for (int i = 0; i < INPUTS && !status; i++) fill(&inputs[i]);
  for (int i = 0; i < OUTPUTS; i++) outputs[i].memory = ROCFUSE_HOST_RESULT;

  if (!status) status = rocfuse_create(&@NAME@, weights, 0, &session);
  if (!status) status = rocfuse_run(session, inputs, INPUTS, outputs, OUTPUTS, NULL);
  if (status) fprintf(stderr, "error: %s\n", rocfuse_last_error());
  for (int i = 0; i < OUTPUTS && !status; i++) show(&outputs[i]);

  rocfuse_destroy(session);
  for (int i = 0; i < INPUTS; i++) free(inputs[i].data);
  return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
