/* Just enough of libcuda for Triton to load a kernel and launch it. The launch is recorded, not run. */
#include <string.h>

typedef struct { unsigned grid[3], block[3], shared; } launch_config;

launch_config launched;
int parameter_bytes[64]; /* Set by the test, from the PTX. */
unsigned long long parameters[64];

int cuLaunchKernelEx(const launch_config *config, void *function, void **values, void **extra) {
  launched = *config;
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
