// Who holds each lock, and who has used it. It is kept beside the locks, which stay CPython's own objects.
//
// Contract: everything needs the GIL and runs no Python code. A lock has a journal node only once someone has waited
// for it, so taking a free lock costs one table lookup and a look at the stack.
#pragma once

#include "agent/frames.h"
#include "bindings/recording.h"

namespace hangsafe::agent {

// How a lock was taken. Any thread may release a plain lock, so only the others prove who has to.
enum class Grip { plain, with_block, reentrant };

void note_taken(PyThreadState* state, PyObject* lock, Grip grip, unsigned long depth = 1);
void note_released(PyObject* lock, bool entirely = false);
void forget_lock(PyObject* lock);

// Whether `share_lock` was called for it.
bool is_shared(PyObject* lock);

// The lock's node, made if need be, whose holder is kept true from now on.
py::object node_of_lock(py::handle lock);

// The same, for a lock that other processes use too. Its node is in the journal whenever this process holds it.
void share_lock(py::handle lock, py::object node);

// Whether another thread is known to hold it.
bool is_held_by_another(PyObject* lock);
bool is_held_since_before_fork(py::handle lock);  // By the thread that forked.

// (holder's thread id or 0, code that took it or None, whether a non-holder ever released it, latest users' ids)
py::tuple facts_of_lock(py::handle lock);

// `site(file, line, function)` enters a line in the journal.
void start_tracking(py::object site);

}  // namespace hangsafe::agent
