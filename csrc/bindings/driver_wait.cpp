// The wait around a call into CUDA or its libraries. It is a plain CPython type, since pybind11's dispatch would cost
// several times what the recording does.
#include "bindings/recording.h"

namespace hangsafe::bindings {
namespace {

struct DriverWait {
  PyObject head;
  PyObject* name;
  std::optional<journal::Wait> wait;
};

PyTypeObject* driver_wait_type = nullptr;

PyObject* enter_driver_wait(PyObject* object, PyObject*) {
  return guarded([&] {
    static const journal::Kind kind = journal::intern_kind("driver");
    auto& self = *reinterpret_cast<DriverWait*>(object);
    journal::Thread& thread = this_thread();
    const journal::Site site = here();
    Py_ssize_t size = 0;
    const char* name = PyUnicode_AsUTF8AndSize(self.name, &size);
    if (!name) PyErr_Clear();
    if (self.wait) throw std::runtime_error("this wait has already begun");
    self.wait.emplace(thread,
                      journal::WaitSpec{kind, {name, name ? static_cast<size_t>(size) : 0}, site, journal::kUnprovable},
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

PyObject* make_driver_wait(PyObject*, PyObject* name) {
  return guarded([&] {
    if (!PyUnicode_Check(name)) throw py::type_error("a driver wait's name must be a str");
    DriverWait* self = PyObject_New(DriverWait, driver_wait_type);
    if (!self) throw py::error_already_set();
    self->name = Py_NewRef(name);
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
  static PyMethodDef functions[] = {{"driver_wait", make_driver_wait, METH_O}, {}};
  driver_wait_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (!driver_wait_type || PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
  module.attr("DriverWait") = py::handle(reinterpret_cast<PyObject*>(driver_wait_type));
}

}  // namespace hangsafe::bindings
