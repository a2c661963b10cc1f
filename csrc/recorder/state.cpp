#include "recorder/state.h"

#include <signal.h>
#include <unistd.h>

#include <thread>

namespace hangsafe::recorder {
namespace {

constexpr journal::Site kFirstSite = 1 << 24;  // Above those of Python's lines.
constexpr size_t kMostLabels = 1 << 17;
constexpr uint64_t kTicksAsNew = 8;
constexpr uint64_t kTicksAnswerHolds = 27;

std::atomic<const Driver*> attached{nullptr};
std::atomic<Recorder*> the_recorder{nullptr};

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value && *value && std::strcmp(value, "0") != 0;
}

bool attach(void* library) {
  // NVIDIA's debugging tools would report the recorder's own calls and memory as the job's.
  if (is_set("CUDA_INJECTION64_PATH") || is_set("NV_SANITIZER_INJECTION_PORT_BASE")) return false;
  auto driver = std::make_unique<Driver>();
  if (!driver->load(library)) return false;
  attached.store(driver.release());
  return true;
}

}  // namespace

extern "C" __attribute__((visibility("default")))
const EntryPoints HANGSAFE_ENTRY_POINTS{attach, intercept, nccl_profiler};

Recorder* Recorder::if_started() {
  return the_recorder.load(std::memory_order_acquire);
}

Recorder* Recorder::start() {
  static std::mutex starting;
  static std::atomic<pid_t> started_in{0};
  if (!attached.load() || (started_in && started_in != ::getpid())) return nullptr;
  journal::Journal* journal = host::journal();
  const std::lock_guard lock(starting);
  if (!journal || started_in) return if_started();
  started_in = ::getpid();
  try {
    auto* recorder = new Recorder(*attached.load(), *journal);
    ::pthread_atfork(nullptr, nullptr, [] { the_recorder.store(nullptr); });
    host::on_start();
    start_publisher(*recorder);
    start_prober(*recorder);
    the_recorder.store(recorder, std::memory_order_release);
  } catch (const std::exception& error) {
    journal->note("recorder-error", error.what());
  }
  return if_started();
}

Recorder::Recorder(const Driver& driver, journal::Journal& journal)
    : driver(driver), journal(journal), launches_block(is_set("CUDA_LAUNCH_BLOCKING")) {}

Label* Recorder::label(const std::string* name, const Place* place) {
  if (const auto known = labels.find({name, place}); known != labels.end()) return &known->second;
  if (labels.size() >= kMostLabels) place = nullptr;
  const auto site = static_cast<journal::Site>(kFirstSite + labels.size());
  const auto [made, is_new] = labels.try_emplace({name, place}, Label{name, place, site});
  if (is_new) made->second.mark_until(tick + kTicksAsNew);
  return &made->second;
}

std::shared_ptr<Context>& Recorder::context(Word handle) {
  std::shared_ptr<Context>& context = contexts[handle];
  if (!context) [[unlikely]]
    context = std::make_shared<Context>(Context{handle});
  return context;
}

std::shared_ptr<Stream> Recorder::new_stream(const std::shared_ptr<Context>& context, Word handle, bool is_blocking) {
  const std::string name = handle == kLegacyStream ? "default" : std::to_string(++streams_made);
  return std::make_shared<Stream>(Stream{context, handle, journal.new_id(false), name, is_blocking});
}

std::shared_ptr<Stream> Recorder::stream(Word context_handle, Word handle) {
  if (handle > kPerThreadStream) {
    const auto found = streams.find(handle);
    return found == streams.end() ? nullptr : found->second;
  }
  if (!context_handle) return nullptr;
  const std::shared_ptr<Context>& owner = context(context_handle);
  std::shared_ptr<Stream>& stream = handle == kLegacyStream ? owner->legacy : owner->per_thread[::pthread_self()];
  if (!stream) stream = new_stream(owner, handle, handle == kPerThreadStream);
  return stream;
}

void Recorder::append(const std::shared_ptr<Stream>& stream, Op&& op) {
  if (!stream->is_busy()) stream->moved_tick = tick;
  stream->ops.push_back(std::move(op));
  ++stream->submitted;
  if (!std::exchange(stream->is_listed, true)) [[unlikely]]
    busy.push_back(stream);
  if (stream->is_blocking && !std::exchange(stream->is_ahead_of_legacy, true)) [[unlikely]] {
    stream->context->ahead_of_legacy.push_back(stream);
  }
}

void Recorder::forget(const Context& gone) {
  const std::shared_ptr<Context> kept = std::move(contexts[gone.handle]);
  contexts.erase(gone.handle);
  std::erase_if(streams, [&](const auto& item) { return item.second->context.get() == &gone; });
  forget_kernels();
  for (const auto& stream : busy) {
    if (stream->context.get() == &gone) stream->finish(stream->submitted);
  }
  if (!kept) return;
  kept->markers = Context::Markers::unusable;
  kept->legacy.reset();
  kept->per_thread.clear();
  kept->ahead_of_legacy.clear();
}

bool Recorder::settle(Stream& stream) {
  if (stream.slot != kNone) {
    const uint32_t word = journal::load(stream.context->words[stream.slot]);
    const auto ahead = static_cast<int32_t>(word - static_cast<uint32_t>(stream.finished));
    if (ahead > 0) stream.finish(stream.finished + ahead);
    // The driver cannot be asked about a destroyed stream, so its last marker is the last word.
    if (stream.destroyed && stream.finished >= stream.last_marker) stream.finish(stream.submitted);
  }
  const size_t before = stream.ops.size();
  for (uint64_t number = stream.submitted - before + 1; !stream.ops.empty(); stream.ops.pop_front(), ++number) {
    const Op& op = stream.ops.front();
    if (op.kind == Op::Kind::follow && op.ties().followed.is_reached()) stream.finish(number);
    if (number > stream.finished) break;
    // A stream that has got past a wait shows how far the other one is.
    if (op.ties().followed.stream) op.ties().followed.stream->finish(op.ties().followed.count);
    for (const auto& flight : op.ties().flights) flight->finished = true;
    stream.moved_tick = tick;
    finished_ops += op.kind != Op::Kind::follow;
  }
  return stream.ops.size() < before;
}

void Recorder::settle() {
  for (bool again = true; std::exchange(again, false);) {
    for (const auto& stream : busy) again |= settle(*stream);
  }
}

bool Recorder::is_surely_busy(const Stream& stream) const {
  const bool told = stream.busy_tick && stream.busy_tick + kTicksAnswerHolds >= tick;
  return stream.is_busy() && (stream.last_marker > stream.finished || told);
}

void start_thread(const char* name, void (*run)(Recorder&), Recorder& recorder) {
  struct SignalsBlocked {
    sigset_t all, before;
    SignalsBlocked() { sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before); }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const inherited_by_the_thread;
  std::thread([=, &recorder] {
    pthread_setname_np(pthread_self(), name);
    run(recorder);
  }).detach();
}

journal::Thread& calling_thread() {
  if (journal::Thread* known = journal::Thread::current_if_known()) return *known;
  journal::Thread& thread = journal::Thread::current();
  if (::gettid() == ::getpid()) thread.set_name("MainThread");
  return thread;
}

void leave_stream(uintptr_t handle) {
  Recorder* recorder = Recorder::if_started();
  if (!recorder) return;
  const Lock lock(recorder->mutex);
  recorder->streams.erase(handle);
  recorder->has_back_end = true;
}

}  // namespace hangsafe::recorder
