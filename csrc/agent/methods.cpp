#include "agent/methods.h"

#include "agent/blocking.h"
#include "agent/holders.h"
#include "agent/turns.h"

namespace hangsafe::agent {
namespace {

using bindings::parked_at_exit;
using FastMethod = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
using FastKeywordsMethod = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

// Of a type's method or a module's function. Null if it is not written in C.
PyMethodDef* entry_of(py::handle owner, const char* name) {
  const py::object method = owner.attr(name);
  if (Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type))
    return reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  return PyCFunction_Check(method.ptr()) ? reinterpret_cast<PyCFunctionObject*>(method.ptr())->m_ml : nullptr;
}

class Changes {
 public:
  // `real` receives the method's present function.
  template <typename Function>
  void add(py::handle type, const char* name, int flags, Function ours, Function& real) {
    PyMethodDef* entry = entry_of(type, name);
    if (!entry || entry->ml_flags != flags) throw std::runtime_error(std::string("unexpected signature of ") + name);
    const auto replacement = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(ours));
    if (entry->ml_meth == replacement) return;
    real = reinterpret_cast<Function>(reinterpret_cast<void*>(entry->ml_meth));
    changes_.emplace_back(entry, replacement);
  }

  void apply() {
    for (const auto& [entry, replacement] : changes_) entry->ml_meth = replacement;
  }

 private:
  std::vector<std::pair<PyMethodDef*, PyCFunction>> changes_;
};

// One instance for each type, as each has functions of its own to call.
enum class Type { lock, lock_by_old_name, rlock, semaphore };

// From Python 3.15 on, threading's locks take their arguments as an array.
#if PY_VERSION_HEX < 0x030f0000
using Acquire = PyCFunctionWithKeywords;
using Exit = PyCFunction;
constexpr int kAcquireFlags = METH_VARARGS | METH_KEYWORDS, kExitFlags = METH_VARARGS, kRestoreFlags = METH_VARARGS;
#else
using Acquire = FastKeywordsMethod;
using Exit = FastMethod;
constexpr int kAcquireFlags = METH_FASTCALL | METH_KEYWORDS, kExitFlags = METH_FASTCALL, kRestoreFlags = METH_O;
#endif

template <Type type>
struct Real {
  static inline Acquire acquire;
  static inline Exit exit;
  static inline PyCFunction enter, release, reinit;
  static inline destructor dealloc;
};

template <Type type>
void dealloc_lock(PyObject* lock) {
  if (watched_interpreter && PyInterpreterState_Get() == watched_interpreter) forget_lock(lock);
  Real<type>::dealloc(lock);
}

template <Type type>
void take_over_dealloc(py::handle object) {
  destructor& slot = reinterpret_cast<PyTypeObject*>(object.ptr())->tp_dealloc;
  if (slot != dealloc_lock<type>) Real<type>::dealloc = std::exchange(slot, dealloc_lock<type>);
}

// Consumes the True or False that an acquire returns.
Outcome outcome_of(PyObject* result) {
  if (!result) return Outcome::raised;
  const bool done = result == Py_True;
  Py_DECREF(result);
  return done ? Outcome::done : Outcome::timed_out;
}

PyObject* result_of(Outcome outcome) {
  return outcome == Outcome::raised ? nullptr : PyBool_FromLong(outcome == Outcome::done);
}

bool is_plain_true(PyObject* flag) {
  return flag == Py_True || (PyLong_CheckExact(flag) && PyObject_IsTrue(flag));
}

// The values of the parameters (`first`, timeout), each null if it was not given. Nothing if the call is wrong.
std::optional<std::array<PyObject*, 2>> named_arguments(PyObject* const* args, Py_ssize_t count, PyObject* keywords,
                                                        const char* first) {
  std::array<PyObject*, 2> values{};
  if (count > 2) return std::nullopt;
  std::copy_n(args, count, values.begin());
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* name = PyTuple_GET_ITEM(keywords, i);
    const bool is_first = PyUnicode_CompareWithASCIIString(name, first) == 0;
    if (!is_first && PyUnicode_CompareWithASCIIString(name, "timeout") != 0) return std::nullopt;
    if (std::exchange(values[is_first ? 0 : 1], args[count + i])) return std::nullopt;
  }
  return values;
}

// threading's locks

PyObject* without_blocking = nullptr;  // The arguments (False,).

// The timeout of a call that plainly blocks.
[[maybe_unused]] std::optional<double> lock_timeout(PyObject* args, PyObject* keywords) {
  if (PyTuple_GET_SIZE(args) == 0 && !keywords) return kForever;
  static const char* names[] = {"blocking", "timeout", nullptr};
  PyObject *blocking = Py_True, *timeout = nullptr;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "|OO", const_cast<char**>(names), &blocking, &timeout)) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (!is_plain_true(blocking)) return std::nullopt;
  return timeout ? plain_seconds(timeout) : kForever;
}

[[maybe_unused]] std::optional<double> lock_timeout(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  if (count == 0 && !keywords) return kForever;
  const auto values = named_arguments(args, count, keywords, "blocking");
  if (!values || ((*values)[0] && !is_plain_true((*values)[0]))) return std::nullopt;
  return (*values)[1] ? plain_seconds((*values)[1]) : kForever;
}

[[maybe_unused]] PyObject* call_with(PyCFunctionWithKeywords real, PyObject* lock, PyObject* arguments) {
  return real(lock, arguments, nullptr);
}

[[maybe_unused]] PyObject* call_with(FastKeywordsMethod real, PyObject* lock, PyObject* arguments) {
  return real(lock, &PyTuple_GET_ITEM(arguments, 0), PyTuple_GET_SIZE(arguments), nullptr);
}

template <Type type, Grip grip, typename... Arguments>
PyObject* acquire_lock(PyObject* lock, Arguments... args) {
  const Acquire real = Real<type>::acquire;
  PyThreadState* state = watched_state();
  if (!state) return real(lock, args...);
  const std::optional<double> timeout = lock_timeout(args...);
  Outcome outcome = outcome_of(timeout ? call_with(real, lock, without_blocking) : real(lock, args...));
  if (timeout && outcome == Outcome::timed_out) {
    if (grip == Grip::plain) note_wanted_bare(lock);
    outcome = block_on(lock, *timeout, [lock, real](double seconds) {
      const py::tuple arguments = py::make_tuple(true, seconds);
      return outcome_of(parked_at_exit([&] { return call_with(real, lock, arguments.ptr()); }));
    });
  }
  if (outcome == Outcome::done) note_taken(state, lock, grip);
  return result_of(outcome);
}

template <Type type, Grip grip>
PyObject* enter_lock(PyObject* lock, PyObject*) {
  return acquire_lock<type, grip, PyObject* const*, Py_ssize_t, PyObject*>(lock, nullptr, 0, nullptr);
}

template <PyCFunction& real, bool entirely>
PyObject* release_lock(PyObject* lock, PyObject* args) {
  PyObject* result = real(lock, args);
  if (result && watched_state()) note_released(lock, entirely);
  return result;
}

template <Type type, typename... Arguments>
PyObject* exit_lock(PyObject* lock, Arguments... args) {
  PyObject* result = Real<type>::exit(lock, args...);
  if (result && watched_state()) note_released(lock, false);
  return result;
}

PyCFunction real_release_save, real_acquire_restore;

// A Condition takes its RLock back. That has no timeout and ignores signals, so it is recorded as one piece.
PyObject* acquire_restore(PyObject* lock, PyObject* args) {
  PyThreadState* state = watched_state();
  if (!state) return real_acquire_restore(lock, args);
  PyObject* result;
  {
    std::optional<bindings::RecordedWait> wait;
    if (journal::Journal::current() && is_held_by_another(lock)) {
      try {
        wait.emplace(journal::WaitSpec{.kind = journal::intern_kind("lock")}, std::vector{node_of_lock(lock)}).enter();
      } catch (const std::exception&) {
        wait.reset();
      }
    }
    result = parked_at_exit([&] { return real_acquire_restore(lock, args); });
  }
  unsigned long depth, owner;
  const char* format = kRestoreFlags == METH_O ? "kk" : "(kk)";
  if (result && PyTuple_Check(args) && PyArg_ParseTuple(args, format, &depth, &owner))
    note_taken(state, lock, Grip::reentrant, depth);
  return result;
}

template <Type type, Grip plain, Grip in_block>
void add_lock_methods(Changes& changes, py::handle object) {
  using R = Real<type>;
  changes.add<Acquire>(object, "acquire", kAcquireFlags, &acquire_lock<type, plain>, R::acquire);
#if PY_VERSION_HEX < 0x030f0000
  changes.add<Acquire>(object, "__enter__", kAcquireFlags, &acquire_lock<type, in_block>, R::acquire);
#else
  changes.add(object, "__enter__", METH_NOARGS, &enter_lock<type, in_block>, R::enter);
#endif
  changes.add(object, "release", METH_NOARGS, &release_lock<R::release, false>, R::release);
  changes.add<Exit>(object, "__exit__", kExitFlags, &exit_lock<type>, R::exit);
  changes.add(object, "_at_fork_reinit", METH_NOARGS, &release_lock<R::reinit, true>, R::reinit);
}

// The timeout of a call with the parameters (block=True, timeout=None), if it plainly blocks.
std::optional<double> fast_timeout(PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const auto named = named_arguments(args, count, keywords, "block");
  if (!named) return std::nullopt;
  const auto& values = *named;
  if (values[0] && !is_plain_true(values[0])) return std::nullopt;
  if (!values[1] || values[1] == Py_None) return kForever;
  const std::optional<double> seconds = plain_seconds(values[1]);
  return seconds == kForever ? std::nullopt : seconds;
}

py::object timeout_argument(double seconds) {
  return seconds == kForever ? py::object(py::none()) : py::float_(seconds);
}

// queue.SimpleQueue

PyObject* (*real_get)(PyObject*, PyTypeObject*, PyObject* const*, size_t, PyObject*);

PyObject* get_item(PyObject* queue, PyTypeObject* owner, PyObject* const* args, size_t count, PyObject* keywords) {
  const std::optional<double> timeout = watched_state() ? fast_timeout(args, count, keywords) : std::nullopt;
  // Each import of the module has an Empty of its own, until the interpreter's exit clears it.
  PyObject* empty = timeout ? PyDict_GetItemString(PyModule_GetDict(PyType_GetModule(owner)), "Empty") : nullptr;
  if (!empty || !PyExceptionClass_Check(empty)) return real_get(queue, owner, args, count, keywords);
  const auto empty_error = py::reinterpret_borrow<py::object>(empty);
  PyObject* item = nullptr;
  const Outcome outcome = block_on(queue, *timeout, [&](double seconds) {
    const py::object limit = timeout_argument(seconds);
    PyObject* arguments[] = {Py_True, limit.ptr()};
    item = parked_at_exit([&] { return real_get(queue, owner, arguments, 2, nullptr); });
    if (item) return Outcome::done;
    if (!PyErr_ExceptionMatches(empty_error.ptr())) return Outcome::raised;
    PyErr_Clear();
    return Outcome::timed_out;
  });
  if (outcome == Outcome::timed_out) PyErr_SetNone(empty_error.ptr());
  return item;
}

// multiprocessing's locks and semaphores

FastKeywordsMethod real_semaphore_acquire;
PyCFunction real_semaphore_enter;
FastMethod real_semaphore_exit;

Outcome attempt_semaphore(PyObject* semaphore, double seconds) {
  const py::object limit = timeout_argument(seconds);
  PyObject* arguments[] = {Py_True, limit.ptr()};
  return outcome_of(parked_at_exit([&] { return real_semaphore_acquire(semaphore, arguments, 2, nullptr); }));
}

PyObject* take_semaphore(PyObject* semaphore, PyObject* const* args, Py_ssize_t count, PyObject* keywords, Grip grip) {
  PyThreadState* state = watched_state();
  if (!state) return real_semaphore_acquire(semaphore, args, count, keywords);
  const std::optional<double> timeout = fast_timeout(args, count, keywords);
  PyObject* no[] = {Py_False};
  Outcome outcome = outcome_of(timeout ? real_semaphore_acquire(semaphore, no, 1, nullptr)
                                       : real_semaphore_acquire(semaphore, args, count, keywords));
  if (timeout && outcome == Outcome::timed_out) {
    outcome = block_on(semaphore, *timeout, std::bind_front(attempt_semaphore, semaphore));
  }
  if (outcome == Outcome::done && is_shared(semaphore)) note_taken(state, semaphore, grip);
  return result_of(outcome);
}

PyObject* acquire_semaphore(PyObject* semaphore, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return take_semaphore(semaphore, args, count, keywords, Grip::plain);
}

PyObject* enter_semaphore(PyObject* semaphore, PyObject*) {
  return take_semaphore(semaphore, nullptr, 0, nullptr, Grip::with_block);
}

PyObject* exit_semaphore(PyObject* semaphore, PyObject* const* args, Py_ssize_t count) {
  PyObject* result = real_semaphore_exit(semaphore, args, count);
  if (result && watched_state()) note_released(semaphore);
  return result;
}

// Sleeps, and calls that wait on descriptors

PyCFunction real_sleep;

PyObject* sleep_for(PyObject* module, PyObject* seconds) {
  if (!watched_state()) return real_sleep(module, seconds);
  const Pause pause(std::max(plain_seconds(seconds).value_or(0), 0.0));
  return pause.raised() ? nullptr : parked_at_exit([&] { return real_sleep(module, seconds); });
}

// Whether it is more than select's empty lists, or the end of a stream.
bool is_answer(PyObject* result) {
  if (!result || !PyTuple_Check(result)) return result && PyObject_IsTrue(result) > 0;
  return std::ranges::any_of(std::span(&PyTuple_GET_ITEM(result, 0), Py_SIZE(result)), is_answer);
}

constexpr size_t kMostPauses = 12;
PyMethodDef real_pauses[kMostPauses];

// One instance for each function, and each way of passing arguments.
template <size_t index, typename... Arguments>
PyObject* call_in_pause(PyObject* self, Arguments... arguments) {
  const auto real =
      reinterpret_cast<PyObject* (*)(PyObject*, Arguments...)>(reinterpret_cast<void*>(real_pauses[index].ml_meth));
  if (!watched_state()) return real(self, arguments...);
  Pause pause;
  PyObject* result = pause.raised() ? nullptr : parked_at_exit([&] { return real(self, arguments...); });
  if (is_answer(result)) pause.answer();
  return result;
}

template <size_t... index>
PyCFunction pause_function(size_t wanted, int flags, std::index_sequence<index...>) {
  using bindings::as_method;
  if (flags == METH_VARARGS || flags == METH_NOARGS)
    return std::array{as_method(call_in_pause<index, PyObject*>)...}[wanted];
  if (flags == METH_FASTCALL)
    return std::array{as_method(call_in_pause<index, PyObject* const*, Py_ssize_t>)...}[wanted];
  if (flags == (METH_VARARGS | METH_KEYWORDS))
    return std::array{as_method(call_in_pause<index, PyObject*, PyObject*>)...}[wanted];
  throw std::runtime_error("unexpected signature");
}

}  // namespace

void take_over_sleep(py::handle time) {
  if (!entry_of(time, "sleep")) return;  // gevent or a mock has replaced it.
  Changes changes;
  changes.add(time, "sleep", METH_O, &sleep_for, real_sleep);
  changes.apply();
}

void take_over_pause(py::handle owner, const char* name) {
  static std::vector<const PyMethodDef*> taken;
  PyMethodDef* entry = entry_of(owner, name);
  if (!entry || std::ranges::count(taken, entry) || taken.size() == kMostPauses) return;
  real_pauses[taken.size()] = *entry;
  entry->ml_meth = pause_function(taken.size(), entry->ml_flags, std::make_index_sequence<kMostPauses>{});
  taken.push_back(entry);
}

void take_over_locks(py::handle lock_type, py::handle rlock_type) {
  using Lock = Real<Type::lock>;
  without_blocking = py::make_tuple(false).release().ptr();
  Changes changes;
  add_lock_methods<Type::lock, Grip::plain, Grip::with_block>(changes, lock_type);
  changes.add<Acquire>(lock_type, "acquire_lock", kAcquireFlags, &acquire_lock<Type::lock_by_old_name, Grip::plain>,
                       Real<Type::lock_by_old_name>::acquire);
  changes.add(lock_type, "release_lock", METH_NOARGS, &release_lock<Lock::release, false>, Lock::release);
  add_lock_methods<Type::rlock, Grip::reentrant, Grip::reentrant>(changes, rlock_type);
  changes.add(rlock_type, "_release_save", METH_NOARGS, &release_lock<real_release_save, true>, real_release_save);
  changes.add(rlock_type, "_acquire_restore", kRestoreFlags, &acquire_restore, real_acquire_restore);
  changes.apply();
  take_over_dealloc<Type::lock>(lock_type);
  take_over_dealloc<Type::rlock>(rlock_type);
}

void take_over_simple_queue(py::handle type) {
  Changes changes;
  changes.add(type, "get", METH_METHOD | METH_FASTCALL | METH_KEYWORDS, &get_item, real_get);
  changes.apply();
}

void take_over_semaphores(py::handle type) {
  using R = Real<Type::semaphore>;
  Changes changes;
  changes.add(type, "acquire", METH_FASTCALL | METH_KEYWORDS, &acquire_semaphore, real_semaphore_acquire);
  changes.add(type, "__enter__", METH_NOARGS, &enter_semaphore, real_semaphore_enter);
  changes.add(type, "release", METH_NOARGS, &release_lock<R::release, false>, R::release);
  changes.add(type, "__exit__", METH_FASTCALL, &exit_semaphore, real_semaphore_exit);
  changes.apply();
  take_over_dealloc<Type::semaphore>(type);
}

}  // namespace hangsafe::agent
