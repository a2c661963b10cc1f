#include "agent/turns.h"

#include "agent/blocking.h"
#include "agent/frames.h"
#include "agent/state.h"

namespace hangsafe::agent {
namespace {

constexpr Py_ssize_t kMostEvents = 4000;
constexpr int kLinesToFindHead = 500;

PyObject* turn_ender = nullptr;

// Trivial to destroy, since a thread ends without the GIL.
struct Tracing {
  PyObject* events = nullptr;  // Null once there are too many.
  bool begun = false;
  int depth = 0;
  int64_t rest_until_ns = 0;
  double began_cpu = 0;

  // Of a loop that spins: the outermost and first line that it has been seen at, as a depth and an offset.
  std::optional<std::pair<int, int>> head;
  int lines_seen = 0;
  bool is_in_turn = false;

  // Where the thread has paused since it last made progress.
  std::array<uint64_t, 4> places{};
  uint64_t progress = 0;
};

thread_local Tracing tracing;

int trace(PyObject*, PyFrameObject* frame, int what, PyObject* argument);
int profile(PyObject*, PyFrameObject* frame, int what, PyObject* argument);

void stop_hooks() {
  const PyThreadState* state = PyThreadState_Get();
  if (state->c_tracefunc == trace) PyEval_SetTrace(nullptr, nullptr);
  if (state->c_profilefunc == profile) PyEval_SetProfile(nullptr, nullptr);
}

// (module, name, id of the object that it is a method of)
py::object describe_builtin(PyObject* function) {
  if (!PyCFunction_Check(function)) return py::make_tuple("", "", 0);
  const auto* builtin = reinterpret_cast<PyCFunctionObject*>(function);
  PyObject* self = builtin->m_self;
  py::object module = py::reinterpret_borrow<py::object>(builtin->m_module);
  if (!module && self) {
    const py::handle type(PyType_Check(self) ? self : reinterpret_cast<PyObject*>(Py_TYPE(self)));
    module = py::getattr(type, "__module__", py::none());
  }
  const bool named = module && PyUnicode_Check(module.ptr());
  return py::make_tuple(named ? module : py::str(""), builtin->m_ml->ml_name, reinterpret_cast<uintptr_t>(self));
}

void add_event(const char* what, PyFrameObject* frame, const py::object& detail) {
  const Position position = bindings::position_of(raw_frame(frame));
  if (!position.code) return;
  const py::handle code(reinterpret_cast<PyObject*>(position.code));
  py::reinterpret_borrow<py::list>(tracing.events)
      .append(py::make_tuple(what, code, tracing.depth, PyFrame_GetLineNumber(frame), position.offset, detail));
}

// A profiler is not told what a builtin returns, so the next call of one is sent through `call_and_note`. Its entry in
// the method table stays as it is, since its hash comes from that, and `os` keeps its functions in sets.
PyCFunctionObject* diverted = nullptr;
vectorcallfunc real_call = nullptr;

void end_diversion() {
  if (diverted) diverted->vectorcall = real_call;
  Py_CLEAR(diverted);
}

PyObject* call_and_note(PyObject* builtin, PyObject* const* arguments, size_t count, PyObject* names) {
  end_diversion();
  PyObject* result = PyObject_Vectorcall(builtin, arguments, count, names);
  // If it was a pause, as `sched_yield` is, a new turn has begun, which is no place for its result.
  const bool is_in_turn = tracing.events && PyList_GET_SIZE(tracing.events) > 0;
  try {
    if (PyFrameObject* frame = result && is_in_turn ? PyEval_GetFrame() : nullptr) {
      const char* name = reinterpret_cast<PyCFunctionObject*>(builtin)->m_ml->ml_name;
      add_event("result", frame, py::make_tuple(name, digest_of_value(result)));
    }
  } catch (const std::exception&) {  // The program must not see the tracer fail.
  }
  return result;
}

// `len` and the functions of `os`. Others, such as `round`, often work on the time for a message.
void divert_if_telling(PyObject* function) {
  if (!PyCFunction_Check(function)) return;
  auto* builtin = reinterpret_cast<PyCFunctionObject*>(function);
  const auto is_of = [&](const char* name) { return PyUnicode_CompareWithASCIIString(builtin->m_module, name) == 0; };
  if (!builtin->vectorcall || !builtin->m_module || !PyUnicode_Check(builtin->m_module)) return;
  if (!is_of("posix") && !(is_of("builtins") && std::string_view(builtin->m_ml->ml_name) == "len")) return;
  end_diversion();
  diverted = reinterpret_cast<PyCFunctionObject*>(Py_NewRef(function));
  real_call = std::exchange(builtin->vectorcall, call_and_note);
}

int profile(PyObject*, PyFrameObject* frame, int what, PyObject* argument) {
  try {
    if (tracing.events && PyList_GET_SIZE(tracing.events) < kMostEvents) {
      if (what == PyTrace_LINE) add_event("line", frame, py::none());
      if (what == PyTrace_C_CALL) {
        add_event("native", frame, describe_builtin(argument));
        divert_if_telling(argument);
      }
      if (what == PyTrace_CALL) {
        ++tracing.depth;
        const auto first = reinterpret_cast<uintptr_t>(first_variable(raw_frame(frame)));
        add_event("call", frame, py::make_tuple(first, py::handle(raw_frame(frame)->f_globals)));
      }
      if (what == PyTrace_RETURN) {
        add_event("return", frame, py::int_(digest_of_value(argument)));
        --tracing.depth;
      }
      return 0;
    }
  } catch (const std::exception&) {  // The program must not see the tracer fail.
  }
  Py_CLEAR(tracing.events);
  stop_hooks();
  return 0;
}

double cpu_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// The seconds for which the thread is not to be traced. Nothing if a signal handler has raised.
std::optional<double> end_turn(const py::object& events) {
  const py::object rest = call_unseen(turn_ender, events.ptr(), py::float_(cpu_seconds() - tracing.began_cpu).ptr());
  return !rest ? std::nullopt : std::optional(rest.is_none() ? 1 : rest.cast<double>());
}

bool evaluates_plainly() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == _PyEval_EvalFrameDefault;
}

// False if a signal handler has raised.
bool follow_spin(PyFrameObject* frame) {
  const std::pair place(tracing.depth, static_cast<int>(bindings::position_of(raw_frame(frame)).offset));
  if (++tracing.lines_seen <= kLinesToFindHead) {
    tracing.head = std::min(*tracing.head, place);
    Py_SETREF(tracing.events, PyList_New(0));
  } else if (place == *tracing.head) {
    const auto events = py::reinterpret_steal<py::object>(std::exchange(tracing.events, nullptr));
    const bool has_turned = std::exchange(tracing.is_in_turn, true);
    const std::optional<double> rest = !may_call_python() || !evaluates_plainly() ? 1
                                       : has_turned                               ? end_turn(events)
                                                                                  : 0;
    if (rest == 0) tracing.events = PyList_New(0);
    tracing.began_cpu = cpu_seconds();
    return rest.has_value();
  }
  return true;
}

int trace(PyObject*, PyFrameObject* frame, int what, PyObject* argument) {
  if (what != PyTrace_LINE) return 0;
  if (tracing.head && tracing.events && !follow_spin(frame)) return -1;
  return profile(nullptr, frame, what, argument);
}

bool has_paused_here(journal::Thread& thread, uint64_t place) {
  const uint64_t progress = journal::load(thread.record().progress);
  if (std::exchange(tracing.progress, progress) != progress) tracing.places = {};
  if (std::ranges::count(tracing.places, place)) return true;
  std::shift_right(tracing.places.begin(), tracing.places.end(), 1);
  tracing.places[0] = place;
  return false;
}

}  // namespace

void start_turns(py::object end_turn) {
  turn_ender = end_turn.release().ptr();
}

bool is_asked() {
  const journal::Journal* journal = journal::Journal::current();
  const int64_t until_ns = journal ? journal::load(journal->header().asked_until_ns) : 0;
  return until_ns && journal::now_ns() < until_ns;
}

bool begin_trace() {
  const PyThreadState* state = PyThreadState_Get();
  if (state->c_tracefunc || state->c_profilefunc || state->tracing) return false;
  const py::error_scope keep_pending_error;
  Py_XSETREF(tracing.events, PyList_New(0));
  tracing.depth = 0;
  tracing.head.reset();
  tracing.began_cpu = cpu_seconds();
  PyEval_SetTrace(trace, nullptr);
  PyEval_SetProfile(profile, nullptr);
  return true;
}

void trace_spin() {
  if (!watched_state() || !is_asked() || !may_call_python() || !evaluates_plainly() || !begin_trace()) return;
  tracing.head = {INT_MAX, 0};
  tracing.lines_seen = 0;
  tracing.begun = tracing.is_in_turn = false;
}

py::object end_trace() {
  stop_hooks();
  tracing.begun = false;
  return tracing.events ? py::reinterpret_steal<py::object>(std::exchange(tracing.events, nullptr)) : py::none();
}

Pause::Pause(double seconds) {
  if (!may_call_python() || !watched_state()) return;
  try {
    journal::Thread& thread = bindings::this_thread();
    if (thread.waits_without_timeout()) return;  // Whoever recorded that wait knows more.
    const bool again = has_paused_here(thread, seconds > 0 || is_asked() ? digest_of_stack() : 1);
    if ((was_traced_ = tracing.begun)) {
      const std::optional<double> rest = end_turn(end_trace());
      if ((raised_ = !rest)) return;
      tracing.rest_until_ns = journal::now_ns() + journal::to_ns(*rest);
    } else if (tracing.events) {
      end_trace();  // That of a task's step or of a spin, which has turned out to pause.
    }
    if ((raised_ = !attend())) return;
    thread.begin_pause(again, seconds, seconds > 0 ? bindings::here() : 0);
    thread_ = &thread;
  } catch (const std::exception&) {  // The caller must not see the recorder fail.
  }
}

Pause::~Pause() {
  if (!thread_ || thread_ != journal::Thread::current_if_known()) return;  // A signal handler may have forked.
  thread_->end_pause();
  if (answered_) {
    thread_->count_progress();
  } else if (is_asked() && journal::now_ns() >= tracing.rest_until_ns) {
    tracing.begun = begin_trace();
  }
}

}  // namespace hangsafe::agent
