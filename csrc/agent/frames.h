// The user's line and variables. Unlike frame objects and f_locals, this allocates nothing and keeps nothing alive.
#pragma once

#include "bindings/raw_frames.h"

namespace hangsafe::agent {

namespace py = pybind11;

using bindings::Position;

// Code under these folders, in site-packages or frozen is not the user's.
void set_library_folders(std::vector<std::string> folders);

// Where the user's code is on this thread's stack, if it is near. That code is kept alive for good. It runs no Python
// code, and takes a few nanoseconds a frame.
Position user_position(PyThreadState* state);

// sys._current_frames(), which on Python 3.11 can deadlock if it starts the garbage collector.
py::object current_frames();

// An attribute that is simply stored, or None. Unlike getattr, it runs no property and no __getattr__.
py::object plain_attribute(py::handle owner, const py::str& name);

// A frame's bound variables, by name.
py::dict variables_of(py::handle frame);

}  // namespace hangsafe::agent
