// What the parts of the stand-in share. docs/development.md says what it is for.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>

// devices.cpp
extern thread_local int current_device;
int setting(const char *name, int otherwise);
bool links_are(const std::string &kind);
int physical_device();
void bind_context();
cudaError_t fail(cudaError_t error, const char *why);
cudaError_t sticky_error();
void fail_for_good(const char *why);

// memory.cpp
bool is_reachable(const void *address);  // By a kernel.

// streams.cpp
using Op = std::function<void()>;
cudaError_t enqueue(cudaStream_t stream, Op op);  // Runs it later on the stream's thread, or adds it to a capture.
cudaError_t check_capture_mode(const char *call);
int device_of(cudaStream_t stream);
void drain_device();

// kernels.cpp. While a thread is muted, PyTorch's CUDA host code runs, but its device work is dropped.
struct Mute {
  bool is_on, has_dropped;
};
extern thread_local Mute mute;
inline bool is_dropped() { return mute.has_dropped |= mute.is_on, mute.is_on; }

// For state that streams' threads may still use while the process exits.
template <class T> T &immortal() { return *new T; }
