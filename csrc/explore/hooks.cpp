#include "explore/hooks.h"

#include <cmath>

#include "explore/points.h"

namespace hangsafe::explore {
namespace {

// Locks. The real lock is only ever tried, and the waiting is the scheduler's.

PyObject* acquire(const Call& call, bool is_with) {
  static const char* names[] = {"blocking", "timeout", nullptr};
  if (!controlled()) return call.as_given();
  int blocking = 1;
  double timeout = -1;
  if (!PyArg_ParseTupleAndKeywords(call.args, call.keywords, "|id", const_cast<char**>(names), &blocking, &timeout) ||
      !(timeout == -1 || (blocking && timeout >= 0 && timeout < PY_TIMEOUT_MAX / 1e6))) {
    PyErr_Clear();
    return call.as_given();  // It objects in its own words.
  }
  // The standard library's bare acquires are signals between threads, and nobody holds those.
  const bool takes_lock = (is_with || owner_of_caller() >= Owner::library) && !is_importing();
  sync_point(takes_lock);
  const Nanos deadline = timeout < 0 ? kNever : deadline_after(timeout);
  while (Thread* me = controlled()) {
    PyObject* taken = PyObject_CallOneArg(call.real, Py_False);
    if (taken == Py_True && takes_lock) scheduler().note_taken(*me, call.self, current_place());
    if (taken != Py_False || !blocking || timeout == 0) return taken;
    Py_DECREF(taken);
    if (!block({.key = call.self, .deadline = deadline})) Py_RETURN_FALSE;
  }
  return call.as_given();
}

PyObject* release(const Call& call) {
  PyObject* result = call.as_given();
  if (!result) return nullptr;
  scheduler().note_released(call.self);
  sync_point();
  return result;
}

// A Condition takes its RLock back, in a call that cannot merely try, and that signals do not interrupt.
PyObject* acquire_restore(const Call& call) {
  // Its repr is all that an RLock tells of its state.
  while (controlled() && !std::string(py::repr(call.self)).starts_with("<unlocked")) block({.key = call.self}, false);
  return call.as_given();
}

// Threads

PyObject* start_thread(const Call& call) {
  Thread* me = controlled();
  py::list args(py::handle(call.args).cast<py::tuple>());
  if (!me || args.empty() || !PyCallable_Check(args[0].ptr())) return call.as_given();
  const py::object function = args[0];
  const py::str name = py::getattr(py::getattr(function, "__self__", py::none()), "_name", py::str("a thread"));
  Thread& thread = scheduler().add_thread(*me, py::bytes(name.attr("encode")("utf-8", "replace")));
  args[0] = controlled_body(thread, function);
  PyObject* result = PyObject_Call(call.real, py::tuple(args).ptr(), call.keywords);
  if (!result) scheduler().end_thread(thread);
  return result;
}

// Time

Nanos monotonic_start = 0, wall_start = 0;

PyObject* read_clock(const Call& call, Nanos start, bool in_nanos) {
  // The agent's readings are compared with those of the watcher, which is another process.
  if (!scheduler().has_begun() || (controlled() && owner_of_caller() == Owner::hangsafe)) {
    return call.as_given();
  }
  const Nanos now = start + scheduler().now(controlled() && !is_importing());
  return in_nanos ? PyLong_FromLongLong(now) : PyFloat_FromDouble(now / 1e9);
}

PyObject* sleep(const Call& call) {
  PyObject* given = PyTuple_GET_ITEM(call.args, 0);
  const double seconds = PyFloat_Check(given) || PyLong_Check(given) ? PyFloat_AsDouble(given) : -1;
  PyErr_Clear();
  if (!(seconds >= 0 && seconds < 9e9)) return call.as_given();
  for (const Nanos deadline = controlled() ? deadline_after(seconds) : 0; controlled();) {
    if (!block({.deadline = deadline})) Py_RETURN_NONE;
  }
  return call.as_given();
}

}  // namespace

void intercept_locks(py::handle thread_module) {
  const py::object lock = thread_module.attr("LockType"), rlock = thread_module.attr("RLock");
  const auto take = [](const Call& call) { return acquire(call, false); };
  for (const py::object& type : {lock, rlock}) {
    intercept(type.attr("acquire"), take);
    intercept(type.attr("__enter__"), [](const Call& call) { return acquire(call, true); });
    intercept(type.attr("release"), release);
    intercept(type.attr("__exit__"), release);
  }
  intercept(lock.attr("acquire_lock"), take);
  intercept(lock.attr("release_lock"), release);
  intercept(rlock.attr("_release_save"), release);
  intercept(rlock.attr("_acquire_restore"), acquire_restore);
}

void intercept_thread_starts(py::handle thread_module) {
  for (const char* name : {"start_new_thread", "start_new", "start_joinable_thread"}) {
    if (py::hasattr(thread_module, name)) intercept(thread_module.attr(name), start_thread);
  }
}

void intercept_time(py::handle time_module) {
  for (const std::string name : {"monotonic", "perf_counter", "time"}) {
    const Nanos* start = name == "time" ? &wall_start : &monotonic_start;
    for (const bool in_nanos : {false, true}) {
      intercept(time_module.attr((in_nanos ? name + "_ns" : name).c_str()),
                [=](const Call& call) { return read_clock(call, *start, in_nanos); });
    }
  }
  intercept(time_module.attr("sleep"), sleep);
}

void start_clocks() {
  for (const auto& [clock, start] : {std::pair(CLOCK_MONOTONIC, &monotonic_start), {CLOCK_REALTIME, &wall_start}}) {
    timespec time;
    ::clock_gettime(clock, &time);
    *start = time.tv_sec * kSecond + (time.tv_nsec / kMilli + 1) * kMilli;
  }
}

double wall_time() {
  return (wall_start + scheduler().now(!is_importing())) / 1e9;
}

void intercept_in_python(py::handle builtin, py::object hook, bool everyone) {
  intercept(builtin, [hook = hook.release().ptr(), everyone](const Call& call) {
    if (everyone ? !scheduler().is_in_control() || is_finishing() : !controlled()) return call.as_given();
    const auto bound = py::reinterpret_steal<py::object>(PyMethod_New(hook, call.real));
    PyObject* result = PyObject_Call(bound.ptr(), call.args, call.keywords);
    if (result == Py_NotImplemented || (!result && PyErr_ExceptionMatches(PyExc_TypeError))) {
      Py_XDECREF(result);
      PyErr_Clear();
      return call.as_given();
    }
    if (!result) {  // Takes the hook's frames out of the traceback.
      PyObject *type, *value, *traceback;
      PyErr_Fetch(&type, &value, &traceback);
      Py_XDECREF(traceback);
      PyErr_Restore(type, value, nullptr);
    }
    return result;
  });
}

int sleep_in_scheduler(const uint32_t* bell, uint32_t was, int64_t timeout_ns) {
  const auto timeout = timeout_ns < 0 ? std::nullopt : std::optional(timeout_ns / 1e9);
  const std::optional<bool> rang = block_without_gil({.word = bell, .word_was = was}, timeout);
  return rang ? *rang : -1;
}

}  // namespace hangsafe::explore
