// Reads CPython's GIL and frames from the watchdog thread. Other threads may be changing or freeing what it reads, so
// every pointer is followed through the kernel, and every object's type is checked.
#include "watchdog/interpreter.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>

#include <cmath>
#include <unordered_map>

#include "bindings/raw_frames.h"

namespace hangsafe::bindings {
#ifndef HANGSAFE_UNKNOWN_PYTHON
namespace {

constexpr size_t kMostThreads = 1024;
constexpr size_t kMostFrames = 200;
constexpr size_t kLongestText = 1024;
constexpr size_t kLongestRead = 60 << 10;  // It must fit in a pipe.

// The start of CPython's `_gil_runtime_state`, which is the same from 3.10 to 3.15.
struct Gil {
  unsigned long interval;
  PyThreadState* last_holder;
  int locked;
  unsigned long switch_number;
  pthread_cond_t turn;
};

// Its place differs even between patch releases, so look for what it must hold while this thread has it.
const Gil* find_gil() {
  Dl_info library;
  ElfW(Sym)* symbol = nullptr;
  void* runtime = ::dlsym(RTLD_DEFAULT, "_PyRuntime");
  if (!runtime || !::dladdr1(runtime, &library, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT) || !symbol) {
    return nullptr;
  }
  PyObject* get_interval = PySys_GetObject("getswitchinterval");
  if (!get_interval || !PyCFunction_Check(get_interval)) return nullptr;
  const unsigned long interval = std::lround(py::handle(get_interval)().cast<double>() * 1e6);
  const PyThreadState* self = PyThreadState_Get();
  for (size_t offset = 0; offset + sizeof(Gil) <= symbol->st_size; offset += alignof(Gil)) {
    const auto* gil = reinterpret_cast<const Gil*>(static_cast<const char*>(runtime) + offset);
    if (gil->interval == interval && gil->last_holder == self && gil->locked == 1) return gil;
  }
  return nullptr;
}

// Copies this process's memory through a pipe, where a bad address is an error and not a crash. Unlike
// process_vm_readv and /proc/self/mem, that is allowed wherever ptrace is not.
class Memory {
 public:
  Memory() {
    int ends[2];
    if (::pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return;
    out_ = journal::File(ends[0]);
    in_ = journal::File(ends[1]);
  }

  bool read(const void* address, void* copy, size_t size) const {
    if (!address || size > kLongestRead) return false;
    const ssize_t written = ::write(in_.fd(), address, size);
    return size == 0 || (written > 0 && ::read(out_.fd(), copy, written) == static_cast<ssize_t>(size));
  }

  // Zero if it cannot be read.
  template <typename Value>
  Value get(const Value* address) const {
    Value value{};
    return read(address, &value, sizeof value) ? value : Value{};
  }

 private:
  journal::File out_, in_;
};

template <typename Value = char>
const Value* at(const void* base, size_t offset) {
  return reinterpret_cast<const Value*>(reinterpret_cast<uintptr_t>(base) + offset);
}

// The C library keeps a thread's OS id in its descriptor. The calling thread's own shows where.
int os_id_of(const Memory& memory, const PyThreadState* state) {
  thread_local size_t offset = 0;
  const auto* own = reinterpret_cast<const void*>(::pthread_self());
  while (offset < 2048 && memory.get(at<int>(own, offset)) != ::gettid()) offset += sizeof(int);
  const auto* descriptor = reinterpret_cast<const void*>(memory.get(&state->thread_id));
  return offset < 2048 && descriptor ? memory.get(at<int>(descriptor, offset)) : 0;
}

std::string read_str(const Memory& memory, const PyObject* object) {
  const auto head = memory.get(reinterpret_cast<const PyASCIIObject*>(object));
  const size_t width = head.state.kind;
  if (head.ob_base.ob_type != &PyUnicode_Type || !head.state.compact || width == 0 || width > 4) return "?";
  std::string units(std::min<size_t>(head.length, kLongestText) * width, 0), text;
  const size_t start = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  if (!memory.read(at(object, start), units.data(), units.size())) return "?";
  for (size_t i = 0; i < units.size(); i += width) {
    uint32_t point = 0;
    std::memcpy(&point, &units[i], width);
    append_utf8(text, point);
  }
  return text;
}

// A private copy of a code object, with enough of it for CPython to turn an offset into a line.
class CodeCopy {
 public:
  CodeCopy(const Memory& memory, const PyCodeObject* address) : code_(memory.get(address)) {
    if (!is_code()) return;
    function = read_str(memory, code_.co_name);
    file = read_str(memory, code_.co_filename);
    const auto head = memory.get(reinterpret_cast<const PyVarObject*>(code_.co_linetable));
    if (head.ob_base.ob_type != &PyBytes_Type || static_cast<size_t>(head.ob_size) > kLongestRead) return;
    const size_t size = offsetof(PyBytesObject, ob_sval) + head.ob_size;
    table_.assign(size + 16, 1);  // The padding ends any entry that a torn table leaves open.
    if (!memory.read(code_.co_linetable, table_.data(), size) || std::memcmp(table_.data(), &head, sizeof head) != 0) {
      table_.clear();
    }
  }

  bool is_code() const { return reinterpret_cast<const PyObject*>(&code_)->ob_type == &PyCode_Type; }

  int line_at(ptrdiff_t offset) {
    if (table_.empty() || offset > INT32_MAX / 2) return 0;
    code_.co_linetable = reinterpret_cast<PyObject*>(table_.data());
#if PY_VERSION_HEX >= 0x030c0000
    code_._co_monitoring = nullptr;
#elif PY_VERSION_HEX >= 0x030b0000
    code_._co_linearray = nullptr;
#endif
    return std::max(PyCode_Addr2Line(&code_, static_cast<int>(std::max<ptrdiff_t>(offset, -1))), 0);
  }

  std::string function, file;

 private:
  PyCodeObject code_;
  std::vector<char> table_;
};

struct FrameCopy {
  const PyCodeObject* code = nullptr;  // Null in a frame that is only the interpreter's own bookkeeping.
  ptrdiff_t offset = 0;
  const void* caller = nullptr;
};

#if PY_VERSION_HEX < 0x030b0000
const void* top_frame(const Memory& memory, const PyThreadState* state) {
  return memory.get(&state->frame);
}

FrameCopy read_frame(const Memory& memory, const void* address) {
  const auto frame = memory.get(static_cast<const PyFrameObject*>(address));
  return {frame.f_code, frame.f_lasti * ptrdiff_t{2}, frame.f_back};
}
#else
const void* top_frame(const Memory& memory, const PyThreadState* state) {
#if PY_VERSION_HEX < 0x030d0000
  const auto* c_frame = memory.get(&state->cframe);
  return c_frame ? memory.get(&c_frame->current_frame) : nullptr;
#else
  return memory.get(&state->current_frame);
#endif
}

#if PY_VERSION_HEX < 0x030e0000
// The positions are those of `_PyInterpreterFrame`, whose header is not for C++.
FrameCopy read_frame(const Memory& memory, const void* address) {
  constexpr bool kIs311 = PY_VERSION_HEX < 0x030c0000;
  constexpr size_t kCode = kIs311 ? 4 : 0, kCaller = kIs311 ? 6 : 1, kInstruction = 7, kOwnerByte = 70;
  constexpr char kOwnedByCStack = 3;
  const auto words = memory.get(static_cast<const std::array<const char*, 9>*>(address));
  if (!kIs311 && *at(&words, kOwnerByte) == kOwnedByCStack) return {.caller = words[kCaller]};
  const char* first_instruction = at(words[kCode], offsetof(PyCodeObject, co_code_adaptive));
  return {at<PyCodeObject>(words[kCode], 0), words[kInstruction] - first_instruction, words[kCaller]};
}
#else
FrameCopy read_frame(const Memory& memory, const void* address) {
  const auto frame = memory.get(static_cast<const Frame*>(address));
  if (frame.owner >= FRAME_OWNED_BY_INTERPRETER) return {.caller = frame.previous};
  const PyObject* code = object_in(frame.f_executable);
  const char* first_instruction = at(code, offsetof(PyCodeObject, co_code_adaptive));
  return {at<PyCodeObject>(code, 0), at(frame.instr_ptr, 0) - first_instruction, frame.previous};
}
#endif
#endif

class CPython final : public watchdog::Interpreter {
 public:
  CPython() : gil_(find_gil()) {}

  watchdog::GilState gil() const override {
    if (!gil_) return {};
    // Each waiter times out and waits again every few milliseconds, which the condition variable counts.
    uint64_t words[sizeof gil_->turn / 8], knocks = 0;
    journal::load_words(words, &gil_->turn, sizeof words);
    for (uint64_t word : words) knocks = knocks * 31 + word;
    return {journal::load(gil_->locked) == 1, journal::load(gil_->switch_number), knocks};
  }

  int gil_holder() const override {
    const PyThreadState* state = holder();
    return state ? os_id_of(Memory(), state) : 0;
  }

  bool is_in_gil(uint64_t address) const override {
    return gil_ && address - reinterpret_cast<uintptr_t>(&gil_->turn) < sizeof gil_->turn;
  }

  std::string stacks() const override {
    const Memory memory;
    std::unordered_map<const PyCodeObject*, CodeCopy> codes;
    std::string text;
    auto add = [&](int line, const std::string& function, const std::string& file) {
      text += std::to_string(line) + '\0' + function + '\0' + file + '\0';
    };
    PyInterpreterState* interpreter = PyInterpreterState_Main();
    const PyThreadState* state = interpreter ? PyInterpreterState_ThreadHead(interpreter) : nullptr;
    for (size_t threads = 0; state && threads < kMostThreads; ++threads, state = memory.get(&state->next)) {
      if (text.size() > journal::kMostStackBytes / 2 || memory.get(&state->interp) != interpreter) break;
      add(-1, std::to_string(os_id_of(memory, state)), state == holder() ? "gil" : "");
      const void* address = top_frame(memory, state);
      for (size_t frames = 0; address && frames < kMostFrames; ++frames) {
        const FrameCopy frame = read_frame(memory, address);
        address = frame.caller;
        if (!frame.code) continue;
        CodeCopy& code = codes.try_emplace(frame.code, memory, frame.code).first->second;
        if (code.is_code()) add(code.line_at(frame.offset), code.function, code.file);
      }
    }
    return text.substr(0, journal::kMostStackBytes);
  }

 private:
  const PyThreadState* holder() const {
    return gil_ && journal::load(gil_->locked) == 1 ? journal::load(gil_->last_holder) : nullptr;
  }

  const Gil* gil_;
};

}  // namespace
#endif

void append_utf8(std::string& text, uint32_t point) {
  if (point < 0x80) {
    text += point ? static_cast<char>(point) : '?';
    return;
  }
  const int more = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xff80 >> more | point >> 6 * more);
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
}

const watchdog::Interpreter* this_interpreter() {
#ifdef HANGSAFE_UNKNOWN_PYTHON
  return nullptr;
#else
  static const auto* interpreter = new CPython;
  return interpreter;
#endif
}

}  // namespace hangsafe::bindings
