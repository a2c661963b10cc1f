// A stand-in for libcuda.so.1. Each stream is a thread, and what blocks on a real GPU blocks here: syncs, frees, a
// first launch, a copy to the host and a full queue. Misuse that would harm a real job ends the process.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kInvalidHandle = 400, kNotFound = 500, kNotReady = 600;
constexpr size_t kQueueDepth = 1024;

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Lock = std::unique_lock<std::mutex>;

struct Stream {
  std::deque<Work> queue;  // With the one that is running.
  Graph* capture = nullptr;
  bool is_blocking = false;
  bool destroyed = false;
};

struct Event {
  std::shared_ptr<std::atomic<bool>> done = std::make_shared<std::atomic<bool>>(true);
};

struct Kernel {
  std::string name;
  bool loaded = false;
};

// A kernel's one parameter. It adds to a counter, waits for that to reach a value, and then takes some time.
struct Parameter {
  int* counter;
  int add, wanted, microseconds;
};

auto& mutex = *new std::mutex;
auto& changed = *new std::condition_variable;
auto& streams = *new std::vector<Stream*>;
std::atomic<uint64_t> context_id{1};
std::atomic<uint64_t> shared_with{0};  // The context that registered memory last.
std::atomic<int> markers{0};

[[noreturn]] void misuse(const char* what) {
  std::fprintf(stderr, "driver misused: %s\n", what);
  std::abort();
}

Stream* make_stream(bool is_blocking) {
  auto* stream = new Stream{.is_blocking = is_blocking};
  std::thread([stream] {
    for (Lock lock(mutex);; changed.notify_all()) {
      changed.wait(lock, [&] { return !stream->queue.empty(); });
      const Work work = stream->queue.front();
      lock.unlock();
      work();
      lock.lock();
      stream->queue.pop_front();
    }
  }).detach();
  const Lock lock(mutex);
  return streams.emplace_back(stream);
}

Stream* legacy() {
  static Stream* stream = make_stream(false);
  return stream;
}

Stream* find(Stream* handle) {
  if (reinterpret_cast<uintptr_t>(handle) == 2) {
    thread_local Stream* own = make_stream(true);
    return own;
  }
  if (reinterpret_cast<uintptr_t>(handle) < 2) return legacy();
  if (handle->destroyed) misuse("a destroyed stream");
  return handle;
}

Work wait_for(std::shared_ptr<std::atomic<bool>> done) {
  return [done] {
    while (!*done) ::usleep(200);
  };
}

int submit(Stream* handle, Work work) {
  Stream *stream = find(handle), *first = legacy();
  Lock lock(mutex);
  if (stream->capture) return stream->capture->push_back(std::move(work)), 0;
  changed.wait(lock, [&] { return stream->queue.size() < kQueueDepth; });
  for (Stream* other : streams) {
    if (other->queue.empty() || !(stream == first ? other->is_blocking : stream->is_blocking && other == first))
      continue;
    auto done = std::make_shared<std::atomic<bool>>(false);
    other->queue.push_back([done] { *done = true; });
    stream->queue.push_back(wait_for(done));
  }
  stream->queue.push_back(std::move(work));
  changed.notify_all();
  return 0;
}

int drain(Stream* only) {
  Lock lock(mutex);
  for (size_t i = 0; i < streams.size(); ++i) {
    if (!only || streams[i] == only) changed.wait(lock, [&] { return streams[i]->queue.empty(); });
  }
  return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) {
  return 0;
}
int cuCtxGetCurrent(uintptr_t* context) {
  return *context = 0xc0, 0;
}
int cuCtxSetCurrent(uintptr_t) {
  return 0;
}
int cuCtxGetId(uintptr_t, uint64_t* id) {
  return *id = context_id, 0;
}
int cuCtxGetDevice(int* device) {
  return *device = 0, 0;
}
int cuCtxSynchronize() {
  return drain(nullptr);
}
int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) {
  return *active = 1, 0;
}
int cuDevicePrimaryCtxReset_v2(int) {
  return drain(nullptr), ++context_id, 0;
}
int cuThreadExchangeStreamCaptureMode(int*) {
  return 0;
}
int cuMemHostRegister_v2(void*, size_t, unsigned) {
  return std::getenv("REFUSE_REGISTER") ? 1 : (shared_with = +context_id, 0);
}
int cuMemHostGetDevicePointer_v2(void** mapped, void* memory, unsigned) {
  return *mapped = memory, 0;
}
int cuMemFree_v2(uintptr_t) {
  return drain(nullptr);
}
int cuMemcpyDtoHAsync_v2(void*, uintptr_t, size_t, Stream* stream) {
  return submit(stream, [] {}), drain(find(stream));
}

// A module is the number of seconds that it takes to compile.
int cuModuleLoadData(void**, const char* seconds) {
  for (const time_t end = std::time(nullptr) + std::atoi(seconds); std::time(nullptr) < end;) {
  }
  return drain(nullptr);
}
int cuModuleGetFunction(Kernel** kernel, void*, const char* name) {
  return *kernel = new Kernel{name}, 0;
}
int cuFuncSetAttribute(Kernel* kernel, int, int) {
  return std::exchange(kernel->loaded, true) ? 0 : drain(nullptr);
}
int cuFuncGetName(const char** name, Kernel* kernel) {
  return *name = kernel->name.c_str(), 0;
}
int cuKernelGetName(const char**, Kernel*) {
  return kInvalidHandle;
}

int cuStreamCreate(Stream** stream, unsigned flags) {
  return *stream = make_stream(!(flags & 1)), 0;
}
int cuStreamDestroy_v2(Stream* stream) {
  return stream->destroyed = true, 0;
}
int cuStreamSynchronize(Stream* stream) {
  return drain(find(stream));
}
int cuStreamSynchronize_ptsz(Stream* stream) {
  return drain(find(stream ? stream : reinterpret_cast<Stream*>(2)));
}
int cuStreamQuery(Stream* handle) {
  Stream* stream = find(handle);
  const Lock lock(mutex);
  if (stream->capture) misuse("a query during a capture");
  return stream->queue.empty() ? 0 : kNotReady;
}

int cuStreamWriteValue32_v2(Stream* stream, uint32_t* address, uint32_t value, unsigned) {
  if (shared_with != context_id) misuse("memory of a context that is gone");
  if (find(stream)->capture) misuse("a marker in a graph");
  ++markers;
  return submit(stream, [=] { std::atomic_ref(*address).store(value); });
}
int markers_written() {
  return markers;
}

int cuLaunchKernel(Kernel* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream* stream,
                   Parameter** parameters, void**) {
  if (!kernel) return kInvalidHandle;
  if (!std::exchange(kernel->loaded, true) && !find(stream)->capture) drain(nullptr);
  submit(stream, [given = *parameters[0]] {
    if (given.counter) std::atomic_ref(*given.counter) += given.add;
    while (given.counter && std::atomic_ref(*given.counter) < given.wanted) ::usleep(200);
    if (given.microseconds) ::usleep(given.microseconds);
  });
  return std::getenv("CUDA_LAUNCH_BLOCKING") ? drain(find(stream)) : 0;
}
int cuLaunchKernel_ptsz(Kernel* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        Stream* stream, Parameter** parameters, void**) {
  return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream ? stream : reinterpret_cast<Stream*>(2), parameters,
                        nullptr);
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return submit(stream, [=] { function(data); });
}

int cuEventCreate(Event** event, unsigned) {
  return *event = new Event, 0;
}
int cuEventRecord(Event* event, Stream* stream) {
  event->done = std::make_shared<std::atomic<bool>>(false);
  return submit(stream, [done = event->done] { *done = true; });
}
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return submit(stream, wait_for(event->done));
}
int cuEventQuery(Event* event) {
  return *event->done ? 0 : kNotReady;
}
int cuEventSynchronize(Event* event) {
  return wait_for(event->done)(), 0;
}

int cuStreamBeginCapture_v2(Stream* stream, int) {
  const Lock lock(mutex);
  return stream->capture = new Graph, 0;
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  const Lock lock(mutex);
  return *graph = std::exchange(stream->capture, nullptr), 0;
}
int cuStreamIsCapturing(Stream* stream, int* status) {
  return *status = find(stream)->capture != nullptr, 0;
}
int cuStreamGetCaptureInfo_v2(Stream* stream, int* status, Graph** id, void*, void*, void*) {
  return *id = find(stream)->capture, cuStreamIsCapturing(stream, status);
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  return *executable = new Graph(*graph), 0;
}
int cuGraphDestroy(Graph*) {
  return 0;
}
int cuGraphExecDestroy(Graph*) {
  return 0;
}
int cuGraphLaunch(Graph* graph, Stream* stream) {
  return submit(stream, [graph] {
    for (const Work& work : *graph) work();
  });
}

// A signature from the future, which no recorder knows.
int cuLaunchKernel_v99(int value) {
  return value + 99;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  Dl_info own;
  ::dladdr(&markers, &own);
  void* library = ::dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  for (const char* suffix : {version >= 99000 ? "_v99" : "?", flags == 2 ? "_ptsz" : "?", "_v2", ""}) {
    if ((*function = ::dlsym(library, (name + std::string(suffix)).c_str()))) break;
  }
  if (status) *status = !*function;
  return *function ? 0 : kNotFound;
}
int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  return cuGetProcAddress_v2(name, function, version, flags, nullptr);
}

}  // extern "C"
