#include "bindings/plain_data.h"

#include <climits>

namespace hangsafe::bindings {
namespace {

using namespace pybind11::literals;
using journal::get_text;

// In the order of the enumerations that they name.
constexpr std::array kModeNames{"all", "any", "gone"};
constexpr std::array kExcuseNames{"", "work", "sleep", "terminal"};
constexpr std::array kStateNames{"",      "worker",      "blocked", "queued", "running", "awaiting-done",
                                 "timer", "housekeeper", "unnamed"};
constexpr std::array kVerdictNames{"", "deadlock", "stalled", "slow", "behind"};

template <typename Names, typename Value>
const char* name_of(const Names& names, Value value) {
  return static_cast<size_t>(value) < names.size() ? names[static_cast<size_t>(value)] : "";
}

template <typename Number>
py::object none_if_zero(Number number) {
  return number ? py::cast(number) : py::none();
}

class SnapshotWriter {
 public:
  explicit SnapshotWriter(const journal::Image& image) : image_(image), sites_(journal::read_sites(image)) {}

  py::dict node(const graph::Node& node, const journal::Snapshot::Source& source) {
    const journal::Body body = source.record ? source.record->body : gone_thread(node.id);
    py::list target_sites;
    for (journal::Site id : source.target_sites) target_sites.append(site(id));
    return py::dict(
        "id"_a = node.id, "targets"_a = node.targets, "mode"_a = name_of(kModeNames, node.mode),
        "provable"_a = node.provable, "version"_a = node.version,
        "wait"_a = node.wait ? wait(*node.wait, body) : py::none(), "idle"_a = node.idle, "progress"_a = node.progress,
        "activity"_a = node.activity, "excuse"_a = name_of(kExcuseNames, node.excuse),
        "expected_for"_a = node.expected_for, "kind"_a = to_str(node.thread ? "thread" : image_.kind_name(body.kind)),
        "name"_a = to_str(get_text(body.name)), "detail"_a = to_str(get_text(body.detail)),
        "state"_a = name_of(kStateNames, body.state), "site"_a = site(body.site), "target_sites"_a = target_sites,
        "since_ns"_a = body.since_ns, "tid"_a = node.thread ? body.index : 0,
        "pause"_a = body.flags & journal::kPausing ? pause(body) : py::none(),
        "stream"_a = source.marker ? stream(*source.marker) : py::none());
  }

  py::dict event(const journal::Event& event) {
    return py::dict("time_ns"_a = event.time_ns, "kind"_a = to_str(get_text(event.kind)),
                    "text"_a = to_str(get_text(event.text)), "thread"_a = event.thread,
                    "site"_a = site(static_cast<journal::Site>(event.site)));
  }

 private:
  journal::Body gone_thread(journal::Id id) const {
    journal::Body body{};
    for (const journal::Event& event : image_.events) {
      if (event.thread != id || get_text(event.kind) != "thread-exit") continue;
      journal::set_text(body.name, get_text(event.text));
      body.since_ns = event.time_ns;
    }
    return body;
  }

  py::object site(journal::Site id) {
    const auto found = sites_.find(id);
    if (found == sites_.end()) return py::none();
    py::object& made = made_sites_[id];
    if (!made) made = py::make_tuple(to_str(found->second.file), found->second.line, to_str(found->second.function));
    return made;
  }

  py::object labelled_op(uint64_t word) const {
    const auto found = sites_.find(static_cast<journal::Site>(word >> 32));
    if (found == sites_.end()) return py::none();
    return py::make_tuple(to_str(found->second.name), to_str(found->second.file), found->second.line);
  }

  py::object wait(const graph::Waiting& wait, const journal::Body& body) {
    return py::dict("serial"_a = wait.serial, "kind"_a = to_str(image_.kind_name(body.wait_kind)),
                    "name"_a = to_str(get_text(body.wait_name)), "site"_a = site(body.site),
                    "since_ns"_a = wait.since_ns, "seconds"_a = wait.seconds, "quiet_for"_a = wait.quiet_for,
                    "deadline_ns"_a = none_if_zero(body.deadline_ns), "raisable"_a = wait.raisable);
  }

  py::object pause(const journal::Body& body) const {
    return py::dict("again"_a = (body.flags & journal::kAgain) != 0, "until_ns"_a = none_if_zero(body.deadline_ns));
  }

  py::object stream(const journal::Marker& marker) const {
    const auto submitted = static_cast<uint32_t>(marker.submitted);
    const auto& words = marker.words;
    return py::dict("submitted"_a = submitted, "sequence"_a = static_cast<uint32_t>(words[0]),
                    "busy"_a = submitted != static_cast<uint32_t>(words[0]), "op"_a = labelled_op(words[0]),
                    "graph_sequence"_a = static_cast<uint32_t>(words[1]), "graph_op"_a = labelled_op(words[1]),
                    "words"_a = py::make_tuple(words[0], words[1], words[2], words[3]));
  }

  const journal::Image& image_;
  std::unordered_map<journal::Site, journal::SiteText> sites_;
  std::unordered_map<journal::Site, py::object> made_sites_;
};

// An optional key of a dict. Its Python string is made once, as a graph may have 100,000 nodes.
class Key {
 public:
  explicit Key(const char* name) : name_(name), key_(PyUnicode_InternFromString(name)) {}

  py::handle find(py::handle dict) const {
    PyObject* value = PyDict_GetItemWithError(dict.ptr(), key_);
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value == Py_None ? nullptr : value;
  }

  // Returns whether the key is there.
  template <typename Value>
  bool read(py::handle dict, Value& value) const {
    try {
      const py::handle found = find(dict);
      if (found) value = found.cast<Value>();
      return static_cast<bool>(found);
    } catch (const py::cast_error&) {
      throw py::type_error(std::string("a node's \"") + name_ + "\" cannot be " + to_utf8(py::repr(find(dict))));
    }
  }

  // pybind11's general conversion of a sequence would take longer than the solver.
  void read_ids(py::handle dict, std::vector<graph::Id>& ids) const {
    const py::handle found = find(dict);
    if (!found || !PyList_CheckExact(found.ptr())) return void(read(dict, ids));
    ids.resize(PyList_GET_SIZE(found.ptr()));
    for (size_t i = 0; i < ids.size(); ++i) {
      ids[i] = PyLong_AsUnsignedLong(PyList_GET_ITEM(found.ptr(), i));  // The long long form is several times slower.
      if (ids[i] == ULONG_MAX && PyErr_Occurred()) {
        PyErr_Clear();
        return void(read(dict, ids));
      }
    }
  }

  bool is(py::handle dict, const char* text) const {
    const py::handle found = find(dict);
    return found && spells(found, text);
  }

  template <typename Names, typename Value>
  void read_name(py::handle dict, const Names& names, Value& value) const {
    const py::handle given = find(dict);
    if (!given) return;
    const auto found = std::ranges::find_if(names, [&](const char* name) { return spells(given, name); });
    if (found == names.end()) {
      std::string text;
      read(dict, text);
      throw py::value_error(std::string("unknown ") + name_ + " \"" + text + "\"");
    }
    value = static_cast<Value>(found - names.begin());
  }

 private:
  static bool spells(py::handle value, const char* text) {
    return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), text) == 0;
  }

  const char* name_;
  PyObject* key_;
};

graph::Waiting wait_from_python(py::handle dict) {
  static const Key serial("serial"), since_ns("since_ns"), seconds("seconds"), quiet_for("quiet_for");
  static const Key raisable("raisable");
  if (!PyDict_Check(dict.ptr())) throw py::type_error("a node's \"wait\" must be a dict or None");
  graph::Waiting wait;
  serial.read(dict, wait.serial);
  since_ns.read(dict, wait.since_ns);
  seconds.read(dict, wait.seconds);
  quiet_for.read(dict, wait.quiet_for);
  raisable.read(dict, wait.raisable);
  return wait;
}

graph::Node node_from_python(py::handle dict) {
  static const Key id("id"), targets("targets"), mode("mode"), provable("provable"), version("version"), wait("wait");
  static const Key idle("idle"), progress("progress"), activity("activity"), excuse("excuse");
  static const Key expected_for("expected_for"), kind("kind"), state("state"), guessed("guessed"),
      moved_ago("moved_ago");
  graph::Node node;
  if (!PyDict_Check(dict.ptr()) || !id.read(dict, node.id))
    throw py::type_error("a node must be a dict with an \"id\"");
  targets.read_ids(dict, node.targets);
  mode.read_name(dict, kModeNames, node.mode);
  provable.read(dict, node.provable);
  version.read(dict, node.version);
  idle.read(dict, node.idle);
  guessed.read(dict, node.guessed);
  progress.read(dict, node.progress);
  activity.read(dict, node.activity);
  moved_ago.read(dict, node.moved_ago);
  excuse.read_name(dict, kExcuseNames, node.excuse);
  expected_for.read(dict, node.expected_for);
  if (const py::handle found = wait.find(dict)) node.wait = wait_from_python(found);
  node.thread = node.wait || kind.is(dict, "thread");
  node.worker = node.thread && state.is(dict, "worker");
  return node;
}

}  // namespace

py::dict status_to_python(const journal::Image& image) {
  const journal::Header& header = image.header;
  std::array<std::optional<double>, journal::kKinds> oldest;
  for (const journal::Record& record : image.records) {
    const journal::Body& body = record.body;
    if (!journal::is_waiting(record) || (body.flags & journal::kIdle) || body.wait_kind >= journal::kKinds) continue;
    const double seconds = journal::seconds_between(body.since_ns, image.now_ns);
    oldest[body.wait_kind] = std::max(oldest[body.wait_kind].value_or(0), seconds);
  }
  py::dict oldest_waits, durations;
  for (journal::Kind kind = 0; kind < journal::kKinds; ++kind) {
    const journal::KindEntry& entry = header.kinds[kind];
    if (oldest[kind]) oldest_waits[to_str(image.kind_name(kind))] = *oldest[kind];
    if (std::ranges::any_of(entry.waits, std::identity{})) {
      durations[to_str(image.kind_name(kind))] =
          py::dict("counts"_a = std::to_array(entry.waits), "seconds"_a = entry.waited_ns * 1e-9);
    }
  }
  return py::dict("pid"_a = header.pid, "start_ticks"_a = header.start_ticks, "pid_namespace"_a = header.pid_namespace,
                  "uid"_a = image.uid, "role"_a = header.is_worker ? "worker" : "main", "alive"_a = image.alive,
                  "exited"_a = header.exited != 0, "overflowed"_a = header.unrecorded != 0, "now_ns"_a = image.now_ns,
                  "started_ns"_a = header.started_ns, "heartbeat_ns"_a = header.heartbeat_ns,
                  "pending_ops"_a = header.pending_ops, "finished_ops"_a = header.finished_ops,
                  "steps"_a = header.steps, "incidents"_a = header.incidents, "oldest_waits"_a = oldest_waits,
                  "wait_durations"_a = durations, "last_step_ns"_a = header.last_step_ns,
                  "longest_step_gap_ns"_a = header.longest_step_gap_ns, "oldest_work_ns"_a = header.oldest_work_ns,
                  "finished_work"_a = header.finished_work);
}

py::list stacks_to_python(std::string_view stacks, const journal::Image& image) {
  std::unordered_map<uint32_t, std::string_view> names;
  for (const journal::Record& record : image.records) {
    const journal::Body& body = record.body;
    if (journal::is_thread(body.id) && !(body.flags & journal::kMoreEdges)) names[body.index] = get_text(body.name);
  }
  names.try_emplace(image.header.pid, "MainThread");
  auto field = [&] {
    const std::string text(stacks.substr(0, stacks.find('\0')));
    stacks.remove_prefix(std::min(text.size() + 1, stacks.size()));
    return text;
  };
  py::list threads, frames;
  while (!stacks.empty()) {
    const long line = std::strtol(field().c_str(), nullptr, 10);
    const std::string function = field(), file = field();
    if (line >= 0) {
      frames.append(py::make_tuple(to_str(file), line, to_str(function)));
      continue;
    }
    const auto tid = static_cast<uint32_t>(std::strtoul(function.c_str(), nullptr, 10));
    frames = py::list();
    threads.append(
        py::dict("tid"_a = tid, "name"_a = to_str(names[tid]), "holds_gil"_a = file == "gil", "frames"_a = frames));
  }
  threads.attr("reverse")();  // CPython lists the newest thread first.
  return threads;
}

py::dict snapshot_to_python(const journal::Snapshot& snapshot) {
  const journal::Header& header = snapshot.image.header;
  SnapshotWriter writer(snapshot.image);
  py::list nodes, events;
  for (size_t i = 0; i < snapshot.nodes.size(); ++i) nodes.append(writer.node(snapshot.nodes[i], snapshot.sources[i]));
  for (const journal::Event& event : snapshot.image.events) events.append(writer.event(event));

  py::dict result = status_to_python(snapshot.image);
  result["nodes"] = nodes;
  result["events"] = events;
  result["stacks"] = stacks_to_python(snapshot.image.stacks, snapshot.image);
  result["incident"] = py::none();
  if (const std::string_view verdict = name_of(kVerdictNames, header.incident_verdict); !verdict.empty()) {
    result["incident"] =
        py::dict("id"_a = header.incident_id, "verdict"_a = verdict, "victim"_a = none_if_zero(header.incident_victim),
                 "message"_a = to_str(get_text(header.mailbox.message)));
  }
  return result;
}

py::dict finding_to_python(const graph::Finding& finding) {
  return py::dict("key"_a = finding.key, "new"_a = finding.is_new,
                  "verdict"_a = name_of(kVerdictNames, finding.verdict), "waiters"_a = finding.waiters,
                  "roots"_a = finding.roots, "quiet_for"_a = finding.quiet_for,
                  "victim"_a = none_if_zero(finding.victim));
}

std::vector<graph::Node> nodes_from_python(const py::sequence& nodes) {
  std::vector<graph::Node> result;
  const py::tuple all(nodes);
  const size_t count = all.size();
  result.reserve(count);
  auto at = [&](size_t i) { return PyTuple_GET_ITEM(all.ptr(), std::min(i, count - 1)); };
  for (size_t i = 0; i < count; ++i) {
    // Waiting for scattered memory is most of the time here.
    if (PyObject* soon = at(i + 4); PyDict_Check(soon)) {
      const auto* keys = reinterpret_cast<const char*>(reinterpret_cast<PyDictObject*>(soon)->ma_keys);
      for (int offset : {0, 64, 128}) __builtin_prefetch(keys + offset);
    }
    __builtin_prefetch(at(i + 8));
    result.push_back(node_from_python(at(i)));
  }
  return result;
}

}  // namespace hangsafe::bindings
