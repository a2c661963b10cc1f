// The engine for hangsafe.engine. Calls keep the GIL except while they sleep, so a fork never finds the engine's
// state half changed.
#include "engine/engine.h"

#include <set>

#include "bindings/python.h"

namespace hangsafe::bindings {
namespace {

using engine::Engine;

constexpr int64_t kCollectAfterNs = 1'000'000'000;

Engine& the_engine();

// A dropped `done` that is part of a reference cycle is noticed only by the collector, which nothing else will start
// while the program is waiting.
void collect_once(const journal::Wait& wait) {
  thread_local int64_t collected_for = 0;
  if (collected_for == wait.since_ns() || journal::now_ns() - wait.since_ns() < kCollectAfterNs) return;
  collected_for = wait.since_ns();
  if (the_engine().awaiting_done() > 0) parked_at_exit(PyGC_Collect);
}

void sleep_without_gil(journal::Thread& thread, uint32_t bell, journal::Wait* wait, int64_t duration_ns) {
  {
    const WithoutGil released;
    thread.sleep(bell, wait ? std::optional(duration_ns) : std::nullopt);
  }
  if (!wait) return;
  check_signals();
  collect_once(*wait);
  if (&thread.journal() != journal::Journal::current()) throw std::runtime_error("the process forked during this wait");
}

// Each journal has its engine. Those of a parent process are left as they are.
Engine& the_engine() {
  static const journal::Journal* owner = nullptr;
  static Engine* engine = nullptr;
  journal::Journal& journal = this_thread().journal();
  if (owner != &journal) {
    need_watchdog();
    engine = new Engine(journal, sleep_without_gil);
    owner = &journal;
  }
  return *engine;
}

// The GIL is held from the end of the push until the task is in the table.
engine::OpPtr push_task(const py::dict& tasks, const py::int_& key, const py::object& task, const py::str& name,
                        std::vector<engine::VarPtr> reads, std::vector<engine::VarPtr> writes, const py::object& pool,
                        int priority, bool is_async, journal::Site site) {
  const std::string text = to_utf8(name);
  auto* workers = pool.is_none() ? nullptr : pool.cast<engine::Pool*>();
  engine::OpPtr op = the_engine().push(
      {key.cast<uint64_t>(), text, std::move(reads), std::move(writes), workers, priority, is_async, published(site)});
  tasks[key] = task;
  return op;
}

void warn_of_hazard(engine::Var& var, bool write, journal::Site site) {
  static auto& warned = *new std::set<std::pair<journal::Site, journal::Site>>;
  const auto hazard = the_engine().find_hazard(var, write);
  if (!hazard || !warned.emplace(site, hazard->needed_site).second) return;
  const py::tuple facts = py::make_tuple(to_str(hazard->waiter), hazard->waiter_site, site, to_str(hazard->needed),
                                         hazard->needed_site, to_str(hazard->pool), hazard->workers);
  call_python(py::module_::import("hangsafe.hazards").attr("waiting_in_op"), facts);
}

bool wait_for_var(engine::Var& var, bool write, Engine::Timeout timeout) {
  if (var.is_ready(write)) return true;
  const journal::Site site = here();
  if (!timeout) warn_of_hazard(var, write, site);
  return the_engine().wait(var, write, timeout, site);
}

}  // namespace

void bind_engine(py::module_& module) {
  using engine::Op;
  using engine::Pool;
  using engine::Var;

  py::class_<Var, engine::VarPtr>(module, "Var", py::is_final())
      .def(py::init([](const py::str& name) { return std::make_shared<Var>(to_utf8(name)); }))
      .def_property_readonly("name", [](const Var& var) { return to_str(var.name()); })
      .def("wait", wait_for_var);

  // Never freed, because ops and sleeping workers point to it.
  py::class_<Pool, std::unique_ptr<Pool, py::nodelete>>(module, "Pool", py::is_final())
      .def(py::init([](const py::str& name, size_t workers) { return new Pool(to_utf8(name), workers); }))
      .def("take", [](Pool& pool) { return the_engine().take(pool); });

  py::class_<Op, engine::OpPtr>(module, "Op", py::is_final())
      .def_property_readonly("task", &Op::task)
      .def_property_readonly("ready", [](const Op& op) { return the_engine().is_ready(op); })
      .def_property_readonly("started", [](const Op& op) { return the_engine().has_started(op); })
      .def("claim", [](const engine::OpPtr& op) { the_engine().claim(op); })
      .def("hand_to", [](Op& op, Pool& pool) { the_engine().hand_to(op, pool); })
      .def("leave", [](Op& op) { the_engine().leave(op); })
      .def("finish", [](Op& op) { the_engine().finish(op); });

  module.def("push", push_task);
  module.def("inside_op", [] { return the_engine().is_inside_op(); });
  module.def("wait_all", [](Engine::Timeout timeout, bool exiting) {
    return the_engine().wait_all(timeout, exiting, exiting ? 0 : here());
  });
  module.def("abandon", [] { the_engine().abandon(); });
}

}  // namespace hangsafe::bindings
