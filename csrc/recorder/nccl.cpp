// NCCL's profiler plugin. It asks only for the events of calls and launches, which add no work to the GPU or to NCCL's
// proxy. A call is tied to the launch that carries it, and so to its stream.
#include <cinttypes>

#include "recorder/records.h"

namespace hangsafe::recorder {
namespace {

constexpr int kGroupEvent = 1 << 8, kCollectiveEvent = 1 << 9, kPairEvent = 1 << 10, kLaunchEvent = 1 << 11;
constexpr int kPairTaskEvent = 1 << 2;
constexpr int kGroupEnds = 24;  // ncclProfilerGroupEndApiStart

constexpr size_t kKeptFinished = 3;
constexpr size_t kShownUnfinished = 6;
constexpr size_t kMostPending = 1 << 14;
constexpr size_t kKeptDestroyed = 2;
constexpr int kFirstNumber = 1'000'000;  // Above those of the worlds and groups that Python records.

struct NcclEvent {  // ncclProfilerEventDescr_v5_t, with its collApi, p2pApi and p2p
  uint64_t type;
  void* parent;
  int rank;
  const char* function;
  size_t count;
  const char* data_type;
  union {
    struct {
      int root;
      Word stream;
      bool is_captured;
    } collective;
    struct {
      Word stream;
      bool is_captured;
    } pair;
    struct {
      size_t count;
      int peer;
    } pair_task;  // Its `count` above is a buffer's address.
  };
};

struct CallingThread {
  journal::Id claim;
  Communicator* launching;
  Communicator* called;  // Last, in the present group.
  journal::Wait* wait;
};
thread_local CallingThread nccl_thread{};
std::atomic<bool> is_loaded{false};
char group_handle, launch_handle;

// "AllReduce" becomes "all_reduce", and "ncclFloat32" "float32".
std::string in_snake_case(std::string_view name) {
  std::string text;
  for (char letter : name.substr(name.starts_with("nccl") ? 4 : 0)) {
    if (std::isupper(letter) && !text.empty()) text += '_';
    text += static_cast<char>(std::tolower(letter));
  }
  return text;
}

int on_init(void** context, uint64_t id, int* events, const char* name, int, int size, int rank, void*) {
  Recorder* recorder = Recorder::get();
  if (!recorder) return 0;
  *events = kGroupEvent | kCollectiveEvent | kPairEvent | kPairTaskEvent | kLaunchEvent;
  is_loaded = true;
  if (size < 2) return 0;
  const Lock lock(recorder->mutex);
  const int number = kFirstNumber + recorder->communicators_made++;
  const auto& made = recorder->communicators.emplace_back(new Communicator{id, number, rank, size, name ? name : ""});
  made->self = made;
  *context = made.get();
  return 0;
}

int on_finalize(void* context) {
  Recorder* recorder = Recorder::if_started();
  if (!recorder || !context) return 0;
  const Lock lock(recorder->mutex);
  auto& communicator = *static_cast<Communicator*>(context);
  communicator.destroyed = true;
  communicator.unlaunched.clear();
  communicator.uncaptured.clear();
  communicator.unpaired.clear();
  auto& all = recorder->communicators;
  auto is_destroyed = [](const auto& each) { return each->destroyed; };
  if (std::cmp_greater(std::ranges::count_if(all, is_destroyed), kKeptDestroyed)) {
    const auto oldest = std::ranges::find_if(all, is_destroyed);
    (*oldest)->lanes.clear();
    all.erase(oldest);
  }
  return 0;
}

void enter_in_lane(const std::shared_ptr<Flight>& flight) {
  const Collective& call = flight->call;
  auto& lane =
      call.communicator->lanes[call.is_pair ? std::pair(call.peer, call.label->name) : std::pair(kNone, nullptr)];
  flight->sequence = lane.empty() ? 1 : lane.back()->sequence + 1;
  if (lane.size() >= kMostPending) lane.pop_front();
  lane.push_back(flight);
}

// The event of a call to send or receive does not name the other end. That of its task does, after the launch.
void pair_up(Communicator& communicator, journal::Id node, int peer) {
  const auto unpaired = communicator.unpaired.extract(node);
  if (!unpaired || peer == communicator.rank) return;
  unpaired.mapped()->call.peer = peer;
  enter_in_lane(unpaired.mapped());
}

// Returns the call's node, or 0.
journal::Id on_call(Recorder& recorder, Communicator& communicator, const NcclEvent& event) {
  const bool is_pair = event.type == kPairEvent;
  const Word context = recorder.driver.context(), handle = is_pair ? event.pair.stream : event.collective.stream;
  calling_thread();
  const Place* place = host::place();
  const Lock lock(recorder.mutex);
  const bool is_captured = is_pair ? event.pair.is_captured : event.collective.is_captured;
  const size_t pending = communicator.unlaunched.size() + communicator.uncaptured.size() + communicator.unpaired.size();
  if (!recorder.stream(context, handle ? handle : kLegacyStream) || pending >= kMostPending) return 0;

  if (nccl_thread.claim) {
    if (!communicator.unlaunched.empty() && communicator.unlaunched.back()->node == nccl_thread.claim) return 0;
    communicator.unlaunched.push_back(std::make_shared<Flight>(Flight{nccl_thread.claim}));
  } else {
    const std::string kind = in_snake_case(event.function);
    const int root = kind == "broadcast" || kind == "reduce" ? event.collective.root : kNone;
    const Collective call{communicator.self.lock(),
                          recorder.label(recorder.intern(kind), place),
                          root,
                          event.count,
                          recorder.intern(in_snake_case(event.data_type)),
                          is_pair};
    if (is_captured && !is_pair) communicator.uncaptured.push_back(call);
    if (is_captured) return 0;
    communicator.unlaunched.push_back(start_flight(recorder, call));
  }
  nccl_thread.called = &communicator;
  return communicator.unlaunched.back()->node;
}

int on_start(void* context, void** handle, const void* described) {
  const auto& event = *static_cast<const NcclEvent*>(described);
  auto* communicator = static_cast<Communicator*>(context);
  Recorder* recorder = Recorder::if_started();
  *handle = nullptr;
  if (!recorder || !communicator) return 0;
  if (event.type == kGroupEvent) {
    *handle = &group_handle;
  } else if (event.type == kLaunchEvent) {
    *handle = &launch_handle;
    nccl_thread.launching = communicator;
  } else if (event.type == kCollectiveEvent || event.type == kPairEvent) {
    *handle = reinterpret_cast<void*>(on_call(*recorder, *communicator, event));
  } else if (event.type == kPairTaskEvent) {
    const Lock lock(recorder->mutex);
    pair_up(*communicator, reinterpret_cast<journal::Id>(event.parent), event.pair_task.peer);
  }
  return 0;
}

// At the end of a group NCCL connects to the peers that it has not used yet, which blocks until they do the same.
int on_state(void* handle, int state, void*) {
  Recorder* recorder = Recorder::if_started();
  Communicator* communicator = nccl_thread.called;
  if (!recorder || !communicator || handle != &group_handle || state != kGroupEnds) return 0;
  journal::Thread& thread = calling_thread();
  const Lock lock(recorder->mutex);
  const Flights& calls = communicator->unlaunched;
  // A lone call cannot be to its own rank.
  if (calls.size() == 1 && communicator->size == 2) pair_up(*communicator, calls[0]->node, 1 - communicator->rank);
  const auto last = std::ranges::find_if(calls.rbegin(), calls.rend(),
                                         [](const auto& call) { return call->sequence || !call->call.communicator; });
  if (last == calls.rend() || thread.record().body.serial) return 0;
  const journal::Edge edge{(*last)->node};
  const journal::Site site = (*last)->call.label ? (*last)->call.label->site : 0;
  nccl_thread.wait = new journal::Wait(thread, {recorder->collective_kind, "", site, journal::kUnprovable}, {&edge, 1});
  return 0;
}

int on_stop(void* handle) {
  if (handle == &launch_handle) nccl_thread.launching = nullptr;
  if (handle == &group_handle) {
    delete std::exchange(nccl_thread.wait, nullptr);
    nccl_thread.called = nullptr;
  }
  return 0;
}

// A communicator is a world of its own, with one group. Its counts come late, so nothing is proven from them.
void show_communicator(Recorder& recorder, Records& records, Communicator& communicator) {
  bool fits = true;
  for (auto& [_, lane] : communicator.lanes) {
    while (lane.size() > kKeptFinished && lane[kKeptFinished]->finished) lane.pop_front();
    fits = fits && show_flight(records, *lane.back());
  }
  if (!fits) return;  // A lane's latest is its count, and without those the rank is better not seen at all.
  char name[32], detail[sizeof journal::Body::detail];
  std::snprintf(name, sizeof name, "%016" PRIx64 ".1", communicator.id);
  const char* state = communicator.destroyed ? "left" : recorder.exiting ? "exiting" : "joined";
  const int number = communicator.number;
  std::snprintf(detail, sizeof detail, "%d %d %016" PRIx64 " 1 0:%d:1 %" PRIx64, number, number, communicator.id,
                communicator.size - 1, communicator.caller);
  if (!records.show(records.id_for(number, 1), {"group", communicator.name, detail})) return;
  std::snprintf(detail, sizeof detail, "1 %d nccl %d %d %s 0", number, communicator.rank, communicator.size, state);
  records.show(records.id_for(number, 0), {"world", name, detail});
}

}  // namespace

constinit const NcclProfiler nccl_profiler{"hangsafe", on_init, on_start, on_stop, on_state, on_finalize};

std::shared_ptr<Flight> start_flight(Recorder& recorder, const Collective& call) {
  Communicator& communicator = *call.communicator;
  communicator.caller = calling_thread().id();
  const auto flight = std::make_shared<Flight>(Flight{recorder.journal.new_id(false), call});
  if (call.is_pair) {
    communicator.unpaired[flight->node] = flight;
  } else {
    enter_in_lane(flight);
  }
  return flight;
}

bool is_launching_collectives() {
  return nccl_thread.launching;
}

Flights take_collectives() {
  return nccl_thread.launching ? std::exchange(nccl_thread.launching->unlaunched, {}) : Flights{};
}

void capture_collectives(Graph& graph) {
  if (!nccl_thread.launching) return;
  nccl_thread.launching->unlaunched.clear();
  graph.add(Graph{{}, std::exchange(nccl_thread.launching->uncaptured, {})});
}

bool show_flight(Records& records, const Flight& flight) {
  if (!flight.sequence) return false;
  const Collective& call = flight.call;
  char detail[sizeof journal::Body::detail];
  std::snprintf(detail, sizeof detail, "%d %d %" PRIu64 " %s 0 %zu %s [%zu]", flight.finished,
                call.communicator->number, flight.sequence,
                call.peer == kNone ? "-" : std::to_string(call.peer).c_str(), call.count, call.type->c_str(),
                call.count);
  return records.show(flight.node, {"collective", *call.label->name, detail, call.label});
}

void show_communicators(Recorder& recorder, Records& records) {
  for (const auto& communicator : recorder.communicators) show_communicator(recorder, records, *communicator);
  for (const auto& communicator : recorder.communicators) {
    for (const auto& [_, lane] : communicator->lanes) {
      for (size_t i = 0; i < std::min(lane.size(), kKeptFinished + kShownUnfinished); ++i)
        show_flight(records, *lane[i]);
    }
  }
  // NCCL does not let a communicator end while a graph holds one of its collectives.
  for (const auto& [_, graph] : recorder.graphs) {
    if (graph->collectives.empty()) continue;
    const Collective& call = graph->collectives.front();
    records.show(records.id_for(call.communicator->number, 2), {"held-by-graph", *call.label->name, "", call.label});
  }
}

void claim_nccl_calls(journal::Id node) {
  nccl_thread.claim = node;
}

bool records_nccl() {
  return is_loaded;
}

}  // namespace hangsafe::recorder
