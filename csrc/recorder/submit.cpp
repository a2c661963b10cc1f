// Calls that add work to a stream, and the markers that tell how far the stream has got.
//
// A marker is written only just before work that has to wait for the stream's earlier kernels anyway, so it adds no
// order of its own. Each costs about 2 microseconds, and they are rationed: see `is_due`.
#include <sys/mman.h>

#include "recorder/state.h"

namespace hangsafe::recorder {
namespace {

constexpr int kLongestStride = 64;
constexpr uint32_t kSurelyFits = 160;  // A stream's queue holds about a thousand calls.
constexpr size_t kSlots = 4096;

struct LaunchConfig {  // CUlaunchConfig
  struct Attribute {
    int id;
    alignas(8) int value[16];
  };
  unsigned sizes[7];
  Word stream;
  const Attribute* attributes;
  unsigned attribute_count;

  // A marker would keep such a kernel from starting while the one before it runs.
  bool may_start_early() const {
    constexpr int kProgrammaticSerialization = 6;
    return attributes && std::any_of(attributes, attributes + attribute_count, [](const Attribute& each) {
             return each.id == kProgrammaticSerialization && each.value[0];
           });
  }
};

// A context's first launch finds nothing running, so this cannot block behind a kernel.
[[gnu::cold, gnu::noinline]] void set_up_markers(Recorder& recorder, Context& context, Lock& lock) {
  context.markers = Context::Markers::unusable;
  lock.unlock();
  const size_t bytes = kSlots * sizeof(uint32_t);
  void* words = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Word on_gpu = words == MAP_FAILED ? 0 : recorder.driver.share(words, bytes);
  const uint64_t id = recorder.driver.id_of(context.handle);
  int device = 0;
  recorder.driver.get_device(&device);
  lock.lock();
  if (!on_gpu || !id) return;
  context.id = id;
  context.device = device;
  context.words = static_cast<uint32_t*>(words);
  context.words_on_gpu = on_gpu;
  for (uint32_t slot = kSlots; slot-- > 0;) context.free_slots.push_back(slot);
  context.markers = Context::Markers::ready;
}

// It grows from 1 to the longest as the credit falls from `plenty` to `scarce`.
int stride_at(int credit, int plenty, int scarce) {
  return 1 + std::clamp(plenty - credit, 0, plenty - scarce) * (kLongestStride - 1) / (plenty - scarce);
}

// While there is credit every launch gets a marker. As it runs out they thin out, until they cost what time earns.
// Those between two lines of the job's go last, because they keep a report to one line.
bool is_due(Recorder& recorder, const Stream& stream) {
  if (stream.wants_marker || stream.unmarked >= kLongestStride) return true;
  const bool is_paid_for = stream.unmarked >= stride_at(recorder.credit, kMostCredit / 2, kMostCredit / 4) ||
                           stream.lines_left >= stride_at(recorder.credit, kMostCredit / 8, 0);
  return is_paid_for && recorder.credit > 0 && recorder.credit--;
}

// Its value is the number of ops whose calls have returned, which is true however threads race on the stream.
[[gnu::noinline]] bool mark(Recorder& recorder, Stream& stream, Lock& lock) {
  Context& context = *stream.context;
  stream.unmarked = stream.lines_left = 0;
  stream.wants_marker = false;
  recorder.settle(stream);  // Left to the publisher, thousands would pile up, and it would hold the lock for long.
  if (!stream.is_busy()) return true;
  if (stream.slot == kNone) {
    if (context.free_slots.empty()) return false;
    stream.slot = static_cast<int>(context.free_slots.back());
    context.free_slots.pop_back();
    journal::store(context.words[stream.slot], static_cast<uint32_t>(stream.finished));
  }
  const uint64_t value = stream.submitted;
  const Word address = context.words_on_gpu + stream.slot * sizeof(uint32_t);
  const Driver& driver = recorder.driver;
  lock.unlock();
  // Both checks are for a job that also reaches the driver in some way that passes the recorder by.
  const bool is_gone = driver.id_of(context.handle) != context.id;
  const bool skipped = is_gone || driver.is_capturing(stream.handle);
  const bool failed = !skipped && driver.write_value(stream.handle, address, static_cast<uint32_t>(value), 0) != 0;
  lock.lock();
  if (is_gone && context.markers == Context::Markers::ready) recorder.forget(context);
  if (failed) context.markers = Context::Markers::unusable;
  if (skipped || failed) {
    stream.finish(value);
    return false;
  }
  stream.last_marker = std::max(stream.last_marker, value);
  return true;
}

[[gnu::noinline]] void follow(Recorder& recorder, const std::shared_ptr<Stream>& stream, Point point) {
  if (point.stream == stream || point.is_reached()) return;
  Op op{Op::Kind::follow};
  op.tie().followed = std::move(point);
  recorder.append(stream, std::move(op));
  stream->wants_marker = true;
}

// The legacy stream and the blocking streams wait for each other's earlier work.
void take_turns(Recorder& recorder, const std::shared_ptr<Stream>& stream) {
  Context& context = *stream->context;
  if (stream->handle == kLegacyStream && !context.ahead_of_legacy.empty()) [[unlikely]] {
    for (const auto& other : std::exchange(context.ahead_of_legacy, {})) {
      other->is_ahead_of_legacy = false;
      follow(recorder, stream, {other, other->submitted});
    }
  } else if (stream->is_blocking && context.legacy && context.legacy->submitted > stream->legacy_followed)
      [[unlikely]] {
    stream->legacy_followed = context.legacy->submitted;
    follow(recorder, stream, {context.legacy, stream->legacy_followed});
  }
}

// Runs on the driver's thread, in place of the job's function. Only then is it known which thread the stream waits for.
template <typename... Leading>
void run_on_host(Word data, Leading... leading) {
  const std::unique_ptr<std::shared_ptr<HostFunction>> owner(reinterpret_cast<std::shared_ptr<HostFunction>*>(data));
  HostFunction& function = **owner;
  Recorder& recorder = *Recorder::if_started();
  journal::Thread& thread = calling_thread();
  Lock lock(recorder.mutex);
  thread.set_name("cuda-callbacks");
  function.thread = thread.id();
  function.stream->finish(function.number - 1);
  lock.unlock();
  reinterpret_cast<void (*)(Leading..., Word)>(function.function)(leading..., function.data);
  lock.lock();
  function.thread = 0;
  function.node.close();
  std::exchange(function.stream, nullptr)->finish(function.number);
}

void run_host_function(Word data) {
  run_on_host(data);
}

void run_stream_callback(Word stream, int status, Word data) {
  run_on_host(data, stream, status);
}

// The job has usually pushed this code out of the caches, so what a plain launch does not need is kept out of line.
class Submission {
 public:
  explicit Submission(const Intercepted& intercepted)
      : in_(intercepted),
        recorder_(intercepted.recorder),
        role_(intercepted.call.role),
        at_(intercepted.arguments.at),
        config_(role_ == Role::launch_ex ? reinterpret_cast<const LaunchConfig*>(at_[0]) : nullptr),
        handle_(stream_handle(in_.call, config_                ? config_->stream
                                        : in_.call.at == kNone ? 0
                                                               : at_[in_.call.at])),
        context_(recorder_.driver.context()),
        thread_(calling_thread()),
        place_(host::place()),
        lock_(recorder_.mutex) {}

  int run() {
    stream_ = recorder_.stream(context_, handle_);
    if (stream_ && stream_->context->handle == context_ && stream_->context->markers == Context::Markers::untried) {
      set_up_markers(recorder_, *stream_->context, lock_);
    }
    if (!stream_ || stream_->context->markers != Context::Markers::ready) return pass_unrecorded();
    // A thread with no Python, such as the one that runs a backward pass, works for the last one that had.
    place_ = place_ ? place_ : stream_->last_place;
    if (std::exchange(stream_->last_place, place_) != place_ && stream_->unmarked > 0) ++stream_->lines_left;
    if (!recorder_.captures.empty()) [[unlikely]] {
      lock_.unlock();
      const uint64_t capture = recorder_.driver.capture_of(handle_);
      lock_.lock();
      if (capture) return pass_captured(capture);
    }
    take_turns(recorder_, stream_);
    stream_->launcher = thread_.id();
    ++stream_->calls_since_word;
    if (is_kernel()) [[likely]]
      return launch();
    switch (role_) {
      case Role::copy:
        return copy();
      case Role::record_event:
        return record_event();
      case Role::wait_for_event:
        return wait_for_event();
      case Role::host_function:
      case Role::stream_callback:
        return call_on_host();
      default:
        return launch_other();
    }
  }

 private:
  bool is_kernel() const { return role_ == Role::launch || role_ == Role::launch_ex; }

  [[gnu::cold, gnu::noinline]] int pass_unrecorded() {
    if (role_ == Role::record_event) recorder_.events.erase(at_[0]);
    for (const auto& flight : is_kernel() ? take_collectives() : Flights{}) flight->finished = true;
    lock_.unlock();
    return in_.pass();
  }

  [[gnu::cold, gnu::noinline]] int pass_captured(uint64_t capture) {
    if (role_ == Role::record_event) recorder_.events.erase(at_[0]);
    if (is_kernel()) {
      Label* label = kernel_label();
      recorder_.captured[capture].add(label);
      capture_collectives(recorder_.captured[capture]);
    }
    lock_.unlock();
    return in_.pass();
  }

  Label* kernel_label() {
    const Word kernel = at_[role_ == Role::launch ? 0 : 1];
    const size_t hash = (kernel ^ reinterpret_cast<Word>(place_)) * 0x9e3779b97f4a7c15 >> 32;
    Recorder::RecentLaunch& recent = recorder_.recent_launches[hash % recorder_.recent_launches.size()];
    if (!recent.label || recent.kernel != kernel || recent.context != context_ || recent.place != place_) {
      recent = {kernel, context_, place_, recorder_.label(name_of(kernel), place_)};
    }
    return recent.label;
  }

  [[gnu::cold, gnu::noinline]] const std::string* name_of(Word kernel) {
    if (const auto known = recorder_.kernels.find({kernel, context_}); known != recorder_.kernels.end()) {
      return known->second;
    }
    is_first_launch_ = true;
    const bool is_function = recorder_.functions.contains(kernel);
    lock_.unlock();
    const std::string name = kernel ? recorder_.driver.name_of(kernel, is_function) : "";
    lock_.lock();
    return recorder_.kernels[{kernel, context_}] = recorder_.intern(name);
  }

  // Recording a wait is half of a launch's cost here, and it cannot block while the GPU keeps up.
  bool may_find_queue_full() {
    const uint32_t word = stream_->slot == kNone ? 0 : journal::load(stream_->context->words[stream_->slot]);
    if (std::exchange(stream_->word_seen, word) != word) stream_->calls_since_word = 0;
    const auto ops_ahead = static_cast<uint32_t>(stream_->submitted) - word;
    return stream_->calls_since_word >= kSurelyFits || ops_ahead >= kSurelyFits;
  }

  // The marker's own call can find the queue full, so it is inside the wait.
  [[gnu::noinline]] int pass(bool with_marker, Blocks how = Blocks::as_call) {
    const Point own{stream_, stream_->submitted};
    const BlockingCall blocking(recorder_, in_.call.words, place_, {&own, 1}, how);
    return pass_at_once(with_marker);
  }

  int pass_at_once(bool with_marker) {
    marked_ = with_marker && mark(recorder_, *stream_, lock_);
    lock_.unlock();
    const int status = in_.pass();
    lock_.lock();
    return status;
  }

  // Before a copy or a wait, a marker only ends the doubt about kernels that came earlier.
  [[gnu::noinline]] int copy() {
    const bool after_kernels = stream_->unmarked > 0;
    const int status = pass(after_kernels && is_due(recorder_, *stream_), Blocks::as_copy);
    stream_->unmarked += stream_->unmarked > 0;
    return status;
  }

  [[gnu::noinline]] int record_event() {
    const Point point{stream_, stream_->submitted};
    const int status = pass(false);
    if (status == 0) recorder_.events[at_[0]] = point;
    return status;
  }

  [[gnu::noinline]] int wait_for_event() {
    const bool after_collective = !stream_->ops.empty() && !stream_->ops.back().ties().flights.empty();
    const bool is_unknown = !recorder_.events.contains(at_[1]);
    const int status = pass((after_collective || is_unknown) && stream_->unmarked > 0);
    if (status != 0) return status;
    if (const auto known = recorder_.events.find(at_[1]); known != recorder_.events.end()) {
      follow(recorder_, stream_, known->second);
    } else {
      recorder_.append(stream_, {.kind = Op::Kind::follow_unknown, .marked = marked_});
      stream_->wants_marker = true;
    }
    return status;
  }

  // The function may run before its launch returns, so the op is entered first.
  [[gnu::noinline]] int call_on_host() {
    if (!at_[1]) return pass(false);
    if (stream_->unmarked > 0 && is_due(recorder_, *stream_)) {
      const Point before{stream_, stream_->submitted};
      const BlockingCall blocking(recorder_, in_.call.words, place_, {&before, 1}, Blocks::as_call);
      marked_ = mark(recorder_, *stream_, lock_);
    }
    auto function = std::shared_ptr<HostFunction>(new HostFunction{at_[1], at_[2], stream_, stream_->submitted + 1});
    auto* handed_over = new std::shared_ptr(function);
    at_[1] = role_ == Role::host_function ? reinterpret_cast<Word>(&run_host_function)
                                          : reinterpret_cast<Word>(&run_stream_callback);
    at_[2] = reinterpret_cast<Word>(handed_over);
    Label* label = recorder_.label(recorder_.intern("host function"), place_);
    Op op{.kind = Op::Kind::host_function, .marked = marked_, .label = label};
    op.tie().host_function = function;
    recorder_.append(stream_, std::move(op));
    const Point own{stream_, stream_->submitted};
    const int status = in_.pass_blocking(lock_, in_.call.words, place_, {&own, 1}, Blocks::as_call);
    if (status != 0) {
      delete handed_over;
      stream_->finish(function->number);
    }
    return status;
  }

  Op graph_or_value() {
    if (role_ != Role::launch_graph) {
      return {.kind = Op::Kind::value, .label = recorder_.label(recorder_.intern("cuStreamWaitValue"), place_)};
    }
    Op op{.kind = Op::Kind::graph, .label = recorder_.label(recorder_.intern("CUDA graph"), place_)};
    if (const auto known = recorder_.graphs.find(at_[0]); known != recorder_.graphs.end() && known->second) {
      op.tie().graph = known->second;
      for (const Collective& each : known->second->collectives)
        op.tie().flights.push_back(start_flight(recorder_, each));
    }
    return op;
  }

  [[gnu::noinline]] void tie_collectives(Op& op) { op.tie().flights = take_collectives(); }

  int launch() {
    Op op{.kind = Op::Kind::kernel, .label = kernel_label()};
    if (!recorder_.communicators.empty() && is_launching_collectives()) [[unlikely]]
      tie_collectives(op);
    return launch(std::move(op));
  }

  [[gnu::noinline]] int launch_other() { return launch(graph_or_value()); }

  int launch(Op&& op) {
    const bool has_flights = op.own_ties && !op.ties().flights.empty();
    const bool stands_alone =
        op.kind == Op::Kind::value || has_flights || recorder_.launches_block || op.label->takes_marker(recorder_.tick);
    const bool overdue = stream_->unmarked >= kLongestStride || has_flights;
    const bool with_marker =
        config_ && config_->may_start_early() ? overdue : stands_alone || is_due(recorder_, *stream_);
    if (recorder_.launches_block) return launch_blocking(std::move(op));
    const int status = is_first_launch_                        ? pass_loading(with_marker)
                       : !is_kernel() || may_find_queue_full() ? pass(with_marker)
                                                               : pass_at_once(with_marker);
    if (status == 0) enter(std::move(op), stands_alone);
    return status;
  }

  void enter(Op&& op, bool stands_alone) {
    op.marked = marked_;
    recorder_.append(stream_, std::move(op));
    ++stream_->unmarked;
    stream_->wants_marker |= stands_alone;
    thread_.count_progress();
  }

  [[gnu::cold, gnu::noinline]] int launch_blocking(Op op) {
    marked_ = mark(recorder_, *stream_, lock_);
    enter(std::move(op), true);
    const Point own{stream_, stream_->submitted};
    const int status = in_.pass_blocking(lock_, "a blocking launch", place_, {&own, 1}, Blocks::likely);
    if (status != 0) stream_->finish(own.count);
    return status;
  }

  // A first launch may load its module, which waits for every stream.
  [[gnu::cold, gnu::noinline]] int pass_loading(bool with_marker) {
    const std::vector<Point> all = busy_points(recorder_, context_);
    const BlockingCall blocking(recorder_, "module load", place_, all, Blocks::as_call);
    return pass(with_marker);
  }

  const Intercepted& in_;
  Recorder& recorder_;
  const Role role_;
  Word* const at_;
  const LaunchConfig* const config_;
  const Word handle_;
  const Word context_;
  journal::Thread& thread_;
  const Place* place_;
  Lock lock_;
  std::shared_ptr<Stream> stream_;
  bool is_first_launch_ = false;
  bool marked_ = false;
};

}  // namespace

[[gnu::hot, gnu::flatten]] int submit(const Intercepted& intercepted) {
  return Submission(intercepted).run();
}

void mark_before_destroying(Recorder& recorder, Stream& stream, Lock& lock) {
  const bool may_mark = stream.context->markers == Context::Markers::ready && stream.unmarked > 0;
  if (!may_mark || !mark(recorder, stream, lock)) stream.finish(stream.submitted);
}

}  // namespace hangsafe::recorder
