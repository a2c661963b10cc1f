// Reads the interpreter's own frames. Unlike frame objects and f_locals, that allocates nothing and keeps nothing
// alive.
#pragma once

#include "bindings/python.h"

namespace hangsafe::agent {

namespace py = pybind11;

struct Position {
  PyCodeObject* code = nullptr;  // Kept alive for good. Null if the user's code is not near.
  int offset = 0;

  int line() const { return PyCode_Addr2Line(code, offset); }
};

// Code under these folders, in site-packages or frozen is not the user's.
void set_library_folders(std::vector<std::string> folders);

// Where the user's code is on this thread's stack. It runs no Python code, and takes a few nanoseconds a frame.
Position user_position(PyThreadState* state);

// sys._current_frames(), which on Python 3.11 can deadlock if it starts the garbage collector.
py::object current_frames();

// An attribute that is simply stored, or None. Unlike getattr, it runs no property and no __getattr__.
py::object plain_attribute(py::handle owner, const py::str& name);

// A frame's bound variables, by name.
py::dict variables_of(py::handle frame);

}  // namespace hangsafe::agent
