/* What every exported model needs in order to run. Link one copy, however many models there are.

   It includes no GPU vendor's header, and loads HIP or CUDA when a session is created. Its parts,
   each of which uses only those before it:

     1. The platform      5. Memory                  9. Runs
     2. Errors            6. Stages                 10. Sessions
     3. The driver        7. Branches and loops
     4. Shapes            8. State */

#if !defined(_WIN32) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L
#endif
#if defined(_MSC_VER) && !defined(_CRT_SECURE_NO_WARNINGS)
#define _CRT_SECURE_NO_WARNINGS
#endif

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rocfuse_tables.h"

_Static_assert(sizeof(void *) == 8, "rocfuse needs a 64-bit target");

#define COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))
#define MOST_TENSOR_BYTES (INT64_C(1) << 48)
#define MOST_STEPS (1 << 20)
#define MOST_GRAPHS 256
#define TENSOR_ALIGNMENT 16
#define WORKSPACE_ALIGNMENT 256
#define FIRST_STACK_BYTES (1 << 16)
#define STORED_ZERO (-INT64_MAX) /* A bad value of 0, since a zero word means no fault. */

/* ---- 1. The platform ------------------------------------------------------------------------ */

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK rf_lock;
static void start_lock(rf_lock *lock) { InitializeSRWLock(lock); }
static void take_lock(rf_lock *lock) { AcquireSRWLockExclusive(lock); }
static void drop_lock(rf_lock *lock) { ReleaseSRWLockExclusive(lock); }
static void end_lock(rf_lock *lock) { (void)lock; }

static const char *const hip_libraries[] = {"amdhip64_7.dll", "amdhip64_6.dll", NULL};
static const char *const cuda_libraries[] = {"nvcuda.dll", NULL};
#define HIP_VARIABLE "HIP_PATH"
#define HIP_DEFAULT_FOLDER NULL
#define HIP_PATH_FORMAT "%s\\bin\\%s"

static void *loaded_library(const char *name) { return GetModuleHandleA(name); }
static void *load_library(const char *name) {
  const DWORD beside = strchr(name, '\\') ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0;
  return LoadLibraryExA(name, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside);
}
static void say_why_not_loaded(char *text, size_t size) {
  snprintf(text, size, "Windows error %lu", GetLastError());
}
static bool find_function(void *library, const char *name, void *pointer) {
  const FARPROC function = GetProcAddress((HMODULE)library, name);
  memcpy(pointer, &function, sizeof function);
  return function != NULL;
}

static int64_t size_of_file(FILE *file) {
  return _fseeki64(file, 0, SEEK_END) ? -1 : _ftelli64(file);
}
static uint64_t entropy(void) {
  LARGE_INTEGER ticks;
  QueryPerformanceCounter(&ticks);
  return (uint64_t)ticks.QuadPart ^ (uint64_t)GetCurrentProcessId() << 40;
}
#else
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

typedef pthread_mutex_t rf_lock;
static void start_lock(rf_lock *lock) { pthread_mutex_init(lock, NULL); }
static void take_lock(rf_lock *lock) { pthread_mutex_lock(lock); }
static void drop_lock(rf_lock *lock) { pthread_mutex_unlock(lock); }
static void end_lock(rf_lock *lock) { pthread_mutex_destroy(lock); }

static const char *const hip_libraries[] = {"libamdhip64.so.7", "libamdhip64.so.6",
                                            "libamdhip64.so", NULL};
static const char *const cuda_libraries[] = {"libcuda.so.1", NULL};
#define HIP_VARIABLE "ROCM_PATH"
#define HIP_DEFAULT_FOLDER "/opt/rocm"
#define HIP_PATH_FORMAT "%s/lib/%s"

static void *loaded_library(const char *name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD); }
static void *load_library(const char *name) { return dlopen(name, RTLD_NOW); }
static void say_why_not_loaded(char *text, size_t size) {
  const char *reason = dlerror();
  snprintf(text, size, "%s", reason ? reason : "no reason is given");
}
static bool find_function(void *library, const char *name, void *pointer) {
  const void *function = dlsym(library, name);
  memcpy(pointer, &function, sizeof function);
  return function != NULL;
}

static int64_t size_of_file(FILE *file) { return fseek(file, 0, SEEK_END) ? -1 : ftell(file); }
static uint64_t entropy(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return ((uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec) ^ (uint64_t)getpid() << 40;
}
#endif

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

#if defined(__GNUC__) && !defined(_WIN32)
#define LIKE_PRINTF(position) __attribute__((format(printf, position, position + 1)))
#else
#define LIKE_PRINTF(position)
#endif

/* ---- 2. Errors ------------------------------------------------------------------------------ */

static THREAD_LOCAL char message[2048];

const char *rocfuse_last_error(void) { return message; }

/* Starts a message, which is cut short if it is too long. `status` is only handed back, so a
   message of several parts has the true one in its last. */
LIKE_PRINTF(2) static rocfuse_status fail(rocfuse_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

/* Continues the message. */
LIKE_PRINTF(2) static rocfuse_status also(rocfuse_status status, const char *format, ...) {
  const size_t used = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  return status;
}

static void also_shape(int rank, const int64_t *shape) {
  also(ROCFUSE_OK, "(");
  for (int axis = 0; axis < rank; axis++) {
    also(ROCFUSE_OK, "%s%" PRId64, axis ? ", " : "", shape[axis]);
  }
  also(ROCFUSE_OK, "%s", rank == 1 ? ",)" : ")");
}

static rocfuse_status out_of_host_memory(void) {
  return fail(ROCFUSE_OUT_OF_MEMORY, "not enough memory on the host");
}

/* Unlike calloc, this returns NULL only for a failure. */
static void *zeroed(int64_t count, size_t size) { return calloc(count ? (size_t)count : 1, size); }

/* ---- 3. The driver -------------------------------------------------------------------------- */

typedef uint64_t rf_address;

/* Where both drivers have a function, it takes the same arguments. */
typedef struct {
  bool is_hip;
  int (*count_gpus)(int *);
  int (*get_name)(char *, int, int);
  int (*get_attribute)(int *, int, int);
  int (*get_pointer_attribute)(void *, int, rf_address);
  int (*allocate)(rf_address *, size_t);
  int (*release)(rf_address);
  int (*allocate_mapped)(void **, size_t, unsigned);
  int (*address_of_mapped)(rf_address *, void *, unsigned);
  int (*release_mapped)(void *);
  int (*upload)(rf_address, const void *, size_t, void *);
  int (*download)(void *, rf_address, size_t, void *);
  int (*copy)(rf_address, rf_address, size_t, void *);
  int (*finish_stream)(void *);
  int (*is_capturing)(void *, int *);
  int (*load_module)(void **, const void *);
  int (*unload_module)(void *);
  int (*get_function)(void **, void *, const char *);
  int (*get_occupancy)(int *, void *, int, size_t);
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                void *, void **, void **);
  int (*launch_cooperative)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                            unsigned, void *, void **);
  int (*create_draft)(void **, unsigned);
  int (*add_node)(void **, void *, void *const *, size_t, const void *);
  int (*instantiate)(void **, void *, unsigned long long);
  int (*destroy_draft)(void *);
  int (*launch_graph)(void *, void *);
  int (*destroy_graph)(void *);
  int (*create_event)(void **, unsigned);
  int (*record_event)(void *, void *);
  int (*wait_for_event)(void *, void *, unsigned);
  int (*destroy_event)(void *);

  const char *(*hip_error_name)(int);
  int (*hip_take_error)(void);
  int (*hip_get_gpu)(int *);
  int (*hip_set_gpu)(int);
  int (*hip_get_properties)(void *, int);
  int (*hip_exchange_capture_mode)(int *);

  int (*cuda_error_name)(int, const char **);
  int (*cuda_start)(unsigned);
  int (*cuda_get_device)(int *, int);
  int (*cuda_retain_context)(void **, int);
  int (*cuda_release_context)(int);
  int (*cuda_push_context)(void *);
  int (*cuda_pop_context)(void **);
  int (*cuda_finish_context)(void);
  int (*cuda_set_function_attribute)(void *, int, int);
  int (*cuda_set_node_attribute)(void *, int, const void *);
} rf_driver;

#define ENTRY(field, hip, cuda) {offsetof(rf_driver, field), hip, cuda}
static const struct {
  size_t offset;
  const char *hip, *cuda;
} entry_points[] = {
    ENTRY(count_gpus, "hipGetDeviceCount", "cuDeviceGetCount"),
    ENTRY(get_name, "hipDeviceGetName", "cuDeviceGetName"),
    ENTRY(get_attribute, "hipDeviceGetAttribute", "cuDeviceGetAttribute"),
    ENTRY(get_pointer_attribute, "hipPointerGetAttribute", "cuPointerGetAttribute"),
    ENTRY(allocate, "hipMalloc", "cuMemAlloc_v2"),
    ENTRY(release, "hipFree", "cuMemFree_v2"),
    ENTRY(allocate_mapped, "hipHostMalloc", "cuMemHostAlloc"),
    ENTRY(address_of_mapped, "hipHostGetDevicePointer", "cuMemHostGetDevicePointer_v2"),
    ENTRY(release_mapped, "hipHostFree", "cuMemFreeHost"),
    ENTRY(upload, "hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2"),
    ENTRY(download, "hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2"),
    ENTRY(copy, "hipMemcpyDtoDAsync", "cuMemcpyDtoDAsync_v2"),
    ENTRY(finish_stream, "hipStreamSynchronize", "cuStreamSynchronize"),
    ENTRY(is_capturing, "hipStreamIsCapturing", "cuStreamIsCapturing"),
    ENTRY(load_module, "hipModuleLoadData", "cuModuleLoadData"),
    ENTRY(unload_module, "hipModuleUnload", "cuModuleUnload"),
    ENTRY(get_function, "hipModuleGetFunction", "cuModuleGetFunction"),
    ENTRY(get_occupancy, "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
          "cuOccupancyMaxActiveBlocksPerMultiprocessor"),
    ENTRY(launch, "hipModuleLaunchKernel", "cuLaunchKernel"),
    ENTRY(launch_cooperative, "hipModuleLaunchCooperativeKernel", "cuLaunchCooperativeKernel"),
    ENTRY(create_draft, "hipGraphCreate", "cuGraphCreate"),
    ENTRY(add_node, "hipGraphAddKernelNode", "cuGraphAddKernelNode"),
    ENTRY(instantiate, "hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags"),
    ENTRY(destroy_draft, "hipGraphDestroy", "cuGraphDestroy"),
    ENTRY(launch_graph, "hipGraphLaunch", "cuGraphLaunch"),
    ENTRY(destroy_graph, "hipGraphExecDestroy", "cuGraphExecDestroy"),
    ENTRY(create_event, "hipEventCreateWithFlags", "cuEventCreate"),
    ENTRY(record_event, "hipEventRecord", "cuEventRecord"),
    ENTRY(wait_for_event, "hipStreamWaitEvent", "cuStreamWaitEvent"),
    ENTRY(destroy_event, "hipEventDestroy", "cuEventDestroy_v2"),
    ENTRY(hip_error_name, "hipGetErrorName", NULL),
    ENTRY(hip_take_error, "hipGetLastError", NULL),
    ENTRY(hip_get_gpu, "hipGetDevice", NULL),
    ENTRY(hip_set_gpu, "hipSetDevice", NULL),
    ENTRY(hip_get_properties, "hipGetDevicePropertiesR0600", NULL),
    ENTRY(hip_exchange_capture_mode, "hipThreadExchangeStreamCaptureMode", NULL),
    ENTRY(cuda_error_name, NULL, "cuGetErrorName"),
    ENTRY(cuda_start, NULL, "cuInit"),
    ENTRY(cuda_get_device, NULL, "cuDeviceGet"),
    ENTRY(cuda_retain_context, NULL, "cuDevicePrimaryCtxRetain"),
    ENTRY(cuda_release_context, NULL, "cuDevicePrimaryCtxRelease_v2"),
    ENTRY(cuda_push_context, NULL, "cuCtxPushCurrent_v2"),
    ENTRY(cuda_pop_context, NULL, "cuCtxPopCurrent_v2"),
    ENTRY(cuda_finish_context, NULL, "cuCtxSynchronize"),
    ENTRY(cuda_set_function_attribute, NULL, "cuFuncSetAttribute"),
    ENTRY(cuda_set_node_attribute, NULL, "cuGraphKernelNodeSetAttribute"),
};

/* Numbers and layouts from the drivers' binary interfaces. */
enum {
  DRIVER_OUT_OF_MEMORY = 2,
  DRIVER_MAPPED = 2,
  DRIVER_UNTIMED_EVENT = 2,
  DRIVER_GPU_OF_POINTER = 9,
  HIP_COHERENT = 0x40000000,
  HIP_RELAXED_CAPTURE = 2,
  HIP_CAN_COOPERATE = 10,
  HIP_PROCESSORS = 63,
  CUDA_PROCESSORS = 16,
  CUDA_MAJOR = 75,
  CUDA_MINOR = 76,
  CUDA_CAN_COOPERATE = 95,
  CUDA_MOST_DYNAMIC_LDS = 8,
  CUDA_COOPERATIVE_NODE = 2
};
#define LEGACY_STREAM ((void *)1)

typedef struct {
  uint64_t before[145];
  char arch[256];
  uint64_t after[7];
} hip_properties;

typedef struct {
  unsigned block[3];
  void **extra;
  void *function;
  unsigned grid[3];
  void **arguments;
  unsigned lds_bytes;
} hip_node;

typedef struct {
  void *function;
  unsigned grid[3], block[3], lds_bytes;
  void **arguments, **extra;
} cuda_node;

typedef struct {
  rf_driver api;
  int number, device, processors, can_cooperate;
  void *context;
  char name[256], arch[256];
} rf_gpu;

/* What `leave` needs in order to give the thread back as it was. */
typedef struct {
  int gpu, capture_mode;
} rf_callers;

/* HIP keeps its last error, and the application would take that for its own. */
static int forgotten(const rf_driver *api, int code) {
  if (code && api->is_hip) api->hip_take_error();
  return code;
}

static rocfuse_status driver_failed(const rf_driver *api, size_t offset, int code) {
  const char *function = "the driver", *name = NULL;
  for (int i = 0; i < COUNT(entry_points); i++) {
    if (entry_points[i].offset != offset) continue;
    function = api->is_hip ? entry_points[i].hip : entry_points[i].cuda;
  }
  forgotten(api, code);
  if (api->is_hip) {
    name = api->hip_error_name(code);
  } else {
    api->cuda_error_name(code, &name);
  }
  return fail(code == DRIVER_OUT_OF_MEMORY ? ROCFUSE_OUT_OF_MEMORY : ROCFUSE_DRIVER_FAILED,
              "%s failed with %s", function, name ? name : "an unknown error");
}

static rocfuse_status checked(const rf_driver *api, size_t offset, int code) {
  return code ? driver_failed(api, offset, code) : ROCFUSE_OK;
}

/* The arguments come in parentheses, since some functions have none. */
#define CALL(gpu, field, arguments) \
  checked(&(gpu)->api, offsetof(rf_driver, field), (gpu)->api.field arguments)
/* For cleaning up, where a failure must not hide the one that led there. */
#define QUIETLY(gpu, field, arguments) forgotten(&(gpu)->api, (gpu)->api.field arguments)

static void *load_any(const char *const *names, const char *folder) {
  void *library = NULL;
  for (; *names && !library; names++) {
    char path[4096];
    const int length = folder ? snprintf(path, sizeof path, HIP_PATH_FORMAT, folder, *names) : 0;
    if (length < (int)sizeof path) library = load_library(folder ? path : *names);
  }
  return library;
}

/* The copy that the process has already comes first, since its streams and memory belong to that.
   A driver has threads of its own, so it is never unloaded. */
static rocfuse_status load_driver(rf_driver *api) {
  const char *const *names = api->is_hip ? hip_libraries : cuda_libraries;
  const char *folder = api->is_hip ? getenv(HIP_VARIABLE) : NULL;
  void *library = NULL;
  char reason[512] = "";
  for (int i = 0; names[i] && !library; i++) library = loaded_library(names[i]);
  if (!library && folder && *folder) library = load_any(names, folder);
  if (!library && !(library = load_any(names, NULL))) say_why_not_loaded(reason, sizeof reason);
  if (!library && api->is_hip) library = load_any(names, HIP_DEFAULT_FOLDER);
  if (!library && api->is_hip) {
    return fail(ROCFUSE_NO_GPU,
                "the HIP runtime library cannot be loaded (%s): install ROCm, or "
                "set " HIP_VARIABLE " to where it is",
                reason);
  }
  if (!library) return fail(ROCFUSE_NO_GPU, "the NVIDIA driver cannot be loaded (%s)", reason);
  for (int i = 0; i < COUNT(entry_points); i++) {
    const char *name = api->is_hip ? entry_points[i].hip : entry_points[i].cuda;
    if (name && !find_function(library, name, (char *)api + entry_points[i].offset)) {
      return fail(ROCFUSE_NO_GPU, "the GPU's driver is too old: it has no %s", name);
    }
  }
  return ROCFUSE_OK;
}

static rocfuse_status inspect_gpu(rf_gpu *gpu) {
  const bool is_hip = gpu->api.is_hip;
  const int processors = is_hip ? HIP_PROCESSORS : CUDA_PROCESSORS;
  const int can_cooperate = is_hip ? HIP_CAN_COOPERATE : CUDA_CAN_COOPERATE;
  RF_TRY(CALL(gpu, get_name, (gpu->name, sizeof gpu->name - 1, gpu->device)));
  RF_TRY(CALL(gpu, get_attribute, (&gpu->processors, processors, gpu->device)));
  RF_TRY(CALL(gpu, get_attribute, (&gpu->can_cooperate, can_cooperate, gpu->device)));
  if (is_hip) {
    hip_properties properties;
    RF_TRY(CALL(gpu, hip_get_properties, (&properties, gpu->device)));
    memcpy(gpu->arch, properties.arch, sizeof gpu->arch - 1);
    gpu->arch[strcspn(gpu->arch, ":")] = '\0';
  } else {
    int major = 0, minor = 0;
    RF_TRY(CALL(gpu, get_attribute, (&major, CUDA_MAJOR, gpu->device)));
    RF_TRY(CALL(gpu, get_attribute, (&minor, CUDA_MINOR, gpu->device)));
    snprintf(gpu->arch, sizeof gpu->arch, "sm_%d%d", major, minor);
  }
  return ROCFUSE_OK;
}

/* A code object needs exactly its architecture. PTX also runs on any later one. */
static rocfuse_status open_gpu(rf_gpu *gpu, const char *arch, int number) {
  const bool is_hip = gpu->api.is_hip = strncmp(arch, "sm_", 3) != 0;
  int count = 0;
  RF_TRY(load_driver(&gpu->api));
  if ((!is_hip && CALL(gpu, cuda_start, (0))) || CALL(gpu, count_gpus, (&count))) {
    return also(ROCFUSE_NO_GPU, ", so there is no %s GPU", is_hip ? "AMD" : "NVIDIA");
  }
  if (number < 0 || number >= count) {
    return fail(ROCFUSE_NO_GPU, "there is no GPU %d: the driver finds %d", number, count);
  }
  gpu->device = gpu->number = number;
  if (!is_hip) RF_TRY(CALL(gpu, cuda_get_device, (&gpu->device, number)));
  RF_TRY(inspect_gpu(gpu));
  if (is_hip ? strcmp(arch, gpu->arch) != 0 : atoi(arch + 3) > atoi(gpu->arch + 3)) {
    return fail(ROCFUSE_WRONG_GPU,
                "the program was compiled for %s, but GPU %d (%s) is %s; "
                "compile the model for that architecture",
                arch, number, gpu->name, gpu->arch);
  }
  /* The primary context is the one that the CUDA runtime, and so the application, uses. */
  return is_hip ? ROCFUSE_OK : CALL(gpu, cuda_retain_context, (&gpu->context, gpu->device));
}

static rocfuse_status enter(const rf_gpu *gpu, rf_callers *callers) {
  /* In HIP's default mode, allocating or freeing ends any capture that is going on elsewhere. */
  *callers = (rf_callers){gpu->number, HIP_RELAXED_CAPTURE};
  if (!gpu->api.is_hip) return CALL(gpu, cuda_push_context, (gpu->context));
  RF_TRY(CALL(gpu, hip_get_gpu, (&callers->gpu)));
  if (callers->gpu != gpu->number) RF_TRY(CALL(gpu, hip_set_gpu, (gpu->number)));
  QUIETLY(gpu, hip_exchange_capture_mode, (&callers->capture_mode));
  return ROCFUSE_OK;
}

static void leave(const rf_gpu *gpu, rf_callers *callers) {
  void *context;
  if (!gpu->api.is_hip) {
    QUIETLY(gpu, cuda_pop_context, (&context));
    return;
  }
  QUIETLY(gpu, hip_exchange_capture_mode, (&callers->capture_mode));
  if (callers->gpu != gpu->number) QUIETLY(gpu, hip_set_gpu, (callers->gpu));
}

static bool is_own_memory(const rf_gpu *gpu, rf_address address) {
  int number = -1;
  const int code = QUIETLY(gpu, get_pointer_attribute, (&number, DRIVER_GPU_OF_POINTER, address));
  return !code && number == gpu->number;
}

/* Waits for every stream. hipDeviceSynchronize would end every capture; freeing ends none. */
static rocfuse_status finish_gpu(const rf_gpu *gpu) {
  void *byte;
  if (!gpu->api.is_hip) return CALL(gpu, cuda_finish_context, ());
  RF_TRY(CALL(gpu, allocate_mapped, (&byte, 1, 0)));
  return CALL(gpu, release_mapped, (byte));
}

/* This returns when the copy is done. */
static rocfuse_status upload(const rf_gpu *gpu, rf_address to, const void *from, int64_t bytes,
                             void *stream) {
  if (!bytes) return ROCFUSE_OK;
  RF_TRY(CALL(gpu, upload, (to, from, (size_t)bytes, stream)));
  return CALL(gpu, finish_stream, (stream));
}

/* This returns when the copy is done. */
static rocfuse_status download(const rf_gpu *gpu, void *to, rf_address from, int64_t bytes,
                               void *stream) {
  if (!bytes) return ROCFUSE_OK;
  RF_TRY(CALL(gpu, download, (to, from, (size_t)bytes, stream)));
  return CALL(gpu, finish_stream, (stream));
}

/* It uploads a few zeros, and has the GPU copy them onward. This returns when that is done. */
static rocfuse_status clear(const rf_gpu *gpu, rf_address at, int64_t bytes, void *stream) {
  static char zeros[1 << 16];
  int64_t done = rocfuse_min(bytes, sizeof zeros);
  if (!bytes) return ROCFUSE_OK;
  RF_TRY(CALL(gpu, upload, (at, zeros, (size_t)done, stream)));
  for (int64_t more; (more = rocfuse_min(done, bytes - done)) > 0; done += more) {
    RF_TRY(CALL(gpu, copy, (at + (rf_address)done, at, (size_t)more, stream)));
  }
  return CALL(gpu, finish_stream, (stream));
}

/* ---- 4. Shapes ------------------------------------------------------------------------------ */

struct rf_memo {
  int64_t value;
  uint64_t epoch;
};

int64_t rocfuse_min(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t rocfuse_max(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t overflow(rf_values *v) {
  v->has_overflowed = true;
  return 0;
}

/* Neither this nor `rocfuse_mul` gives -2^63, so any value can be negated. */
int64_t rocfuse_add(rf_values *v, int64_t a, int64_t b) {
  return (b > 0 ? a > INT64_MAX - b : a < -INT64_MAX - b) ? overflow(v) : a + b;
}

int64_t rocfuse_mul(rf_values *v, int64_t a, int64_t b) {
  return a && llabs(b) > INT64_MAX / llabs(a) ? overflow(v) : a * b;
}

/* This rounds down. Only an empty tensor divides by less than 1, and nothing uses that result. */
int64_t rocfuse_div(int64_t number, int64_t divisor) {
  return divisor > 1 ? number / divisor - (number % divisor < 0) : number;
}

/* This rounds up. */
int64_t rocfuse_log2(int64_t number) {
  int64_t bits = 0;
  for (int64_t rest = rocfuse_max(number, 1) - 1; rest; rest >>= 1) bits++;
  return bits;
}

/* The 64 bits of 2^(bits - 1 + log2(divisor)) / divisor, rounded up. */
int64_t rocfuse_reciprocal(int64_t divisor, int64_t bits) {
  const uint64_t d = (uint64_t)rocfuse_max(divisor, 1);
  uint64_t quotient = 1 / d, remainder = 1 % d;
  int64_t result;
  for (int64_t n = rocfuse_min(rocfuse_max(bits, 1), 64) - 1 + rocfuse_log2(divisor); n; n--) {
    remainder *= 2;
    quotient = 2 * quotient + (remainder >= d);
    if (remainder >= d) remainder -= d;
  }
  quotient += remainder != 0;
  memcpy(&result, &quotient, sizeof result);
  return result;
}

int64_t rocfuse_extent(rf_values *v, rf_extent extent) {
  if (extent >= 0) return extent;
  struct rf_memo *memo = &v->memos[-1 - extent];
  if (memo->epoch != v->epoch) {
    memo->value = v->program->expression(v, (int)(-1 - extent));
    memo->epoch = v->has_overflowed ? 0 : v->epoch;
  }
  return memo->value;
}

static rocfuse_status require_no_overflow(const rf_values *v) {
  if (!v->has_overflowed) return ROCFUSE_OK;
  return fail(ROCFUSE_BAD_SHAPE, "the shapes are too large: a size needs more than 63 bits");
}

static const struct {
  const char *name;
  int bytes;
} elements[] = {
    [ROCFUSE_F16] = {"F16", 2},
    [ROCFUSE_BF16] = {"BF16", 2},
    [ROCFUSE_F32] = {"F32", 4},
    [ROCFUSE_F64] = {"F64", 8},
    [ROCFUSE_F8E4M3FN] = {"F8E4M3FN", 1},
    [ROCFUSE_F8E4M3FNUZ] = {"F8E4M3FNUZ", 1},
    [ROCFUSE_F8E5M2] = {"F8E5M2", 1},
    [ROCFUSE_F8E5M2FNUZ] = {"F8E5M2FNUZ", 1},
    [ROCFUSE_BOOL] = {"BOOL", 1},
    [ROCFUSE_I2] = {"I2", 1},
    [ROCFUSE_U2] = {"U2", 1},
    [ROCFUSE_I4] = {"I4", 1},
    [ROCFUSE_U4] = {"U4", 1},
    [ROCFUSE_I8] = {"I8", 1},
    [ROCFUSE_U8] = {"U8", 1},
    [ROCFUSE_I16] = {"I16", 2},
    [ROCFUSE_U16] = {"U16", 2},
    [ROCFUSE_I32] = {"I32", 4},
    [ROCFUSE_U32] = {"U32", 4},
    [ROCFUSE_I64] = {"I64", 8},
    [ROCFUSE_U64] = {"U64", 8},
};

static bool is_element(rocfuse_type type) { return (int)type > 0 && (int)type < COUNT(elements); }
static bool is_rank(int rank) { return rank >= 0 && rank <= ROCFUSE_MAX_RANK; }

/* An empty tensor's other extents are held to the limit too, since kernels multiply them. */
typedef struct {
  int64_t span;
  bool is_empty;
} rf_size;

static void extend(rf_size *size, int64_t extent) {
  if (extent == 0) {
    size->is_empty = true;
  } else if (size->span >= 0) {
    size->span = extent < 0 || extent > MOST_TENSOR_BYTES / size->span ? -1 : size->span * extent;
  }
}

static int64_t bytes_in(rf_size size) { return size.span < 0 ? -1 : size.is_empty ? 0 : size.span; }

int64_t rocfuse_bytes(const rocfuse_tensor *tensor) {
  if (!tensor || !is_element(tensor->type) || !is_rank(tensor->rank)) return -1;
  rf_size size = {elements[tensor->type].bytes, false};
  for (int axis = 0; axis < tensor->rank; axis++) extend(&size, tensor->shape[axis]);
  return bytes_in(size);
}

static const rf_type *type_of(const rocfuse_program *program, int64_t buffer) {
  return &program->types.at[program->buffers.at[buffer].type];
}

static rocfuse_status measure(rf_values *v, const rf_type *type, int64_t *bytes) {
  rf_size size = {elements[type->element].bytes, false};
  for (int axis = 0; axis < type->shape.count; axis++) {
    extend(&size, rocfuse_extent(v, type->shape.at[axis]));
  }
  *bytes = bytes_in(size);
  RF_TRY(require_no_overflow(v));
  if (*bytes >= 0) return ROCFUSE_OK;
  return fail(ROCFUSE_BAD_SHAPE,
              "the program cannot run at these shapes: a buffer is too large, "
              "or has a negative extent");
}

/* Gives a tensor the buffer's element type, and this shape. */
static rocfuse_status shape_as(rf_values *v, int64_t buffer, rf_list shape,
                               rocfuse_tensor *tensor) {
  tensor->type = type_of(v->program, buffer)->element;
  tensor->rank = shape.count;
  for (int axis = 0; axis < shape.count; axis++) {
    tensor->shape[axis] = rocfuse_extent(v, shape.at[axis]);
  }
  return require_no_overflow(v);
}

static bool have_one_shape(const rocfuse_tensor *a, const rocfuse_tensor *b) {
  return a->rank == b->rank && !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

typedef enum { SOLVED, DIFFERENT, OPEN, INDIVISIBLE, OUTSIDE, OVERFLOWED } rf_solution;

static rf_solution solve(rf_values *v, const rf_equation *equation, int64_t found) {
  const int64_t scale = rocfuse_extent(v, equation->scale);
  const int64_t rest = rocfuse_extent(v, equation->rest);
  if (v->has_overflowed) return OVERFLOWED;
  if (equation->symbol == RF_NONE) return found == rest ? SOLVED : DIFFERENT;
  if (scale == 0) return OPEN;
  const int64_t scaled = found == INT64_MIN ? overflow(v) : rocfuse_add(v, found, -rest);
  if (v->has_overflowed) return OUTSIDE;
  if (scaled % scale) return INDIVISIBLE;
  const rf_symbol *symbol = &v->program->symbols.at[equation->symbol];
  const int64_t value = scaled / scale;
  if (value < symbol->least || value > symbol->most) return OUTSIDE;
  v->epoch += v->symbols[equation->symbol] != value;
  v->symbols[equation->symbol] = value;
  return SOLVED;
}

/* Continues a message that has said what was found. */
static rocfuse_status also_why(rocfuse_status status, rf_values *v, const rf_equation *equation,
                               rf_solution solution, const char *extent) {
  if (solution == OVERFLOWED) return require_no_overflow(v);
  if (solution == DIFFERENT) {
    const int64_t needed = rocfuse_extent(v, equation->rest);
    return also(status, ", but the model needs %s%s%" PRId64, extent, *extent ? " = " : "", needed);
  }
  const rf_symbol *x = &v->program->symbols.at[equation->symbol];
  if (solution == OPEN) return also(status, ", which leaves symbol '%s' open", x->name);
  if (solution == INDIVISIBLE) return also(status, ", which no value of '%s' gives", x->name);
  return also(status, ", but symbol '%s' must be from %" PRId64 " to %" PRId64, x->name, x->least,
              x->most);
}

static rocfuse_status bind_reading(rf_values *v, const rf_reading *reading, int64_t found) {
  const rf_solution solution = solve(v, &reading->equation, found);
  if (solution == SOLVED) return ROCFUSE_OK;
  fail(ROCFUSE_BAD_DATA, "%s is %" PRId64, reading->what, found);
  return also_why(ROCFUSE_BAD_DATA, v, &reading->equation, solution, reading->extent);
}

static rocfuse_status check_conditions(rf_values *v, const rf_conditions *conditions) {
  for (int n = 0; n < conditions->count; n++) {
    const rf_condition *x = &conditions->at[n];
    if (rocfuse_extent(v, x->slack) >= 0) continue;
    fail(ROCFUSE_OK, "the model needs %s, but %s", x->text,
         x->symbols.count ? "" : "that is false");
    for (int i = 0; i < x->symbols.count; i++) {
      also(ROCFUSE_OK, "%s%s is %" PRId64, i ? " and " : "",
           v->program->symbols.at[x->symbols.at[i]].term, v->symbols[x->symbols.at[i]]);
    }
    return v->has_overflowed ? require_no_overflow(v) : ROCFUSE_BAD_SHAPE;
  }
  return require_no_overflow(v);
}

static int first_state(const rocfuse_program *program) {
  return program->inputs.count + program->outputs.count;
}

static const rf_parameter *parameter_of(const rocfuse_program *program, int buffer) {
  const int output = buffer - program->inputs.count, state = buffer - first_state(program);
  if (output < 0) return &program->inputs.at[buffer];
  return state < 0 ? &program->outputs.at[output] : &program->states.at[state];
}

/* Starts a message with the name of an input, an output or a state. */
static void blame(const rocfuse_program *program, int buffer) {
  const char *roles[] = {[RF_INPUT] = "input", [RF_OUTPUT] = "output", [RF_STATE] = "state"};
  const char *name = parameter_of(program, buffer)->name;
  fail(ROCFUSE_OK, "%s '%s' ", roles[program->buffers.at[buffer].role], name);
}

/* Gives a tensor the name, the type and the shape that the model has for it now. */
static rocfuse_status describe(rf_values *v, int buffer, rocfuse_tensor *tensor) {
  tensor->name = parameter_of(v->program, buffer)->name;
  return shape_as(v, buffer, parameter_of(v->program, buffer)->shape, tensor);
}

/* Makes the caches empty, and the other symbols typical. */
static rocfuse_status reset_values(rf_values *v) {
  const rocfuse_program *program = v->program;
  v->epoch++;
  v->has_overflowed = false;
  for (int i = 0; i < program->symbols.count; i++) v->symbols[i] = program->symbols.at[i].typical;
  for (int i = 0; i < program->lengths.count; i++) v->symbols[program->lengths.at[i].symbol] = 0;
  for (int i = 0; i < program->states.count; i++) {
    RF_TRY(describe(v, first_state(program) + i, &v->states[i]));
  }
  return ROCFUSE_OK;
}

static rocfuse_status start_values(rf_values *v, const rocfuse_program *program) {
  *v = (rf_values){.program = program};
  v->symbols = zeroed(program->symbols.count, sizeof *v->symbols);
  v->states = zeroed(program->states.count, sizeof *v->states);
  v->memos = zeroed(program->expression_count, sizeof *v->memos);
  return v->symbols && v->states && v->memos ? reset_values(v) : out_of_host_memory();
}

static void end_values(rf_values *v) {
  free(v->symbols);
  free(v->states);
  free(v->memos);
}

static rocfuse_status wrong_shape(const rocfuse_program *program, int buffer,
                                  const rocfuse_tensor *tensor) {
  blame(program, buffer);
  if (is_rank(tensor->rank)) {
    also(ROCFUSE_OK, "has shape ");
    also_shape(tensor->rank, tensor->shape);
  } else {
    also(ROCFUSE_OK, "has %d axes", tensor->rank);
  }
  return also(ROCFUSE_BAD_SHAPE, ", expected %s", parameter_of(program, buffer)->text);
}

/* Checks a caller's tensor, all but its extents. */
static rocfuse_status check_type(const rocfuse_program *program, int buffer,
                                 const rocfuse_tensor *tensor) {
  const rf_type *type = type_of(program, buffer);
  /* hip-ep imports an ONNX bool as a U8, so a bool is welcome there. */
  if (tensor->type != type->element &&
      !(tensor->type == ROCFUSE_BOOL && type->element == ROCFUSE_U8)) {
    blame(program, buffer);
    return also(ROCFUSE_BAD_ARGUMENT, "has element type %s, expected %s",
                is_element(tensor->type) ? elements[tensor->type].name : "none",
                elements[type->element].name);
  }
  if (tensor->rank != type->shape.count) return wrong_shape(program, buffer, tensor);
  if (rocfuse_bytes(tensor) >= 0) return ROCFUSE_OK;
  blame(program, buffer);
  also(ROCFUSE_OK, "has shape ");
  also_shape(tensor->rank, tensor->shape);
  return also(ROCFUSE_BAD_SHAPE, ", which is too large or has a negative extent");
}

static rocfuse_status check_fixed_extents(const rocfuse_program *program, int buffer,
                                          const rocfuse_tensor *tensor) {
  const rf_list shape = parameter_of(program, buffer)->shape;
  for (int axis = 0; axis < shape.count; axis++) {
    if (shape.at[axis] >= 0 && shape.at[axis] != tensor->shape[axis]) {
      return wrong_shape(program, buffer, tensor);
    }
  }
  return ROCFUSE_OK;
}

static int64_t extent_on(const rf_values *v, const rf_axis *x, const rocfuse_tensor *inputs) {
  const int state = x->buffer - first_state(v->program);
  return (state < 0 ? &inputs[x->buffer] : &v->states[state])->shape[x->axis];
}

static void also_axis(const rf_values *v, const rf_axis *x, const rocfuse_tensor *inputs) {
  also(ROCFUSE_OK, "axis %d of input '%s' has %s = %" PRId64, x->axis,
       parameter_of(v->program, x->buffer)->name, x->extent, extent_on(v, x, inputs));
}

static rocfuse_status disagreement(const rf_values *v, const rf_axis *axis,
                                   const rocfuse_tensor *inputs) {
  const rocfuse_program *program = v->program;
  fail(ROCFUSE_OK, "the inputs disagree on ");
  for (int i = 0; i < axis->needs.count; i++) {
    also(ROCFUSE_OK, "%s'%s'", i ? " and " : "", program->symbols.at[axis->needs.at[i]].name);
  }
  for (int i = 0; i < axis->needs.count; i++) {
    for (const rf_axis *source = program->axes.at; source < axis; source++) {
      if (source->equation.symbol != axis->needs.at[i]) continue;
      also(ROCFUSE_OK, "%s", i ? " and " : ": ");
      also_axis(v, source, inputs);
    }
  }
  also(ROCFUSE_OK, ", but ");
  also_axis(v, axis, inputs);
  return ROCFUSE_BAD_SHAPE;
}

/* Gives the symbols the values that the inputs' shapes imply. The types have been checked. */
static rocfuse_status solve_inputs(rf_values *v, const rocfuse_tensor *inputs, int count) {
  const rocfuse_program *program = v->program;
  v->has_overflowed = false;
  for (int i = 0; i < count; i++) RF_TRY(check_fixed_extents(program, i, &inputs[i]));
  for (int i = 0; i < program->axes.count; i++) {
    const rf_axis *axis = &program->axes.at[i];
    const rf_solution solution = solve(v, &axis->equation, extent_on(v, axis, inputs));
    if (solution == SOLVED) continue;
    if (solution == DIFFERENT) return disagreement(v, axis, inputs);
    message[0] = '\0';
    also_axis(v, axis, inputs);
    return also_why(ROCFUSE_BAD_SHAPE, v, &axis->equation, solution, axis->extent);
  }
  return check_conditions(v, &program->conditions);
}

static bool are_all_set(const bool *flags, rf_list numbers) {
  for (int i = 0; i < numbers.count; i++) {
    if (!flags[numbers.at[i]]) return false;
  }
  return true;
}

/* Solves for as many symbols as the axes allow. Those of extent -1 have no say. */
static void solve_in_part(rf_values *v, const rocfuse_tensor *inputs, bool *is_known) {
  const rf_axes ways = v->program->ways;
  for (int i = 0; i < ways.count; i++) {
    const rf_axis *way = &ways.at[i];
    const int64_t found = inputs[way->buffer].shape[way->axis];
    if (found < 0 || is_known[way->equation.symbol] || !are_all_set(is_known, way->needs)) continue;
    v->has_overflowed = false;
    if (solve(v, &way->equation, found) != SOLVED) continue;
    is_known[way->equation.symbol] = true;
    i = -1;
  }
}

static void set_extents(rocfuse_tensor *inputs, rf_axes axes, int64_t extent) {
  for (int i = 0; i < axes.count; i++) inputs[axes.at[i].buffer].shape[axes.at[i].axis] = extent;
}

/* Raises each extent of 1 that may be broadcast to what the other axes say. */
static rocfuse_status broadcast_shapes(rf_values *v, rocfuse_tensor *inputs, bool *is_known,
                                       bool *is_repeated) {
  const rocfuse_program *program = v->program;
  for (int n = 0; n < program->broadcasts.count; n++) {
    const rf_axes axes = program->broadcasts.at[n].axes;
    is_repeated[n] = axes.count > 0;
    for (int i = 0; i < axes.count; i++) {
      is_repeated[n] &= inputs[axes.at[i].buffer].shape[axes.at[i].axis] == 1;
    }
    if (is_repeated[n]) set_extents(inputs, axes, -1);
  }
  solve_in_part(v, inputs, is_known);
  for (int n = 0; n < program->broadcasts.count; n++) {
    if (!is_repeated[n]) continue;
    const rf_axes axes = program->broadcasts.at[n].axes;
    const bool is_given = are_all_set(is_known, axes.at->needs);
    const int64_t extent = is_given ? rocfuse_extent(v, axes.at->equation.rest) : 1;
    is_repeated[n] = extent != 1 && extent >= 0;
    set_extents(inputs, axes, is_repeated[n] ? extent : 1);
  }
  for (int n = 0; n < program->not_all_one.count; n++) {
    if (!are_all_set(is_repeated, program->not_all_one.at[n])) continue;
    const rf_axis *x = program->broadcasts.at[program->not_all_one.at[n].at[0]].axes.at;
    return fail(ROCFUSE_BAD_SHAPE,
                "axis %d of input '%s' is 1, and cannot be broadcast to %" PRId64
                ", since the model also uses it in another way; compile for that shape",
                x->axis, program->inputs.at[x->buffer].name, inputs[x->buffer].shape[x->axis]);
  }
  return require_no_overflow(v);
}

/* Checks the inputs, and solves for the symbols. If some must be repeated, `*full` becomes a copy
   of them all with the shapes that the model needs, which the caller frees even after a failure. */
static rocfuse_status take_shapes(rf_values *v, const rocfuse_tensor *inputs, int count,
                                  rocfuse_tensor **full) {
  const rocfuse_program *program = v->program;
  for (int i = 0; i < count; i++) RF_TRY(check_type(program, i, &inputs[i]));
  rocfuse_status status = solve_inputs(v, inputs, count);
  if (status == ROCFUSE_OK || !program->broadcasts.count) return status;

  bool *marks = zeroed(program->symbols.count + program->broadcasts.count, sizeof *marks);
  *full = zeroed(count, sizeof **full);
  status = marks && *full ? ROCFUSE_OK : out_of_host_memory();
  if (!status) memcpy(*full, inputs, (size_t)count * sizeof *inputs);
  if (!status) status = broadcast_shapes(v, *full, marks, marks + program->symbols.count);
  free(marks);
  for (int i = 0; i < count && !status; i++) status = check_type(program, i, &(*full)[i]);
  return status ? status : solve_inputs(v, *full, count);
}

static rocfuse_status check_program(const rocfuse_program *program) {
  if (!program) return fail(ROCFUSE_BAD_ARGUMENT, "the program is NULL");
  if (program->layout == RF_LAYOUT) return ROCFUSE_OK;
  return fail(ROCFUSE_BAD_PROGRAM,
              "the model and rocfuse.c come from different versions of "
              "rocfuse; export every model with the same one");
}

static rocfuse_status check_count(const char *role, const void *tensors, int count, int expected) {
  if (count != expected) {
    return fail(ROCFUSE_BAD_ARGUMENT, "expected %d %s%s, got %d", expected, role,
                expected == 1 ? "" : "s", count);
  }
  return tensors || !count ? ROCFUSE_OK : fail(ROCFUSE_BAD_ARGUMENT, "the %ss are NULL", role);
}

/* The seed may be left out. */
static rocfuse_status check_input_count(const rocfuse_program *program, const void *inputs,
                                        int count) {
  const int all = program->inputs.count;
  return check_count("input", inputs, count, count == all ? all : all - program->has_seed);
}

rocfuse_status rocfuse_describe(const rocfuse_program *program, rocfuse_tensor *inputs,
                                int input_count) {
  rf_values v;
  RF_TRY(check_program(program));
  RF_TRY(check_input_count(program, inputs, input_count));
  rocfuse_status status = start_values(&v, program);
  for (int i = 0; i < input_count && !status; i++) status = describe(&v, i, &inputs[i]);
  end_values(&v);
  return status;
}

static rocfuse_status check_counts(const rocfuse_program *program, const void *inputs,
                                   int input_count, const void *outputs, int output_count) {
  RF_TRY(check_input_count(program, inputs, input_count));
  return check_count("output", outputs, output_count, program->outputs.count);
}

static rocfuse_status require_state_shapes(const rocfuse_program *program) {
  for (int i = 0; i < program->states.count; i++) {
    if (!program->state_forms.at[i].must_be_written) continue;
    return fail(ROCFUSE_BAD_SHAPE,
                "no input gives the shape of state '%s', so write it before the first run",
                program->states.at[i].name);
  }
  return ROCFUSE_OK;
}

static rocfuse_status find_shapes(rf_values *v, const rocfuse_tensor *inputs, int input_count,
                                  rocfuse_tensor *outputs) {
  rocfuse_tensor *full = NULL;
  const rocfuse_status status = take_shapes(v, inputs, input_count, &full);
  free(full);
  RF_TRY(status);
  for (int i = 0; i < v->program->outputs.count; i++) {
    RF_TRY(describe(v, v->program->inputs.count + i, &outputs[i]));
  }
  return ROCFUSE_OK;
}

rocfuse_status rocfuse_shapes(const rocfuse_program *program, const rocfuse_tensor *inputs,
                              int input_count, rocfuse_tensor *outputs, int output_count) {
  rf_values v;
  RF_TRY(check_program(program));
  RF_TRY(check_counts(program, inputs, input_count, outputs, output_count));
  RF_TRY(require_state_shapes(program));
  rocfuse_status status = start_values(&v, program);
  if (!status) status = find_shapes(&v, inputs, input_count, outputs);
  end_values(&v);
  return status;
}

/* ---- 5. Memory ------------------------------------------------------------------------------ */

/* Memory as large as the largest reservation. Growing moves it, and loses its contents. */
typedef struct {
  rf_address address;
  int64_t bytes;
  bool is_captured;
} rf_room;

/* A loop's values take turns in two rooms, and so do its stacks. An output takes its second room
   while its first is an input of the run. */
enum { OWN_ROOM, TURN_ROOMS, STACK_ROOMS = TURN_ROOMS + 2, ROOMS = STACK_ROOMS + 2 };

typedef struct {
  int buffer, room;
} rf_target;

/* A field that ends in `_in` has the number of the run, or of the plan, that last set its group. */
typedef struct {
  rf_address address;
  uint64_t placed_in;
  rf_target target; /* Where a body is to write this result. */
  uint64_t aimed_in;
  int64_t bytes, reserved, end; /* The end is in the workspace. */
  uint64_t measured_in;
  rf_room rooms[ROOMS];
} rf_place;

/* What a session keeps for an input, an output or a state. */
typedef struct {
  rocfuse_tensor result; /* Its data is the session's copy on the host. */
  int64_t host_bytes, given_bytes;
  const void *vetted; /* The last device pointer that was found to be on the session's GPU. */
} rf_slate;

typedef struct {
  const rf_dispatch *dispatch;
  const rf_launch *launch;
  int64_t grid, steps;
} rf_call;

/* A stage at one set of shapes and addresses. Its graphs are made when it comes a second time. */
typedef struct {
  const rf_stage *stage;
  uint64_t hash, used_at, *key;
  void **graphs;
  int graph_count;
  bool has_gaps; /* Whether launches that a graph cannot hold come between the graphs. */
} rf_replay;

struct rocfuse_session {
  const rocfuse_program *program;
  rf_lock lock;
  rf_gpu gpu;
  rf_callers callers;
  rf_values values;
  void **modules, **functions;
  rf_place *places;
  rf_slate *slates;
  rf_room weights, workspace, flags;
  rf_address *retired; /* A caller's graph may be replayed at any time, so its memory is kept. */
  int retired_count;
  volatile int64_t *faults; /* In host memory that kernels can write. `readings` follow them. */
  rf_address faults_on_gpu;
  int64_t *readings;
  void *last_run; /* An event, so that runs on different streams take turns in the workspace. */
  bool uses_graphs, has_failed;
  uint64_t randomness;
  bool holds_state; /* If not, the state is zeros, and takes its shape from the next run. */
  bool is_in_doubt; /* Whether a run may have failed, so that only the GPU knows the lengths. */

  rf_replay replays[MOST_GRAPHS];
  int replay_count;
  uint64_t clock, *key;

  /* The latest plan of a stage. */
  uint64_t plan;
  rf_call *calls;
  int call_count;
  int64_t workspace_bytes, flag_bytes, *arguments;
  void **argument_pointers;

  /* The run that is under way. */
  uint64_t run;
  const rocfuse_tensor *inputs, *outputs;
  int input_count;
  void *stream;
  bool is_capturing;
};

static rocfuse_status retire(rocfuse_session *s, rf_address address) {
  rf_address *longer = realloc(s->retired, (size_t)(s->retired_count + 1) * sizeof *longer);
  if (!longer) return out_of_host_memory();
  s->retired = longer;
  s->retired[s->retired_count++] = address;
  return ROCFUSE_OK;
}

/* It leaves room to spare if it can, so that a size that creeps up seldom allocates. */
static rocfuse_status grow(rocfuse_session *s, rf_room *room, int64_t bytes, const char *purpose) {
  const rf_gpu *gpu = &s->gpu;
  int64_t size = room->bytes + room->bytes / 2;
  rf_address address;
  if (room->is_captured) {
    RF_TRY(retire(s, room->address));
  } else if (room->address) {
    RF_TRY(finish_gpu(gpu));
    QUIETLY(gpu, release, (room->address));
  }
  *room = (rf_room){0};
  if (size <= bytes || QUIETLY(gpu, allocate, (&address, (size_t)size))) {
    size = rocfuse_max(bytes, 1);
    const rocfuse_status status = CALL(gpu, allocate, (&address, (size_t)size));
    if (status == ROCFUSE_OUT_OF_MEMORY) {
      return fail(status, "not enough memory on GPU %d (%s) for %s: %" PRId64 " bytes are needed",
                  gpu->number, gpu->name, purpose, size);
    }
    RF_TRY(status);
  }
  *room = (rf_room){address, size, false};
  return ROCFUSE_OK;
}

static bool holds(const rf_room *room, int64_t bytes) {
  return room->address && bytes <= room->bytes;
}

static rocfuse_status reserve(rocfuse_session *s, rf_room *room, int64_t bytes,
                              const char *purpose) {
  if (!holds(room, bytes) && s->is_capturing) {
    return fail(ROCFUSE_BAD_ARGUMENT,
                "run the program once at these shapes before capturing it, to make room");
  }
  room->is_captured |= s->is_capturing;
  return holds(room, bytes) ? ROCFUSE_OK : grow(s, room, bytes, purpose);
}

static bool is_on_gpu(const rocfuse_tensor *tensor) {
  return tensor->memory == ROCFUSE_DEVICE || tensor->memory == ROCFUSE_DEVICE_RESULT;
}

static rf_address address_of(const rocfuse_tensor *tensor) { return (uintptr_t)tensor->data; }

static bool overlap(rf_address a, int64_t a_bytes, rf_address b, int64_t b_bytes) {
  return a_bytes && b_bytes && a < b + (rf_address)b_bytes && b < a + (rf_address)a_bytes;
}

/* The caller's own tensor for a buffer, or NULL if it has given none. */
static const rocfuse_tensor *given_for(const rocfuse_session *s, int buffer) {
  const int output = buffer - s->program->inputs.count;
  if (output < 0) return buffer < s->input_count ? &s->inputs[buffer] : NULL;
  if (output >= s->program->outputs.count) return NULL;
  return s->outputs[output].memory <= ROCFUSE_DEVICE ? &s->outputs[output] : NULL;
}

static bool is_in_use(const rocfuse_session *s, const rf_room *room) {
  for (int i = 0; i < first_state(s->program); i++) {
    const rocfuse_tensor *x = given_for(s, i);
    if (!x || !is_on_gpu(x)) continue;
    if (overlap(address_of(x), s->slates[i].given_bytes, room->address, room->bytes)) return true;
  }
  return false;
}

static void place_at(rocfuse_session *s, int buffer, rf_address address) {
  s->places[buffer].address = address;
  s->places[buffer].placed_in = s->run;
}

static rf_target target_of(const rocfuse_session *s, int buffer) {
  const rf_place *place = &s->places[buffer];
  return place->aimed_in == s->run ? place->target : (rf_target){buffer, OWN_ROOM};
}

static void aim(rocfuse_session *s, int buffer, rf_target target) {
  s->places[buffer].target = target;
  s->places[buffer].aimed_in = s->run;
}

/* Places an output or a carried buffer: in the caller's memory, or else in a room. */
static rocfuse_status allocate(rocfuse_session *s, int buffer, int64_t bytes) {
  const rf_target target = target_of(s, buffer);
  rf_room *room = &s->places[target.buffer].rooms[target.room];
  const bool is_output = s->program->buffers.at[target.buffer].role == RF_OUTPUT;
  const rocfuse_tensor *given = is_output ? given_for(s, target.buffer) : NULL;
  if (given && s->slates[target.buffer].given_bytes != bytes) {
    blame(s->program, target.buffer);
    also(ROCFUSE_OK, "has shape ");
    also_shape(given->rank, given->shape);
    return also(ROCFUSE_BAD_SHAPE, ", expected %" PRId64 " elements",
                bytes / elements[given->type].bytes);
  }
  if (given && is_on_gpu(given)) {
    place_at(s, buffer, address_of(given));
    return ROCFUSE_OK;
  }
  if (is_output && is_in_use(s, room) && is_in_use(s, ++room)) {
    blame(s->program, target.buffer);
    return also(ROCFUSE_BAD_ARGUMENT, "has no room: the run was given a result that has expired");
  }
  RF_TRY(reserve(s, room, bytes, is_output ? "an output" : "an intermediate result"));
  place_at(s, buffer, room->address);
  return ROCFUSE_OK;
}

/* Notes an output's shape once that is known. The caller's tensor must have it. */
static rocfuse_status settle_shape(rocfuse_session *s, int buffer) {
  if (s->program->buffers.at[buffer].role != RF_OUTPUT) return ROCFUSE_OK;
  const rocfuse_tensor *given = given_for(s, buffer);
  rocfuse_tensor *result = &s->slates[buffer].result;
  RF_TRY(shape_as(&s->values, buffer, type_of(s->program, buffer)->shape, result));
  if (!given || have_one_shape(given, result)) return ROCFUSE_OK;
  wrong_shape(s->program, buffer, given);
  also(ROCFUSE_OK, " = ");
  also_shape(result->rank, result->shape);
  return ROCFUSE_BAD_SHAPE;
}

static rocfuse_status copy_on_gpu(rocfuse_session *s, rf_address to, rf_address from,
                                  int64_t bytes) {
  return bytes ? CALL(&s->gpu, copy, (to, from, (size_t)bytes, s->stream)) : ROCFUSE_OK;
}

/* Reports the first bad value that kernels have recorded so far, and forgets them all. */
static rocfuse_status report_faults(rocfuse_session *s) {
  const rf_check *checks = s->program->checks.at;
  const int count = s->program->checks.count;
  int64_t any = 0;
  for (int i = 0; i < count; i++) any |= s->faults[checks[i].word];
  if (!any) return ROCFUSE_OK;
  s->is_in_doubt = true;
  RF_TRY(finish_gpu(&s->gpu)); /* Or a run that is under way would record it once more. */
  for (int i = count - 1; i >= 0; i--) {
    const int64_t word = s->faults[checks[i].word];
    s->faults[checks[i].word] = 0;
    if (word) fail(ROCFUSE_OK, "%s", checks[i].before);
    if (!word || !checks[i].after) continue;
    also(ROCFUSE_OK, "%" PRId64 "%s", word == STORED_ZERO ? 0 : word, checks[i].after);
  }
  return ROCFUSE_BAD_DATA;
}

/* No event marks the replay of a caller's graph, so this waits for the whole GPU. */
static rocfuse_status wait_for_runs(rocfuse_session *s) {
  RF_TRY(finish_gpu(&s->gpu));
  return report_faults(s);
}

/* Memory on the host for a result that the session lends to its caller. */
static rocfuse_status make_host_room(rf_slate *slate, int64_t bytes) {
  if (bytes < slate->host_bytes) return ROCFUSE_OK;
  free(slate->result.data);
  slate->result.data = malloc((size_t)bytes + 1);
  slate->host_bytes = slate->result.data ? bytes + 1 : 0;
  return slate->result.data ? ROCFUSE_OK : out_of_host_memory();
}

/* ---- 6. Stages ------------------------------------------------------------------------------ */

static rocfuse_status measure_once(rocfuse_session *s, int64_t buffer) {
  rf_place *place = &s->places[buffer];
  const int reserved = s->program->buffers.at[buffer].reserved;
  if (place->measured_in == s->plan) return ROCFUSE_OK;
  place->measured_in = s->plan;
  RF_TRY(measure(&s->values, type_of(s->program, buffer), &place->bytes));
  return measure(&s->values, &s->program->types.at[reserved], &place->reserved);
}

/* A kernel reads as many bytes as it was compiled for, whatever it is given. */
static rocfuse_status check_call(rocfuse_session *s, const rf_call *call) {
  const rf_kernel *kernel = &s->program->kernels.at[call->launch->kernel];
  const char *problem = NULL;
  for (int i = 0; i < kernel->sizes.count; i++) {
    const int64_t held = s->places[call->dispatch->buffers.at[call->launch->buffers.at[i]]].bytes;
    if (kernel->bounded.at[i] ? held > kernel->sizes.at[i] : held != kernel->sizes.at[i]) {
      problem = "a buffer of a size that it was not compiled for";
    }
  }
  if (call->grid < 1 || call->grid > INT32_MAX || (kernel->grid && call->grid != kernel->grid)) {
    problem = "a grid that it cannot take";
  }
  if (call->steps < 0 || call->steps > MOST_STEPS) problem = "more than 1048576 launches";
  if (!problem) return ROCFUSE_OK;
  return fail(ROCFUSE_BAD_SHAPE,
              "the program cannot run at these shapes: kernel '%s' would have %s", kernel->name,
              problem);
}

static rocfuse_status plan_launch(rocfuse_session *s, const rf_dispatch *dispatch,
                                  const rf_launch *launch) {
  rf_values *v = &s->values;
  const int64_t steps = launch->has_steps ? rocfuse_extent(v, launch->steps) : 1;
  const rf_call call = {dispatch, launch, rocfuse_extent(v, launch->grid), steps};
  const int64_t counters = rocfuse_extent(v, launch->flags);
  s->flag_bytes = rocfuse_max(s->flag_bytes, rocfuse_mul(v, counters, sizeof(int32_t)));
  for (int i = 0; i < launch->scalars.count; i++) rocfuse_extent(v, launch->scalars.at[i]);
  RF_TRY(require_no_overflow(v));
  for (int i = 0; i < launch->buffers.count; i++) {
    RF_TRY(measure_once(s, dispatch->buffers.at[launch->buffers.at[i]]));
  }
  RF_TRY(check_call(s, &call));
  if (steps) s->calls[s->call_count++] = call;
  return ROCFUSE_OK;
}

static bool applies(rf_values *v, const rf_variant *variant) {
  for (int i = 0; i < variant->guard.count; i++) {
    if (rocfuse_extent(v, variant->guard.at[i]) < 0) return false;
  }
  return true;
}

static rocfuse_status plan_dispatch(rocfuse_session *s, const rf_dispatch *dispatch) {
  const rf_form *form = dispatch->form;
  bool is_empty = form->results.count > 0;
  for (int i = 0; i < form->results.count; i++) {
    const int64_t result = dispatch->buffers.at[form->results.at[i]];
    RF_TRY(measure_once(s, result));
    is_empty &= s->places[result].reserved == 0;
  }
  if (is_empty) return ROCFUSE_OK;
  for (int n = 0; n < form->variants.count; n++) {
    const rf_variant *variant = &form->variants.at[n];
    if (!applies(&s->values, variant)) continue;
    for (int i = 0; i < variant->launches.count; i++) {
      RF_TRY(plan_launch(s, dispatch, &variant->launches.at[i]));
    }
    return ROCFUSE_OK;
  }
  return fail(ROCFUSE_BAD_PROGRAM, "invalid program: no variant of a dispatch applies");
}

/* Picks the launches, and stacks the workspace. A buffer that none of them uses takes no space. */
static rocfuse_status plan_work(rocfuse_session *s, const rf_work *work) {
  s->plan++;
  s->call_count = 0;
  s->workspace_bytes = s->flag_bytes = 0;
  for (int i = 0; i < work->dispatches.count; i++) {
    RF_TRY(plan_dispatch(s, &work->dispatches.at[i]));
  }
  for (int n = 0; n < work->workspace.count; n++) {
    const rf_slot *slot = &work->workspace.at[n];
    rf_place *place = &s->places[slot->buffer];
    int64_t start = s->program->buffers.at[slot->buffer].offset;
    for (int i = 0; i < slot->beneath.count; i++) {
      const int64_t end = s->places[slot->beneath.at[i]].end;
      start = rocfuse_max(start, (end + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT);
    }
    place->end = start + (place->measured_in == s->plan ? place->reserved : 0);
    s->workspace_bytes = rocfuse_max(s->workspace_bytes, place->end);
    if (s->workspace_bytes > MOST_TENSOR_BYTES) {
      return fail(ROCFUSE_BAD_SHAPE,
                  "the program cannot run at these shapes: the workspace is too large");
    }
  }
  return ROCFUSE_OK;
}

/* HIP stores a node's cooperative attribute, but does not launch the node that way. */
static bool stands_alone(const rocfuse_session *s, const rf_call *call) {
  return call->launch->is_cooperative && s->gpu.api.is_hip;
}

/* Finds a cooperative launch that is unsafe here, and how many of its workgroups would fit. One
   that is left waiting would hang the rest, and the compiler knew only a typical card. */
static rocfuse_status find_misfit(rocfuse_session *s, const rf_call **misfit, int64_t *room) {
  const rf_gpu *gpu = &s->gpu;
  *misfit = NULL;
  for (const rf_call *call = s->calls; call < s->calls + s->call_count && !*misfit; call++) {
    const rf_launch *x = call->launch;
    int each = 0;
    if (!x->is_cooperative) continue;
    RF_TRY(CALL(gpu, get_occupancy, (&each, s->functions[x->kernel], (int)x->block, x->lds_bytes)));
    *room = gpu->can_cooperate ? (int64_t)each * gpu->processors : 0;
    if (call->grid > *room || (s->is_capturing && stands_alone(s, call))) *misfit = call;
  }
  return ROCFUSE_OK;
}

static rocfuse_status cannot_cooperate(rocfuse_session *s, const rf_call *call, int64_t room) {
  const char *name = s->program->kernels.at[call->launch->kernel].name;
  if (call->grid > room) {
    fail(ROCFUSE_OK,
         "kernel '%s' needs %" PRId64 " workgroups on the GPU at once, but %s can hold %" PRId64
         " in a cooperative launch",
         name, call->grid, s->gpu.name, room);
  } else {
    fail(ROCFUSE_OK, "HIP cannot capture the cooperative launch of kernel '%s'", name);
  }
  return also(ROCFUSE_WRONG_GPU,
              "; compile the model again, with recurrence=\"auto\" or \"per-step\"");
}

/* The caller has waited for the GPU. */
static void forget_graphs(rocfuse_session *s, rf_replay *replay) {
  while (replay->graph_count) {
    QUIETLY(&s->gpu, destroy_graph, (replay->graphs[--replay->graph_count]));
  }
  free(replay->graphs);
  replay->graphs = NULL;
}

static void forget_replays(rocfuse_session *s) {
  while (s->replay_count) {
    rf_replay *replay = &s->replays[--s->replay_count];
    forget_graphs(s, replay);
    free(replay->key);
  }
}

static rocfuse_status make_room(rocfuse_session *s, bool may_allocate) {
  const bool has_workspace = !s->workspace_bytes || holds(&s->workspace, s->workspace_bytes);
  const bool has_flags = !s->flag_bytes || holds(&s->flags, s->flag_bytes);
  if (may_allocate && !(has_workspace && has_flags)) {
    RF_TRY(finish_gpu(&s->gpu));
    forget_replays(s); /* Their graphs have the old addresses. */
    if (!has_workspace) RF_TRY(grow(s, &s->workspace, s->workspace_bytes, "the workspace"));
  }
  if (s->workspace_bytes) RF_TRY(reserve(s, &s->workspace, s->workspace_bytes, "the workspace"));
  if (s->flag_bytes) RF_TRY(reserve(s, &s->flags, s->flag_bytes, "the flags"));
  return has_flags ? ROCFUSE_OK : clear(&s->gpu, s->flags.address, s->flags.bytes, s->stream);
}

static rocfuse_status plan_stage(rocfuse_session *s, const rf_stage *stage) {
  const rf_call *misfit;
  int64_t room = 0;
  RF_TRY(plan_work(s, stage->work));
  RF_TRY(find_misfit(s, &misfit, &room));
  if (!misfit) return make_room(s, !s->is_capturing);
  if (!stage->fallback) return cannot_cooperate(s, misfit, room);
  RF_TRY(plan_work(s, stage->fallback));
  RF_TRY(find_misfit(s, &misfit, &room));
  if (misfit) return cannot_cooperate(s, misfit, room);
  /* If a capture calls for the fallback, no run has made room. HIP can allocate meanwhile. */
  return make_room(s, !s->is_capturing || s->gpu.api.is_hip);
}

static rf_address locate(const rocfuse_session *s, int64_t buffer) {
  const rf_buffer *x = &s->program->buffers.at[buffer];
  const rf_place *place = &s->places[buffer];
  switch (x->role) {
    case RF_WEIGHT: return s->weights.address + (rf_address)x->offset;
    case RF_FLAGS: return s->flags.address + (rf_address)x->offset;
    case RF_FAULTS: return s->faults_on_gpu + (rf_address)x->offset;
    case RF_WORKSPACE: return s->workspace.address + (rf_address)(place->end - place->reserved);
    default: return place->address;
  }
}

/* A driver reads as many bytes as a parameter has, so a little-endian slot serves an i32 too. */
static void **arguments_of(rocfuse_session *s, const rf_call *call, int64_t step) {
  const rf_launch *launch = call->launch;
  int64_t *slot = s->arguments;
  for (int i = 0; i < launch->buffers.count; i++) {
    *slot++ = (int64_t)locate(s, call->dispatch->buffers.at[launch->buffers.at[i]]);
  }
  if (launch->has_steps) *slot++ = step;
  for (int i = 0; i < launch->scalars.count; i++) {
    *slot++ = rocfuse_extent(&s->values, launch->scalars.at[i]);
  }
  return s->argument_pointers;
}

static rocfuse_status about_kernel(const rocfuse_session *s, int kernel, rocfuse_status status) {
  return status ? also(status, ", for kernel '%s'", s->program->kernels.at[kernel].name) : status;
}

static rocfuse_status launch_call(rocfuse_session *s, const rf_call *call) {
  const rf_launch *x = call->launch;
  const unsigned grid = (unsigned)call->grid;
  void *function = s->functions[x->kernel];
  for (int64_t step = 0; step < call->steps; step++) {
    void **arguments = arguments_of(s, call, step);
    rocfuse_status status;
    if (x->is_cooperative) {
      status = CALL(&s->gpu, launch_cooperative,
                    (function, grid, 1, 1, x->block, 1, 1, x->lds_bytes, s->stream, arguments));
    } else {
      status = CALL(&s->gpu, launch,
                    (function, grid, 1, 1, x->block, 1, 1, x->lds_bytes, s->stream, arguments, 0));
    }
    RF_TRY(about_kernel(s, x->kernel, status));
  }
  return ROCFUSE_OK;
}

/* Adds a call's launches to a graph, after the node `*last`. */
static rocfuse_status add_call(rocfuse_session *s, const rf_call *call, void *draft, void **last) {
  static const union {
    int is_on;
    uint64_t padding[8];
  } cooperative = {1};
  const rf_gpu *gpu = &s->gpu;
  const rf_launch *x = call->launch;
  const unsigned grid = (unsigned)call->grid;
  void *function = s->functions[x->kernel];
  for (int64_t step = 0; step < call->steps; step++) {
    void **arguments = arguments_of(s, call, step), *before = *last;
    const hip_node hip = {{x->block, 1, 1}, NULL, function, {grid, 1, 1}, arguments, x->lds_bytes};
    const cuda_node cuda = {function, {grid, 1, 1}, {x->block, 1, 1}, x->lds_bytes, arguments, 0};
    const void *node = gpu->api.is_hip ? (const void *)&hip : (const void *)&cuda;
    RF_TRY(CALL(gpu, add_node, (last, draft, before ? &before : NULL, before != NULL, node)));
    if (!x->is_cooperative) continue;
    RF_TRY(CALL(gpu, cuda_set_node_attribute, (*last, CUDA_COOPERATIVE_NODE, &cooperative)));
  }
  return ROCFUSE_OK;
}

/* The calls from `first` up to this one go into one graph. */
static int end_of_graph(const rocfuse_session *s, int first) {
  while (first < s->call_count && !stands_alone(s, &s->calls[first])) first++;
  return first;
}

/* It is built node by node: a capture would make other threads' waits fail in the meantime. */
static rocfuse_status make_graph(rocfuse_session *s, int first, int end, void **graph) {
  void *draft, *last = NULL;
  rocfuse_status status = ROCFUSE_OK;
  RF_TRY(CALL(&s->gpu, create_draft, (&draft, 0)));
  for (int i = first; i < end && !status; i++) status = add_call(s, &s->calls[i], draft, &last);
  if (!status) status = CALL(&s->gpu, instantiate, (graph, draft, 0));
  QUIETLY(&s->gpu, destroy_draft, (draft));
  return status;
}

static rocfuse_status make_graphs(rocfuse_session *s, rf_replay *replay) {
  int gaps = 0;
  for (int i = 0; i < s->call_count; i++) gaps += stands_alone(s, &s->calls[i]);
  replay->has_gaps = gaps > 0;
  if (!(replay->graphs = zeroed(gaps + 1, sizeof *replay->graphs))) return out_of_host_memory();
  for (int first = 0, end; first < s->call_count; first = end + 1) {
    if ((end = end_of_graph(s, first)) == first) continue;
    const rocfuse_status status = make_graph(s, first, end, &replay->graphs[replay->graph_count]);
    if (status) forget_graphs(s, replay);
    RF_TRY(status);
    replay->graph_count++;
  }
  return ROCFUSE_OK;
}

static rocfuse_status launch_graphs(rocfuse_session *s, const rf_replay *replay) {
  for (int first = 0, end, graph = 0; first < s->call_count; first = end + 1) {
    end = end_of_graph(s, first);
    if (end > first) RF_TRY(CALL(&s->gpu, launch_graph, (replay->graphs[graph++], s->stream)));
    if (end < s->call_count) RF_TRY(launch_call(s, &s->calls[end]));
  }
  return ROCFUSE_OK;
}

static size_t key_bytes(const rf_stage *stage) {
  return (size_t)(stage->symbols.count + stage->given.count) * sizeof(uint64_t);
}

/* Writes the stage's symbols and addresses into the session's key, and returns their hash. */
static uint64_t make_key(rocfuse_session *s, const rf_stage *stage) {
  uint64_t *end = s->key, hash = (uintptr_t)stage;
  for (int i = 0; i < stage->symbols.count; i++) {
    *end++ = (uint64_t)s->values.symbols[stage->symbols.at[i]];
  }
  for (int i = 0; i < stage->given.count; i++) *end++ = s->places[stage->given.at[i]].address;
  for (const uint64_t *word = s->key; word < end; word++) hash = (hash ^ *word) * 0x100000001b3u;
  return hash;
}

static rf_replay *find_replay(rocfuse_session *s, const rf_stage *stage, uint64_t hash) {
  for (rf_replay *x = s->replays; x < s->replays + s->replay_count; x++) {
    if (x->hash != hash || x->stage != stage || memcmp(x->key, s->key, key_bytes(stage))) continue;
    x->used_at = ++s->clock;
    return x;
  }
  return NULL;
}

/* When the list is full, the one that has gone unused for longest gives way. */
static rocfuse_status remember(rocfuse_session *s, const rf_stage *stage, uint64_t hash) {
  rf_replay *oldest = s->replay_count == MOST_GRAPHS ? s->replays : NULL;
  for (int i = 0; oldest && i < MOST_GRAPHS; i++) {
    if (s->replays[i].used_at < oldest->used_at) oldest = &s->replays[i];
  }
  if (oldest && oldest->graph_count) RF_TRY(finish_gpu(&s->gpu));
  uint64_t *key = zeroed((int64_t)key_bytes(stage), 1);
  if (!key) return out_of_host_memory();
  memcpy(key, s->key, key_bytes(stage));
  if (oldest) {
    forget_graphs(s, oldest);
    free(oldest->key);
  }
  rf_replay *replay = oldest ? oldest : &s->replays[s->replay_count++];
  *replay = (rf_replay){.stage = stage, .hash = hash, .used_at = ++s->clock, .key = key};
  return ROCFUSE_OK;
}

rocfuse_status rocfuse_launch(rocfuse_session *s, const rf_stage *stage) {
  for (int i = 0; i < stage->fresh.count; i++) {
    const int buffer = (int)stage->fresh.at[i];
    int64_t bytes;
    RF_TRY(measure(&s->values, type_of(s->program, buffer), &bytes));
    RF_TRY(settle_shape(s, buffer));
    RF_TRY(allocate(s, buffer, bytes));
  }
  const bool may_replay = s->uses_graphs && !s->is_capturing;
  const uint64_t hash = make_key(s, stage);
  rf_replay *replay = may_replay ? find_replay(s, stage, hash) : NULL;
  if (replay && replay->graphs && !replay->has_gaps) {
    return replay->graph_count ? CALL(&s->gpu, launch_graph, (*replay->graphs, s->stream))
                               : ROCFUSE_OK;
  }
  RF_TRY(plan_stage(s, stage));
  if (may_replay && (replay = find_replay(s, stage, hash))) {
    if (!replay->graphs) RF_TRY(make_graphs(s, replay));
    return launch_graphs(s, replay);
  }
  for (int i = 0; i < s->call_count; i++) RF_TRY(launch_call(s, &s->calls[i]));
  return may_replay ? remember(s, stage, hash) : ROCFUSE_OK;
}

static rocfuse_status queue_reading(rocfuse_session *s, int number, rf_address address) {
  return CALL(&s->gpu, download, (&s->readings[number], address, sizeof(int64_t), s->stream));
}

/* Whatever follows from bad data would mislead, so that is reported first. */
static rocfuse_status await_readings(rocfuse_session *s) {
  RF_TRY(CALL(&s->gpu, finish_stream, (s->stream)));
  return report_faults(s);
}

rocfuse_status rocfuse_read_back(rocfuse_session *s, const rf_readings *readings) {
  for (int i = 0; i < readings->count; i++) {
    RF_TRY(queue_reading(s, i, locate(s, readings->at[i].source)));
  }
  RF_TRY(await_readings(s));
  for (int i = 0; i < readings->count; i++) {
    RF_TRY(bind_reading(&s->values, &readings->at[i], s->readings[i]));
  }
  return ROCFUSE_OK;
}

rocfuse_status rocfuse_require(rocfuse_session *s, const rf_conditions *conditions) {
  return check_conditions(&s->values, conditions);
}

/* ---- 7. Branches and loops ------------------------------------------------------------------ */

static void point_at(rocfuse_tensor *tensor, rf_address address) {
  tensor->data = (void *)(uintptr_t)address;
}

static rocfuse_status shape_port(rocfuse_session *s, const rf_port *port, rocfuse_tensor *tensor) {
  int64_t bytes;
  RF_TRY(measure(&s->values, type_of(s->program, port->buffer), &bytes));
  RF_TRY(shape_as(&s->values, port->buffer, port->shape, tensor));
  if (rocfuse_bytes(tensor) == bytes) return ROCFUSE_OK;
  return fail(ROCFUSE_BAD_PROGRAM, "invalid program: a branch or a loop changes a buffer's size");
}

/* An empty tensor has a place too, though no launch may have asked for one. */
static rocfuse_status take_ports(rocfuse_session *s, rf_ports ports, rocfuse_tensor *tensors) {
  for (int i = 0; i < ports.count; i++) {
    const int buffer = ports.at[i].buffer;
    const rf_role role = s->program->buffers.at[buffer].role;
    RF_TRY(shape_port(s, &ports.at[i], &tensors[i]));
    if (role != RF_WEIGHT && role != RF_STATE && s->places[buffer].placed_in != s->run) {
      RF_TRY(allocate(s, buffer, rocfuse_bytes(&tensors[i])));
    }
    point_at(&tensors[i], role == RF_WEIGHT ? locate(s, buffer) : s->places[buffer].address);
  }
  return ROCFUSE_OK;
}

/* Solves for the symbols in the ports' shapes, and makes the ports other names for the tensors. */
static rocfuse_status give_ports(rocfuse_session *s, rf_readings readings, rf_ports ports,
                                 const rocfuse_tensor *tensors) {
  for (int i = 0; i < readings.count; i++) {
    const rf_reading *x = &readings.at[i];
    const int64_t found = x->source == RF_PASSED ? rocfuse_extent(&s->values, x->passed)
                                                 : tensors[x->source].shape[x->axis];
    RF_TRY(bind_reading(&s->values, x, found));
  }
  for (int i = 0; i < ports.count; i++) {
    rocfuse_tensor shaped;
    place_at(s, ports.at[i].buffer, address_of(&tensors[i]));
    RF_TRY(shape_port(s, &ports.at[i], &shaped));
    RF_TRY(settle_shape(s, ports.at[i].buffer));
  }
  return ROCFUSE_OK;
}

static rocfuse_status call_body(rocfuse_session *s, const rf_body *body,
                                const rocfuse_tensor *operands, rocfuse_tensor *results) {
  RF_TRY(give_ports(s, body->entry, body->arguments, operands));
  RF_TRY(body->run(s));
  return take_ports(s, body->results, results);
}

/* The body writes straight into the branch's results. */
rocfuse_status rocfuse_branch(rocfuse_session *s, const rf_control *branch) {
  const rf_body *body = &branch->bodies.at[!rocfuse_extent(&s->values, branch->count)];
  RF_TRY(require_no_overflow(&s->values));
  for (int i = 0; i < body->results.count; i++) {
    aim(s, body->results.at[i].buffer, target_of(s, branch->results.at[i].buffer));
  }
  rocfuse_tensor *operands = zeroed(body->operands.count + body->results.count, sizeof *operands);
  if (!operands) return out_of_host_memory();
  rocfuse_tensor *results = operands + body->operands.count;
  rocfuse_status status = take_ports(s, body->operands, operands);
  if (!status) status = call_body(s, body, operands, results);
  if (!status) status = give_ports(s, branch->exit, branch->results, results);
  free(operands);
  return status;
}

/* The rows of a loop's trips so far. When its room is full, it moves to one twice as large. */
typedef struct {
  int64_t capacity, moves;
} rf_stack;

static rocfuse_status append_row(rocfuse_session *s, const rf_control *loop, int result,
                                 int64_t trip, int64_t trips, const rocfuse_tensor *row,
                                 rocfuse_tensor *rows, rf_stack *stack) {
  const size_t shape_bytes = (size_t)row->rank * sizeof *row->shape;
  const int64_t bytes = rocfuse_bytes(row);
  if (trip && memcmp(rows->shape + 1, row->shape, shape_bytes)) {
    fail(ROCFUSE_OK, "%strip %" PRId64 " gives a row of shape ", loop->where, trip);
    also_shape(row->rank, row->shape);
    also(ROCFUSE_OK, " to a stack of ");
    also_shape(row->rank, rows->shape + 1);
    return ROCFUSE_BAD_DATA;
  }
  if (trip == stack->capacity) {
    rf_place *place = &s->places[loop->results.at[result].buffer];
    rf_room *room = &place->rooms[STACK_ROOMS + ++stack->moves % 2];
    const int64_t first = rocfuse_max(FIRST_STACK_BYTES / rocfuse_max(bytes, 1), 1);
    stack->capacity = rocfuse_min(rocfuse_max(2 * trip, first), trips);
    RF_TRY(reserve(s, room, stack->capacity * bytes, "the values of a loop"));
    RF_TRY(copy_on_gpu(s, room->address, address_of(rows), trip * bytes));
    point_at(rows, room->address);
  }
  rows->type = row->type;
  rows->rank = row->rank + 1;
  rows->shape[0] = trip + 1;
  memcpy(rows->shape + 1, row->shape, shape_bytes);
  return copy_on_gpu(s, address_of(rows) + (rf_address)(trip * bytes), address_of(row), bytes);
}

/* Carried values take turns in two rooms each, so that the trips replay two graphs. */
static rocfuse_status make_trips(rocfuse_session *s, const rf_control *loop,
                                 rocfuse_tensor *operands, rf_stack *stacks) {
  const rf_body *body = loop->bodies.at;
  rocfuse_tensor *yielded = operands + body->operands.count;
  rocfuse_tensor *results = yielded + body->results.count;
  const int64_t trips = rocfuse_extent(&s->values, loop->count);
  RF_TRY(require_no_overflow(&s->values));
  RF_TRY(take_ports(s, body->operands, operands));
  for (int i = 0; i < loop->no_rows.count && trips <= 0; i++) {
    const rf_port *port = &loop->no_rows.at[i];
    RF_TRY(shape_as(&s->values, port->buffer, port->shape, &results[loop->carried + i]));
  }
  for (int64_t trip = 0; trip < trips; trip++) {
    for (int i = 0; i < loop->carried; i++) {
      const int buffer = body->results.at[i].buffer;
      aim(s, buffer, (rf_target){buffer, TURN_ROOMS + (int)(trip % 2)});
    }
    RF_TRY(call_body(s, body, operands, yielded));
    memcpy(operands, yielded, (size_t)loop->carried * sizeof *operands);
    for (int i = loop->carried; i < loop->results.count; i++) {
      RF_TRY(append_row(s, loop, i, trip, trips, &yielded[i], &results[i], &stacks[i]));
    }
    if (!loop->is_conditional) continue;
    RF_TRY(queue_reading(s, 0, address_of(&yielded[body->results.count - 1])));
    RF_TRY(await_readings(s));
    if (!s->readings[0]) break;
  }
  memcpy(results, operands, (size_t)loop->carried * sizeof *operands);
  for (int i = 0; i < loop->results.count; i++) {
    const int buffer = loop->results.at[i].buffer;
    const int64_t bytes = rocfuse_bytes(&results[i]);
    if (bytes < 0) return fail(ROCFUSE_BAD_SHAPE, "%sa loop's result is too large", loop->where);
    RF_TRY(allocate(s, buffer, bytes));
    RF_TRY(copy_on_gpu(s, s->places[buffer].address, address_of(&results[i]), bytes));
    point_at(&results[i], s->places[buffer].address);
  }
  return give_ports(s, loop->exit, loop->results, results);
}

rocfuse_status rocfuse_loop(rocfuse_session *s, const rf_control *loop) {
  const rf_body *body = loop->bodies.at;
  const int count = body->operands.count + body->results.count + loop->results.count;
  rocfuse_tensor *tensors = zeroed(count, sizeof *tensors);
  rf_stack *stacks = zeroed(loop->results.count, sizeof *stacks);
  const rocfuse_status status =
      tensors && stacks ? make_trips(s, loop, tensors, stacks) : out_of_host_memory();
  free(tensors);
  free(stacks);
  return status;
}

/* ---- 8. State ------------------------------------------------------------------------------- */

/* The GPU has the true lengths, which a run advances only if it meets no bad data. The host counts
   along, so that it can check a run without waiting. After a failure it asks the GPU again. */

/* A state's buffer is `count` stretches of `room` bytes, of which the first `used` hold rows. */
typedef struct {
  int64_t count, used, room;
} rf_stretches;

static int64_t capacity_of(const rocfuse_program *program, int length) {
  return program->symbols.at[program->lengths.at[length].symbol].most;
}

/* `room` is -1 if the buffer would be too large. */
static rf_stretches stretches_of(const rocfuse_program *program, int state, rocfuse_tensor tensor) {
  const rf_state *form = &program->state_forms.at[state];
  const int64_t used = rocfuse_bytes(&tensor);
  int64_t count = 1;
  if (form->length == RF_NONE) return (rf_stretches){1, used, used};
  tensor.shape[form->axis] = capacity_of(program, form->length);
  const int64_t room = rocfuse_bytes(&tensor);
  if (room <= 0) return (rf_stretches){0, 0, room};
  for (int axis = 0; axis < form->axis; axis++) count *= tensor.shape[axis];
  return (rf_stretches){count, used / count, room / count};
}

static rf_address stretch_at(const rocfuse_session *s, int state, rf_stretches x, int64_t number) {
  return s->places[first_state(s->program) + state].address + (rf_address)(number * x.room);
}

static int64_t rows_of(const rocfuse_program *program, const rocfuse_tensor *states, int length) {
  const int state = program->lengths.at[length].cache - first_state(program);
  return states[state].shape[program->state_forms.at[state].axis];
}

static void set_rows(rocfuse_session *s, int length, int64_t rows) {
  for (int i = 0; i < s->program->states.count; i++) {
    const rf_state *form = &s->program->state_forms.at[i];
    if (form->length == length) s->values.states[i].shape[form->axis] = rows;
  }
}

/* A buffer keeps its address while it fits, so that graphs stay valid. */
static rocfuse_status make_zeros(rocfuse_session *s, int buffer, int64_t bytes) {
  rf_place *place = &s->places[buffer];
  RF_TRY(reserve(s, &place->rooms[OWN_ROOM], bytes, "the state"));
  place->address = place->rooms[OWN_ROOM].address;
  return clear(&s->gpu, place->address, bytes, s->stream);
}

static rocfuse_status write_words(rocfuse_session *s) {
  const rocfuse_program *program = s->program;
  for (int i = 0; i < program->lengths.count; i++) {
    const int word = program->lengths.at[i].word;
    const int64_t rows = rows_of(program, s->values.states, i);
    RF_TRY(make_zeros(s, word, sizeof rows));
    RF_TRY(upload(&s->gpu, s->places[word].address, &rows, sizeof rows, s->stream));
  }
  return program->failed == RF_NONE ? ROCFUSE_OK : make_zeros(s, program->failed, sizeof(int64_t));
}

/* Makes buffers of zeros for the shapes that the states have been given. No run is queued. */
static rocfuse_status start_state(rocfuse_session *s) {
  for (int i = 0; i < s->program->states.count; i++) {
    const rf_stretches x = stretches_of(s->program, i, s->values.states[i]);
    if (x.room < 0) {
      blame(s->program, first_state(s->program) + i);
      return also(ROCFUSE_BAD_SHAPE, "would be too large");
    }
    RF_TRY(make_zeros(s, first_state(s->program) + i, x.count * x.room));
  }
  return write_words(s);
}

/* Undoes what failed runs have left: the host's count, and rows past the true lengths. */
static rocfuse_status recover_state(rocfuse_session *s) {
  const rocfuse_program *program = s->program;
  if (!s->holds_state || !s->is_in_doubt) return ROCFUSE_OK;
  RF_TRY(wait_for_runs(s));
  for (int i = 0; i < program->lengths.count; i++) {
    int64_t rows;
    const rf_address word = locate(s, program->lengths.at[i].word);
    RF_TRY(download(&s->gpu, &rows, word, sizeof rows, s->stream));
    if (rows < 0 || rows > capacity_of(program, i)) {
      return fail(ROCFUSE_DRIVER_FAILED, "the state has been lost; reset it");
    }
    set_rows(s, i, rows);
  }
  for (int i = 0; i < program->states.count; i++) {
    const rf_stretches x = stretches_of(program, i, s->values.states[i]);
    for (int64_t n = 0; n < x.count; n++) {
      const rf_address spare = stretch_at(s, i, x, n) + (rf_address)x.used;
      RF_TRY(clear(&s->gpu, spare, x.room - x.used, s->stream));
    }
  }
  RF_TRY(write_words(s));
  s->is_in_doubt = false;
  return ROCFUSE_OK;
}

/* Makes sure of the states' shapes, for the symbols to be solved with. */
static rocfuse_status settle_state(rocfuse_session *s) {
  RF_TRY(report_faults(s));
  return s->holds_state ? recover_state(s) : require_state_shapes(s->program);
}

/* Checks that the run fits the state. The first run gives that its shape. */
static rocfuse_status admit_run(rocfuse_session *s) {
  const rocfuse_program *program = s->program;
  rf_values *v = &s->values;
  for (int i = 0; i < program->lengths.count; i++) {
    const rf_length *x = &program->lengths.at[i];
    const int64_t held = v->symbols[x->symbol], added = rocfuse_extent(v, x->growth);
    if (added >= -held && added <= capacity_of(program, i) - held) continue;
    return fail(ROCFUSE_BAD_SHAPE,
                "the cache '%s' is full: it holds %" PRId64 " of %" PRId64 " rows, and this run "
                "adds %" PRId64 "; reset the state, or compile with a higher maximum for the "
                "symbol '%s'",
                parameter_of(program, x->cache)->name, held, capacity_of(program, i), added,
                program->symbols.at[x->symbol].name);
  }
  for (int i = 0; i < program->states.count; i++) {
    rocfuse_tensor wanted;
    RF_TRY(describe(v, first_state(program) + i, s->holds_state ? &wanted : &v->states[i]));
    if (!s->holds_state || have_one_shape(&wanted, &v->states[i])) continue;
    blame(program, first_state(program) + i);
    also(ROCFUSE_OK, "has shape ");
    also_shape(wanted.rank, v->states[i].shape);
    also(ROCFUSE_OK, ", expected ");
    also_shape(wanted.rank, wanted.shape);
    return also(ROCFUSE_BAD_SHAPE, "; reset the state to change its shape");
  }
  if (!s->holds_state) RF_TRY(start_state(s));
  s->holds_state = s->is_in_doubt = true;
  return ROCFUSE_OK;
}

static void advance_state(rocfuse_session *s) {
  for (int i = 0; i < s->program->lengths.count; i++) {
    const rf_length *x = &s->program->lengths.at[i];
    set_rows(s, i, s->values.symbols[x->symbol] + rocfuse_extent(&s->values, x->growth));
  }
  s->is_in_doubt = false;
}

static rocfuse_status forget_state(rocfuse_session *s) {
  s->holds_state = s->is_in_doubt = false;
  return reset_values(&s->values);
}

static rocfuse_status read_state(rocfuse_session *s, rocfuse_tensor *states) {
  RF_TRY(wait_for_runs(s));
  RF_TRY(s->holds_state ? recover_state(s) : forget_state(s));
  for (int i = 0; i < s->program->states.count; i++) {
    const rf_stretches x = stretches_of(s->program, i, s->values.states[i]);
    rf_slate *slate = &s->slates[first_state(s->program) + i];
    RF_TRY(make_host_room(slate, x.count * x.used));
    char *data = memset(slate->result.data, 0, (size_t)(x.count * x.used));
    for (int64_t n = 0; n < x.count && s->holds_state; n++) {
      RF_TRY(download(&s->gpu, data + n * x.used, stretch_at(s, i, x, n), x.used, s->stream));
    }
    states[i] = s->values.states[i];
    states[i].data = data;
    states[i].memory = ROCFUSE_HOST_RESULT;
  }
  return ROCFUSE_OK;
}

static rocfuse_status check_new_state(const rocfuse_program *program, const rocfuse_tensor *states,
                                      int state) {
  const int buffer = first_state(program) + state;
  const rf_state *form = &program->state_forms.at[state];
  const rocfuse_tensor *x = &states[state];
  RF_TRY(check_type(program, buffer, x));
  RF_TRY(check_fixed_extents(program, buffer, x));
  if (is_on_gpu(x) || (!x->data && rocfuse_bytes(x))) {
    blame(program, buffer);
    return also(ROCFUSE_BAD_ARGUMENT, "has no data on the host");
  }
  if (form->length == RF_NONE) return ROCFUSE_OK;
  const rf_length *length = &program->lengths.at[form->length];
  const int64_t rows = x->shape[form->axis], room = capacity_of(program, form->length);
  const int64_t first = rows_of(program, states, form->length);
  if (rows <= room && rows == first) return ROCFUSE_OK;
  blame(program, buffer);
  if (rows > room) {
    return also(ROCFUSE_BAD_SHAPE, "has %" PRId64 " rows, but the cache has room for %" PRId64,
                rows, room);
  }
  return also(ROCFUSE_BAD_SHAPE,
              "would have %" PRId64 " rows and '%s' %" PRId64 ", but both have the length '%s'",
              rows, parameter_of(program, length->cache)->name, first,
              program->symbols.at[length->symbol].name);
}

static rocfuse_status fill_state(rocfuse_session *s, const rocfuse_tensor *states) {
  for (int i = 0; i < s->program->states.count; i++) {
    memcpy(s->values.states[i].shape, states[i].shape, (size_t)states[i].rank * sizeof(int64_t));
  }
  RF_TRY(start_state(s));
  for (int i = 0; i < s->program->states.count; i++) {
    const rf_stretches x = stretches_of(s->program, i, states[i]);
    for (int64_t n = 0; n < x.count && x.used; n++) {
      const char *rows = (const char *)states[i].data + n * x.used;
      RF_TRY(upload(&s->gpu, stretch_at(s, i, x, n), rows, x.used, s->stream));
    }
  }
  return ROCFUSE_OK;
}

/* Tensors that are refused change nothing. After any other failure, the state is as if reset. */
static rocfuse_status write_state(rocfuse_session *s, const rocfuse_tensor *states) {
  for (int i = 0; i < s->program->states.count; i++) RF_TRY(check_new_state(s->program, states, i));
  RF_TRY(wait_for_runs(s));
  const rocfuse_status status = fill_state(s, states);
  s->holds_state = true;
  s->is_in_doubt = false;
  if (status) forget_state(s);
  return status;
}

/* ---- 9. Runs -------------------------------------------------------------------------------- */

/* A kernel that met a pointer to other memory would leave the GPU unusable for the process. */
static rocfuse_status check_memory(rocfuse_session *s, int buffer, const rocfuse_tensor *tensor) {
  rf_slate *slate = &s->slates[buffer];
  const char *problem = NULL;
  if (!(slate->given_bytes = rocfuse_bytes(tensor))) return ROCFUSE_OK;
  if (!tensor->data) {
    problem = "has no data";
  } else if (!is_on_gpu(tensor) || tensor->data == slate->vetted) {
    return ROCFUSE_OK;
  } else if (address_of(tensor) % TENSOR_ALIGNMENT) {
    problem = "is not aligned to 16 bytes";
  } else if (!is_own_memory(&s->gpu, address_of(tensor))) {
    problem = "is not in the memory of the session's GPU";
  } else {
    slate->vetted = tensor->data;
    return ROCFUSE_OK;
  }
  blame(s->program, buffer);
  return also(ROCFUSE_BAD_ARGUMENT, "%s", problem);
}

static rocfuse_status check_apart(const rocfuse_session *s, int output,
                                  const rocfuse_tensor *tensor) {
  const rocfuse_program *program = s->program;
  const int64_t bytes = s->slates[output].given_bytes;
  for (int i = 0; i < output; i++) {
    const rocfuse_tensor *other = given_for(s, i);
    if (!other || is_on_gpu(other) != is_on_gpu(tensor)) continue;
    if (!overlap(address_of(tensor), bytes, address_of(other), s->slates[i].given_bytes)) continue;
    blame(program, output);
    return also(ROCFUSE_BAD_ARGUMENT, "overlaps %s '%s'",
                i < program->inputs.count ? "input" : "output", parameter_of(program, i)->name);
  }
  return ROCFUSE_OK;
}

/* The inputs' types and shapes have been checked. */
static rocfuse_status check_tensors(rocfuse_session *s) {
  const rocfuse_program *program = s->program;
  const int inputs = program->inputs.count;
  for (int buffer = 0; buffer < inputs + program->outputs.count; buffer++) {
    const rocfuse_tensor *x = buffer < inputs ? given_for(s, buffer) : &s->outputs[buffer - inputs];
    if (x && (unsigned)x->memory > ROCFUSE_DEVICE_RESULT) {
      blame(program, buffer);
      return also(ROCFUSE_BAD_ARGUMENT, "has an unknown kind of memory, %d", (int)x->memory);
    }
    x = given_for(s, buffer);
    if (s->is_capturing && !(x && is_on_gpu(x))) {
      blame(program, buffer);
      return also(ROCFUSE_BAD_ARGUMENT, "must be given on the GPU in a run that is being captured");
    }
    if (!x) continue;
    if (buffer >= inputs) RF_TRY(check_type(program, buffer, x));
    if (buffer >= inputs) RF_TRY(check_fixed_extents(program, buffer, x));
    RF_TRY(check_memory(s, buffer, x));
    if (buffer >= inputs) RF_TRY(check_apart(s, buffer, x));
  }
  return ROCFUSE_OK;
}

/* Writes the elements of `from` at the shape of `full`, and returns where they end. */
static char *repeat(char *to, const char *from, int64_t bytes, const rocfuse_tensor *given,
                    const rocfuse_tensor *full, int axis) {
  if (axis == full->rank) return (char *)memcpy(to, from, (size_t)bytes) + bytes;
  const int64_t each = bytes / given->shape[axis];
  for (int64_t i = 0; i < full->shape[axis]; i++) {
    to = repeat(to, from + (given->shape[axis] == 1 ? 0 : i * each), each, given, full, axis + 1);
  }
  return to;
}

/* An input is broadcast on the host, so that other runs pay nothing for it. */
static rocfuse_status upload_repeated(rocfuse_session *s, const rocfuse_tensor *given,
                                      const rocfuse_tensor *full, rf_address to) {
  const int64_t bytes = rocfuse_bytes(given), full_bytes = rocfuse_bytes(full);
  if (!full_bytes) return ROCFUSE_OK;
  char *copy = malloc((size_t)(full_bytes + bytes));
  if (!copy) return out_of_host_memory();
  const char *source = is_on_gpu(given) ? copy + full_bytes : given->data;
  rocfuse_status status = ROCFUSE_OK;
  if (is_on_gpu(given)) {
    status = download(&s->gpu, copy + full_bytes, address_of(given), bytes, s->stream);
  }
  if (!status) repeat(copy, source, bytes, given, full, 0);
  if (!status) status = upload(&s->gpu, to, copy, full_bytes, s->stream);
  free(copy);
  return status;
}

/* This is SplitMix64. */
static uint64_t fresh_seed(rocfuse_session *s) {
  uint64_t x = s->randomness += 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

static rocfuse_status place_input(rocfuse_session *s, int buffer, const rocfuse_tensor *given,
                                  const rocfuse_tensor *full) {
  rf_room *room = &s->places[buffer].rooms[OWN_ROOM];
  const bool is_whole = given == full || have_one_shape(given, full);
  if (is_whole && is_on_gpu(given)) {
    place_at(s, buffer, address_of(given));
    return ROCFUSE_OK;
  }
  if (s->is_capturing) {
    blame(s->program, buffer);
    return also(ROCFUSE_BAD_ARGUMENT, "must have its full shape in a run that is being captured");
  }
  RF_TRY(reserve(s, room, rocfuse_bytes(full), "an input"));
  place_at(s, buffer, room->address);
  if (!is_whole) return upload_repeated(s, given, full, room->address);
  return upload(&s->gpu, room->address, given->data, rocfuse_bytes(given), s->stream);
}

static rocfuse_status queue_run(rocfuse_session *s, const rocfuse_tensor *full) {
  for (int i = 0; i < s->input_count; i++) RF_TRY(place_input(s, i, &s->inputs[i], &full[i]));
  if (s->input_count < s->program->inputs.count) {
    uint64_t bits = fresh_seed(s);
    const rocfuse_tensor seed = {.data = &bits, .type = ROCFUSE_I64};
    RF_TRY(place_input(s, s->input_count, &seed, &seed));
  }
  return s->program->run(s);
}

/* Puts the run's work after every earlier run, and before every later one. */
static rocfuse_status take_turn(rocfuse_session *s, const rocfuse_tensor *full) {
  const rf_gpu *gpu = &s->gpu;
  RF_TRY(report_faults(s));
  RF_TRY(CALL(gpu, wait_for_event, (s->stream, s->last_run, 0)));
  /* A kernel that was cut short may have left flags set. */
  if (s->has_failed) RF_TRY(clear(gpu, s->flags.address, s->flags.bytes, s->stream));
  rocfuse_status status = queue_run(s, full);
  if (status) {
    QUIETLY(gpu, record_event, (s->last_run, s->stream));
  } else {
    status = CALL(gpu, record_event, (s->last_run, s->stream));
  }
  s->has_failed = status != ROCFUSE_OK && status != ROCFUSE_BAD_DATA;
  return status;
}

static rocfuse_status deliver(rocfuse_session *s, rocfuse_tensor *outputs) {
  bool has_waited = false;
  for (int i = 0; i < s->program->outputs.count; i++) {
    const int buffer = s->program->inputs.count + i;
    const rocfuse_memory memory = outputs[i].memory;
    if (memory == ROCFUSE_DEVICE) continue;
    rf_slate *slate = &s->slates[buffer];
    const int64_t bytes = rocfuse_bytes(&slate->result);
    if (memory == ROCFUSE_HOST_RESULT) RF_TRY(make_host_room(slate, bytes));
    if (memory != ROCFUSE_HOST) {
      outputs[i] = slate->result;
      outputs[i].memory = memory;
      outputs[i].name = s->program->outputs.at[i].name;
    }
    if (memory == ROCFUSE_DEVICE_RESULT) {
      point_at(&outputs[i], s->places[buffer].address);
      continue;
    }
    /* An empty result needs no copy, but the caller still expects to hear of bad data. */
    if (!bytes) RF_TRY(CALL(&s->gpu, finish_stream, (s->stream)));
    RF_TRY(download(&s->gpu, outputs[i].data, s->places[buffer].address, bytes, s->stream));
    has_waited = true;
  }
  return has_waited ? report_faults(s) : ROCFUSE_OK;
}

/* `*full` is as `take_shapes` leaves it. */
static rocfuse_status run_model(rocfuse_session *s, rocfuse_tensor **full,
                                rocfuse_tensor *outputs) {
  const bool has_state = s->program->states.count > 0;
  int capture = 0;
  RF_TRY(CALL(&s->gpu, is_capturing, (s->stream, &capture)));
  s->is_capturing = capture != 0;
  if (s->is_capturing && has_state) {
    return fail(ROCFUSE_BAD_ARGUMENT,
                "a program with state cannot be captured, since it counts its runs");
  }
  if (s->is_capturing && s->program->reads_back) {
    return fail(ROCFUSE_BAD_ARGUMENT,
                "a run cannot be captured if its shapes depend on its data, or its conditions do");
  }
  if (has_state) RF_TRY(settle_state(s));
  RF_TRY(take_shapes(&s->values, s->inputs, s->input_count, full));
  RF_TRY(check_tensors(s));
  if (s->is_capturing) return queue_run(s, *full ? *full : s->inputs);
  if (has_state) RF_TRY(admit_run(s));
  RF_TRY(take_turn(s, *full ? *full : s->inputs));
  RF_TRY(deliver(s, outputs));
  advance_state(s);
  return ROCFUSE_OK;
}

static rocfuse_status check_session(const rocfuse_session *s) {
  return s ? ROCFUSE_OK : fail(ROCFUSE_BAD_ARGUMENT, "the session is NULL");
}

/* Keeps other threads out, and makes the GPU current. */
static rocfuse_status begin_call(rocfuse_session *s, void *stream) {
  RF_TRY(check_session(s));
  take_lock(&s->lock);
  s->stream = stream == LEGACY_STREAM ? NULL : stream;
  s->is_capturing = false;
  const rocfuse_status status = enter(&s->gpu, &s->callers);
  if (status) drop_lock(&s->lock);
  return status;
}

static rocfuse_status end_call(rocfuse_session *s, rocfuse_status status) {
  leave(&s->gpu, &s->callers);
  drop_lock(&s->lock);
  return status;
}

rocfuse_status rocfuse_run(rocfuse_session *s, const rocfuse_tensor *inputs, int input_count,
                           rocfuse_tensor *outputs, int output_count, void *stream) {
  rocfuse_tensor *full = NULL;
  RF_TRY(check_session(s));
  RF_TRY(check_counts(s->program, inputs, input_count, outputs, output_count));
  RF_TRY(begin_call(s, stream));
  s->run++;
  s->inputs = inputs;
  s->input_count = input_count;
  s->outputs = outputs;
  const rocfuse_status status = run_model(s, &full, outputs);
  free(full);
  return end_call(s, status);
}

rocfuse_status rocfuse_next_shapes(rocfuse_session *s, const rocfuse_tensor *inputs,
                                   int input_count, rocfuse_tensor *outputs, int output_count) {
  RF_TRY(check_session(s));
  RF_TRY(check_counts(s->program, inputs, input_count, outputs, output_count));
  RF_TRY(begin_call(s, NULL));
  const rocfuse_status status = settle_state(s);
  return end_call(s, status ? status : find_shapes(&s->values, inputs, input_count, outputs));
}

rocfuse_status rocfuse_wait(rocfuse_session *s) {
  RF_TRY(begin_call(s, NULL));
  return end_call(s, wait_for_runs(s));
}

rocfuse_status rocfuse_reset_state(rocfuse_session *s) {
  RF_TRY(begin_call(s, NULL));
  const rocfuse_status waited = wait_for_runs(s), reset = forget_state(s);
  return end_call(s, reset ? reset : waited);
}

rocfuse_status rocfuse_read_state(rocfuse_session *s, rocfuse_tensor *states, int count) {
  RF_TRY(check_session(s));
  RF_TRY(check_count("state", states, count, s->program->states.count));
  RF_TRY(begin_call(s, NULL));
  return end_call(s, read_state(s, states));
}

rocfuse_status rocfuse_write_state(rocfuse_session *s, const rocfuse_tensor *states, int count) {
  RF_TRY(check_session(s));
  RF_TRY(check_count("state", states, count, s->program->states.count));
  RF_TRY(begin_call(s, NULL));
  return end_call(s, write_state(s, states));
}

/* ---- 10. Sessions --------------------------------------------------------------------------- */

/* The file has this line, a line with the export's identity, and then the weights. */
static const char weights_title[] = "rocfuse weights\n";
enum { TITLE_BYTES = sizeof weights_title - 1, IDENTITY_BYTES = 64, HEADER_BYTES = 128 };

/* Leaves the file at the start of the weights. */
static rocfuse_status check_weights(const rocfuse_program *program, FILE *file, const char *path) {
  char header[HEADER_BYTES] = "";
  const int64_t size = size_of_file(file), expected = HEADER_BYTES + program->weight_bytes;
  rewind(file);
  const size_t got = fread(header, 1, sizeof header, file);
  if (size < 0 || ferror(file)) {
    return fail(ROCFUSE_BAD_WEIGHTS, "%s: cannot read the weights: %s", path, strerror(errno));
  }
  if (memcmp(header, weights_title, got < TITLE_BYTES ? got : TITLE_BYTES)) {
    return fail(ROCFUSE_BAD_WEIGHTS, "%s: this is not a file of weights from rocfuse export", path);
  }
  if (got == sizeof header && memcmp(header + TITLE_BYTES, program->identity, IDENTITY_BYTES)) {
    return fail(ROCFUSE_BAD_WEIGHTS, "%s: the weights belong to another export", path);
  }
  if (size == expected) return ROCFUSE_OK;
  return fail(ROCFUSE_BAD_WEIGHTS,
              "%s: the weights are %s: the file has %" PRId64 " bytes, not %" PRId64, path,
              size < expected ? "cut short" : "too long", size, expected);
}

/* The two sums are Fletcher's checksum, of 64-bit words. */
static rocfuse_status load_weights(rocfuse_session *s, FILE *file, const char *path) {
  const int64_t total = s->program->weight_bytes, most = rocfuse_min(total, 1 << 22);
  uint64_t sums[2] = {0, 0};
  RF_TRY(reserve(s, &s->weights, total, "the weights"));
  uint64_t *words = zeroed(most, 1);
  rocfuse_status status = words ? ROCFUSE_OK : out_of_host_memory();
  for (int64_t done = 0; done < total && !status; done += most) {
    const int64_t bytes = rocfuse_min(most, total - done);
    if (fread(words, (size_t)bytes, 1, file) != 1) {
      status = fail(ROCFUSE_BAD_WEIGHTS, "%s: cannot read all of the weights", path);
      break;
    }
    for (int64_t i = 0; i < bytes / 8; i++) sums[1] += sums[0] += words[i];
    status = upload(&s->gpu, s->weights.address + (rf_address)done, words, bytes, NULL);
  }
  free(words);
  if (status || !memcmp(sums, s->program->weight_sums, sizeof sums)) return status;
  return fail(ROCFUSE_BAD_WEIGHTS, "%s: the weights are damaged: their checksum is wrong", path);
}

static rocfuse_status load_kernel(rocfuse_session *s, int number) {
  const rf_gpu *gpu = &s->gpu;
  const rf_kernel *kernel = &s->program->kernels.at[number];
  const bool has_cubin = kernel->cubin && !strcmp(gpu->arch, s->program->arch);
  void *module, **function = &s->functions[number];
  RF_TRY(CALL(gpu, load_module, (&module, has_cubin ? kernel->cubin : kernel->code)));
  s->modules[number] = module;
  RF_TRY(CALL(gpu, get_function, (function, module, kernel->name)));
  /* CUDA's default limit counts static shared memory too, so this always asks. HIP has no limit. */
  if (gpu->api.is_hip || !kernel->most_lds_bytes) return ROCFUSE_OK;
  return CALL(gpu, cuda_set_function_attribute,
              (*function, CUDA_MOST_DYNAMIC_LDS, (int)kernel->most_lds_bytes));
}

static rocfuse_status fill_gpu(rocfuse_session *s, FILE *file, const char *path) {
  const rocfuse_program *program = s->program;
  const rf_gpu *gpu = &s->gpu;
  /* Memory that is not coherent may stay in an AMD GPU's cache after a wait. */
  const unsigned flags = DRIVER_MAPPED | (gpu->api.is_hip ? HIP_COHERENT : 0);
  const size_t bytes = (size_t)program->fault_bytes + (size_t)(program->most_reads + 1) * 8;
  void *mapped, *event;
  RF_TRY(CALL(gpu, allocate_mapped, (&mapped, bytes, flags)));
  s->faults = memset(mapped, 0, bytes);
  s->readings = (int64_t *)mapped + program->fault_bytes / 8;
  RF_TRY(CALL(gpu, address_of_mapped, (&s->faults_on_gpu, mapped, 0)));
  RF_TRY(CALL(gpu, create_event, (&event, DRIVER_UNTIMED_EVENT)));
  s->last_run = event;
  for (int i = 0; i < program->kernels.count; i++) RF_TRY(about_kernel(s, i, load_kernel(s, i)));
  return load_weights(s, file, path);
}

/* The caller has waited for the GPU. */
static void empty_gpu(rocfuse_session *s) {
  const rf_gpu *gpu = &s->gpu;
  const rf_room *shared[] = {&s->weights, &s->workspace, &s->flags};
  forget_replays(s);
  for (int i = 0; i < s->program->kernels.count; i++) {
    if (s->modules[i]) QUIETLY(gpu, unload_module, (s->modules[i]));
  }
  for (int i = 0; i < s->program->buffers.count * ROOMS; i++) {
    const rf_address address = s->places[i / ROOMS].rooms[i % ROOMS].address;
    if (address) QUIETLY(gpu, release, (address));
  }
  for (int i = 0; i < COUNT(shared); i++) {
    if (shared[i]->address) QUIETLY(gpu, release, (shared[i]->address));
  }
  for (int i = 0; i < s->retired_count; i++) QUIETLY(gpu, release, (s->retired[i]));
  if (s->readings) QUIETLY(gpu, release_mapped, (s->readings - s->program->fault_bytes / 8));
  if (s->last_run) QUIETLY(gpu, destroy_event, (s->last_run));
}

static rocfuse_status fill_host(rocfuse_session *s) {
  const rocfuse_program *p = s->program;
  const char *graphs = getenv("ROCFUSE_GRAPHS");
  if (graphs && *graphs && strcmp(graphs, "0") && strcmp(graphs, "1")) {
    return fail(ROCFUSE_BAD_ARGUMENT, "ROCFUSE_GRAPHS must be 0 or 1, not '%s'", graphs);
  }
  s->uses_graphs = !graphs || strcmp(graphs, "0");
  s->randomness = entropy() ^ (uintptr_t)s;
  const bool has_all =
      (s->modules = zeroed(p->kernels.count, sizeof *s->modules)) &&
      (s->functions = zeroed(p->kernels.count, sizeof *s->functions)) &&
      (s->places = zeroed(p->buffers.count, sizeof *s->places)) &&
      (s->slates = zeroed(first_state(p) + p->states.count, sizeof *s->slates)) &&
      (s->key = zeroed(p->symbols.count + p->buffers.count, sizeof *s->key)) &&
      (s->calls = zeroed(p->most_launches, sizeof *s->calls)) &&
      (s->arguments = zeroed(p->most_arguments, sizeof *s->arguments)) &&
      (s->argument_pointers = zeroed(p->most_arguments, sizeof *s->argument_pointers));
  if (!has_all) return out_of_host_memory();
  for (int i = 0; i < p->most_arguments; i++) s->argument_pointers[i] = &s->arguments[i];
  return start_values(&s->values, p);
}

static void free_session(rocfuse_session *s) {
  const int parameters = first_state(s->program) + s->program->states.count;
  void *arrays[] = {s->modules, s->functions, s->places, s->slates, s->key, s->calls, s->retired,
                    s->arguments, s->argument_pointers};
  forget_replays(s);
  if (s->gpu.context) QUIETLY(&s->gpu, cuda_release_context, (s->gpu.device));
  for (int i = 0; s->slates && i < parameters; i++) free(s->slates[i].result.data);
  for (int i = 0; i < COUNT(arrays); i++) free(arrays[i]);
  end_values(&s->values);
  end_lock(&s->lock);
  free(s);
}

static rocfuse_status start_session(rocfuse_session *s, FILE *file, const char *path, int gpu) {
  RF_TRY(check_weights(s->program, file, path));
  RF_TRY(fill_host(s));
  RF_TRY(open_gpu(&s->gpu, s->program->arch, gpu));
  RF_TRY(begin_call(s, NULL));
  const rocfuse_status status = fill_gpu(s, file, path);
  if (status) empty_gpu(s);
  return end_call(s, status);
}

rocfuse_status rocfuse_create(const rocfuse_program *program, const char *weights_path, int gpu,
                              rocfuse_session **session) {
  if (!session) return fail(ROCFUSE_BAD_ARGUMENT, "the place for the session is NULL");
  *session = NULL;
  RF_TRY(check_program(program));
  if (!weights_path) return fail(ROCFUSE_BAD_ARGUMENT, "the path of the weights is NULL");
  FILE *file = fopen(weights_path, "rb");
  if (!file) {
    return fail(ROCFUSE_BAD_WEIGHTS, "%s: cannot read the weights: %s", weights_path,
                strerror(errno));
  }
  rocfuse_session *s = zeroed(1, sizeof *s);
  rocfuse_status status = s ? ROCFUSE_OK : out_of_host_memory();
  if (s) {
    s->program = program;
    start_lock(&s->lock);
    status = start_session(s, file, weights_path, gpu);
    if (status) free_session(s);
  }
  fclose(file);
  if (!status) *session = s;
  return status;
}

rocfuse_status rocfuse_destroy(rocfuse_session *s) {
  if (!s) return ROCFUSE_OK;
  rocfuse_status status = begin_call(s, NULL);
  if (!status) {
    status = wait_for_runs(s);
    empty_gpu(s);
    end_call(s, status);
  }
  free_session(s);
  return status;
}
