// The slow path of every blocking call that the agent has taken over.
//
// Contract: the real call does all the blocking, in slices. A wait shorter than the first slice is not recorded. For a
// longer one, Python's `describe(object, timeout)` gives a Wait and a function that looks for its edges. No
// Python code runs once the real call has succeeded, so a signal handler cannot lose a lock or an item.
//
// The agent has no thread, so whichever of the program's wakes between two slices attends to a watcher's questions.
// Slices grow with the number of blocked threads, and so all of them together wake no more often than 50 times a
// second.
#pragma once

#include <functional>

#include "bindings/recording.h"

namespace hangsafe::agent {

namespace py = pybind11;

inline constexpr double kForever = -1;
inline constexpr double kFirstSlice = 0.02;

enum class Outcome { done, timed_out, raised };

// The interpreter in which the agent is at work. Methods are shared with subinterpreters, which it leaves alone.
inline PyInterpreterState* watched_interpreter = nullptr;

inline PyThreadState* watched_state() {
  PyThreadState* state = PyThreadState_Get();
  return state->interp == watched_interpreter ? state : nullptr;
}

void start_describing(py::object describe, py::object survey, double slice_seconds);

bool may_call_python();

// Debuggers, profilers and coverage tools do not see the agent's code. Null if it raised, as a signal handler may.
py::object call_unseen(PyObject* function, PyObject* first = nullptr, PyObject* second = nullptr);

// Calls `survey()` if a watcher asks and that is due, and notices if the watcher has gone. False if something raised.
bool attend();

// `attempt(seconds)` makes the real call with that timeout, which may be kForever, under `parked_at_exit`.
Outcome block_on(PyObject* object, double timeout, const std::function<Outcome(double)>& attempt);

// Clears the edges of the threads that are blocked on `object`, which has just been released.
void wake_waiters_of(PyObject* object);

// The functions that came with the waits that are going on, those of idle threads last.
py::list edge_finders();

// A timeout that is plainly valid. With any other, the real call is left to object in its own words.
std::optional<double> plain_seconds(PyObject* timeout);

}  // namespace hangsafe::agent
