// The thread that shows unfinished streams in the journal, and for those that stand still, what they stand at.
//
// Contract: it calls nothing in CUDA, so a stuck GPU cannot stop it.
#include <cinttypes>
#include <ranges>
#include <thread>

#include "graph/thresholds.h"
#include "recorder/records.h"

namespace hangsafe::recorder {
namespace {

constexpr int64_t kNsPerCredit = 1'000'000;  // Markers then take 0.2% of the time.
constexpr uint64_t kTicksToStand = 4;        // Before that, what a stream stands at is not worth the journal's text.
constexpr uint64_t kTicksAsPolled = 80;
constexpr uint64_t kTicksAsSpinning = 8;  // On a crowded machine a thread does not run in every tick.
constexpr uint64_t kMarkedPerTickStood = 100;
constexpr size_t kMostCandidates = 8;
constexpr size_t kMostEdges = 20;
constexpr int kDeepestFollow = 8;

std::string hex(uint64_t number) {
  char text[17];
  std::snprintf(text, sizeof text, "%" PRIx64, number);
  return text;
}

// The ops that a stream may be in: those up to the first marker that it has not reached.
auto window_of(const Stream& stream) {
  auto end = stream.ops.begin();
  while (end != stream.ops.end() && (end == stream.ops.begin() || !end->marked)) ++end;
  return std::ranges::subrange(stream.ops.begin(), end);
}

// Whether a point is waiting for `target`. Then `target` is stuck before its own wait for that point, not in it.
bool leads_to(const Point& point, const Stream& target, int depth = 0) {
  if (point.is_reached() || depth > kDeepestFollow) return false;
  if (point.stream.get() == &target) return true;
  uint64_t number = point.stream->finished;
  for (const Op& op : window_of(*point.stream)) {
    if (++number > point.count) break;
    if (!op.ties().followed.is_reached()) return leads_to(op.ties().followed, target, depth + 1);
  }
  return false;
}

// It may be waiting for a stream or a process that is not recorded, and that may be at work.
bool may_wait_unseen(const Stream& stream, int depth = 0) {
  for (const Op& op : window_of(stream)) {
    if (op.kind == Op::Kind::follow_unknown) return true;
    if (!op.ties().followed.is_reached())
      return depth < kDeepestFollow && may_wait_unseen(*op.ties().followed.stream, depth + 1);
  }
  return false;
}

class Publisher {
 public:
  explicit Publisher(Recorder& recorder) : recorder_(recorder), records_(recorder.journal) {}

  void tick() {
    ++recorder_.tick;
    // Idle time earns nothing, or a server would pay for a marker on every launch of each request.
    if (!recorder_.busy.empty())
      recorder_.credit = std::min<int>(recorder_.credit + kTickNs / kNsPerCredit, kMostCredit);
    recorder_.settle();
    drop_idle_streams();
    show_process();
    for (Blocked* blocked : recorder_.blocked) show_or_hide(*blocked);
    for (const auto& stream : recorder_.busy) show_stream(*stream);
    show_communicators(recorder_, records_);
    records_.close_the_rest();
    std::erase_if(marker_slots_, [&](const auto& item) {
      if (item.second.tick != recorder_.tick) recorder_.journal.marker_slots().give_back(item.second.slot);
      return item.second.tick != recorder_.tick;
    });
  }

 private:
  struct MarkerSlot {
    int slot;
    uint64_t tick;
  };

  void drop_idle_streams() {
    std::erase_if(recorder_.busy, [](const std::shared_ptr<Stream>& stream) {
      if (stream->is_busy()) return false;
      stream->is_listed = false;
      Context& context = *stream->context;
      if (stream->destroyed) std::erase(context.ahead_of_legacy, stream);
      // A marker that is still on its way would be taken for the next owner's.
      if (stream->destroyed && stream->slot != kNone) {
        stream->is_listed = !journal::reached(journal::load(context.words[stream->slot]), stream->last_marker) &&
                            context.markers == Context::Markers::ready;
        if (!stream->is_listed) context.free_slots.push_back(std::exchange(stream->slot, kNone));
      }
      return !stream->is_listed;
    });
  }

  // Tells the watcher that this process's GPU work is recorded, and how much of it has finished.
  void show_process() {
    auto is_recorded = [](const auto& item) { return item.second->markers == Context::Markers::ready; };
    if (std::ranges::none_of(recorder_.contexts, is_recorded)) return;
    if (journal::Entry* entry = records_.show(records_.id_for(0, 0), {"cuda", "CUDA"})) {
      journal::store(entry->record().progress, recorder_.finished_ops);
    }
  }

  // A call that the GPU is not holding up is no wait: its thread is then judged by what it does, as any other.
  void show_or_hide(const Blocked& blocked) {
    if (blocked.since_tick + 1 >= recorder_.tick) return;
    records_.site_of(blocked.label);
    const bool is_held_up = std::ranges::any_of(blocked.points, [&](const Point& point) {
      return !point.is_reached() && (blocked.is_sync || recorder_.is_surely_busy(*point.stream));
    });
    const bool is_blind = std::ranges::any_of(
        blocked.points, [](const Point& point) { return !point.is_reached() && may_wait_unseen(*point.stream); });
    journal::store(blocked.record->woken, (is_held_up || blocked.covers_back_end) && !is_blind ? 0 : blocked.serial);
  }

  void show_stream(Stream& stream) {
    if (!stream.is_busy()) return;
    auto [found, is_new] = marker_slots_.try_emplace(stream.id);
    if (is_new) found->second.slot = recorder_.journal.marker_slots().take();
    if (found->second.slot < 0) return void(marker_slots_.erase(found));
    found->second.tick = recorder_.tick;
    const journal::Marker marker{{static_cast<uint32_t>(stream.finished)}, static_cast<uint32_t>(stream.submitted)};
    journal::store_words(&recorder_.journal.marker(found->second.slot), &marker, sizeof marker);

    const int device = stream.context->device;
    const std::string name = stream.name + (device ? " of GPU " + std::to_string(device) : "");
    NodeSpec node{"stream", name, "", nullptr, {}, journal::kStream | journal::kUnprovable};
    node.index = static_cast<uint32_t>(found->second.slot);
    const bool is_known = recorder_.is_surely_busy(stream) && !may_wait_unseen(stream);
    const bool is_polled = stream.poller && stream.polled_tick + kTicksAsPolled >= recorder_.tick;
    if (std::exchange(stream.polls, 0) >= thresholds::SPIN_POLLS_PER_S * kTickNs * 1e-9) {
      stream.spun_tick = recorder_.tick;
    }
    const bool spins = stream.spun_tick && stream.spun_tick + kTicksAsSpinning >= recorder_.tick;
    const uint64_t stood = recorder_.tick - stream.moved_tick;
    if (is_known && stood >= kTicksToStand) mark_from_now_on(stream, stood);
    const size_t candidates = stood >= kTicksToStand ? show_position(stream, node) : 0;
    node.detail = (is_known ? "busy " : "unknown ") + std::to_string(candidates) + " " + hex(stream.launcher) + " " +
                  hex(is_polled ? stream.poller : 0) + (spins ? " 1" : " 0");
    if (records_.show(stream.id, node)) show_queued(stream, node);
  }

  // Several long kernels between two markers would look like one that never ends.
  void mark_from_now_on(const Stream& stream, uint64_t ticks_stood) {
    for (const Op& op : window_of(stream)) {
      if (op.kind == Op::Kind::follow) return;
      if (op.label) op.label->mark_until(recorder_.tick + ticks_stood * kMarkedPerTickStood);
    }
  }

  // Gives the stream its edges and shows the launches that it may be in. Returns how many of those there are.
  size_t show_position(const Stream& stream, NodeSpec& node) {
    std::vector<Label*> candidates;
    for (const Op& op : window_of(stream)) {
      const bool is_first = &op == &stream.ops.front();
      add_edges(stream, op, node.edges);
      if (is_first && !node.edges.empty()) node.flags &= ~journal::kUnprovable;
      if (op.label && !std::ranges::count(candidates, op.label)) candidates.push_back(op.label);
      if (!node.edges.empty() || op.ties().host_function) break;
    }
    for (journal::Edge& edge : node.edges) edge.site = static_cast<uint32_t>(stream.finished);

    show_launches(stream, "launch", 2, candidates);
    const auto& graph = stream.ops.front().ties().graph;
    if (graph) show_launches(stream, "captured", 2 + kMostCandidates, graph->kernels);
    const auto call = std::ranges::find_if(stream.ops, [](const Op& op) { return op.ties().host_function != nullptr; });
    if (call != stream.ops.end()) show_launch(stream, 1, "queued", call->label);
    return candidates.size() == 1 && graph ? graph->kernels.size() : candidates.size();
  }

  void add_edges(const Stream& stream, const Op& op, std::vector<journal::Edge>& edges) {
    if (!op.ties().followed.is_reached() && !leads_to(op.ties().followed, stream))
      edges.push_back(op.ties().followed.edge());
    // Of a graph's many collectives the last one stands for all, since the matching looks for the first that is stuck.
    std::vector<const Communicator*> covered;
    for (const auto& flight : op.ties().flights | std::views::reverse) {
      const Communicator* communicator = flight->call.communicator.get();
      if (edges.size() == kMostEdges) break;
      if (communicator && !flight->call.is_pair) {
        if (std::ranges::count(covered, communicator)) continue;
        covered.push_back(communicator);
      }
      if (!communicator || show_flight(records_, *flight)) edges.push_back({flight->node});
    }
    if (op.ties().host_function && op.ties().host_function->thread)
      edges.push_back({show_running(*op.ties().host_function, op.label)});
  }

  // Its own thread closes this node as it returns, because a proof may rest on it.
  journal::Id show_running(HostFunction& function, Label* label) {
    journal::Entry& node = function.node;
    if (node.is_open_in(&recorder_.journal)) return node.id();
    const journal::Edge thread{function.thread};
    node.open(recorder_.journal);
    node.body.kind = journal::intern_kind("callback");
    node.body.site = records_.site_of(label);
    node.body.since_ns = journal::now_ns();
    journal::set_text(node.body.name, *label->name);
    node.set_edges({&thread, 1});
    node.publish();
    return node.id();
  }

  // If they are too many, one of each line comes before a second of any.
  void show_launches(const Stream& stream, const char* kind, size_t first_part, const std::vector<Label*>& labels) {
    std::vector<Label*> chosen, others;
    for (Label* label : labels)
      (std::ranges::count(chosen, label->place, &Label::place) ? others : chosen).push_back(label);
    chosen.insert(chosen.end(), others.begin(), others.end());
    for (size_t i = 0; i < std::min(chosen.size(), kMostCandidates); ++i) {
      show_launch(stream, first_part + i, kind, chosen[i]);
    }
  }

  void show_launch(const Stream& stream, size_t part, const char* kind, Label* label) {
    records_.show(records_.id_for(stream.id, part), {kind, *label->name, *label->name, label, {{stream.id}}});
  }

  // Collectives that this process has called and its GPU has not got to. Other ranks wait for this stream.
  void show_queued(const Stream& stream, const NodeSpec& node) {
    NodeSpec queued{"queued", "", "", nullptr, {{stream.id}}};
    for (const Op& op : stream.ops) {
      if (&op == &stream.ops.front() || queued.edges.size() >= kMostEdges) continue;
      for (const auto& flight : op.ties().flights) {
        const bool is_entered = std::ranges::count(node.edges, flight->node, &journal::Edge::target);
        if (!is_entered && queued.edges.size() < kMostEdges) queued.edges.push_back({flight->node});
      }
    }
    if (queued.edges.size() > 1) records_.show(records_.id_for(stream.id, 0), queued);
  }

  Recorder& recorder_;
  Records records_;
  std::unordered_map<journal::Id, MarkerSlot> marker_slots_;
};

void run_publisher(Recorder& recorder) {
  auto& publisher = *new Publisher(recorder);
  for (;; std::this_thread::sleep_for(std::chrono::nanoseconds(kTickNs))) {
    const Lock lock(recorder.mutex);
    try {
      publisher.tick();
    } catch (const std::exception& error) {
      recorder.journal.note("recorder-error", error.what());  // Nothing here is worth ending the job for.
    }
  }
}

}  // namespace

void start_publisher(Recorder& recorder) {
  start_thread("hangsafe-cuda", run_publisher, recorder);
}

}  // namespace hangsafe::recorder
