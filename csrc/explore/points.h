// Where Python threads meet the scheduler: at their start, at each line, and in the calls that are intercepted.
// Everything here needs the GIL.
#pragma once

#include "bindings/python.h"
#include "explore/scheduler.h"

namespace hangsafe::explore {

namespace py = pybind11;

// Whose code a file is. Only the lines of the last three are points. Those of `near_library` weigh as the user's do.
enum class Owner { hangsafe, standard, library, near_library, user };

// `classify(file)` gives an Owner's number. The caller becomes the first thread.
void begin(Plan plan, py::object classify);

// The calling thread, once it has the turn. Null if the scheduler does not control it.
Thread* controlled();

// The same question, with no wait for the turn.
bool is_under_control();

// A function that does what `function` does, in a thread that is under control. `thread` is its entry.
py::object controlled_body(Thread& thread, py::object function);

// The caller is about to use, or has just used, something that threads share. Another may run first.
void sync_point(bool takes_lock = false);

// When a timeout that starts now ends.
Nanos deadline_after(double seconds);

// False if the deadline came first. True says only that it is worth trying again. Throws what a signal handler raises.
bool block(Condition condition, bool handles_signals = true);

// The same for a caller that has given up the GIL. Nothing, if the scheduler does not control it.
std::optional<bool> block_without_gil(Condition condition, std::optional<double> timeout);

// The innermost line outside the standard library, or else outside threading.py. Nowhere, as a thread starts or ends.
Place current_place();
Owner owner_of_caller();

// Whether the caller is in the import of an installed module, which takes no time and has no points: it may have been
// made before the run began.
bool is_importing();

// The program has set a trace function of its own, such as a debugger's. It is called from ours.
void share_tracing();

// The interpreter is about to be torn down, so the calling thread leaves the scheduler's control.
void finish();
bool is_finishing();

}  // namespace hangsafe::explore
