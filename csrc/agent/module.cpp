// hangsafe._native.agent, for hangsafe/_record/agent alone. The headers describe each function.
#include <sys/stat.h>
#include <unistd.h>

#include "agent/asgi.h"
#include "agent/blocking.h"
#include "agent/holders.h"
#include "agent/methods.h"
#include "agent/spans.h"
#include "agent/state.h"
#include "agent/turns.h"

namespace hangsafe::bindings {

void bind_agent(py::module_& parent) {
  py::module_ module = parent.def_submodule("agent");
  module.def("start", [](py::object describe, py::object survey, py::object end_turn, double slice_seconds,
                         py::object site, std::vector<std::string> folders) {
    agent::set_library_folders(std::move(folders));
    agent::start_tracking(std::move(site));
    agent::start_turns(std::move(end_turn));
    agent::start_describing(std::move(describe), std::move(survey), slice_seconds);
  });
  module.def("take_over_sleep", agent::take_over_sleep);
  module.def("take_over_pause", agent::take_over_pause);
  // `call()` returns whether what it waited for has come.
  module.def("pause_during", [](double seconds, const py::function& call) {
    agent::Pause pause(seconds);
    if (pause.raised()) throw py::error_already_set();
    const auto has_come =
        py::reinterpret_steal<py::object>(parked_at_exit([&] { return PyObject_CallNoArgs(call.ptr()); }));
    if (!has_come) throw py::error_already_set();
    if (has_come.is(py::bool_(true))) pause.answer();
  });
  module.def("is_asked", agent::is_asked);
  module.def("attend", [] {
    if (!agent::attend()) throw py::error_already_set();
  });
  module.def("begin_trace", agent::begin_trace);
  module.def("trace_spin", [](const py::args&) { agent::trace_spin(); });
  module.def("end_trace", agent::end_trace);
  module.def("digest_of_stack", agent::digest_of_stack);
  module.def("digest_state", agent::digest_state);
  module.def("take_over_locks", agent::take_over_locks);
  module.def("take_over_simple_queue", agent::take_over_simple_queue);
  module.def("take_over_semaphores", agent::take_over_semaphores);
  module.def("node_of_lock", agent::node_of_lock);
  module.def("is_shared", [](py::handle lock) { return agent::is_shared(lock.ptr()); });
  module.def("share_lock", agent::share_lock);
  module.def("is_held_since_before_fork", agent::is_held_since_before_fork);
  module.def("facts_of_lock", agent::facts_of_lock);
  module.def("holds_awaited_lock", agent::holds_awaited_lock);
  module.def("edge_finders", agent::edge_finders);
  module.def("variables_of", agent::variables_of);
  module.def("current_frames", agent::current_frames);
  module.def("plain_attribute", agent::plain_attribute);
  module.def("is_main_thread", [] { return ::gettid() == ::getpid(); });
  module.def("count_threads", [] {
    struct stat folder;  // It has a link for each, and two of its own.
    return ::stat("/proc/self/task", &folder) == 0 ? folder.st_nlink - 2 : 0;
  });
  module.def("is_waiting", [] { return journal::load(this_thread().record().body.serial) != 0; });
  module.def("name_thread", [](const py::str& name) { this_thread().set_name(to_utf8(name)); });
  module.def("mark_timer", [] { this_thread().set_state(journal::State::timer); });
  module.def("mark_housekeeper", [] { this_thread().set_state(journal::State::housekeeper); });
  module.def("count_progress", [] { this_thread().count_progress(); });
  agent::bind_spans(module);
  module.def("asgi_in_spans", agent::asgi_in_spans);
  module.def("place", [](Node& node, journal::Site site) {
    node.body().site = site;
    node.update();
  });
}

}  // namespace hangsafe::bindings
