/* Just enough of libcuda for Triton to load a kernel and launch it. The launch is recorded, not run. */
#include <string.h>

typedef struct { int id, padding; unsigned value[16]; } attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; attribute *attributes; unsigned count; } launch_config;
enum { CLUSTER_DIMENSION = 4 };

launch_config launched;
unsigned cluster_size;
int parameter_bytes[64]; /* Set by the test, from the PTX. */
unsigned long long parameters[64];

int cuLaunchKernelEx(const launch_config *config, void *function, void **values, void **extra) {
  launched = *config;
  cluster_size = 1;
  for (unsigned i = 0; i < config->count; i++)
    if (config->attributes[i].id == CLUSTER_DIMENSION) cluster_size = config->attributes[i].value[0];
  for (int i = 0; parameter_bytes[i]; i++) memcpy(&parameters[i], values[i], parameter_bytes[i]);
  return 0;
}

int cuPointerGetAttribute(unsigned long long *out, int attribute, unsigned long long pointer) {
  *out = pointer;
  return 0;
}

int cuDeviceGetAttribute(int *out, int attribute, int device) { *out = 49152; return 0; }
int cuFuncGetAttribute(int *out, int attribute, void *function) { *out = 1024; return 0; }
int cuDriverGetVersion(int *out) { *out = 13000; return 0; }

#define GIVES_A_HANDLE(name) int name(void **out) { *out = &launched; return 0; }
GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuModuleLoadData)
GIVES_A_HANDLE(cuModuleGetFunction)
GIVES_A_HANDLE(cuDevicePrimaryCtxRetain)

#define GIVES_ZERO(name) int name(int *out) { *out = 0; return 0; }
GIVES_ZERO(cuDeviceGet)
GIVES_ZERO(cuCtxGetDevice)

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
