// A stream is a thread, and a graph is the list of calls that its capture saw, which a launch makes again.
//
// The rules of capture are those of the CUDA C++ Programming Guide ("Creating a Graph Using Stream Capture") and of
// cudaThreadExchangeStreamCaptureMode. Every stream is non-blocking, as PyTorch's are.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "machine.h"

using namespace std::chrono;
using Lock = std::unique_lock<std::mutex>;
using Stream = CUstream_st;
using Event = CUevent_st;
using Graph = CUgraph_st;
using Clock = std::map<Stream *, size_t>;  // In a capture: how many of each stream's nodes come before a point.
using Issue = std::function<void(Stream *)>;
using Moment = std::shared_ptr<std::optional<steady_clock::time_point>>;  // Empty until a stream gets there.

struct CUstream_st {
  int device, priority;
  bool is_default;
  std::deque<Op> ops;
  size_t issued = 0, done = 0;
  std::condition_variable has_ops;
  Graph *capture = nullptr;
  Clock clock;
};

struct CUevent_st {
  int device;
  unsigned flags;
  Moment latest;
  Graph *capture = nullptr;  // Set if it was last recorded in one. Then `edge` takes its place in the replays.
  Event *edge;
  Clock clock;
};

struct CUgraph_st {
  Stream *origin;
  cudaStreamCaptureMode mode;
  std::thread::id owner;
  unsigned long long id;
  bool is_invalid = false;
  std::vector<std::pair<Stream *, Issue>> calls;
  std::map<Stream *, Stream *> branches;  // Where a replay runs what was captured on each other stream.
  Event replayed;
};

static auto &state_lock = immortal<std::mutex>();
static auto &progress = immortal<std::condition_variable>();
static auto &streams = immortal<std::vector<Stream *>>();
static auto &captures = immortal<std::set<Graph *>>();
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
constexpr auto POLL = 1ms;  // A query waits this long for progress, so that a host that polls leaves the cores free.

// Execution. These need the lock.

static Stream *new_stream(int priority, bool is_default = false) {
  return streams.emplace_back(new Stream{current_device, priority, is_default});
}

static Stream *resolve(cudaStream_t handle) {
  static Stream *defaults[8];
  bind_context();
  if (handle && handle != cudaStreamLegacy) return handle;
  return defaults[current_device] ?: defaults[current_device] = new_stream(0, true);
}

static void serve(Stream *stream) {
  for (Lock lock(state_lock);; stream->done++, progress.notify_all()) {
    stream->has_ops.wait(lock, [&] { return !stream->ops.empty(); });
    Op op = std::move(stream->ops.front());
    stream->ops.pop_front();
    lock.unlock();
    try {
      std::exchange(op, nullptr)();
    } catch (std::exception &error) {
      fail_for_good(error.what());
    }
    lock.lock();
  }
}

static void push(Stream *stream, Op op) {
  if (!stream->issued++) std::thread(serve, stream).detach();
  stream->ops.push_back(std::move(op));
  stream->has_ops.notify_one();
}

static void record(Event *event, Stream *stream) {
  event->capture = nullptr;
  event->latest = std::make_shared<Moment::element_type>();
  push(stream, [moment = event->latest] { Lock{state_lock}, *moment = steady_clock::now(); });
}

static void wait_for(Event *event, Stream *stream) {
  if (!event->latest) return;
  push(stream, [moment = event->latest] {
    Lock lock(state_lock);
    progress.wait(lock, [&] { return moment->has_value(); });
  });
}

static void drain(Lock &lock, Stream *stream) {
  progress.wait(lock, [stream, issued = stream->issued] { return stream->done >= issued; });
}

static cudaError_t invalidate(Graph *capture, cudaError_t error, const char *why) {
  capture->is_invalid = true;
  return fail(error, why);
}

// Makes the call now, or at each launch of the graph that the stream is capturing.
static cudaError_t submit(Stream *stream, Issue issue, bool is_node = true) {
  if (!stream->capture) return issue(stream), sticky_error();
  if (stream->capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated, "the capture was invalidated");
  stream->capture->calls.emplace_back(stream, std::move(issue));
  stream->clock[stream] += is_node;
  return cudaSuccess;
}

// Streams.

cudaError_t enqueue(cudaStream_t handle, Op op) {
  Lock lock(state_lock);
  return submit(resolve(handle), [op = std::move(op)](Stream *stream) { push(stream, op); });
}

int device_of(cudaStream_t handle) { return Lock{state_lock}, resolve(handle)->device; }

void drain_device() {
  Lock lock(state_lock);
  for (Stream *stream : std::vector(streams))
    if (stream->device == current_device) drain(lock, stream);
}

cudaError_t check_capture_mode(const char *call) {
  Lock lock(state_lock);
  for (Graph *capture : captures) {
    bool is_own = capture->owner == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
    bool both_global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (thread_mode != cudaStreamCaptureModeRelaxed && (is_own || both_global))
      return invalidate(capture, cudaErrorStreamCaptureUnsupported, call);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned, int priority) {
  Lock lock(state_lock);
  bind_context();
  return *handle = new_stream(priority), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int *priority) {
  return Lock{state_lock}, *priority = resolve(handle)->priority, cudaSuccess;
}

static cudaError_t ask_stream(cudaStream_t handle, bool waits) {
  if (auto error = check_capture_mode("waiting for a stream")) return error;
  Lock lock(state_lock);
  Stream *stream = resolve(handle);
  if (stream->capture) return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported, "waiting for a capture");
  if (waits) return drain(lock, stream), sticky_error();
  bool is_done = progress.wait_for(lock, POLL, [&] { return stream->done == stream->issued; });
  return is_done ? sticky_error() : cudaErrorNotReady;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) { return ask_stream(handle, false); }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) { return ask_stream(handle, true); }

cudaError_t cudaDeviceSynchronize() {
  for (Lock lock(state_lock); Graph *capture : captures)
    if (capture->origin->device == current_device)
      return invalidate(capture, cudaErrorStreamCaptureUnsupported, "synchronizing a device that captures");
  bind_context();
  return drain_device(), sticky_error();
}

// Events. None is ever freed, since a graph may name it.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  bind_context();
  return *event = new Event{current_device, flags}, cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  Lock lock(state_lock);
  Stream *stream = resolve(handle);
  if (event->device != stream->device) return fail(cudaErrorInvalidResourceHandle, "another device's event");
  if (flags && !stream->capture) return fail(cudaErrorIllegalState, "an external record outside a capture");
  if (flags || !stream->capture) return submit(stream, std::bind_front(record, event));
  event->capture = stream->capture, event->clock = stream->clock, event->edge = new Event{};
  return submit(stream, std::bind_front(record, event->edge), false);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) { return cudaEventRecordWithFlags(event, handle); }

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  Lock lock(state_lock);
  Stream *stream = resolve(handle);
  Graph *capture = event->capture;
  if (flags && !stream->capture) return fail(cudaErrorIllegalState, "an external wait outside a capture");
  if (flags || !(capture || stream->capture)) return submit(stream, std::bind_front(wait_for, event));
  if (!capture) return invalidate(stream->capture, cudaErrorStreamCaptureIsolation, "a capture waits for outside work");
  if (!captures.contains(capture)) return fail(cudaErrorInvalidValue, "waiting for an event of a capture that ended");
  if (stream->is_default)
    return invalidate(capture, cudaErrorStreamCaptureImplicit, "the default stream joins a capture");
  if (stream->capture && stream->capture != capture)
    return invalidate(stream->capture, cudaErrorStreamCaptureMerge, "two captures would merge");
  stream->capture = capture;
  for (auto [other, nodes] : event->clock) stream->clock[other] = std::max(stream->clock[other], nodes);
  return submit(stream, std::bind_front(wait_for, event->edge), false);
}

static cudaError_t ask_event(Event *event, bool waits) {
  if (auto error = check_capture_mode("waiting for an event")) return error;
  Lock lock(state_lock);
  if (event->capture) return invalidate(event->capture, cudaErrorCapturedEvent, "waiting for a captured event");
  auto is_done = [moment = event->latest] { return !moment || moment->has_value(); };
  if (waits) progress.wait(lock, is_done);
  return progress.wait_for(lock, POLL, is_done) ? sticky_error() : cudaErrorNotReady;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return ask_event(event, false); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return ask_event(event, true); }

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  if (!start->latest || !end->latest || (start->flags | end->flags) & cudaEventDisableTiming)
    return fail(cudaErrorInvalidResourceHandle, "these events have no time");
  if (auto error = cudaEventQuery(start) ?: cudaEventQuery(end)) return error;
  return *ms = duration<float, std::milli>(**end->latest - **start->latest).count(), cudaSuccess;
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long last_id;
  Lock lock(state_lock);
  Stream *stream = resolve(handle);
  if (stream->is_default || stream->capture)
    return fail(cudaErrorStreamCaptureUnsupported, "this stream cannot capture");
  captures.insert(stream->capture = new Graph{stream, mode, std::this_thread::get_id(), ++last_id});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  Lock lock(state_lock);
  Stream *origin = resolve(handle);
  Graph *capture = origin->capture;
  if (!capture || capture->origin != origin) return fail(cudaErrorStreamCaptureUnmatched, "no capture began here");
  Clock joined = origin->clock;
  bool are_joined = true;
  for (Stream *stream : streams) {
    if (stream->capture != capture) continue;
    are_joined &= joined[stream] >= stream->clock[stream];
    stream->capture = nullptr, stream->clock.clear();
    if (stream != origin) capture->branches[stream] = nullptr;
  }
  for (auto &[_, branch] : capture->branches) branch = new_stream(0);
  captures.erase(capture);
  *graph = nullptr;
  if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated, "the capture was invalidated");
  if (!are_joined) return fail(cudaErrorStreamCaptureUnjoined, "a stream did not join the capture again");
  return *graph = capture, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  Lock lock(state_lock);
  Graph *capture = resolve(handle)->capture;
  *status = !capture              ? cudaStreamCaptureStatusNone
            : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

extern "C" int cuStreamGetCaptureInfo_v2(cudaStream_t handle, cudaStreamCaptureStatus *status, unsigned long long *id) {
  return cudaStreamGetCaptureInfo(handle, status, id);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  return *count = graph->calls.size(), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
  return *executable = cudaGraphExec_t(graph), cudaSuccess;
}

// Branches run concurrently, so a dependency that the capture lacked is missing in the replay too.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Lock lock(state_lock);
  Graph *graph = (Graph *)executable;
  Stream *stream = resolve(handle);
  if (stream->capture) return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported, "a replay in a capture");
  wait_for(&graph->replayed, stream);
  for (auto &[captured_on, issue] : graph->calls)
    issue(captured_on == graph->origin ? stream : graph->branches[captured_on]);
  record(&graph->replayed, stream);
  return sticky_error();
}
