// NCCL, under PyTorch's real ProcessGroupNCCL. Every collective is sends and receives through shared memory, and
// spins on its stream until the peers come, as NCCL's kernels do.

// nccl.h includes these without need, and they need headers that no wheel of PyTorch's brings.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "machine.h"

constexpr int MOST_RANKS = 8, MOST_SPLITS = 256;

struct Mailbox {
  std::atomic<size_t> filled;
  size_t message_bytes;
  char data[1 << 20];
};

struct Shared {
  std::atomic<int> joined, devices[MOST_RANKS], splits[MOST_RANKS];
  int colors[MOST_SPLITS][MOST_RANKS], keys[MOST_SPLITS][MOST_RANKS];
  Mailbox mailboxes[MOST_RANKS][MOST_RANKS];
};

struct ncclComm {
  Shared *shared;
  int rank, size;
  ncclUniqueId id;
  cudaEvent_t turn;  // NCCL orders a communicator's calls, whatever their streams and graphs.
  std::atomic<bool> is_aborted;
};

struct Transfer {
  Mailbox *mailbox;
  bool sends;
  char *data;
  size_t bytes, moved = 0;
};

struct Batch {  // What one communicator does on one stream, within a group.
  std::vector<Transfer> transfers;
  std::vector<Op> afterwards;
};

static thread_local std::map<std::pair<ncclComm *, cudaStream_t>, Batch> group;
static thread_local int group_depth;

static size_t bytes_of(size_t count, ncclDataType_t type) {
  constexpr int WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * WIDTHS[type];
}

static bool advance(Transfer &transfer) {
  Mailbox &mailbox = *transfer.mailbox;
  if (transfer.sends == bool(mailbox.filled)) return false;
  size_t bytes = std::min(sizeof mailbox.data, transfer.bytes - transfer.moved);
  char *own = transfer.data + transfer.moved;
  if (transfer.sends) mailbox.message_bytes = transfer.bytes;
  if (mailbox.message_bytes != transfer.bytes) throw std::runtime_error("NCCL's ranks disagree on a length");
  transfer.sends ? memcpy(mailbox.data, own, bytes) : memcpy(own, mailbox.data, bytes);
  mailbox.filled = transfer.sends ? bytes : 0;
  transfer.moved += bytes;
  return true;
}

static void run(ncclComm *comm, Batch batch) {
  while (!batch.transfers.empty()) {
    if (comm->is_aborted) return;
    std::set<std::pair<Mailbox *, bool>> in_use;  // Transfers between two ranks go in order.
    bool has_moved = false;
    for (Transfer &each : batch.transfers)
      has_moved |= in_use.emplace(each.mailbox, each.sends).second && advance(each);
    std::erase_if(batch.transfers, [](Transfer &each) { return each.moved == each.bytes; });
    if (!has_moved) usleep(100);
  }
  for (Op &op : batch.afterwards) op();
}

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto &[place, batch] : std::exchange(group, {})) {
    auto [comm, stream] = place;
    cudaStreamCaptureStatus capture;
    cudaStreamIsCapturing(stream, &capture);
    if (cudaStreamWaitEvent(stream, comm->turn, capture ? cudaEventWaitExternal : 0) ||
        enqueue(stream, std::bind_front(run, comm, batch)) ||
        cudaEventRecordWithFlags(comm->turn, stream, capture ? cudaEventRecordExternal : 0))
      return ncclUnhandledCudaError;
  }
  return ncclSuccess;
}

static ncclResult_t transfer(bool sends, const void *data, size_t bytes, int peer, ncclComm *comm,
                             cudaStream_t stream) {
  auto &mailboxes = comm->shared->mailboxes;
  Mailbox *mailbox = sends ? &mailboxes[comm->rank][peer] : &mailboxes[peer][comm->rank];
  ncclGroupStart();
  if (bytes) group[{comm, stream}].transfers.push_back({mailbox, sends, (char *)data, bytes});
  return ncclGroupEnd();
}

// Sends each rank `bytes` from `stride` times its number on, and joins what arrives.
static ncclResult_t exchange(const void *from, size_t stride, void *to, size_t bytes, ncclComm *comm,
                             cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    transfer(true, (char *)from + peer * stride, bytes, peer, comm, stream);
    transfer(false, (char *)to + peer * bytes, bytes, peer, comm, stream);
  }
  return ncclGroupEnd();
}

template <class Element, class Sum>
static void fold(const void *parts, void *out, size_t count, int ranks, ncclRedOp_t op) {
  for (size_t i = 0; i < count; i++) {
    Sum a = ((Element *)parts)[i];
    for (int rank = 1; rank < ranks; rank++) {
      Sum b = ((Element *)parts)[rank * count + i];
      a = op == ncclProd ? a * b : op == ncclMax ? std::max(a, b) : op == ncclMin ? std::min(a, b) : a + b;
    }
    ((Element *)out)[i] = op == ncclAvg ? a / ranks : a;
  }
}

static ncclResult_t reduce(const void *from, size_t stride, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm *comm, cudaStream_t stream) {
  constexpr decltype(&fold<int, int>) FOLDS[] = {
      fold<int8_t, int64_t>,  fold<uint8_t, int64_t>,    fold<int32_t, int64_t>, fold<uint32_t, int64_t>,
      fold<int64_t, int64_t>, fold<uint64_t, uint64_t>,  fold<c10::Half, float>, fold<float, float>,
      fold<double, double>,   fold<c10::BFloat16, float>};
  if (type >= std::size(FOLDS) || op > ncclAvg) return ncclInvalidArgument;
  auto parts = std::make_shared<std::vector<char>>(bytes_of(count, type) * comm->size);
  ncclGroupStart();
  exchange(from, stride, parts->data(), bytes_of(count, type), comm, stream);
  group[{comm, stream}].afterwards.push_back([=] { FOLDS[type](parts->data(), to, count, comm->size, op); });
  return ncclGroupEnd();
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm *comm,
                      cudaStream_t stream) {
  return transfer(true, data, bytes_of(count, type), peer, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm *comm, cudaStream_t stream) {
  return transfer(false, data, bytes_of(count, type), peer, comm, stream);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm *comm, cudaStream_t stream) {
  return reduce(from, 0, to, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm *comm, cudaStream_t stream) {
  return reduce(from, bytes_of(count, type), to, count, type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm *comm,
                           cudaStream_t stream) {
  return exchange(from, 0, to, bytes_of(count, type), comm, stream);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm *comm,
                          cudaStream_t stream) {
  return exchange(from, bytes_of(count, type), to, bytes_of(count, type), comm, stream);
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm *comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++)
    if (comm->rank == root && peer != root) ncclSend(data, count, type, peer, comm, stream);
  if (comm->rank != root) ncclRecv(data, count, type, root, comm, stream);
  return ncclGroupEnd();
}

// Communicators. An id is the name of their shared memory.

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  *id = {};
  return sprintf(id->internal, "/stand-in-nccl-%d-%u", getpid(), std::random_device()()), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm **comm, int size, ncclUniqueId id, int rank, ncclConfig_t *) {
  int file = shm_open(id.internal, O_CREAT | O_RDWR, 0600);
  if (ftruncate(file, sizeof(Shared))) return ncclSystemError;
  auto *shared = (Shared *)mmap(0, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  shared->devices[rank] = physical_device();
  if (++shared->joined == size) shm_unlink(id.internal);
  while (shared->joined < size) usleep(1000);
  if (std::ssize(std::set<int>(shared->devices, shared->devices + size)) < size)
    return fputs("stand-in: two of NCCL's ranks have the same GPU\n", stderr), ncclInvalidUsage;
  *comm = new ncclComm{shared, rank, size, id};
  return cudaEventCreate(&(*comm)->turn), ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm *parent, int color, int key, ncclComm **comm, ncclConfig_t *) {
  Shared &shared = *parent->shared;
  int split = shared.splits[parent->rank], size = 0, rank = 0;
  shared.colors[split][parent->rank] = color, shared.keys[split][parent->rank] = key;
  shared.splits[parent->rank]++;
  for (int peer = 0; peer < parent->size; peer++) {
    while (shared.splits[peer] <= split) usleep(1000);
    if (shared.colors[split][peer] != color) continue;
    size++;
    rank += std::pair(shared.keys[split][peer], peer) < std::pair(key, parent->rank);
  }
  if (color == NCCL_SPLIT_NOCOLOR) return *comm = nullptr, ncclSuccess;
  ncclUniqueId id = {};
  snprintf(id.internal, sizeof id.internal, "%s-%d-%d", parent->id.internal, split, color);
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommAbort(ncclComm *comm) { return comm->is_aborted = true, ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm *comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm *comm, int *rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm *, ncclResult_t *error) { return *error = ncclSuccess; }
