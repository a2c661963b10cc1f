// Streams: nodes whose progress a GPU writes into the journal. Nothing here calls CUDA.
#include <sys/prctl.h>

#include "bindings/recording.h"

namespace hangsafe::bindings {
namespace {

constexpr int64_t kSpinNs = 50'000;
constexpr int64_t kShortestSleepNs = 20'000;
constexpr int64_t kLongestSleepNs = 4'000'000;
constexpr int64_t kSleepDivisor = 64;  // Sleeping for this part of the time so far bounds the overshoot to match.
constexpr int64_t kCheckEveryNs = 200'000'000;
constexpr size_t kMostDependencies = 40;

// By default the kernel may add 50 microseconds to each sleep, which is as long as the short ones are.
class PreciseSleeps {
 public:
  PreciseSleeps() : slack_(::prctl(PR_GET_TIMERSLACK)) { ::prctl(PR_SET_TIMERSLACK, 1000); }
  ~PreciseSleeps() { ::prctl(PR_SET_TIMERSLACK, slack_); }

 private:
  int slack_;
};

class Stream {
 public:
  explicit Stream(const py::str& name) : journal_(the_journal()), name_(to_utf8(name)) {
    static const journal::Kind kind = journal::intern_kind("stream");
    need_watchdog();
    entry_.body.site = here();
    const int slot = journal_.marker_slots().take();
    if (slot < 0)
      throw std::runtime_error("at most " + std::to_string(journal::kStreams) + " streams can exist at once");
    marker_ = &journal_.marker(slot);
    words_ = marker_->words;
    const journal::Marker zero{};
    journal::store_words(marker_, &zero, sizeof zero);
    entry_.open(journal_);
    entry_.body.kind = kind;
    entry_.body.flags = journal::kStream;
    entry_.body.index = slot;
    entry_.body.since_ns = journal::now_ns();
    journal::set_text(entry_.body.name, name_);
    entry_.publish();
    all().push_back(this);
  }

  ~Stream() {
    std::erase(all(), this);
    entry_.close();
    journal_.marker_slots().give_back(entry_.body.index);
  }

  static std::vector<Stream*>& all() {
    static auto* streams = new std::vector<Stream*>;
    return *streams;
  }

  uintptr_t marker_address() const { return reinterpret_cast<uintptr_t>(marker_); }
  uint32_t submitted() const { return submitted_; }
  bool is_inherited() const { return &journal_ != journal::Journal::current(); }

  uint32_t next() {
    journal::store(marker_->submitted, ++submitted_);
    return submitted_;
  }

  void read_marker_from(uintptr_t address) {
    if (address == 0 || address % 8 != 0)
      throw py::value_error("a marker's address must be a multiple of 8, and not 0");
    words_ = reinterpret_cast<const uint64_t*>(address);
  }

  bool reached(uint32_t sequence) const {
    const uint64_t word = journal::load(words_[0]);
    if (words_ != marker_->words) journal::store_words(marker_->words, copy_words().data(), sizeof marker_->words);
    return journal::reached(word, sequence);
  }

  // An `until` of 0 means no end, so at the wrap the edge ends one op early.
  journal::Edge edge(uint32_t until) const { return {entry_.id(), 0, until ? until : UINT32_MAX}; }

  void wait(uint32_t sequence, const py::object& check, std::optional<double> timeout) {
    static const journal::Kind kind = journal::intern_kind("stream");
    refuse_if_inherited();
    journal::Thread& thread = this_thread();
    const journal::Edge target = edge(sequence);
    journal::Wait wait(thread, {kind, name_, here(), journal::kRaisable, timeout}, {&target, 1});
    const int64_t started_ns = journal::now_ns();
    while (!reached(sequence)) {
      const int64_t duration_ns = wait.next_sleep_ns(kCheckEveryNs);
      if (duration_ns == 0) {
        py::set_error(PyExc_TimeoutError,
                      py::str("stream {!r} was not done after {:g} s").format(to_str(name_), *timeout));
        throw py::error_already_set();
      }
      if (poll(thread, sequence, started_ns, journal::now_ns() + duration_ns)) return;
      check_signals();
      if (!check.is_none()) call_python(check);
    }
  }

  void depend(uint32_t sequence, py::handle target, std::optional<uint32_t> until) {
    refuse_if_inherited();
    journal::Edge added =
        until && py::isinstance<Stream>(target) ? target.cast<Stream&>().edge(*until) : edge_to(target);
    added.site = sequence;
    std::erase_if(dependencies_, [&](const journal::Edge& old) { return reached(old.site + 1); });
    // The oldest are the ones that the GPU will meet first. A missing edge never proves too much.
    if (dependencies_.size() < kMostDependencies) dependencies_.push_back(added);
    if (entry_.set_edges(dependencies_)) entry_.publish();
  }

 private:
  std::array<uint64_t, 4> copy_words() const {
    std::array<uint64_t, 4> words;
    journal::load_words(words.data(), words_, sizeof words);
    return words;
  }

  void refuse_if_inherited() const {
    if (is_inherited()) throw std::runtime_error("stream \"" + name_ + "\" cannot be used in a forked child");
  }

  // Returns whether the sequence was reached before `until_ns` or a ring.
  bool poll(const journal::Thread& thread, uint32_t sequence, int64_t started_ns, int64_t until_ns) const {
    const uint32_t bell = thread.bell();
    const WithoutGil released;
    while (journal::now_ns() - started_ns < kSpinNs) {
      if (reached(sequence)) return true;
    }
    const PreciseSleeps precise;
    for (int64_t now; (now = journal::now_ns()) < until_ns && thread.bell() == bell;) {
      thread.sleep(bell, std::clamp((now - started_ns) / kSleepDivisor, kShortestSleepNs, kLongestSleepNs), true);
      if (reached(sequence)) return true;
    }
    return false;
  }

  journal::Journal& journal_;
  std::string name_;
  journal::Entry entry_;
  journal::Marker* marker_;
  const uint64_t* words_;
  uint32_t submitted_ = 0;
  std::vector<journal::Edge> dependencies_;
};

}  // namespace

std::span<const journal::Edge> edges_to_busy_streams() {
  static auto& edges = *new std::vector<journal::Edge>;
  edges.clear();
  for (const Stream* stream : Stream::all()) {
    if (!stream->is_inherited() && !stream->reached(stream->submitted()))
      edges.push_back(stream->edge(stream->submitted()));
  }
  return edges;
}

std::optional<journal::Edge> edge_to_stream(py::handle target) {
  if (!py::isinstance<Stream>(target)) return std::nullopt;
  const Stream& stream = target.cast<Stream&>();
  return stream.edge(stream.submitted());
}

uint32_t next_in_stream(py::handle stream) {
  return stream.cast<Stream&>().next();
}

void bind_streams(py::module_& module) {
  using namespace pybind11::literals;
  py::class_<Stream>(module, "Stream", py::is_final())
      .def(py::init<const py::str&>(), "name"_a)
      .def_property_readonly("marker_address", &Stream::marker_address)
      .def_property_readonly("submitted", &Stream::submitted)
      .def("next", &Stream::next)
      .def("reached", &Stream::reached, "sequence"_a)
      .def("wait", &Stream::wait, "sequence"_a, "check"_a, "timeout"_a = py::none())
      .def("read_marker_from", &Stream::read_marker_from, "address"_a)
      .def("depend", &Stream::depend, "sequence"_a, "target"_a, "until"_a = py::none());
  module.def("marker_region", [] {
    // Where pages are larger than the header, the region starts with the journal.
    const size_t page = ::sysconf(_SC_PAGESIZE);
    the_journal().marker_slots();
    const size_t start = journal::Offsets::markers / page * page;
    const size_t end = (journal::Offsets::records + page - 1) / page * page;
    return std::pair(reinterpret_cast<uintptr_t>(the_journal().bytes() + start), end - start);
  });
}

}  // namespace hangsafe::bindings
