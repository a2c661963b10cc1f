// The user's line and variables. Unlike frame objects and f_locals, this allocates nothing and keeps nothing alive.
#pragma once

#include "bindings/raw_frames.h"

namespace hangsafe::agent {

namespace py = pybind11;

using bindings::Position;
using graph::mix;

// Code under these folders, in site-packages or frozen is not the user's.
void set_library_folders(std::vector<std::string> folders);

// Where the user's code is on this thread's stack, if it is near. That code is kept alive for good. It runs no Python
// code, and takes a few nanoseconds a frame.
Position user_position(PyThreadState* state);

// The frame of the `with` statement that is taking a lock just now, itself or through the standard library's __enter__.
bindings::Frame* entering_frame(PyThreadState* state);
bool is_generator(bindings::Frame* frame);

// Equal whenever this thread is at the same instructions.
uint64_t digest_of_stack();

bindings::Frame* raw_frame(PyFrameObject* frame);
PyObject* first_variable(bindings::Frame* frame);  // Such as `self`. It may be null.

class WithoutCollector {
 public:
  WithoutCollector() = default;
  WithoutCollector(const WithoutCollector&) = delete;
  ~WithoutCollector() {
    if (was_on_) PyGC_Enable();
  }

 private:
  bool was_on_ = PyGC_Disable();
};

// sys._current_frames(), which on Python 3.11 can deadlock if it starts the garbage collector.
py::object current_frames();

// An attribute that is simply stored, or None. Unlike getattr, it runs no property and no __getattr__.
py::object plain_attribute(py::handle owner, py::handle name);

// A frame's bound variables, by name.
py::dict variables_of(py::handle frame);

}  // namespace hangsafe::agent
