// The slow path of every blocking call that the agent has taken over.
//
// Contract: the real call does all the blocking, in slices. A wait shorter than the first slice is not recorded. For a
// longer one, Python's `describe(object, timeout)` gives a Wait and a function that keeps its edges up to date. No
// Python code runs once the real call has succeeded, so a signal handler cannot lose a lock or an item.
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

void start_describing(py::object describe, double refresh_seconds);

// `attempt(seconds)` makes the real call with that timeout, which may be kForever, under `parked_at_exit`.
Outcome block_on(PyObject* object, double timeout, const std::function<Outcome(double)>& attempt);

// Clears the edges of the threads that are blocked on `object`, which has just been released.
void wake_waiters_of(PyObject* object);

// What the threads in recorded waits are blocked on.
py::list awaited_objects();

// A timeout that is plainly valid. With any other, the real call is left to object in its own words.
std::optional<double> plain_seconds(PyObject* timeout);

}  // namespace hangsafe::agent
