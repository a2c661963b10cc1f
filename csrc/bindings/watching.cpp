// Reading journals, solving and judging. None of this starts the runtime, except reading the process's own journal.
#include "bindings/plain_data.h"
#include "watchdog/sampler.h"

namespace hangsafe::bindings {
namespace {

std::string to_path(const py::object& path) {
  PyObject* bytes = nullptr;
  if (!PyUnicode_FSConverter(path.ptr(), &bytes)) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(bytes);
}

// The Python class Reader.
class WatchedJournal {
 public:
  explicit WatchedJournal(const py::object& path) : reader_(std::make_shared<journal::Reader>(to_path(path))) {}

  py::dict status() const { return status_to_python(reader().read(journal::Depth::threads)); }

  py::dict snapshot(std::optional<int> pid) {
    const journal::Image image = reader().read(journal::Depth::everything);
    journal::Snapshot snapshot(image);
    if (pid) {
      if (!sampler_ || sampler_->pid() != *pid) sampler_.emplace(*pid);
      sampler_->sample(snapshot);
      sampler_->annotate(snapshot);
    }
    return snapshot_to_python(snapshot);
  }

  void fail_wait(uint64_t serial, const py::str& message) const { reader().fail_wait(serial, to_utf8(message)); }
  void ask(double seconds) const { reader().ask(seconds); }
  void close() { reader_.reset(); }

  py::object stacks(double timeout) const {
    const journal::Image image = reader().read(journal::Depth::threads);
    const auto asked = reader_;  // Another thread may close this one meanwhile.
    std::optional<std::string> answer;
    {
      const WithoutGil released;
      answer = asked->ask_for_stacks(timeout);
    }
    return answer ? py::object(stacks_to_python(*answer, image)) : py::none();
  }

 private:
  const journal::Reader& reader() const {
    if (!reader_) throw py::value_error("the reader is closed");
    return *reader_;
  }

  std::shared_ptr<const journal::Reader> reader_;
  std::optional<watchdog::Sampler> sampler_;
};

py::dict solve_nodes(const py::sequence& nodes) {
  using namespace pybind11::literals;
  const graph::Solution solution = graph::solve(nodes_from_python(nodes));
  return py::dict("deadlocked"_a = solution.deadlocked, "cores"_a = solution.cores, "roots"_a = solution.roots);
}

py::list observe_nodes(graph::Judge& judge, const py::sequence& nodes, std::optional<double> now) {
  py::list findings;
  for (const graph::Finding& finding :
       judge.observe(nodes_from_python(nodes), now.value_or(journal::now_ns() * 1e-9))) {
    findings.append(finding_to_python(finding));
  }
  return findings;
}

}  // namespace

void bind_watching(py::module_& module) {
  using namespace pybind11::literals;
  py::class_<WatchedJournal>(module, "Reader", py::is_final())
      .def(py::init<const py::object&>(), "path"_a)
      .def("status", &WatchedJournal::status)
      .def("snapshot", &WatchedJournal::snapshot, "pid"_a = py::none())
      .def("fail_wait", &WatchedJournal::fail_wait, "serial"_a, "message"_a = "")
      .def("ask", &WatchedJournal::ask, "seconds"_a)
      .def("stacks", &WatchedJournal::stacks, "timeout"_a = 1.0)
      .def("close", &WatchedJournal::close);
  py::class_<graph::Judge>(module, "Judge", py::is_final())
      .def(py::init<double, double>(), "stall_after"_a, "longest_gap"_a = thresholds::LONGEST_GAP_S)
      .def("quiet_for", &graph::Judge::quiet_for, "thread"_a)
      .def("observe", observe_nodes, "nodes"_a, "now"_a = py::none())
      .def_property_readonly("suspicious", &graph::Judge::suspicious);
  py::module_ numbers = module.def_submodule("thresholds");
#define THRESHOLD(name, value) numbers.attr(#name) = thresholds::name;
#include "graph/thresholds.inc"
#undef THRESHOLD
  module.def("solve", solve_nodes, "nodes"_a);
  module.def(
      "read_journal", [](const py::object& path) { return WatchedJournal(path).snapshot(std::nullopt); }, "path"_a);
  module.def("snapshot", [] {
    const journal::Image image = journal::Reader(the_journal()).read(journal::Depth::everything);
    return snapshot_to_python(journal::Snapshot(image));
  });
  module.def("journal_path", []() -> py::object {
    const std::string& path = the_journal().path();
    if (path.empty()) return py::none();
    return py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(path.c_str()));
  });
}

}  // namespace hangsafe::bindings
