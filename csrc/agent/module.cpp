// hangsafe._native.agent, for hangsafe/_record/agent alone. The headers describe each function.
#include <unistd.h>

#include "agent/blocking.h"
#include "agent/holders.h"
#include "agent/methods.h"

namespace hangsafe::bindings {

void bind_agent(py::module_& parent) {
  py::module_ module = parent.def_submodule("agent");
  module.def("start",
             [](py::object describe, double refresh_seconds, py::object site, std::vector<std::string> folders) {
               agent::set_library_folders(std::move(folders));
               agent::start_tracking(std::move(site));
               agent::start_describing(std::move(describe), refresh_seconds);
             });
  module.def("take_over_locks", agent::take_over_locks);
  module.def("take_over_simple_queue", agent::take_over_simple_queue);
  module.def("take_over_semaphores", agent::take_over_semaphores);
  module.def("node_of_lock", agent::node_of_lock);
  module.def("is_shared", [](py::handle lock) { return agent::is_shared(lock.ptr()); });
  module.def("share_lock", agent::share_lock);
  module.def("is_held_since_before_fork", agent::is_held_since_before_fork);
  module.def("facts_of_lock", agent::facts_of_lock);
  module.def("awaited_objects", agent::awaited_objects);
  module.def("variables_of", agent::variables_of);
  module.def("current_frames", agent::current_frames);
  module.def("plain_attribute", agent::plain_attribute);
  module.def("is_main_thread", [] { return ::gettid() == ::getpid(); });
  module.def("is_waiting", [] { return journal::load(this_thread().record().body.serial) != 0; });
  module.def("name_thread", [](const py::str& name) { this_thread().set_name(to_utf8(name)); });
  module.def("count_progress", [] { this_thread().count_progress(); });
  module.def("place", [](Node& node, journal::Site site) {
    node.body().site = site;
    node.update();
  });
}

}  // namespace hangsafe::bindings
