#include "agent/asgi.h"

#include "agent/blocking.h"

namespace hangsafe::agent {
namespace {

// Stands for the application's coroutine, and passes everything on to it.
struct Request {
  PyObject head;
  PyObject *coroutine, *span, *send, *on_waiting;  // Each is null once it is no longer needed.
};

PyTypeObject* request_type = nullptr;

Request& as_request(PyObject* object) {
  return *reinterpret_cast<Request*>(object);
}

void finish(Request& request) {
  if (!request.span) return;
  std::optional<py::error_scope> keep_pending_error;
  if (PyErr_Occurred()) keep_pending_error.emplace();
  end_request(py::reinterpret_steal<py::object>(std::exchange(request.span, nullptr)));
}

PySendResult step_request(PyObject* self, PyObject* value, PyObject** result) {
  Request& request = as_request(self);
  const PySendResult outcome = PyIter_Send(request.coroutine, value, result);
  if (outcome != PYGEN_NEXT) {
    finish(request);
  } else if (const auto on_waiting = py::reinterpret_steal<py::object>(std::exchange(request.on_waiting, nullptr))) {
    if (!call_unseen(on_waiting.ptr(), request.span, request.send)) {  // A signal handler has raised.
      Py_CLEAR(*result);
      finish(request);
      return PYGEN_ERROR;
    }
  }
  return outcome;
}

PyObject* send_to_request(PyObject* self, PyObject* value) {
  PyObject* result = nullptr;
  if (step_request(self, value, &result) != PYGEN_RETURN) return result;
  if (const auto stop = py::reinterpret_steal<py::object>(PyObject_CallOneArg(PyExc_StopIteration, result)))
    PyErr_SetObject(PyExc_StopIteration, stop.ptr());
  Py_DECREF(result);
  return nullptr;
}

PyObject* next_of_request(PyObject* self) {
  return send_to_request(self, Py_None);
}

PyObject* throw_into_request(PyObject* self, PyObject* args) {
  const auto method = py::reinterpret_steal<py::object>(PyObject_GetAttrString(as_request(self).coroutine, "throw"));
  PyObject* result = method ? PyObject_Call(method.ptr(), args, nullptr) : nullptr;
  if (!result) finish(as_request(self));
  return result;
}

PyObject* close_request(PyObject* self, PyObject*) {
  PyObject* result = PyObject_CallMethod(as_request(self).coroutine, "close", nullptr);
  finish(as_request(self));
  return result;
}

// The coroutine comes first, where task_edges.py looks for it.
int traverse_request(PyObject* self, visitproc visit, void* arg) {
  for (PyObject* each : {as_request(self).coroutine, as_request(self).send, as_request(self).on_waiting})
    Py_VISIT(each);
  return 0;
}

void free_request(PyObject* self) {
  PyObject_GC_UnTrack(self);
  Request& request = as_request(self);
  finish(request);
  for (PyObject* each : {request.coroutine, request.send, request.on_waiting}) Py_XDECREF(each);
  PyObject_GC_Del(self);
  Py_DECREF(request_type);
}

PyObject* call_app(PyObject* app_and_callback, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  static PyObject *method_key = PyUnicode_InternFromString("method"), *path_key = PyUnicode_InternFromString("path");
  auto coroutine = py::reinterpret_steal<py::object>(
      PyObject_Vectorcall(PyTuple_GET_ITEM(app_and_callback, 0), args, count, keywords));
  if (!coroutine || !PyCoro_CheckExact(coroutine.ptr()) || count != 3 || !PyDict_CheckExact(args[0]))
    return coroutine.release().ptr();
  PyObject *method = PyDict_GetItemWithError(args[0], method_key), *path = PyDict_GetItemWithError(args[0], path_key);
  if (!method || !path) return coroutine.release().ptr();  // Of ASGI's scopes, only HTTP's has a method.
  return bindings::guarded([&] {
    py::object span = enter_request(method, path);
    Request* request = PyObject_GC_New(Request, request_type);
    if (!request) throw py::error_already_set();
    *request = {request->head, coroutine.release().ptr(), span.release().ptr(), Py_NewRef(args[2]),
                Py_NewRef(PyTuple_GET_ITEM(app_and_callback, 1))};
    PyObject_GC_Track(request);
    return &request->head;
  });
}

}  // namespace

py::object asgi_in_spans(py::object app, py::object on_waiting) {
  static PyMethodDef methods[] = {{"send", send_to_request, METH_O},
                                  {"throw", throw_into_request, METH_VARARGS},
                                  {"close", close_request, METH_NOARGS},
                                  {}};
  static PyType_Slot slots[] = {{Py_am_await, reinterpret_cast<void*>(PyObject_SelfIter)},
                                {Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                {Py_am_send, reinterpret_cast<void*>(step_request)},
                                {Py_tp_iternext, reinterpret_cast<void*>(next_of_request)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_request)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(free_request)},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec{"hangsafe._native.agent.coroutine_wrapper", sizeof(Request), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyMethodDef call{"app", bindings::as_method(call_app), METH_FASTCALL | METH_KEYWORDS};
  if (!request_type) request_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  PyObject* function = request_type ? PyCFunction_New(&call, py::make_tuple(app, on_waiting).ptr()) : nullptr;
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace hangsafe::agent
