#include "explore/points.h"

#include <cmath>
#include <unordered_map>

#include "bindings/raw_frames.h"

namespace hangsafe::explore {
namespace {

constexpr Nanos kShortestWait = 50 * kMicro;  // The kernel's timer slack.

struct Code {
  Owner owner;
  bool starts_import, is_users_module, is_threading;
  std::string file, function;
  std::unordered_map<int, Place> places;
};

PyObject* classifier = nullptr;
bool has_had_threads = false;  // Until then there is nothing to choose, and lines are not traced.
bool finishing = false;

thread_local Thread* me = nullptr;
thread_local bool importing = false;
thread_local bool classifying = false;
thread_local Py_tracefunc programs_tracer = nullptr;

std::string utf8(PyObject* text) {
  return py::reinterpret_steal<py::bytes>(PyUnicode_AsEncodedString(text, "utf-8", "surrogateescape"));
}

Owner owner_of(PyObject* file_name, const std::string& file) {
  static auto& owners = *new std::unordered_map<std::string, Owner>;
  if (const auto known = owners.find(file); known != owners.end()) return known->second;
  classifying = true;
  PyObject* number = PyObject_CallOneArg(classifier, file_name);
  classifying = false;
  if (!number) return PyErr_Clear(), Owner::standard;
  return owners[file] = static_cast<Owner>(py::reinterpret_steal<py::int_>(number).cast<int>());
}

Code& code_of(PyCodeObject* object) {
  static auto& codes = *new std::unordered_map<PyCodeObject*, Code>;
  if (const auto known = codes.find(object); known != codes.end()) return known->second;
  Code code{.file = utf8(object->co_filename), .function = utf8(object->co_name)};
  code.owner = owner_of(object->co_filename, code.file);
  code.starts_import = code.function == "_find_and_load" && code.owner == Owner::standard;
  code.is_threading = code.file.ends_with("/threading.py") && code.owner == Owner::standard;
  code.is_users_module = code.function == "<module>" && code.owner == Owner::user;
  Py_INCREF(object);  // Or another could get its address.
  return codes.try_emplace(object, std::move(code)).first->second;
}

Place place_in(Code& code, int line) {
  Place& place = code.places[line];
  if (!place) place = scheduler().intern({code.file, line, code.function, code.owner >= Owner::near_library});
  return place;
}

// The innermost frame whose code is accepted, after skipping some.
template <typename Accept>
bindings::Position find_frame(Accept accept, int skipped = 0) {
  for (auto* frame = bindings::innermost(PyThreadState_Get()); frame; frame = bindings::caller(frame)) {
    const bindings::Position position = bindings::position_of(frame);
    if (position.code && skipped-- <= 0 && accept(code_of(position.code))) return position;
  }
  return {};
}

Place innermost_place(Owner least) {
  const bindings::Position found =
      find_frame([&](const Code& code) { return code.owner >= least && !code.is_threading; });
  return found.code ? place_in(code_of(found.code), found.line()) : 0;
}

bool finds_import(int skipped) {
  const auto found = find_frame([](const Code& code) { return code.starts_import || code.is_users_module; }, skipped);
  return found.code && code_of(found.code).starts_import;
}

// After a signal it takes the GIL once: in Python 3.11 a traced thread spins while a signal is pending for the main
// one, until the GIL changes hands.
void await_turn() {
  for (bool has_turn = false; !has_turn;) {
    const bindings::WithoutGil released;
    has_turn = scheduler().await_turn(*me);
  }
}

void pass(Place place, Moment moment, bool takes_lock = false) {
  if (!place || !scheduler().pass(*me, place, moment, takes_lock)) return;
  me->users_place = innermost_place(Owner::user);
  await_turn();
}

int trace(PyObject* programs_object, PyFrameObject* frame, int event, PyObject* argument) {
  scheduler().note_activity();
  if (controlled() && event != PyTrace_EXCEPTION) {
    PyCodeObject* object = PyFrame_GetCode(frame);
    Code& code = code_of(object);
    Py_DECREF(object);
    if (event != PyTrace_LINE) {
      if (code.starts_import || code.is_users_module) importing = finds_import(event == PyTrace_RETURN);
    } else if (code.owner >= Owner::library && !importing) {
      pass(place_in(code, PyFrame_GetLineNumber(frame)), Moment::line);
    }
  }
  if (!programs_tracer) return 0;
  Thread* thread = me;
  if (thread) thread->in_debugger = true;
  const int result = programs_tracer(programs_object, frame, event, argument);
  if (thread) thread->in_debugger = false;
  return result;
}

void start_tracing() {
  PyThreadState* state = PyThreadState_Get();
  if (state->c_tracefunc == trace) return;
  programs_tracer = state->c_tracefunc;
  const auto programs_object = py::reinterpret_borrow<py::object>(state->c_traceobj);
  PyEval_SetTrace(trace, programs_object.ptr());
}

// A thread keeps its turn until the interpreter is done with it, since that runs finalizers and wakes its joiners.
struct ThreadEnd {
  Thread* thread = nullptr;
  ~ThreadEnd() {
    if (thread) scheduler().end_thread(*thread);
  }
};

PyObject* run_body(PyObject* entry_and_function, PyObject* args, PyObject* keywords) {
  thread_local ThreadEnd end;
  me = end.thread = static_cast<Thread*>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(entry_and_function, 0)));
  scheduler().enter_thread(*me);
  await_turn();
  start_tracing();
  return PyObject_Call(PyTuple_GET_ITEM(entry_and_function, 1), args, keywords);
}

}  // namespace

void begin(Plan plan, py::object classify) {
  classifier = classify.release().ptr();
  me = &scheduler().begin(std::move(plan));
}

bool is_under_control() {
  return me && !classifying && scheduler().is_in_control() && !me->in_debugger;
}

Thread* controlled() {
  if (!is_under_control()) return nullptr;
  if (me->state != State::running) {
    if (me->state == State::outside) scheduler().come_back(*me);
    await_turn();
  }
  return scheduler().is_in_control() ? me : nullptr;
}

py::object controlled_body(Thread& thread, py::object function) {
  static PyMethodDef definition{"thread", bindings::as_method(run_body), METH_VARARGS | METH_KEYWORDS};
  if (!std::exchange(has_had_threads, true)) {
    importing = finds_import(0);
    start_tracing();
  }
  const py::tuple entry_and_function = py::make_tuple(reinterpret_cast<uintptr_t>(&thread), function);
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, entry_and_function.ptr()));
}

Place current_place() {
  const Place place = innermost_place(Owner::library);
  return place ? place : innermost_place(Owner::standard);
}

Owner owner_of_caller() {
  if (classifying) return Owner::hangsafe;
  const bindings::Position found = find_frame([](const Code&) { return true; });
  return found.code ? code_of(found.code).owner : Owner::standard;
}

bool is_importing() {
  return has_had_threads ? importing : finds_import(0);
}

void sync_point(bool takes_lock) {
  if (has_had_threads && controlled() && !importing) pass(current_place(), Moment::sync, takes_lock);
}

Nanos deadline_after(double seconds) {
  // Whole microseconds, so that the rounding of a difference between two readings does not change the order.
  return seconds > 1e9 ? kNever
                       : scheduler().now() + std::max(std::llround(seconds * 1e6) * kMicro, 1LL * kShortestWait);
}

bool block(Condition condition, bool handles_signals) {
  if (handles_signals && PyErr_CheckSignals()) throw py::error_already_set();
  if (!controlled()) return true;
  const Place place = current_place();
  me->users_place = innermost_place(Owner::user);
  scheduler().block(*me, place, std::move(condition));
  await_turn();
  const bool expired = me->expired;
  if (handles_signals && PyErr_CheckSignals()) throw py::error_already_set();
  return !expired;
}

std::optional<bool> block_without_gil(Condition condition, std::optional<double> timeout) {
  if (!me || !scheduler().is_in_control() || me->in_debugger) return std::nullopt;
  if (timeout) condition.deadline = deadline_after(*timeout);
  scheduler().block(*me, me->place, std::move(condition));
  while (!scheduler().await_turn(*me)) continue;
  return !me->expired;
}

void share_tracing() {
  if (has_had_threads && me && scheduler().is_in_control()) start_tracing();
}

void finish() {
  if (!controlled()) return;
  finishing = true;
  scheduler().finish(*std::exchange(me, nullptr));
}

bool is_finishing() {
  return finishing;
}

}  // namespace hangsafe::explore
