#include "agent/state.h"

#include <unordered_set>

#include "agent/frames.h"

namespace hangsafe::agent {
namespace {

constexpr size_t kMostObjects = 20'000;
constexpr size_t kMostItems = 128;  // Of one container.
constexpr size_t kMostBytes = 64 << 10;
constexpr int kDeepest = 8;
constexpr Py_ssize_t kStSize = 6;  // Its place in what `os.stat` returns.

uint64_t digest_of_bytes(const void* bytes, size_t size) {
  return mix(size, std::hash<std::string_view>{}({static_cast<const char*>(bytes), std::min(size, kMostBytes)}));
}

bool is_plain(PyObject* value) {
  return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) ||
         PyBytes_CheckExact(value) || PyBool_Check(value) || value == Py_None;
}

class Walk {
 public:
  Walk(const py::list& names, const py::list& ignored, const py::dict& wanted) : names_(names), wanted_(wanted) {
    for (const py::handle each : ignored) ignored_.insert(each.ptr());
  }

  bool is_whole() const { return whole_ && seen_.size() < kMostObjects; }

  uint64_t digest(py::handle root) {
    digest_ = 0;
    next_ = {py::reinterpret_borrow<py::object>(root)};
    for (int depth = 0; depth < kDeepest && is_whole(); ++depth) {
      for (const py::object& each : std::exchange(next_, {})) visit(each.ptr());
    }
    return digest_;
  }

 private:
  void add(uint64_t value) { digest_ = mix(digest_, value); }
  void follow(PyObject* object) { next_.push_back(py::reinterpret_borrow<py::object>(object)); }

  void visit(PyObject* object) {
    if (is_plain(object)) return add(digest_of_value(object));
    PyTypeObject* type = Py_TYPE(object);
    if (ignored_.contains(object) || ignored_.contains(type) || !is_whole() || !seen_.insert(object).second) return;
    if (const py::int_ id(reinterpret_cast<uintptr_t>(object)); wanted_.contains(id)) wanted_[id] = py::handle(object);
    if (PyExceptionInstance_Check(object) || PyCode_Check(object)) return;
    if (PyFunction_Check(object)) {
      add(digest_of_value(reinterpret_cast<PyFunctionObject*>(object)->func_qualname));
      for (PyObject* part : {PyFunction_GET_CLOSURE(object), PyFunction_GET_DEFAULTS(object)}) {
        if (part) follow(part);
      }
      return;
    }
    add(digest_of_value(object));
    // A state machine's states may be functions or classes. They count by name, since a turn may define them again.
    const char* name = (PyType_Check(object) ? reinterpret_cast<PyTypeObject*>(object) : type)->tp_name;
    add(digest_of_bytes(name, std::strlen(name)));
    if (PyType_Check(object) || PyModule_Check(object)) return follow_attributes(object);
    if (type->tp_dictoffset || (type->tp_flags & Py_TPFLAGS_HEAPTYPE)) follow_attributes(object);
    if (!follow_items(object)) add_memory(object);
  }

  void follow_attributes(PyObject* object) {
    for (const py::handle name : names_) {
      if (py::object value = plain_attribute(object, name); !value.is_none()) next_.push_back(std::move(value));
    }
  }

  // Of a long sequence, both ends.
  bool follow_items(PyObject* object) {
    if (PyList_Check(object) || PyTuple_Check(object)) {
      const size_t size = PySequence_Fast_GET_SIZE(object), count = std::min(size, kMostItems);
      for (size_t i = 0; i < count; ++i) follow(PySequence_Fast_GET_ITEM(object, i < count / 2 ? i : size - count + i));
    } else if (PyDict_Check(object)) {
      if (PyDict_GetItemString(object, "__builtins__")) return true;  // A module's globals count only by name.
      PyObject *key, *value;
      for (Py_ssize_t at = 0, count = 0; count < Py_ssize_t{kMostItems} && PyDict_Next(object, &at, &key, &value);) {
        follow(key), follow(value), ++count;
      }
    }
    return PyList_Check(object) || PyTuple_Check(object) || PyDict_Check(object) || PyAnySet_Check(object);
  }

  // An iterator's place, a file's position and a random generator's state are words in the object itself.
  void add_memory(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    std::vector<PyObject*> referents;
    auto collect = [](PyObject* referent, void* found) {
      auto& list = *static_cast<std::vector<PyObject*>*>(found);
      list.push_back(referent);
      return int{list.size() >= kMostItems};
    };
    if (PyObject_IS_GC(object)) type->tp_traverse(object, collect, &referents);
    const Py_ssize_t end = PyGen_Check(object) || PyCoro_CheckExact(object) ? 0 : type->tp_basicsize;
    for (Py_ssize_t offset = sizeof(PyObject); offset + 8 <= end; offset += 8) {
      PyObject* word;
      std::memcpy(&word, reinterpret_cast<char*>(object) + offset, sizeof word);
      const bool is_link = offset == type->tp_dictoffset || offset == type->tp_weaklistoffset;
      if (!is_link && !std::ranges::count(referents, word)) add(reinterpret_cast<uintptr_t>(word));
    }
    // What an instance of a Python class refers to are its attributes, which count only by name.
    const bool is_native = !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) || (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE);
    for (PyObject* each : is_native ? referents : std::vector<PyObject*>{}) follow(each);
    for (PyTypeObject* base = type; base; base = base->tp_base) {
      whole_ &= !std::string_view(base->tp_name).ends_with("ctypes.CFuncPtr");  // Its state is its library's.
      if (!base->tp_base || !base->tp_base->tp_base) break;
    }
    add_buffer(object);
  }

  void add_buffer(PyObject* object) {
    static const py::handle python_hook = PyUnicode_InternFromString("__buffer__");
    PyObject* hook = _PyType_Lookup(Py_TYPE(object), python_hook.ptr());
    if (!PyObject_CheckBuffer(object) || (hook && PyFunction_Check(hook))) return;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_ANY_CONTIGUOUS) != 0) return PyErr_Clear();
    add(digest_of_bytes(view.buf, view.len));
    PyBuffer_Release(&view);
  }

  const py::list& names_;
  const py::dict& wanted_;
  std::unordered_set<const void*> ignored_, seen_;
  std::vector<py::object> next_;
  uint64_t digest_ = 0;
  bool whole_ = true;
};

}  // namespace

uint64_t digest_of_value(PyObject* value) {
  if (!value || value == Py_None) return 0;
  if (PyFloat_CheckExact(value)) return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value));  // NaNs hash by address.
  if (PyBytes_CheckExact(value)) return digest_of_bytes(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
  if (is_plain(value)) return PyObject_Hash(value);
  if (PyTuple_Check(value) && Py_SIZE(value) > kStSize && std::string_view(Py_TYPE(value)->tp_name) == "os.stat_result")
    return digest_of_value(PyTuple_GET_ITEM(value, kStSize));
  if (PyList_Check(value) || PyTuple_Check(value)) return Py_SIZE(value);
  return PyDict_Check(value) ? PyDict_GET_SIZE(value) : PyAnySet_Check(value) ? PySet_GET_SIZE(value) : 0;
}

py::object digest_state(const py::list& roots, const py::list& names, const py::list& ignored, const py::dict& wanted) {
  const WithoutCollector paused;
  Walk walk(names, ignored, wanted);
  py::list digests;
  for (const py::handle root : roots) digests.append(walk.digest(root));
  return walk.is_whole() ? py::object(digests) : py::none();
}

}  // namespace hangsafe::agent
