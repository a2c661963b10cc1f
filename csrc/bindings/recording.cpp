#include "bindings/recording.h"

namespace hangsafe::bindings {

using journal::Edge;
using journal::Id;
using journal::Thread;

Node::Node(journal::Kind kind, std::string_view name, uint16_t flags, journal::Site site) {
  body().kind = kind;
  body().flags = flags;
  body().site = site;
  journal::set_text(body().name, name);
}

// In a forked child, holders other than the thread that forked are gone, and stay so in the graph.
void Node::follow_fork() {
  const journal::Journal* current = &this_thread().journal();
  if (std::exchange(journal_, current) == current) return;
  entry_.close();
  pins_ = 0;
  pinned_for_good_ = false;
  for (Edge& holder : holders_) holder.target = Thread::id_after_fork(holder.target);
}

Id Node::pin() {
  follow_fork();
  if (pins_++ == 0) {
    entry_.open(the_journal());
    body().since_ns = journal::now_ns();
    journal::store(entry_.record().progress, progress_);
    update();
  }
  return entry_.id();
}

void Node::unpin(const journal::Journal* pinned_in) {
  if (pinned_in == journal_ && --pins_ == 0) entry_.close();
}

Id Node::pin_for_good() {
  follow_fork();
  return std::exchange(pinned_for_good_, true) ? entry_.id() : pin();
}

void Node::update() {
  if (!is_shown()) return;
  published(body().site);
  for (size_t i = 0; i < holders_.size(); ++i) published(holders_[i].site);
  entry_.set_edges(holders_);
  entry_.publish();
}

void Node::hold(const Edge& holder) {
  follow_fork();
  holders_.push_back(holder);
  if (holder.target == this_thread().id()) ++this_thread().holds;
  update();
}

bool Node::release(Id holder) {
  follow_fork();
  const auto found =
      std::find_if(holders_.rbegin(), holders_.rend(), [&](auto& edge) { return edge.target == holder; });
  if (found == holders_.rend()) return false;
  holders_.erase(std::next(found).base());
  if (holder == this_thread().id() && this_thread().holds > 0) --this_thread().holds;
  update();
  return true;
}

void Node::clear() {
  follow_fork();
  Thread& thread = this_thread();
  thread.holds = std::max<int>(thread.holds - std::ranges::count(holders_, thread.id(), &Edge::target), 0);
  holders_.clear();
  update();
}

void Node::count_progress() {
  ++progress_;
  if (is_shown()) journal::store(entry_.record().progress, progress_);
}

Edge edge_to(py::handle target) {
  if (PyLong_Check(target.ptr())) {
    const auto id = target.cast<Id>();
    if (id == gil_id()) return {id};
    if (!journal::is_thread(id)) throw py::value_error(std::to_string(id) + " is not a thread's id");
    this_thread();
    return {Thread::id_after_fork(id)};
  }
  if (py::isinstance<Node>(target)) return {target.cast<Node&>().pin_for_good()};
  if (const auto edge = edge_to_stream(target)) return *edge;
  throw py::type_error(std::string("a target must be a Node, a Stream or a thread's id, not ") +
                       Py_TYPE(target.ptr())->tp_name);
}

RecordedWait::RecordedWait(const journal::WaitSpec& spec, std::vector<py::object> targets)
    : spec_(spec), name_(spec.name), targets_(std::move(targets)) {
  spec_.name = name_;
}

RecordedWait::~RecordedWait() {
  exit();
}

bool RecordedWait::is_on_this_thread() const {
  const Thread* thread = Thread::current_if_known();
  return thread && thread->id() == thread_;
}

void RecordedWait::enter() {
  if (wait_) throw std::runtime_error("this wait has already begun");
  Thread& thread = this_thread();
  if (spec_.flags & journal::kRaisable) need_watchdog();
  spec_.site = here();
  journal_ = &thread.journal();
  thread_ = thread.id();
  std::vector<Edge> edges;
  for (const py::object& target : targets_) {
    if (py::isinstance<Node>(target)) {
      edges.push_back({pinned_.emplace_back(&target.cast<Node&>())->pin()});
    } else {
      edges.push_back(edge_to(target));
    }
  }
  wait_ = std::make_unique<journal::Wait>(thread, spec_, edges);
  if (woken_) wait_->wake();
}

void RecordedWait::exit() {
  if (wait_ && !is_on_this_thread()) {
    // Only its own thread may unlink it, and that thread may be gone. Leave it, woken.
    wait_.release()->wake();
  }
  wait_.reset();
  for (Node* node : std::exchange(pinned_, {})) node->unpin(journal_);
  woken_ = false;
}

void RecordedWait::wake() {
  woken_ = true;
  if (wait_) wait_->wake();
}

void RecordedWait::expire() {
  if (wait_) wait_->expire();
}

bool RecordedWait::block() {
  while (true) {
    if (!wait_ || !is_on_this_thread()) throw std::runtime_error("block() belongs inside this wait's `with` block");
    const Thread& thread = wait_->thread();
    const uint32_t bell = thread.bell();
    if (woken_) return true;
    const int64_t duration_ns = wait_->next_sleep_ns();
    if (duration_ns == 0) return false;
    {
      const WithoutGil released;
      thread.sleep(bell, duration_ns);
    }
    check_signals();
  }
}

namespace {

// The Python class Span.
class Span {
 public:
  Span(std::string label, std::optional<double> expected_seconds)
      : label_(std::move(label)), expected_seconds_(expected_seconds) {}

  void enter() {
    Thread& thread = this_thread();
    Thread::Activity activity = thread.activity();
    outer_.emplace_back(thread.id(), activity);
    activity.label = label_;
    activity.site = here();
    if (expected_seconds_) {
      const int64_t until = journal::now_ns() + journal::to_ns(*expected_seconds_);
      activity.expected_until_ns = std::max(activity.expected_until_ns, until);
    } else {
      activity.working = true;
    }
    thread.set_activity(std::move(activity));
  }

  void exit() {
    Thread& thread = this_thread();
    // One Span may be in use by several threads, or by one thread several times over.
    const auto own =
        std::find_if(outer_.rbegin(), outer_.rend(), [&](auto& item) { return item.first == thread.id(); });
    if (own == outer_.rend()) return;
    thread.set_activity(std::move(own->second));
    outer_.erase(std::next(own).base());
    if (!expected_seconds_) thread.count_progress();
  }

 private:
  std::string label_;
  std::optional<double> expected_seconds_;
  std::vector<std::pair<Id, Thread::Activity>> outer_;
};

uint16_t flag_if(bool condition, journal::Flag flag) {
  return condition ? flag : 0;
}

template <auto field>
void bind_text(py::class_<Node>& node, const char* name) {
  node.def_property(
      name, [](Node& self) { return to_str(journal::get_text(self.body().*field)); },
      [](Node& self, const py::str& text) {
        journal::set_text(self.body().*field, to_utf8(text));
        self.update();
      });
}

void bind_node(py::module_& module) {
  using namespace pybind11::literals;
  py::class_<Node> node(module, "Node", py::is_final());
  node.def(py::init([](std::string_view kind, const py::str& name, bool any_of, bool provable) {
             const uint16_t flags = flag_if(any_of, journal::kAnyOf) | flag_if(!provable, journal::kUnprovable);
             return std::make_unique<Node>(journal::intern_kind(kind), to_utf8(name), flags, here());
           }),
           "kind"_a, "name"_a = "", py::kw_only(), "any_of"_a = false, "provable"_a = true);
  bind_text<&journal::Body::name>(node, "name");
  bind_text<&journal::Body::detail>(node, "detail");
  node.def_property(
      "provable", [](Node& self) { return !(self.body().flags & journal::kUnprovable); },
      [](Node& self, bool provable) {
        self.body().flags = (self.body().flags & ~journal::kUnprovable) | flag_if(!provable, journal::kUnprovable);
        self.update();
      });
  node.def(
      "hold",
      [](Node& self, py::handle holder, std::optional<journal::Site> site) {
        Edge edge = holder.is_none() ? Edge{this_thread().id()} : edge_to(holder);
        edge.site = site ? published(*site) : here();
        self.hold(edge);
      },
      "holder"_a = py::none(), "site"_a = py::none());
  node.def(
      "release",
      [](Node& self, py::handle holder) {
        return self.release(holder.is_none() ? this_thread().id() : edge_to(holder).target);
      },
      "holder"_a = py::none());
  node.def("clear", &Node::clear);
  node.def("progress", &Node::count_progress);
  node.def("publish", [](Node& self) { self.pin_for_good(); });
}

void bind_wait(py::module_& module) {
  using namespace pybind11::literals;
  py::class_<RecordedWait>(module, "Wait", py::is_final())
      .def(py::init([](std::string_view kind, std::vector<py::object> targets, const py::str& name, bool any_of,
                       bool provable, std::optional<double> timeout, bool fatal, bool idle, bool raisable) {
             const uint16_t flags = flag_if(any_of, journal::kAnyOf) | flag_if(!provable, journal::kUnprovable) |
                                    flag_if(idle, journal::kIdle) | flag_if(raisable, journal::kRaisable);
             const std::string text = to_utf8(name);
             const journal::WaitSpec spec{journal::intern_kind(kind), text, 0, flags, timeout, fatal};
             return std::make_unique<RecordedWait>(spec, std::move(targets));
           }),
           "kind"_a, "targets"_a = py::tuple(), py::kw_only(), "name"_a = "", "any_of"_a = false, "provable"_a = true,
           "timeout"_a = py::none(), "fatal"_a = false, "idle"_a = false, "raisable"_a = false)
      .def("__enter__",
           [](py::object self) {
             self.cast<RecordedWait&>().enter();
             return self;
           })
      .def("__exit__", [](RecordedWait& self, const py::args&) { self.exit(); })
      .def("wake", &RecordedWait::wake)
      .def("block", &RecordedWait::block)
      .def("expire", &RecordedWait::expire);
}

}  // namespace

void bind_recording(py::module_& module) {
  using namespace pybind11::literals;
  bind_node(module);
  bind_wait(module);
  py::class_<Span>(module, "Span", py::is_final())
      .def("__enter__", &Span::enter)
      .def("__exit__", [](Span& self, const py::args&) { self.exit(); });
  module.def("work", [](const py::str& name) { return Span(to_utf8(name), std::nullopt); }, "name"_a);
  module.def(
      "expect", [](const py::str& name, double seconds) { return Span(to_utf8(name), seconds); }, "name"_a,
      "seconds"_a);
  module.def("set_sleep_hook",
             [](uintptr_t hook) { journal::sleep_hook = reinterpret_cast<journal::SleepHook>(hook); });
  module.def("thread_id", [] { return this_thread().id(); });
  module.def(
      "note",
      [](const py::str& kind, const py::str& text, std::optional<journal::Site> site) {
        the_journal().note(to_utf8(kind), to_utf8(text), this_thread().id(), site ? published(*site) : here());
      },
      "kind"_a, "text"_a = "", "site"_a = py::none());
  module.def("count_step", [] {
    journal::Header& header = the_journal().header();
    const int64_t now_ns = journal::now_ns(), gap_ns = header.last_step_ns ? now_ns - header.last_step_ns : 0;
    journal::store(header.longest_step_gap_ns, std::max(header.longest_step_gap_ns, gap_ns));
    journal::store(header.last_step_ns, now_ns);
    journal::add(header.steps, 1);
    this_thread().count_progress();
  });
}

}  // namespace hangsafe::bindings
