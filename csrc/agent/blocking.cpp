#include "agent/blocking.h"

#include <pthread.h>

#include <list>
#include <unordered_map>

#include "agent/holders.h"
#include "agent/turns.h"

namespace hangsafe::agent {
namespace {

using bindings::RecordedWait;

constexpr double kLongestTimeout = 1e9;
constexpr double kRetryWithin = 1;
constexpr double kWorkShare = 0.01;  // Of a timed wait's length, spent computing before the next try.
constexpr double kLeastWork = 0.001;
constexpr double kSliceForEachThread = 0.02;
constexpr double kLongestIdleSlice = 0.25;

PyObject* describer = nullptr;
PyObject* surveyor = nullptr;
double shortest_slice = 1;
double attended_at = 0;

struct Blocked {
  PyObject* object;
  RecordedWait* wait;
  PyObject* find_edges;
  bool woken = false;
};

auto& all_blocked = *new std::unordered_map<PyObject*, std::list<Blocked*>>;
size_t blocked_count = 0;

thread_local bool describing = false;
thread_local double expired_at = -kRetryWithin;
thread_local double cpu_at_expiry = 0;

// The code in which this thread last waited for work, and got some. It is only compared, so it may be gone.
thread_local const PyCodeObject* idled_in = nullptr;

double seconds_of(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

const PyCodeObject* calling_code() {
  bindings::Frame* frame = bindings::innermost(PyThreadState_Get());
  return frame ? bindings::position_of(frame).code : nullptr;
}

// A helper that is handed work at every step would otherwise be woken and described at every step.
double first_slice() {
  const bool waits_for_work_again = idled_in && idled_in == calling_code();
  return waits_for_work_again ? std::clamp(shortest_slice, kFirstSlice, kLongestIdleSlice) : kFirstSlice;
}

bool is_finalizing() {
#if PY_VERSION_HEX < 0x030d0000
  return _Py_IsFinalizing();
#else
  return Py_IsFinalizing();
#endif
}

// Shows a described wait for as long as it lives.
class Showing {
 public:
  Showing(PyObject* object, py::handle wait, PyObject* find_edges)
      : blocked_{object, &wait.cast<RecordedWait&>(), find_edges} {
    blocked_.wait->enter();
    place_ = all_blocked[object].insert(all_blocked[object].end(), &blocked_);
    ++blocked_count;
  }
  Showing(const Showing&) = delete;
  ~Showing() {
    if (journal_ == journal::Journal::current()) {  // Else a signal handler has forked.
      all_blocked[blocked_.object].erase(place_);
      if (all_blocked[blocked_.object].empty()) all_blocked.erase(blocked_.object);
      --blocked_count;
    }
    blocked_.wait->exit();
  }

  bool woken() const { return blocked_.woken; }
  bool is_idle() const { return blocked_.wait->is_idle(); }
  void expire() { blocked_.wait->expire(); }

 private:
  Blocked blocked_;
  std::list<Blocked*>::iterator place_;
  const journal::Journal* journal_ = journal::Journal::current();
  RunningGenerators generators_;
};

class SlowPath {
 public:
  SlowPath(PyObject* object, double timeout, const std::function<Outcome(double)>& attempt)
      : object_(object), timeout_(timeout), attempt_(attempt), began_(seconds_of(CLOCK_MONOTONIC)) {}

  Outcome run() {
    if (timeout_ == kForever) return wait();
    Pause pause(timeout_);
    if (pause.raised()) return Outcome::raised;
    if (pause.was_traced()) cpu_at_expiry = seconds_of(CLOCK_THREAD_CPUTIME_ID);
    const Outcome outcome = wait();
    if (outcome == Outcome::done) pause.answer();
    return outcome;
  }

 private:
  Outcome wait() {
    // A retry is recorded from its start, so that the tries read as one wait.
    const bool retry = timeout_ > kFirstSlice && began_ - expired_at < kRetryWithin;
    if (retry) {
      worked_ = seconds_of(CLOCK_THREAD_CPUTIME_ID) - cpu_at_expiry > std::max(timeout_ * kWorkShare, kLeastWork);
    } else if (const Outcome outcome = slice(first_slice()); outcome != Outcome::timed_out || is_over()) {
      journal::Thread* thread = journal::Thread::current_if_known();
      if (thread && outcome == Outcome::done) thread->count_progress();
      return outcome;
    }
    std::optional<Outcome> outcome;
    while (!outcome) outcome = run_described();
    idled_in = idle_ && *outcome == Outcome::done ? calling_code() : nullptr;
    expired_at = *outcome == Outcome::timed_out ? seconds_of(CLOCK_MONOTONIC) : -kRetryWithin;
    if (*outcome == Outcome::timed_out) cpu_at_expiry = seconds_of(CLOCK_THREAD_CPUTIME_ID);
    return *outcome;
  }

  double left() const { return std::max(began_ + timeout_ - seconds_of(CLOCK_MONOTONIC), 0.0); }
  bool is_over() const { return timeout_ != kForever && last_slice_; }

  Outcome slice(double seconds) {
    if (timeout_ != kForever && (seconds == kForever || left() <= seconds)) {
      seconds = left();
      last_slice_ = true;
    }
    return attempt_(seconds);
  }

  // Nothing, if the wait was woken in vain and has to be described again.
  std::optional<Outcome> run_described() {
    if (!may_call_python()) return slice(kForever);
    const py::object timeout = timeout_ == kForever ? py::object(py::none()) : py::float_(left());
    const py::object plan = call_unseen(describer, object_, timeout.ptr());
    if (!plan) return Outcome::raised;
    if (plan.is_none()) return PyErr_CheckSignals() ? Outcome::raised : slice(kForever);

    std::optional<Showing> showing;
    try {
      showing.emplace(object_, PyTuple_GET_ITEM(plan.ptr(), 0), PyTuple_GET_ITEM(plan.ptr(), 1));
    } catch (const std::exception&) {  // The lock's caller must not see the recorder fail.
      return slice(kForever);
    }
    idle_ = showing->is_idle();
    const double for_each_thread = ::gettid() == ::getpid() ? 0 : kSliceForEachThread;
    while (true) {
      if (bindings::parked_at_exit(PyErr_CheckSignals) || !attend()) return Outcome::raised;
      const Outcome outcome = slice(std::max(shortest_slice, blocked_count * for_each_thread));
      if (outcome != Outcome::timed_out) return outcome;
      if (is_over()) {
        if (!worked_) showing->expire();
        return outcome;
      }
      if (showing->woken()) return std::nullopt;
    }
  }

  PyObject* object_;
  double timeout_;
  const std::function<Outcome(double)>& attempt_;
  double began_;
  bool last_slice_ = false;
  bool worked_ = false;
  bool idle_ = false;
};

}  // namespace

bool may_call_python() {
  return !describing && !is_finalizing() && journal::Journal::current();
}

py::object call_unseen(PyObject* function, PyObject* first, PyObject* second) {
  PyThreadState* state = PyThreadState_Get();
  describing = true;
#if PY_VERSION_HEX < 0x030b0000
  ++state->tracing;
#else
  PyThreadState_EnterTracing(state);
#endif
  PyObject* result =
      bindings::parked_at_exit([&] { return PyObject_CallFunctionObjArgs(function, first, second, nullptr); });
#if PY_VERSION_HEX < 0x030b0000
  --state->tracing;
  state->cframe->use_tracing = !state->tracing && (state->c_tracefunc || state->c_profilefunc);
#else
  PyThreadState_LeaveTracing(state);
#endif
  describing = false;
  // A wait near the recursion limit goes unrecorded.
  if (!result && PyErr_ExceptionMatches(PyExc_RecursionError)) {
    PyErr_Clear();
    return py::none();
  }
  return py::reinterpret_steal<py::object>(result);
}

bool attend() {
  const double now = seconds_of(CLOCK_MONOTONIC);
  if (now - attended_at < shortest_slice * 0.9 || !may_call_python()) return true;
  attended_at = now;
  if (surveyor && is_asked()) return static_cast<bool>(call_unseen(surveyor));
  bindings::replace_lost_watcher();
  return true;
}

void start_describing(py::object describe, py::object survey, double slice_seconds) {
  describer = describe.release().ptr();
  surveyor = survey.release().ptr();
  shortest_slice = slice_seconds;
  watched_interpreter = PyInterpreterState_Get();
  ::pthread_atfork(nullptr, nullptr, [] { all_blocked.clear(), blocked_count = 0; });
  Py_AtExit([] { watched_interpreter = nullptr; });
}

Outcome block_on(PyObject* object, double timeout, const std::function<Outcome(double)>& attempt) {
  try {
    return SlowPath(object, timeout, attempt).run();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return Outcome::raised;
}

void wake_waiters_of(PyObject* object) {
  const auto found = all_blocked.find(object);
  if (found == all_blocked.end()) return;
  for (Blocked* blocked : found->second) {
    blocked->woken = true;
    blocked->wait->wake();
  }
}

py::list edge_finders() {
  const WithoutCollector paused;
  py::list finders;
  for (const bool idle : {false, true}) {
    for (const auto& [_, waiters] : all_blocked) {
      for (const Blocked* each : waiters) {
        if (each->find_edges != Py_None && each->wait->is_idle() == idle) finders.append(py::handle(each->find_edges));
      }
    }
  }
  return finders;
}

std::optional<double> plain_seconds(PyObject* timeout) {
  if (!PyFloat_CheckExact(timeout) && !PyLong_CheckExact(timeout)) return std::nullopt;
  const double seconds = PyFloat_AsDouble(timeout);
  if (seconds == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    return std::nullopt;
  }
  return seconds == kForever || (seconds > 0 && seconds < kLongestTimeout) ? std::optional(seconds) : std::nullopt;
}

}  // namespace hangsafe::agent
