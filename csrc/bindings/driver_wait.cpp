// The wait around every GPU launch. It is a plain CPython type, since pybind11's dispatch would cost several times what
// the recording does.
#include "bindings/recording.h"

namespace hangsafe::bindings {
namespace {

struct DriverWait {
  PyObject head;
  PyObject* name;
  journal::Site site;
  uint16_t flags;
  std::optional<journal::Wait> wait;
};

PyTypeObject* driver_wait_type = nullptr;

PyObject* enter_driver_wait(PyObject* object, PyObject*) {
  return guarded([&] {
    static const journal::Kind kind = journal::intern_kind("driver");
    auto& self = *reinterpret_cast<DriverWait*>(object);
    journal::Thread& thread = this_thread();
    const journal::Site site = self.site ? published(self.site) : here();
    Py_ssize_t size = 0;
    const char* name = PyUnicode_AsUTF8AndSize(self.name, &size);
    if (!name) PyErr_Clear();
    if (self.wait) throw std::runtime_error("this wait has already begun");
    self.wait.emplace(thread, journal::WaitSpec{kind, {name, name ? static_cast<size_t>(size) : 0}, site, self.flags},
                      edges_to_busy_streams());
    return Py_NewRef(object);
  });
}

// Only its own thread may unlink a wait, and that thread may be gone. Returns false if it had to be left, woken.
bool end_driver_wait(DriverWait& self) {
  if (self.wait && &self.wait->thread() != journal::Thread::current_if_known()) {
    self.wait->wake();
    return false;
  }
  self.wait.reset();
  return true;
}

PyObject* exit_driver_wait(PyObject* object, PyObject* const*, Py_ssize_t) {
  end_driver_wait(*reinterpret_cast<DriverWait*>(object));
  Py_RETURN_NONE;
}

void free_driver_wait(PyObject* object) {
  auto& self = *reinterpret_cast<DriverWait*>(object);
  Py_DECREF(self.name);
  if (!end_driver_wait(self)) return;
  PyObject_Free(object);
  Py_DECREF(driver_wait_type);
}

PyObject* make_driver_wait(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    if (count < 1 || count > 2 || !PyUnicode_Check(arguments[0])) {
      throw py::type_error("driver_wait takes a name, and then perhaps a site");
    }
    PyObject* site = count == 2 ? arguments[1] : nullptr;
    bool provable = false;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, i), "site") == 0) {
        site = arguments[count + i];
      } else if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, i), "provable") == 0) {
        provable = arguments[count + i] == Py_True;
      } else {
        throw py::type_error("driver_wait's keywords are site and provable");
      }
    }
    const long label = site ? PyLong_AsLong(site) : 0;
    if (label == -1 && PyErr_Occurred()) throw py::error_already_set();
    DriverWait* self = PyObject_New(DriverWait, driver_wait_type);
    if (!self) throw py::error_already_set();
    self->name = Py_NewRef(arguments[0]);
    self->site = static_cast<journal::Site>(label);
    self->flags = provable ? 0 : journal::kUnprovable;
    new (&self->wait) std::optional<journal::Wait>;
    return &self->head;
  });
}

}  // namespace

void bind_driver_wait(py::module_& module) {
  static PyMethodDef methods[] = {
      {"__enter__", enter_driver_wait, METH_NOARGS}, {"__exit__", as_method(exit_driver_wait), METH_FASTCALL}, {}};
  static PyType_Slot slots[] = {
      {Py_tp_methods, methods}, {Py_tp_dealloc, reinterpret_cast<void*>(free_driver_wait)}, {}};
  static PyType_Spec spec{"hangsafe._native.DriverWait", sizeof(DriverWait), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef functions[] = {{"driver_wait", as_method(make_driver_wait), METH_FASTCALL | METH_KEYWORDS}, {}};
  driver_wait_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!driver_wait_type || PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
  module.attr("DriverWait") = py::handle(reinterpret_cast<PyObject*>(driver_wait_type));
}

}  // namespace hangsafe::bindings
