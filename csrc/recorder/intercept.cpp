// Where every recorded call comes in. Syncs, queries and the ends of things are handled here.
#include "recorder/state.h"

namespace hangsafe::recorder {
namespace {

constexpr unsigned kNonBlocking = 1;  // CU_STREAM_NON_BLOCKING

// hangsafe's own code records some of these calls itself, and knows better what they wait for.
bool is_recorded_already(const journal::Thread& thread, journal::Kind driver) {
  const journal::Body& body = thread.record().body;
  return body.serial && (body.wait_kind == driver || !(body.flags & journal::kUnprovable));
}

// The unfinished work of hangsafe's own streams, for a sync that another library makes.
std::vector<journal::Edge> back_end_edges(journal::Journal& journal) {
  std::vector<journal::Edge> edges;
  for (size_t slot = 0; slot < journal::load(journal.header().nodes_used); ++slot) {
    journal::Body body;
    journal::load_words(&body, &journal.record(journal.sizes().threads + slot).body, offsetof(journal::Body, edges));
    if (!body.id || body.flags != journal::kStream || body.index >= journal::kStreams) continue;
    const journal::Marker& marker = journal.marker(body.index);
    const uint32_t submitted = journal::load(marker.submitted);
    if (!journal::reached(journal::load(marker.words[0]), submitted)) edges.push_back({body.id, 0, submitted});
  }
  return edges;
}

int wait_for(const Intercepted& in, Lock& lock, std::span<const Point> points, Blocks how, bool covers_all = false) {
  const bool may_block = !std::ranges::all_of(points, &Point::is_reached);
  std::vector<journal::Edge> back_end;
  if (covers_all && in.recorder.has_back_end) back_end = back_end_edges(in.recorder.journal);
  lock.unlock();
  if (!may_block && back_end.empty()) return in.pass();
  calling_thread();
  const Place* place = host::place();
  lock.lock();
  if (!place && may_block) place = points[0].stream->last_place;
  const int status = in.pass_blocking(lock, in.call.words, place, points, how, back_end);
  // The first point of a sync is one that it covers.
  if (status == 0 && how <= Blocks::likely) {
    for (const Point& point : points.first(how == Blocks::surely ? points.size() : 1))
      point.stream->finish(point.count);
  }
  return status;
}

int sync_stream(const Intercepted& in) {
  const Word context = in.recorder.driver.context(), handle = stream_handle(in.call, in.arguments.at[0]);
  Lock lock(in.recorder.mutex);
  const auto stream = in.recorder.stream(context, handle);
  if (!stream) return wait_for(in, lock, {}, Blocks::surely, true);
  std::vector<Point> points{{stream, stream->submitted}};
  for (size_t i = 0; handle == kLegacyStream && i < stream->context->ahead_of_legacy.size(); ++i) {
    const auto& other = stream->context->ahead_of_legacy[i];
    if (other->is_busy()) points.push_back({other, other->submitted});
  }
  return wait_for(in, lock, points, points.size() == 1 ? Blocks::surely : Blocks::likely);
}

Point point_of_event(const Recorder& recorder, Word event) {
  const auto known = recorder.events.find(event);
  return known == recorder.events.end() ? Point{} : known->second;
}

int query(const Intercepted& in) {
  Recorder& recorder = in.recorder;
  const Word context = in.call.role == Role::query_stream ? recorder.driver.context() : 0;
  Lock lock(recorder.mutex);
  Point point;
  if (in.call.role == Role::query_event) {
    point = point_of_event(recorder, in.arguments.at[0]);
  } else if (auto stream = recorder.stream(context, stream_handle(in.call, in.arguments.at[0]))) {
    point = {stream, stream->submitted};
  }
  const bool is_news = !point.is_reached();
  lock.unlock();
  const int status = in.pass();
  if (!is_news) return status;
  // A library's own watchdog polls too, as PyTorch's does. It has no line of the user's, and launches nothing.
  const journal::Thread* thread = journal::Thread::current_if_known();
  lock.lock();
  if (status == 0) point.stream->finish(point.count);
  if (status == kNotReady) {
    point.stream->busy_tick = recorder.tick;
    if (thread) {
      point.stream->poller = thread->id();
      ++point.stream->polls;
      point.stream->polled_tick = recorder.tick;
    }
  }
  return status;
}

int wait_for_context(const Intercepted& in, Blocks how) {
  const Word given = in.call.role == Role::sync_context && in.call.at != kNone ? in.arguments.at[in.call.at] : 0;
  const Word context = given ? given : in.recorder.driver.context();
  Lock lock(in.recorder.mutex);
  return wait_for(in, lock, busy_points(in.recorder, context), how, how == Blocks::surely);
}

int create_stream(const Intercepted& in) {
  const int status = in.pass();
  const Word context = status == 0 ? in.recorder.driver.context() : 0;
  if (!context) return status;
  const Word handle = *reinterpret_cast<Word*>(in.arguments.at[0]);
  const Lock lock(in.recorder.mutex);
  in.recorder.streams[handle] =
      in.recorder.new_stream(in.recorder.context(context), handle, !(in.arguments.at[1] & kNonBlocking));
  return status;
}

int destroy_stream(const Intercepted& in) {
  Recorder& recorder = in.recorder;
  Lock lock(recorder.mutex);
  if (const auto known = recorder.streams.extract(in.arguments.at[0])) {
    const std::shared_ptr<Stream>& stream = known.mapped();
    recorder.captures.erase({stream->handle, pthread_t{}});
    mark_before_destroying(recorder, *stream, lock);
    stream->destroyed = true;
    if (!std::exchange(stream->is_listed, true)) recorder.busy.push_back(stream);  // So that its slot is freed.
    recorder.answered.wait(lock, [&] { return recorder.asking_about != stream.get(); });
  }
  lock.unlock();
  return in.pass();
}

int end_context(const Intercepted& in) {
  Recorder& recorder = in.recorder;
  const Word given = in.arguments.at[0];
  const int device = static_cast<int>(given);
  auto is_meant = [&](const Context& context) {
    return in.call.role == Role::destroy_context ? context.handle == given : context.device == device;
  };
  Lock lock(recorder.mutex);
  ++recorder.holding_questions;
  recorder.answered.wait(lock, [&] { return !recorder.asking_about || recorder.exiting; });
  std::vector<Point> points;
  for (const auto& stream : recorder.busy) {
    if (stream->is_busy() && is_meant(*stream->context)) points.push_back({stream, stream->submitted});
  }
  const int status = wait_for(in, lock, points, Blocks::as_call);
  if (lock) lock.unlock();
  unsigned flags = 0;
  int active = 0;
  if (in.call.role == Role::release_device) recorder.driver.get_device_state(device, &flags, &active);
  lock.lock();
  for (const auto& [_, context] : std::map(recorder.contexts)) {
    if (status == 0 && !active && is_meant(*context)) recorder.forget(*context);
  }
  --recorder.holding_questions;
  return status;
}

int get_function(const Intercepted& in) {
  const int status = wait_for_context(in, Blocks::as_call);
  const Lock lock(in.recorder.mutex);
  if (status == 0) in.recorder.functions.insert(*reinterpret_cast<Word*>(in.arguments.at[0]));
  return status;
}

// Libraries ask about a kernel before each launch, so only the first time is worth a record.
int load_kernel(const Intercepted& in) {
  const std::pair kernel(in.arguments.at[in.call.at], in.recorder.driver.context());
  Lock lock(in.recorder.mutex);
  const bool is_first = in.recorder.loaded.insert(kernel).second;
  lock.unlock();
  return is_first ? wait_for_context(in, Blocks::as_call) : in.pass();
}

}  // namespace

BlockingCall::BlockingCall(Recorder& recorder, const char* words, const Place* place, std::span<const Point> points,
                           Blocks how, std::span<const journal::Edge> back_end)
    : recorder_(recorder) {
  const journal::Kind driver = recorder.driver_kind, sync = recorder.sync_kind;
  if (back_end.empty() && std::ranges::all_of(points, &Point::is_reached)) return;
  journal::Thread& thread = calling_thread();
  if (is_recorded_already(thread, driver)) return;

  journal::Edge few[journal::kInlineEdges];
  const size_t count = points.size() + back_end.size();
  std::vector<journal::Edge> many(count > std::size(few) ? count : 0);
  const std::span edges(many.empty() ? few : many.data(), count);
  std::ranges::copy(back_end, std::ranges::transform(points, edges.begin(), &Point::edge).out);
  Label* label = recorder.label(recorder.no_name, place);
  const uint16_t flags = how == Blocks::surely && back_end.empty() ? 0 : journal::kUnprovable;
  wait_.emplace(thread, journal::WaitSpec{how == Blocks::as_call ? driver : sync, words, label->site, flags}, edges);
  blocked_ = {points,        how <= Blocks::likely, label, &thread.record(), wait_->serial(),
              recorder.tick, !back_end.empty()};
  recorder.blocked.push_back(&blocked_);
}

BlockingCall::~BlockingCall() {
  if (wait_) std::erase(recorder_.blocked, &blocked_);
}

int Intercepted::pass_blocking(Lock& lock, const char* words, const Place* place, std::span<const Point> points,
                               Blocks how, std::span<const journal::Edge> back_end) const {
  const BlockingCall blocking(recorder, words, place, points, how, back_end);
  lock.unlock();
  const int status = pass();
  lock.lock();
  return status;
}

std::vector<Point> busy_points(const Recorder& recorder, Word context) {
  std::vector<Point> points;
  for (const auto& stream : recorder.busy) {
    if (stream->is_busy() && stream->context->handle == context) points.push_back({stream, stream->submitted});
  }
  return points;
}

[[gnu::hot]] int intercept(const Call& call, Function real, Arguments& arguments) {
  Recorder* recorder = Recorder::get();
  if (!recorder || (call.role == Role::launch_ex && !arguments.at[0])) return arguments.pass_to(real);
  const Intercepted in{*recorder, call, real, arguments};
  if (call.role <= Role::copy) return submit(in);
  switch (call.role) {
    case Role::sync_stream:
      return sync_stream(in);
    case Role::sync_event: {
      Lock lock(recorder->mutex);
      const Point point = point_of_event(*recorder, arguments.at[0]);
      return wait_for(in, lock, {&point, 1}, Blocks::surely);
    }
    case Role::sync_context:
      return wait_for_context(in, Blocks::surely);
    case Role::query_stream:
    case Role::query_event:
      return query(in);
    case Role::create_stream:
      return create_stream(in);
    case Role::destroy_stream:
      return destroy_stream(in);
    case Role::destroy_event: {
      const Lock lock(recorder->mutex);
      recorder->events.erase(arguments.at[0]);
      break;
    }
    case Role::unload: {  // Its handles may come back as other kernels.
      const Lock lock(recorder->mutex);
      recorder->forget_kernels();
    }
      [[fallthrough]];
    case Role::may_block:
      return wait_for_context(in, Blocks::as_call);
    case Role::get_function:
      return get_function(in);
    case Role::load_kernel:
      return load_kernel(in);
    case Role::destroy_context:
    case Role::release_device:
    case Role::reset_device:
      return end_context(in);
    default:
      return intercept_graph_call(*recorder, call, real, arguments);
  }
  return in.pass();
}

}  // namespace hangsafe::recorder
