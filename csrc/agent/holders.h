// Who holds each lock, and who has used it. It is kept beside the locks, which stay CPython's own objects.
//
// Contract: everything needs the GIL and runs no Python code. A lock has a journal node only once someone has waited
// for it, so taking a free lock costs one table lookup and a look at the stack.
#pragma once

#include "agent/frames.h"
#include "bindings/recording.h"

namespace hangsafe::agent {

// How a lock was taken. Any thread may release a plain lock, and any may finish a generator that is in a `with` block.
enum class Grip { plain, with_block, in_generator, reentrant };

// `with_block` says only that __enter__ was called, as ExitStack does too.
void note_taken(PyThreadState* state, PyObject* lock, Grip grip, unsigned long depth = 1);
// A thread that asks for its own lock by a bare acquire() may mean another to release it.
void note_wanted_bare(PyObject* lock);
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

// (holder's thread id or 0, latest users' ids)
py::tuple facts_of_lock(py::handle lock);

// Whether this thread holds a lock that has been waited for.
bool holds_awaited_lock();

// While a thread is blocked, the generators on its stack are its own to finish, and so their locks are its to release.
class RunningGenerators {
 public:
  RunningGenerators();
  RunningGenerators(const RunningGenerators&) = delete;
  ~RunningGenerators();

 private:
  std::vector<PyObject*> locks_;
};

// `site(file, line, function)` enters a line in the journal.
void start_tracking(py::object site);

}  // namespace hangsafe::agent
