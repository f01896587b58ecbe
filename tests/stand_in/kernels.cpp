// A Triton kernel runs as its CPU build. PyTorch's own kernels are dropped, and aten.cpp computes in their place.
#include <unistd.h>

#include <cstring>
#include <set>
#include <stdexcept>
#include <vector>

#include "machine.h"

thread_local Mute mute;

// CUDA may wait for every running kernel before it loads another. Here it always does, to bring out such deadlocks.
static void load_module() {
  bind_context();
  drain_device();
}

// PyTorch's kernels, which are loaded at their first launch.

static cudaError_t drop_launch(const void *kernel) {
  static auto &loaded = immortal<std::set<std::pair<const void *, int>>>();
  static auto &loaded_lock = immortal<std::mutex>();
  if (std::lock_guard{loaded_lock}, loaded.emplace(kernel, current_device).second) load_module();
  return is_dropped() ? cudaSuccess : fail(cudaErrorNotSupported, "a precompiled kernel outside an aten op");
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3, dim3, void **, size_t, cudaStream_t) {
  return drop_launch(kernel);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *, const void *kernel, void **) { return drop_launch(kernel); }

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void **, void **) {
  return CUresult(drop_launch(kernel));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
  return *found = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90}, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

extern "C" {
// What nvcc makes of kernel<<<...>>>.
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }
int __cudaLaunchKernel(const void *kernel) { return drop_launch(kernel); }

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *,
                                   int *algorithms) {
  return *algorithms = 1, 0;
}

int stand_in_drop_gemm() { return !is_dropped(); }
void stand_in_mute(bool is_on) { mute = {is_on}; }

void stand_in_sleep(cudaStream_t stream, long cycles) {
  enqueue(stream, [=] { usleep(cycles / 2000); });  // At 2 GHz.
}
}

// Triton's kernels. sitecustomize.py binds each to its CPU build, which toolchain/host/runtime.c runs.

struct CUfunc_st {
  int device;
  uint64_t code, frame_bytes;
  std::string parameters;  // A character for each: 'p' for a pointer, or its number of bytes.
  int (*start)(void **launch, const uint64_t *words), (*resume)(void **launch);
};

extern "C" void stand_in_bind(CUfunction kernel, uint64_t code, uint64_t frame_bytes, const char *parameters,
                              decltype(kernel->start) start, decltype(kernel->resume) resume) {
  *kernel = {kernel->device, code, frame_bytes, parameters, start, resume};
}

CUresult cuModuleLoadData(CUmodule *module, const void *) {
  load_module();
  return *module = CUmodule(new CUfunc_st{current_device}), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *) {
  return *kernel = CUfunction(module), CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) { return CUfunction(module)->code = 0, CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction) {
  return *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

static cudaError_t launch(const CUlaunchConfig &config, const CUfunc_st &kernel, void **values) {
  if (!kernel.code) return fail(cudaErrorInvalidResourceHandle, "a kernel that was unloaded, or has no CPU build");
  if (kernel.device != current_device || device_of(config.hStream) != current_device)
    return fail(cudaErrorInvalidResourceHandle, "another device's kernel or stream");
  std::vector<uint64_t> words = {kernel.code, kernel.frame_bytes, 1, config.gridDimX, config.gridDimY, config.gridDimZ};
  for (char parameter : kernel.parameters) {
    uint64_t &word = words.emplace_back();
    memcpy(&word, *values++, parameter == 'p' ? 8 : parameter - '0');
    if (parameter == 'p' && word && !is_reachable((void *)word))
      return fail(cudaErrorIllegalAddress, "a pointer that the device cannot reach");
  }
  return enqueue(config.hStream, [words, start = kernel.start, resume = kernel.resume] {
    constexpr int PENDING = -1;
    void *running = nullptr;
    int outcome = start(&running, words.data());
    while (outcome == PENDING) outcome = resume(&running);
    if (outcome) throw std::runtime_error("device-side assert");
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **values, void **) {
  return CUresult(launch(*config, *kernel, values));
}
