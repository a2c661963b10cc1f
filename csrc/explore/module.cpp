// hangsafe._explore._scheduler. The headers describe each function.
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>

#include "explore/hashes.h"
#include "explore/hooks.h"
#include "explore/points.h"

namespace hangsafe::explore {
namespace {

Nanos nanos_in(py::handle seconds) {
  return seconds.cast<double>() * kSecond;
}

// The keys are those of `Plan.write` in hangsafe_watchdog/explore/plans.py.
Plan plan_from(const py::dict& given) {
  Plan plan{.repetition_limit = given["repetition_limit"].cast<uint64_t>(),
            .leap_limit = given["leap_limit"].cast<uint64_t>(),
            .patience = nanos_in(given["patience"]),
            .time_limit = nanos_in(given["time_limit"]),
            .step = given["step_ns"].cast<Nanos>(),
            .measures_pace = given["surveys"].cast<bool>(),
            .lets_go = given["lets_go"].cast<bool>(),
            .record_path = given["record_path"].cast<std::string>()};
  if (const py::object strategy = given["strategy"]; !strategy.is_none()) {
    plan.strategy = {strategy["seed"].cast<uint64_t>(),
                     strategy["by_priority"].cast<bool>(),
                     strategy["chances"].cast<std::array<double, kSorts>>(),
                     static_cast<Spread>(strategy["spread"].cast<int>()),
                     strategy["expiry_chance"].cast<double>(),
                     strategy["haste_chance"].cast<double>()};
  }
  using Text = std::string;
  for (const py::handle each : given["switches"]) {
    const auto [thread, file, line, moment, visit, to, expired] =
        each.cast<std::tuple<Text, Text, int, Text, uint32_t, Text, Text>>();
    const auto number = std::ranges::find(kMomentNames, moment) - kMomentNames;
    const Place place = file.empty() ? 0 : scheduler().intern({file, line});
    plan.switches.push_back({thread, site_of(place, static_cast<Moment>(number)), visit, to, expired});
  }
  return plan;
}

bool block_on(std::optional<Nanos> deadline, uintptr_t key, const std::vector<std::pair<int, short>>& files,
              uintptr_t semaphore) {
  Condition condition{.key = reinterpret_cast<void*>(key), .semaphore = reinterpret_cast<sem_t*>(semaphore)};
  for (const auto& [file, events] : files) condition.files.push_back({file, events});
  condition.deadline = deadline.value_or(kNever);
  return block(std::move(condition));
}

}  // namespace
}  // namespace hangsafe::explore

PYBIND11_MODULE(_scheduler, module) {
  using namespace hangsafe::explore;
  using namespace pybind11::literals;
  module.def("intercept_locks", intercept_locks);
  module.def("intercept_thread_starts", intercept_thread_starts);
  module.def("intercept_time", intercept_time);
  module.def("intercept", intercept_in_python, "builtin"_a, "hook"_a, "everyone"_a = false);
  module.def("hash_by_order", hash_by_order);
  module.attr("SLEEP_HOOK") = reinterpret_cast<uintptr_t>(&sleep_in_scheduler);

  module.def("begin", [](const py::dict& plan, py::object classify) {
    start_clocks();
    begin(plan_from(plan), std::move(classify));
  });
  module.def("finish", finish);
  module.def("is_controlled", [] { return controlled() != nullptr; });
  module.def("sync_point", [] { sync_point(); });
  module.def("deadline_after", deadline_after);
  module.def("block", block_on, "deadline"_a, "key"_a = 0, "files"_a = py::tuple(), "semaphore"_a = 0);
  module.def("is_readable", [](int file) {
    pollfd wanted{file, POLLIN};
    return ::poll(&wanted, 1, 0) != 0;
  });
  module.def("wall_time", wall_time);
  module.def("notify", [](uintptr_t key) { scheduler().notify(reinterpret_cast<void*>(key)); });
  module.def("notify_at_thread_end", [](uintptr_t key) {
    if (Thread* me = controlled()) me->end_key = reinterpret_cast<void*>(key);
  });
  module.def("note_error", [](const py::bytes& text) { scheduler().note_error(text); });
  module.def("share_tracing", share_tracing);
  module.def("die_with_parent", [] { ::prctl(PR_SET_PDEATHSIG, SIGKILL); });
  module.def("adopt_orphans", [] { ::prctl(PR_SET_CHILD_SUBREAPER, 1); });
}
