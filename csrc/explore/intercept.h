// Puts code of our own in front of a built-in function or method, for every reference to it that exists or is made.
#pragma once

#include <functional>

#include "bindings/python.h"

namespace hangsafe::explore {

namespace py = pybind11;

struct Call {
  PyObject* real;  // Bound to `self`.
  PyObject* self;
  PyObject* args;
  PyObject* keywords;  // Or null.

  PyObject* as_given() const { return PyObject_Call(real, args, keywords); }
};

// Returns a new reference, or null with an exception set.
using Hook = std::function<PyObject*(const Call&)>;

// Changes the entry in its method table. "Real" is what was there before, which may be the agent's.
void intercept(py::handle builtin, Hook hook);

}  // namespace hangsafe::explore
