// The thread that asks the driver about a stream's last ops, which no marker follows. A question may block, so this
// thread has no other duty but to time the collectives that it finds under way.
#include <thread>

#include "recorder/state.h"

namespace hangsafe::recorder {
namespace {

constexpr auto kLongestWaitAtExit = std::chrono::seconds(1);

bool is_in_collective(const Stream& stream) {
  return stream.is_busy() && stream.ops.size() == stream.submitted - stream.finished &&
         stream.ops.front().kind == Op::Kind::kernel && !stream.ops.front().ties().flights.empty();
}

bool may_ask_about(const Recorder& recorder, const Stream& stream) {
  // A question about a stream that is being captured, or about the legacy stream meanwhile, would break the capture.
  return !recorder.exiting && !recorder.holding_questions && recorder.captures.empty() && !stream.destroyed &&
         stream.handle != kPerThreadStream && stream.context->markers == Context::Markers::ready;
}

void ask_about(Recorder& recorder, Stream& stream, Lock& lock) {
  const Driver& driver = recorder.driver;
  const uint64_t submitted = stream.submitted;
  recorder.asking_about = &stream;
  lock.unlock();
  int status = 0;
  if (driver.id_of(stream.context->handle) == stream.context->id && driver.set_context(stream.context->handle) == 0) {
    if (!driver.is_capturing(stream.handle)) status = driver.query_stream(stream.handle);
    driver.set_context(0);
  }
  lock.lock();
  recorder.asking_about = nullptr;
  recorder.answered.notify_all();
  // After an error nothing runs any more, and the job's own calls say so.
  if (status == kNotReady) {
    stream.busy_tick = recorder.tick;
  } else {
    stream.finish(submitted);
  }
}

void time_collectives(Recorder& recorder, const std::vector<std::shared_ptr<Stream>>& streams, int64_t elapsed_ns) {
  const journal::Kind kind = recorder.collective_kind;
  bool counted = false;
  for (const auto& stream : streams) {
    if (!is_in_collective(*stream) || !recorder.is_surely_busy(*stream) || std::exchange(counted, true)) continue;
    // One wait is counted for each collective that a sample finds, and its time grows with each further sample.
    if (std::exchange(stream->timed, stream->finished + 1) != stream->finished + 1) {
      recorder.journal.count_wait(kind, elapsed_ns);
    } else {
      journal::add(recorder.journal.header().kinds[kind].waited_ns, elapsed_ns);
    }
  }
}

void run_prober(Recorder& recorder) {
  for (int64_t before = journal::now_ns();;) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(kTickNs));
    Lock lock(recorder.mutex);
    if (recorder.exiting) return;
    recorder.settle();
    const std::vector<std::shared_ptr<Stream>> streams = recorder.busy;
    for (const auto& stream : streams) {
      const bool is_unknown = stream->is_busy() && stream->last_marker <= stream->finished;
      const bool matters = stream->moved_tick < recorder.tick || is_in_collective(*stream);
      if (is_unknown && matters && may_ask_about(recorder, *stream)) ask_about(recorder, *stream, lock);
    }
    const int64_t now = journal::now_ns();
    time_collectives(recorder, streams, std::min(now - std::exchange(before, now), 2 * kTickNs));
  }
}

// The driver registered its own exit handlers earlier, so they run after this one.
void stop_prober() {
  Recorder* recorder = Recorder::if_started();
  if (!recorder) return;
  Lock lock(recorder->mutex);
  recorder->exiting = true;
  recorder->answered.wait_for(lock, kLongestWaitAtExit, [&] { return !recorder->asking_about; });
}

}  // namespace

void start_prober(Recorder& recorder) {
  std::atexit(stop_prober);
  start_thread("hangsafe-probe", run_prober, recorder);
}

}  // namespace hangsafe::recorder
