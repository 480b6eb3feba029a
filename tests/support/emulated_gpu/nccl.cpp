// NCCL between processes, over Unix sockets, under NCCL's own rules.
//
// A communicator's operations run one after another, match their peers' by order alone, and must agree in kind
// and size. A send ends only once it has been received. When a peer dies the communicator reports an error, and
// its operations go on waiting until it is aborted.
// nccl.h needs none of these three, and they need headers that torch does not bring.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <thread>

#include "device.h"

namespace {

using namespace std::chrono_literals;
using Bytes = std::string;

struct Stopped {};  // The operation cannot go on, by an error or an abort.

enum Kind : uint64_t { POINT_TO_POINT, ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE_SCATTER };

std::atomic<int> transfers_under_way;

size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    default: return 1;
  }
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Value>
void add_up(const std::vector<Bytes>& terms, void* result) {
  for (size_t index = 0; index < terms[0].size() / sizeof(Value); index++) {
    float sum = 0;
    for (auto& term : terms) sum += (float)((const Value*)term.data())[index];
    ((Value*)result)[index] = sum;
  }
}

}  // namespace

struct ncclComm {
  int rank;
  std::vector<int> sockets;  // By peer.
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::atomic<bool> is_aborted = false;
  Pending latest;

  [[noreturn]] void fail(ncclResult_t error) {
    state = error;
    throw Stopped();
  }

  void await(int socket, short event) {
    for (pollfd wanted{socket, event, 0}; !is_aborted;)
      if (poll(&wanted, 1, 20) > 0) return;
    throw Stopped();
  }

  void write(int socket, const void* data, size_t size) {
    for (size_t done = 0; done < size;) {
      await(socket, POLLOUT);
      ssize_t count = send(socket, (const char*)data + done, size - done, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count < 0 && errno != EAGAIN) fail(ncclRemoteError);
      done += std::max<ssize_t>(count, 0);
    }
  }

  void read(int socket, void* data, size_t size) {
    for (size_t done = 0; done < size;) {
      await(socket, POLLIN);
      ssize_t count = recv(socket, (char*)data + done, size - done, 0);
      if (count <= 0) fail(ncclRemoteError);
      done += count;
    }
  }

  // Both ends say what they are about to do. NCCL does not check that, and would hang or mix up the bytes.
  void agree(int peer, Kind kind, size_t size) {
    uint64_t ours[] = {kind, size}, theirs[2];
    write(sockets[peer], ours, sizeof ours);
    read(sockets[peer], theirs, sizeof theirs);
    if (!memcmp(ours, theirs, sizeof ours)) return;
    fault("NCCL: an operation of " + std::to_string(size) + " bytes met " +
          (kind == theirs[0] ? "one" : "another kind") + " of " + std::to_string(theirs[1]));
    fail(ncclInvalidUsage);
  }

  // Every rank's bytes, by rank.
  std::vector<Bytes> exchange(Kind kind, const void* own, size_t size) {
    std::vector<Bytes> all(sockets.size(), Bytes((const char*)own, size));
    for (int peer = 0; peer < (int)sockets.size(); peer++) {
      if (peer == rank) continue;
      agree(peer, kind, size);
      if (rank < peer) write(sockets[peer], own, size);
      read(sockets[peer], all[peer].data(), size);
      if (rank > peer) write(sockets[peer], own, size);
    }
    return all;
  }

  // Each rank listens at an abstract address made of the communicator's id, and calls the ranks before it.
  void connect_all(const ncclUniqueId& id, const Bytes& gpu) {
    auto address_of = [&](int listener) {
      sockaddr_un address{AF_UNIX, {}};
      memcpy(address.sun_path + 1, id.internal, 32);
      address.sun_path[33] = listener;
      return address;
    };
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    sockaddr_un own = address_of(rank);
    if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, 64)) fail(ncclSystemError);
    for (int peer = 0; peer < rank; peer++) {
      sockets[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      for (sockaddr_un address = address_of(peer); connect(sockets[peer], (sockaddr*)&address, sizeof address);) {
        if (is_aborted) throw Stopped();
        std::this_thread::sleep_for(5ms);
      }
      write(sockets[peer], &rank, sizeof rank);
    }
    for (int later = rank + 1, peer; later < (int)sockets.size(); later++) {
      await(listener, POLLIN);
      int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      read(accepted, &peer, sizeof peer);
      sockets[peer] = accepted;
    }
    close(listener);
    auto gpus = exchange(ALL_GATHER, gpu.data(), gpu.size());
    if (std::count(gpus.begin(), gpus.end(), gpu) > 1) fail(ncclInvalidUsage);  // "Duplicate GPU detected"
    state = ncclSuccess;
  }

  // Runs `work` on a thread, after this communicator's earlier operations and those that the stream waits for.
  ncclResult_t enqueue(void* stream, const char* name, Spans reads, Spans writes, std::function<void()> work,
                       bool is_transfer = false) {
    if (state != ncclSuccess) return state == ncclInProgress ? ncclInvalidUsage : state.load();
    launch(stream, [=, this](void* on) {
      check_access(on, name, reads, writes);
      trace("nccl", name);
      if (is_transfer && transfers_under_way++) trace("nccl", "concurrent transfers");
      std::promise<void> ended;
      Pending end = ended.get_future().share();
      auto before = append_nccl(on, end);
      before.push_back(std::exchange(latest, end));
      std::thread([=, this, ended = std::move(ended)]() mutable {
        for (auto& operation : before) operation.wait();
        try {
          work();
        } catch (Stopped) {
          while (!is_aborted) std::this_thread::sleep_for(5ms);
        }
        transfers_under_way -= is_transfer;
        ended.set_value();
      }).detach();
    });
    return ncclSuccess;
  }
};

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
const char* ncclGetErrorString(ncclResult_t error) {
  return error == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return getrandom(id->internal, sizeof id->internal, 0) < 0 ? ncclSystemError : ncclSuccess;
}
// A group's operations run in turn, so one whose sends and receives wait for each other would hang here.
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  trace("nccl", "init");
  auto* comm = *made = new ncclComm{rank, std::vector(ranks, -1)};
  const char* host = getenv("NCCL_HOSTID");
  Bytes gpu = std::to_string(physical_gpu()) + " of " + (host ? host : "this host");
  gpu.resize(256);
  comm->latest = std::async(std::launch::async, [=] {
    try {
      comm->connect_all(id, gpu);
    } catch (Stopped) {
    }
  });
  if (config->blocking == 0) return ncclInProgress;
  comm->latest.wait();
  return comm->state;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->state;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks) {
  *ranks = comm->sockets.size();
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;  // torch aborts twice after an error.
  trace("nccl", "abort");
  std::this_thread::sleep_for(500ms);  // About what NCCL's takes.
  comm->is_aborted = true;
  comm->latest.wait();
  for (int& socket : comm->sockets) close(std::exchange(socket, -1));
  comm->state = ncclSuccess;
  return ncclSuccess;
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->latest.wait();
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * size_of(type);
  auto work = [=] {
    comm->agree(peer, POINT_TO_POINT, size);
    comm->write(comm->sockets[peer], data, size);
  };
  return comm->enqueue(stream, "send", span_of(data, size), {}, work, true);
}
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * size_of(type);
  auto work = [=] {
    comm->agree(peer, POINT_TO_POINT, size);
    comm->read(comm->sockets[peer], data, size);
  };
  return comm->enqueue(stream, "receive", {}, span_of(data, size), work, true);
}
static decltype(&add_up<float>) adder_of(ncclDataType_t type) {
  return type == ncclFloat32    ? add_up<float>
         : type == ncclFloat16  ? add_up<_Float16>
         : type == ncclBfloat16 ? add_up<Bfloat16>
                                : nullptr;
}
ncclResult_t ncclReduceScatter(const void* own, void* result, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  auto add = adder_of(type);
  if (op != ncclSum || !add) return ncclInvalidUsage;
  size_t size = count * size_of(type), all = size * comm->sockets.size();
  return comm->enqueue(stream, "reduce-scatter", span_of(own, all), span_of(result, size), [=] {
    std::vector<char> sums(all);
    add(comm->exchange(REDUCE_SCATTER, own, all), sums.data());
    memcpy(result, sums.data() + comm->rank * size, size);
  });
}
ncclResult_t ncclAllReduce(const void* own, void* result, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  auto add = adder_of(type);
  if (op != ncclSum || !add) return ncclInvalidUsage;
  size_t size = count * size_of(type);
  return comm->enqueue(stream, "all-reduce", span_of(own, size), span_of(result, size),
                       [=] { add(comm->exchange(ALL_REDUCE, own, size), result); });
}
ncclResult_t ncclAllGather(const void* own, void* result, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * size_of(type);
  return comm->enqueue(stream, "all-gather", span_of(own, size), span_of(result, size * comm->sockets.size()), [=] {
    char* next = (char*)result;
    for (auto& part : comm->exchange(ALL_GATHER, own, size)) next = (char*)mempcpy(next, part.data(), size);
  });
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * size_of(type);
  Spans touched = span_of(data, size);
  return comm->enqueue(stream, "broadcast", touched, comm->rank == root ? Spans() : touched,
                       [=] { memcpy(data, comm->exchange(BROADCAST, data, size)[root].data(), size); });
}
}
