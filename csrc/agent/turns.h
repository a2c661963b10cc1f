// Pauses, and the turns of a loop between them.
//
// A pause is a sleep, a wait with a timeout, or a call that waits on descriptors. Whether a loop of pauses gets
// anywhere cannot be seen from outside. So while a watcher asks, a thread traces what it runs from one pause to the
// next, and hands that to Python's `end_turn`.
//
// Contract: everything needs the GIL. Unless a watcher asks, a pause writes its thread's record twice and runs no
// Python code. A trace keeps none of the program's objects alive, stops by itself after kMostEvents, and is not begun
// if the program has a tracer or profiler of its own.
#pragma once

#include "bindings/recording.h"

namespace hangsafe::agent {

namespace py = pybind11;

// `end_turn(events, seconds of CPU that it took)` returns for how many seconds the thread is not to be traced.
void start_turns(py::object end_turn);

bool is_asked();

// Whether this thread is being traced from now on.
bool begin_trace();

// A loop that spins has no pause. This finds the head of the loop that the thread is in, and traces the turns from
// there. It does nothing while a compiler such as PyTorch's evaluates frames, which would take the agent's for the
// program's.
void trace_spin();

// The events since then, each (what, code, depth, line, offset, detail), or None if there were too many.
py::object end_trace();

class Pause {
 public:
  // `seconds` is 0 if it is not known. Check `raised` at once: a signal handler may have run.
  explicit Pause(double seconds = 0);
  Pause(const Pause&) = delete;
  ~Pause();

  bool raised() const { return raised_; }
  bool was_traced() const { return was_traced_; }

  // What the thread waited for has come, so what follows is no turn of a loop that waits in vain.
  void answer() { answered_ = true; }

 private:
  journal::Thread* thread_ = nullptr;
  bool raised_ = false;
  bool was_traced_ = false;
  bool answered_ = false;
};

}  // namespace hangsafe::agent
