// The module, and the start and end of the runtime.
#include <sys/prctl.h>

#include <system_error>

#include "bindings/python.h"
#include "watchdog/watchdog.h"

namespace hangsafe::bindings {
namespace {

// Never freed: a forked child has no thread to join, and daemon threads outlive static destructors.
watchdog::Watchdog* the_watchdog = nullptr;
int watchdog_pid = 0;

// Kept, because nothing can be imported once the interpreter is shutting down.
py::handle make_deadlock_error;

void stop_watchdog() {
  if (watchdog_pid == ::getpid()) the_watchdog->stop();
}

py::str start_runtime(const py::bytes& directory, bool small, double stall_after, bool raise_deadlocks,
                      const py::bytes& watcher_lock, std::vector<std::string> reporter, bool lazy_watchdog) {
  const watchdog::Interpreter* interpreter = this_interpreter();
  if (journal::Journal::current()) return py::str("");
  journal::Journal& journal = journal::Journal::open(directory, small);
  the_watchdog =
      new watchdog::Watchdog(journal, {stall_after, raise_deadlocks, watcher_lock, std::move(reporter), interpreter});
  watchdog_pid = ::getpid();
  // C's handlers run after the interpreter is gone, so a hang while it shuts down is still seen.
  [[maybe_unused]] static const int once = std::atexit(stop_watchdog);
  if (!lazy_watchdog) the_watchdog->start();
  this_thread();
  return to_str(journal.problem());
}

void raise_deadlock(uint64_t serial) {
  py::object frozen = py::none();
  if (const auto image = the_watchdog->frozen_for(serial)) frozen = snapshot_to_python(journal::Snapshot(*image));
  if (!make_deadlock_error) py::module_::import("hangsafe.errors");
  const py::object error = call_python(make_deadlock_error, frozen);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
}

void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const journal::WaitFailed& failed) {
    try {
      raise_deadlock(failed.serial);
    } catch (py::error_already_set& error) {
      error.restore();
    }
  } catch (const journal::BadJournal& error) {
    PyErr_SetObject(PyExc_ValueError, to_str(error.what()).ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), to_str(error.what())).ptr());
  }
}

// Reads threading's own table, because current_thread() would make objects and take locks for a foreign thread.
void name_thread(journal::Thread& thread) {
  if (::gettid() == ::getpid()) thread.set_name("MainThread");
  const py::handle threading = PyDict_GetItemString(PyImport_GetModuleDict(), "threading");
  const py::object active = threading ? py::getattr(threading, "_active", py::none()) : py::none();
  if (!py::isinstance<py::dict>(active)) return;
  const py::handle known = PyDict_GetItem(active.ptr(), py::int_(PyThread_get_thread_ident()).ptr());
  const py::object name = known ? py::getattr(known, "_name", py::none()) : py::none();
  if (py::isinstance<py::str>(name)) thread.set_name(to_utf8(name));
}

}  // namespace

py::object call_python(py::handle function, py::handle argument) {
  PyObject* result =
      parked_at_exit([&] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::string to_utf8(const py::str& text) {
  Py_ssize_t size;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) return std::string(bytes, size);
  PyErr_Clear();
  return py::bytes(text.attr("encode")("utf-8", "backslashreplace"));
}

py::str to_str(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.empty() ? "" : text.data(), text.size(), "replace");
  if (!decoded) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(decoded);
}

journal::Journal& the_journal() {
  if (!journal::Journal::current()) call_python(py::module_::import("hangsafe._record.runtime").attr("start"));
  return *journal::Journal::current();
}

void need_watchdog() {
  the_journal();
  the_watchdog->start();
}

void replace_lost_watcher() {
  if (watchdog_pid == ::getpid() && the_watchdog->is_needed()) the_watchdog->start();
}

journal::Id gil_id() {
  return journal::load(the_journal().header().gil.node);
}

journal::Thread& this_thread() {
  if (journal::Thread* known = journal::Thread::current_if_known()) return *known;
  the_journal();
  journal::Thread& thread = journal::Thread::current();
  name_thread(thread);
  return thread;
}

}  // namespace hangsafe::bindings

PYBIND11_MODULE(_native, module) {
  using namespace hangsafe;
  using namespace hangsafe::bindings;
  using namespace pybind11::literals;

  py::register_local_exception_translator(translate_error);
  module.attr("FORMAT_VERSION") = journal::kFormatVersion;
  module.attr("WAIT_BUCKETS") = py::tuple(py::cast(journal::kWaitBuckets));
  module.def("start", start_runtime, py::kw_only(), "directory"_a, "small"_a, "stall_after"_a, "raise_deadlocks"_a,
             "watcher_lock"_a, "reporter"_a, "lazy_watchdog"_a = false);
  module.def("need_watchdog", need_watchdog);
  module.def("allow_tracer", [](unsigned long pid) { ::prctl(PR_SET_PTRACER, pid, 0, 0, 0); });
  module.def("started", [] { return journal::Journal::current() != nullptr; });
  module.def("stop", stop_watchdog);
  module.def("on_deadlock", [](py::object function) { make_deadlock_error = function.release(); });
  module.def("gil", gil_id);
  bind_sites(module);
  bind_recording(module);
  bind_streams(module);
  bind_driver_wait(module);
  bind_launch(module);
  bind_recorder(module);
  bind_watching(module);
  bind_engine(module);
#ifndef HANGSAFE_UNKNOWN_PYTHON
  bind_agent(module);
#endif
}
