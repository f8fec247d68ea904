/* Running a model that `rocfuse export` wrote. This file is the same for every model. */

#ifndef ROCFUSE_H
#define ROCFUSE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ROCFUSE_MAX_RANK 32

typedef enum {
  ROCFUSE_OK = 0,
  ROCFUSE_BAD_ARGUMENT,
  ROCFUSE_BAD_SHAPE,
  ROCFUSE_BAD_DATA, /* Such as an index out of range. The session stays usable. */
  ROCFUSE_BAD_WEIGHTS,
  ROCFUSE_BAD_PROGRAM,
  ROCFUSE_NO_GPU,
  ROCFUSE_WRONG_GPU,
  ROCFUSE_OUT_OF_MEMORY,
  ROCFUSE_DRIVER_FAILED
} rocfuse_status;

/* An element of 8 bits or fewer has a byte to itself. */
typedef enum {
  ROCFUSE_F16 = 1, ROCFUSE_BF16, ROCFUSE_F32, ROCFUSE_F64,
  ROCFUSE_F8E4M3FN, ROCFUSE_F8E4M3FNUZ, ROCFUSE_F8E5M2, ROCFUSE_F8E5M2FNUZ,
  ROCFUSE_BOOL,
  ROCFUSE_I2, ROCFUSE_I4, ROCFUSE_I8, ROCFUSE_I16, ROCFUSE_I32, ROCFUSE_I64,
  ROCFUSE_U2, ROCFUSE_U4, ROCFUSE_U8, ROCFUSE_U16, ROCFUSE_U32, ROCFUSE_U64
} rocfuse_type;

typedef enum {
  ROCFUSE_HOST = 0,
  ROCFUSE_DEVICE, /* It must be aligned to 16 bytes. */
  /* For an output of these two kinds, the run supplies the memory and fills in the whole tensor.
     It lasts until the session's next run, and may be an input of that run. */
  ROCFUSE_HOST_RESULT,
  ROCFUSE_DEVICE_RESULT
} rocfuse_memory;

/* A dense tensor in row-major order. */
typedef struct {
  void *data;
  rocfuse_memory memory;
  rocfuse_type type;
  int rank;
  int64_t shape[ROCFUSE_MAX_RANK];
  const char *name; /* In UTF-8. It is only ever written: tensors go by the model's order. */
} rocfuse_tensor;

/* A compiled model. Its own header declares it. */
typedef struct rocfuse_program rocfuse_program;
/* A model on one GPU. Any thread may use it, and their runs take turns. */
typedef struct rocfuse_session rocfuse_session;

/* Why this thread's last failed call failed. */
const char *rocfuse_last_error(void);

/* The size of a tensor's data, or -1 if its type or shape is not a valid one. */
int64_t rocfuse_bytes(const rocfuse_tensor *tensor);

/* Fills in each input's name, type and typical shape, for a first run. This needs no GPU. */
rocfuse_status rocfuse_describe(const rocfuse_program *program, rocfuse_tensor *inputs,
                                int input_count);

/* Fills in each output's name, type and shape, for a first run on inputs of these shapes. An extent
   that depends on the data is -1. This needs no GPU. */
rocfuse_status rocfuse_shapes(const rocfuse_program *program, const rocfuse_tensor *inputs,
                              int input_count, rocfuse_tensor *outputs, int output_count);

/* Loads the model on the GPU of that number. After a failure, `*session` is NULL. */
rocfuse_status rocfuse_create(const rocfuse_program *program, const char *weights_path, int gpu,
                              rocfuse_session **session);

/* As `rocfuse_shapes`, but for the session's next run. That differs only for a model with state. */
rocfuse_status rocfuse_next_shapes(rocfuse_session *session, const rocfuse_tensor *inputs,
                                   int input_count, rocfuse_tensor *outputs, int output_count);

/* Queues a run on `stream`, which is a hipStream_t, a cudaStream_t, or NULL for the default one.
   It waits for the copies of host tensors, and wherever the model's shapes depend on its data.

   A model with random ops draws fresh numbers, unless one more input, an I64 scalar, gives a seed.

   Bad data is reported by this call if it waits, and otherwise by a later one. */
rocfuse_status rocfuse_run(rocfuse_session *session, const rocfuse_tensor *inputs, int input_count,
                           rocfuse_tensor *outputs, int output_count, void *stream);

/* Waits for the GPU, and reports the bad data that any earlier run met. */
rocfuse_status rocfuse_wait(rocfuse_session *session);

/* A model's state starts as zeros, with empty caches. These three first wait as `rocfuse_wait`
   does. A reset happens whatever that returns, and lets the next run have another batch size. */
rocfuse_status rocfuse_reset_state(rocfuse_session *session);
/* Fills in the tensors, with data on the host that lasts until the state is next read. */
rocfuse_status rocfuse_read_state(rocfuse_session *session, rocfuse_tensor *states, int count);
/* Replaces the whole state with tensors on the host. */
rocfuse_status rocfuse_write_state(rocfuse_session *session, const rocfuse_tensor *states,
                                   int count);

/* Waits as `rocfuse_wait` does, and frees everything whatever that returns. NULL is allowed. */
rocfuse_status rocfuse_destroy(rocfuse_session *session);

#ifdef __cplusplus
}
#endif

#endif
