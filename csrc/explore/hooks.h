// The calls that are intercepted in C++: the frequent ones, and those whose caller's frame the agent reads.
// hangsafe/_explore/hooks.py has the rest.
#pragma once

#include "explore/intercept.h"

namespace hangsafe::explore {

void intercept_locks(py::handle thread_module);
void intercept_thread_starts(py::handle thread_module);
void intercept_time(py::handle time_module);

// Sets the program's clocks going from the real ones.
void start_clocks();
double wall_time();

// While the scheduler is in control, `hook(real, *args, **kwargs)` is called first. If it returns NotImplemented or
// raises TypeError, the real call is made as given, with no frame of ours on the stack. Threads that are not under
// control skip the hook, unless it is for `everyone`.
void intercept_in_python(py::handle builtin, py::object hook, bool everyone);

// A journal::SleepHook, for the waits of hangsafe's own engine and locks.
int sleep_in_scheduler(const uint32_t* bell, uint32_t was, int64_t timeout_ns);

}  // namespace hangsafe::explore
