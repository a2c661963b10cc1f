// The library that a job finds as libcuda.so.1, and NCCL as its profiler plugin. It depends on the real driver under
// another name, so any symbol that it does not define is the driver's own.
//
// Contract: it holds no state of the job's and uses only the C library. Without a recorder, every call passes through.
#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "recorder/calls.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define QUOTED(text) #text
#define SPELT(macro) QUOTED(macro)

namespace hangsafe::recorder {
namespace {

void* driver = nullptr;
const EntryPoints no_recorder{};
std::atomic<const EntryPoints*> chosen{nullptr};

int find_native_module(dl_phdr_info* library, size_t, void* path) {
  if (!std::strstr(library->dlpi_name, "/hangsafe/_native.")) return 0;
  std::snprintf(static_cast<char*>(path), PATH_MAX, "%s", library->dlpi_name);
  return 1;
}

// A process has one journal, so if hangsafe's Python module is loaded, the recorder in that one must do the work.
void* open_recorder() {
  char path[PATH_MAX + sizeof HANGSAFE_STANDALONE];
  if (::dl_iterate_phdr(find_native_module, path)) return ::dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  Dl_info own;
  if (!::dladdr(&driver, &own) || !::realpath(own.dli_fname, path)) return nullptr;
  std::strcpy(std::strrchr(path, '/') + 1, HANGSAFE_STANDALONE);
  return ::dlopen(path, RTLD_NOW);
}

// Threads that race here choose alike. A lock could deadlock with the loader's, since constructors call CUDA.
const EntryPoints& recorder() {
  const EntryPoints* found = chosen.load(std::memory_order_acquire);
  if (found) return *found;
  void* library = open_recorder();
  found = library ? static_cast<const EntryPoints*>(::dlsym(library, SPELT(HANGSAFE_ENTRY_POINTS))) : nullptr;
  if (!found || !found->attach(driver)) found = &no_recorder;
  chosen.store(found, std::memory_order_release);
  return *found;
}

struct Wrapped {
  const char* symbol;
  Call call;
  Function wrapper;
  Function real;
};

constexpr int kNotSupported = 801;

int forward(const Wrapped& wrapped, Arguments&& arguments) {
  if (!wrapped.real) return kNotSupported;
  const auto intercept = recorder().intercept;
  return intercept ? intercept(wrapped.call, wrapped.real, arguments) : arguments.pass_to(wrapped.real);
}

#define WORDS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k
#define WRAP(symbol, name, version, role, at, words, per_thread)                                               \
  int wrapper_of_##symbol(WORDS);                                                                              \
  Wrapped wrapped_##symbol{#symbol, {#name, version, Role::role, at, words, per_thread}, wrapper_of_##symbol}; \
  int wrapper_of_##symbol(WORDS) {                                                                             \
    return forward(wrapped_##symbol, {a, b, c, d, e, f, g, h, i, j, k});                                       \
  }
#define ONE(symbol, ...) WRAP(symbol, __VA_ARGS__, false)
#define TWO(symbol, name, version, role, at, words, suffix) \
  WRAP(symbol, name, version, role, at, words, false) WRAP(symbol##suffix, name, version, role, at, words, true)
HANGSAFE_CALLS(ONE, TWO, WRAP)
#undef ONE
#undef TWO

#define ONE(symbol, ...) &wrapped_##symbol,
#define TWO(symbol, name, version, role, at, words, suffix) &wrapped_##symbol, &wrapped_##symbol##suffix,
Wrapped* const all_wrapped[] = {HANGSAFE_CALLS(ONE, TWO, ONE)};
#undef ONE
#undef TWO

using Lookup = int (*)(const char* name, void** function, int version, uint64_t flags, int* status);
Lookup real_lookup = nullptr, real_first_lookup = nullptr;

__attribute__((constructor)) void find_driver() {
  driver = ::dlopen(HANGSAFE_DRIVER, RTLD_LAZY | RTLD_NOLOAD);
  for (Wrapped* each : all_wrapped) each->real = reinterpret_cast<Function>(::dlsym(driver, each->symbol));
  real_first_lookup = reinterpret_cast<Lookup>(::dlsym(driver, "cuGetProcAddress"));
  real_lookup = reinterpret_cast<Lookup>(::dlsym(driver, "cuGetProcAddress_v2"));
  ::dlerror();
}

// The driver itself says whether a function has a signature that is known here: a newer one is another pointer.
bool is_version(void* function, const char* name, int version, bool per_thread) {
  constexpr uint64_t kLegacyStream = 1, kPerThreadStream = 2;
  void* known = nullptr;
  real_lookup(name, &known, version, per_thread ? kPerThreadStream : kLegacyStream, nullptr);
  return known == function;
}

int look_up(const char* name, void** function, int version, uint64_t flags, int* status);
int look_up_first(const char* name, void** function, int version, uint64_t flags);

void* wrapper_for(const char* name, void* function) {
  if (std::strcmp(name, "cuGetProcAddress") == 0) {
    if (is_version(function, name, 12000, false)) return reinterpret_cast<void*>(look_up);
    if (is_version(function, name, 11030, false)) return reinterpret_cast<void*>(look_up_first);
  }
  for (const Wrapped* each : all_wrapped) {
    const Call& call = each->call;
    if (!each->real || std::strcmp(name, call.name) != 0) continue;
    if (is_version(function, name, call.version, call.per_thread)) return reinterpret_cast<void*>(each->wrapper);
  }
  return function;
}

int look_up(const char* name, void** function, int version, uint64_t flags, int* status) {
  const int result = real_lookup(name, function, version, flags, status);
  if (result == 0 && *function) *function = wrapper_for(name, *function);
  return result;
}

int look_up_first(const char* name, void** function, int version, uint64_t flags) {
  const int result = real_first_lookup(name, function, version, flags, nullptr);
  if (result == 0 && *function) *function = wrapper_for(name, *function);
  return result;
}

}  // namespace

#define ONE(symbol, ...)                                         \
  EXPORTED int symbol(WORDS) {                                   \
    return wrapper_of_##symbol(a, b, c, d, e, f, g, h, i, j, k); \
  }
#define TWO(symbol, name, version, role, at, words, suffix) ONE(symbol) ONE(symbol##suffix)
#define NEWER(...)
HANGSAFE_CALLS(ONE, TWO, NEWER)

EXPORTED int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  return look_up_first(name, function, version, flags);
}

EXPORTED int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  return look_up(name, function, version, flags, status);
}

// NCCL sends events only once `init` has asked for some, which it does only if there is a recorder.
EXPORTED const NcclProfiler ncclProfiler_v5{
    "hangsafe",
    [](void** context, uint64_t id, int* events, const char* name, int hosts, int size, int rank, void* log) {
      *context = nullptr;
      return recorder().nccl.init ? recorder().nccl.init(context, id, events, name, hosts, size, rank, log) : 0;
    },
    [](void* context, void** handle, const void* event) { return recorder().nccl.start_event(context, handle, event); },
    [](void* handle) { return recorder().nccl.stop_event(handle); },
    [](void* handle, int state, void* details) { return recorder().nccl.record_state(handle, state, details); },
    [](void* context) { return recorder().nccl.finalize(context); },
};

}  // namespace hangsafe::recorder
