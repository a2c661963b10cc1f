#include "agent/frames.h"

#include <opcode.h>

#include <unordered_map>

namespace hangsafe::agent {
namespace {

using bindings::caller, bindings::Frame, bindings::innermost, bindings::position_of;

constexpr int kDeepestSearch = 16;
constexpr size_t kMostKnownCodes = 1 << 15;

// Never freed: locks are still used after static destructors have run.
auto& library_folders = *new std::vector<std::string>;
auto& known_codes = *new std::unordered_map<PyCodeObject*, bool>;

bool is_users_file(PyObject* name) {
  const std::string file = bindings::to_utf8(py::reinterpret_borrow<py::str>(name));
  if (file.starts_with("<frozen ") || file.find("/site-packages/") != file.npos ||
      file.find("/dist-packages/") != file.npos) {
    return false;
  }
  return std::ranges::none_of(library_folders, [&](const std::string& folder) { return file.starts_with(folder); });
}

bool is_users(PyCodeObject* code) {
  static std::pair<PyCodeObject*, bool> recent[256];
  auto& slot = recent[(reinterpret_cast<uintptr_t>(code) >> 4) % std::size(recent)];
  if (slot.first == code) return slot.second;
  auto known = known_codes.find(code);
  if (known == known_codes.end()) {
    if (known_codes.size() >= kMostKnownCodes) return false;
    Py_INCREF(code);  // So that its address is not reused.
    known = known_codes.emplace(code, is_users_file(code->co_filename)).first;
  }
  slot = *known;
  return slot.second;
}

bool is_at_with(const Position& position) {
  if (!position.code || position.offset < 0) return false;
#if PY_VERSION_HEX < 0x030b0000
  return static_cast<uint8_t>(PyBytes_AS_STRING(position.code->co_code)[position.offset]) == SETUP_WITH;
#elif PY_VERSION_HEX < 0x030e0000
  return static_cast<uint8_t>(position.code->co_code_adaptive[position.offset]) == BEFORE_WITH;
#else
  // It is at an ordinary call, which follows these.
  constexpr uint8_t kBeforeCall[] = {SWAP, 3, LOAD_SPECIAL, 0};
  const char* call = position.code->co_code_adaptive + position.offset;
  return position.offset >= 4 && std::memcmp(call - 4, kBeforeCall, 4) == 0;
#endif
}

}  // namespace

void set_library_folders(std::vector<std::string> folders) {
  library_folders = std::move(folders);
}

Position user_position(PyThreadState* state) {
  Frame* frame = innermost(state);
  for (int depth = 0; frame && depth < kDeepestSearch; ++depth, frame = caller(frame)) {
    const Position position = position_of(frame);
    if (position.code && is_users(position.code)) return position;
  }
  return {};
}

Frame* entering_frame(PyThreadState* state) {
  Frame* frame = innermost(state);
  for (int depth = 0; frame && depth < 5; ++depth, frame = caller(frame)) {
    const Position position = position_of(frame);
    if (is_at_with(position)) return frame;
    if (!position.code) continue;
    if (is_users(position.code) || PyUnicode_CompareWithASCIIString(position.code->co_name, "__enter__") != 0) break;
  }
  return nullptr;
}

bool is_generator(Frame* frame) {
  const PyCodeObject* code = position_of(frame).code;
  return code && (code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR));
}

uint64_t digest_of_stack() {
  uint64_t digest = 0;
  Frame* frame = innermost(PyThreadState_Get());
  for (int depth = 0; frame && depth < kDeepestSearch; ++depth, frame = caller(frame)) {
    // The offset of one call differs as CPython specialises it, and its line does not.
    const Position position = position_of(frame);
    if (position.code) digest = mix(mix(digest, reinterpret_cast<uintptr_t>(position.code)), position.line());
  }
  return digest;
}

#if PY_VERSION_HEX < 0x030b0000
Frame* raw_frame(PyFrameObject* frame) {
  return frame;
}

PyObject* first_variable(Frame* frame) {
  return frame->f_code->co_argcount ? frame->f_localsplus[0] : nullptr;
}
#else
Frame* raw_frame(PyFrameObject* frame) {
  return frame->f_frame;
}

PyObject* first_variable(Frame* frame) {
  const PyCodeObject* code = position_of(frame).code;
  return code && code->co_argcount ? bindings::object_in(frame->localsplus[0]) : nullptr;
}
#endif

py::object current_frames() {
  PyObject* function = PySys_GetObject("_current_frames");
  const WithoutCollector paused;
  return function ? py::handle(function)() : py::object(py::dict());
}

py::object plain_attribute(py::handle owner, py::handle name) {
  const bool is_class = PyType_Check(owner.ptr());
  auto* type = is_class ? reinterpret_cast<PyTypeObject*>(owner.ptr()) : Py_TYPE(owner.ptr());
  PyObject* declared = _PyType_Lookup(type, name.ptr());
  if (is_class) return declared ? py::reinterpret_borrow<py::object>(declared) : py::none();
  if (declared && Py_TYPE(declared)->tp_descr_get && !Py_IS_TYPE(declared, &PyMemberDescr_Type)) return py::none();
  if (PyObject* value = _PyObject_GenericGetAttrWithDict(owner.ptr(), name.ptr(), nullptr, 1)) {
    return py::reinterpret_steal<py::object>(value);
  }
  PyErr_Clear();
  return py::none();
}

py::dict variables_of(py::handle object) {
  if (!PyFrame_Check(object.ptr())) throw py::type_error("expected a frame");
  auto* frame = reinterpret_cast<PyFrameObject*>(object.ptr());
  // Whatever can start the garbage collector, and so let the frame's thread run, comes before the slots are found.
  py::dict variables;
#if PY_VERSION_HEX < 0x030b0000
  const py::object code = object.attr("f_code");
  const py::tuple names = code.attr("co_varnames") + code.attr("co_cellvars") + code.attr("co_freevars");
  PyObject** slots = frame->f_localsplus;
#else
  PyCodeObject* code = position_of(frame->f_frame).code;
  if (!code) return variables;
  const auto names = py::reinterpret_borrow<py::tuple>(code->co_localsplusnames);
  const auto* slots = frame->f_frame->localsplus;
#endif
  for (size_t i = 0; i < names.size(); ++i) {
    PyObject* value = bindings::object_in(slots[i]);
    if (value && PyCell_Check(value)) value = PyCell_GET(value);
    if (value) variables[names[i]] = py::handle(value);
  }
  return variables;
}

}  // namespace hangsafe::agent
