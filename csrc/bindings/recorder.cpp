// The CUDA recorder's host in a Python process. Libraries call CUDA without the GIL, so the user's line is found
// without it: a thread's own frames, and the code that they hold, stay as they are until it returns to Python.
#include <map>
#include <mutex>
#include <unordered_map>

#include "bindings/raw_frames.h"
#include "bindings/recording.h"
#include "recorder/brief_mutex.h"
#include "recorder/host.h"

namespace hangsafe::bindings {
namespace {

constexpr size_t kMostPlacesOfCalls = 1 << 16;

// Takes no reference and makes no object.
std::string text_without_gil(PyObject* text) {
  if (!PyUnicode_Check(text) || !PyUnicode_IS_COMPACT(text)) return "?";
  std::string bytes;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) append_utf8(bytes, PyUnicode_READ_CHAR(text, i));
  return bytes;
}

class CallPlaces {
 public:
  const recorder::Place* current() {
    const std::lock_guard lock(mutex_);
    PyThreadState* state = closed_ ? nullptr : PyGILState_GetThisThreadState();
    if (codes_.size() >= kMostPlacesOfCalls) [[unlikely]] {
      recent_ = {};
      codes_.clear();
    }
    Position best;
    Known* best_code = nullptr;
    for (Frame* frame = state ? innermost(state) : nullptr; frame; frame = caller(frame)) {
      const Position position = position_of(frame);
      if (!position.code) continue;
      Known& code = known(position.code);
      if (!best_code || code.owner > best_code->owner) {
        best = position;
        best_code = &code;
      }
      if (code.owner == Owner::user || code.starts_child) break;
    }
    return best_code ? place_at(*best_code, best) : nullptr;
  }

  // The interpreter is about to free the states of threads that may still be inside CUDA.
  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }

 private:
  // No reference can be taken, so a code object is known again by more than its address.
  using Identity = std::tuple<const void*, const void*, const void*, int>;

  struct Known {
    Identity identity;
    Owner owner;
    bool starts_child;
    std::vector<const recorder::Place*> places;  // By instruction.
  };

  static Identity identity_of(PyCodeObject* code) {
    return {code->co_filename, code->co_name, code->co_linetable, code->co_firstlineno};
  }

  Known& known(PyCodeObject* code) {
    auto& recent = recent_[(reinterpret_cast<uintptr_t>(code) >> 4) % recent_.size()];
    if (recent.first != code || recent.second->identity != identity_of(code)) recent = {code, &look_up(code)};
    return *recent.second;
  }

  [[gnu::cold, gnu::noinline]] Known& look_up(PyCodeObject* code) {
    Known& known = codes_[code];
    if (known.identity != identity_of(code)) {
      const std::string file = text_without_gil(code->co_filename);
      known = {identity_of(code), owner_of(file), starts_child(file, text_without_gil(code->co_name))};
    }
    return known;
  }

  const recorder::Place* place_at(Known& code, const Position& position) {
    const size_t instruction = std::max(position.offset, 0) / 2;
    if (instruction >= code.places.size() || !code.places[instruction]) add_place(code, position, instruction);
    return code.places[instruction];
  }

  [[gnu::cold, gnu::noinline]] void add_place(Known& code, const Position& position, size_t instruction) {
    if (instruction >= code.places.size()) code.places.resize(instruction + 1);
    if (places_.size() >= kMostPlacesOfCalls) return;
    const recorder::Place found{text_without_gil(position.code->co_filename), text_without_gil(position.code->co_name),
                                static_cast<uint32_t>(std::max(position.line(), 0))};
    code.places[instruction] = &places_.try_emplace({found.file, found.line}, found).first->second;
  }

  recorder::BriefMutex mutex_;
  bool closed_ = false;
  std::unordered_map<PyCodeObject*, Known> codes_;
  std::array<std::pair<PyCodeObject*, Known*>, 512> recent_{};  // In front of `codes_`.
  std::map<std::pair<std::string, uint32_t>, recorder::Place> places_;
};

CallPlaces* call_places = nullptr;

// A host function that needs the GIL is seen only by the watchdog thread, and CUDA has threads of its own anyway.
int start_watchdog(void*) {
  try {
    need_watchdog();
  } catch (const std::exception&) {  // It would be raised in the job's own code.
  }
  return 0;
}

}  // namespace

void bind_recorder(py::module_& module) {
  using namespace pybind11::literals;
  call_places = new CallPlaces;
  ::pthread_atfork(nullptr, nullptr, [] { call_places = new CallPlaces; });
  py::module_::import("atexit").attr("register")(py::cpp_function([] { call_places->close(); }));
  module.def("leave_stream", recorder::leave_stream, "handle"_a);
  module.def(
      "claim_nccl_calls",
      [](py::handle node) { recorder::claim_nccl_calls(node.is_none() ? 0 : edge_to(node).target); }, "node"_a);
  module.def("records_nccl", recorder::records_nccl);
}

}  // namespace hangsafe::bindings

namespace hangsafe::recorder::host {

journal::Journal* journal() {
  return journal::Journal::current();
}

void on_start() {
  if (Py_IsInitialized()) Py_AddPendingCall(bindings::start_watchdog, nullptr);
}

[[gnu::hot, gnu::flatten]] const Place* place() {
  return bindings::call_places ? bindings::call_places->current() : nullptr;
}

}  // namespace hangsafe::recorder::host
