#include "agent/frames.h"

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

py::object current_frames() {
  PyObject* function = PySys_GetObject("_current_frames");
  if (!function) return py::dict();
  const bool collecting = PyGC_Disable();
  PyObject* frames = PyObject_CallNoArgs(function);
  if (collecting) PyGC_Enable();
  if (!frames) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(frames);
}

py::object plain_attribute(py::handle owner, const py::str& name) {
  PyObject* declared = _PyType_Lookup(Py_TYPE(owner.ptr()), name.ptr());
  if (declared && Py_TYPE(declared)->tp_descr_get && !Py_IS_TYPE(declared, &PyMemberDescr_Type)) return py::none();
  if (PyObject* value = PyObject_GenericGetAttr(owner.ptr(), name.ptr()))
    return py::reinterpret_steal<py::object>(value);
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
  PyObject** slots = frame->f_frame->localsplus;
#endif
  for (size_t i = 0; i < names.size(); ++i) {
    PyObject* value = slots[i];
    if (value && PyCell_Check(value)) value = PyCell_GET(value);
    if (value) variables[names[i]] = py::handle(value);
  }
  return variables;
}

}  // namespace hangsafe::agent
