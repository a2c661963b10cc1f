// What the bindings share. Everything here needs the GIL, which is also what orders the writers of Python's nodes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "journal/reader.h"
#include "journal/wait.h"
#include "watchdog/interpreter.h"

namespace hangsafe::bindings {

namespace py = pybind11;

// Once the interpreter is finalising, CPython ends a daemon thread that asks for the GIL by unwinding its stack.
// Destructors would then touch Python objects without the GIL, so such a thread is stopped here instead.
template <typename Function>
auto parked_at_exit(Function call) {
  struct Guard {
    bool returned = false;
    ~Guard() {
      while (!returned) ::pause();
    }
  } guard;
  auto result = call();
  guard.returned = true;
  return result;
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    parked_at_exit([this] { return PyEval_RestoreThread(state_), 0; });
  }

 private:
  PyThreadState* state_;
};

// For a function that CPython calls directly: turns what `body` throws into a Python exception.
template <typename Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <typename Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Calls Python code, with at most one argument.
py::object call_python(py::handle function, py::handle argument = {});

// Runs pending signal handlers, and throws what they raise.
void check_signals();

// Any str as bytes, and any bytes as a str.
std::string to_utf8(const py::str& text);
py::str to_str(std::string_view text);

void append_utf8(std::string& text, uint32_t point);

// Both start the runtime if need be.
journal::Journal& the_journal();
journal::Thread& this_thread();

// Starts the runtime, and the watchdog thread if that was put off.
void need_watchdog();

// Starts the watchdog thread if it was put off for a watcher that has since gone.
void replace_lost_watcher();

const watchdog::Interpreter* this_interpreter();

// The id of the GIL's node in the current journal.
journal::Id gil_id();

// Whose a file of code is, and whether the frames beyond this function are a forked child's parent's. No GIL is needed.
enum class Owner { hangsafe, standard_library, package, user };
Owner owner_of(const std::string& file);
bool starts_child(const std::string& file, const std::string& function);

// The user's line, entered in the journal.
journal::Site here();

// The same, with the name of an op, which must be a str.
journal::Site label(PyObject* name);

// Makes sure that the journal can name a site, which may date from before a fork.
journal::Site published(journal::Site site);

py::dict snapshot_to_python(const journal::Snapshot& snapshot);

void bind_sites(py::module_& module);
void bind_recording(py::module_& module);
void bind_streams(py::module_& module);
void bind_driver_wait(py::module_& module);
void bind_launch(py::module_& module);
void bind_recorder(py::module_& module);
void bind_watching(py::module_& module);
void bind_engine(py::module_& module);
void bind_agent(py::module_& module);

}  // namespace hangsafe::bindings
