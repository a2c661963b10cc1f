// Takes over the blocking methods of CPython's own types, by changing their entries in the types' method tables.
//
// The types and their objects stay what they were, so isinstance, repr, pickling and tracebacks do not change, and
// locks that already exist are covered. Each function throws, having changed nothing, if a method is not as expected.
#pragma once

#include "bindings/python.h"

namespace hangsafe::agent {

void take_over_locks(pybind11::handle lock_type, pybind11::handle rlock_type);
void take_over_simple_queue(pybind11::handle type);
void take_over_semaphores(pybind11::handle type);
void take_over_sleep(pybind11::handle time);

// For a function that waits on descriptors, and returns something true if any was ready.
void take_over_pause(pybind11::handle owner, const char* name);

}  // namespace hangsafe::agent
