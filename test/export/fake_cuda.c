/* Stands in for NVIDIA's driver. It runs no kernel. It counts calls and live objects, and can make
   any one call fail. rocfuse.c's own allocations are sent here too. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int64_t calls_until_failure, has_failed, live_objects, launches, graph_launches, cubins;
int64_t cooperative_nodes, major = 9, can_cooperate = 1;

static int fails(void) { return !--calls_until_failure && (has_failed = 1); }

void *failing_malloc(size_t size) { return fails() ? NULL : malloc(size); }
void *failing_calloc(size_t count, size_t size) { return fails() ? NULL : calloc(count, size); }
void *failing_realloc(void *old, size_t size) { return fails() ? NULL : realloc(old, size); }

static int make(void **object, size_t size) {
  if (fails()) return 2;
  live_objects++;
  *object = calloc(size, 1);
  return 0;
}

static int destroy(void *object) {
  live_objects--;
  free(object);
  return 0;
}

/* The sanitizer sees whether a handle is still alive. */
static int use(const void *object) { return fails() ? 999 : *(const volatile char *)object; }

#define DOES(name, parameters, effect) \
  int name parameters {                \
    if (fails()) return 999;           \
    effect;                            \
    return 0;                          \
  }
#define DESTROYS(name) \
  int name(void *object) { return destroy(object); }

static int attribute(int number) {
  return (int)(number == 75 ? major : number == 76 ? 0 : number == 95 ? can_cooperate : 132);
}

DOES(cuInit, (void), )
DOES(cuDeviceGetCount, (int *count), *count = 1)
DOES(cuDeviceGet, (int *device), *device = 0)
DOES(cuDeviceGetName, (char *name), strcpy(name, "Fake GPU"))
DOES(cuDeviceGetAttribute, (int *value, int number), *value = attribute(number))
DOES(cuPointerGetAttribute, (int *gpu), *gpu = 0)
DOES(cuDevicePrimaryCtxRetain, (void **context), (*context = &major, live_objects++))
DOES(cuCtxSynchronize, (void), )
DOES(cuMemHostGetDevicePointer_v2, (void **address, void *host), *address = host)
DOES(cuMemcpyHtoDAsync_v2, (void *to, const void *from, size_t size), memcpy(to, from, size))
DOES(cuMemcpyDtoHAsync_v2, (void *to, const void *from, size_t size), memcpy(to, from, size))
DOES(cuMemcpyDtoDAsync_v2, (void *to, const void *from, size_t size), memcpy(to, from, size))
DOES(cuStreamSynchronize, (void), )
DOES(cuStreamIsCapturing, (void *stream, int *status), *status = stream == &major)
DOES(cuModuleGetFunction, (void **function, void *module), *function = module)
DOES(cuFuncSetAttribute, (void), )
DOES(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *each), *each = 1)
DOES(cuGraphAddKernelNode, (void **node, void *graph), *node = graph)
DOES(cuGraphKernelNodeSetAttribute, (void), cooperative_nodes++)
DOES(cuStreamWaitEvent, (void), )

/* If a context could not be made current, nothing could be given back to it either. */
int cuCtxPushCurrent_v2(void) { return live_objects++, 0; }
int cuCtxPopCurrent_v2(void) { return live_objects--, 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return live_objects--, 0; }
int cuGetErrorName(int code, const char **name) { return *name = code == 2 ? "OOM" : "BAD", 0; }

int cuMemAlloc_v2(void **address, size_t size) { return make(address, size); }
int cuMemHostAlloc(void **address, size_t size) { return make(address, size); }
int cuGraphCreate(void **graph) { return make(graph, 1); }
int cuGraphInstantiateWithFlags(void **graph) { return make(graph, 1); }
int cuEventCreate(void **event) { return make(event, 1); }
int cuModuleLoadData(void **module, const char *image) {
  cubins += *image == 0x7f;
  return make(module, 1);
}

int cuEventRecord(void *event) { return use(event); }
int cuLaunchKernel(void *function) { return launches++, use(function); }
int cuLaunchCooperativeKernel(void *function) { return launches++, use(function); }
int cuGraphLaunch(void *graph) { return graph_launches++, use(graph); }

DESTROYS(cuMemFree_v2)
DESTROYS(cuMemFreeHost)
DESTROYS(cuModuleUnload)
DESTROYS(cuGraphDestroy)
DESTROYS(cuGraphExecDestroy)
DESTROYS(cuEventDestroy_v2)
