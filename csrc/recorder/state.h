// What the recorder knows of a process's streams, graphs and collectives.
//
// The job's threads only append to this private state. A thread of the recorder's shows in the journal whatever is
// unfinished, and another asks the driver about work that no marker follows. docs/internals/recorders.md has the
// design.
//
// Contract: `Recorder::mutex` guards everything here, and is never held across a call into the driver or the loader.
// Where knowledge is missing, work counts as finished, so a gap can hide a hang but not invent one.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "journal/wait.h"
#include "recorder/brief_mutex.h"
#include "recorder/driver.h"
#include "recorder/host.h"

namespace hangsafe::recorder {

using Lock = std::unique_lock<BriefMutex>;

inline constexpr int64_t kTickNs = 37'000'000;  // Odd, so that samples do not keep step with a job's rhythm.
inline constexpr int kMostCredit = 4096;        // In markers.

// A kernel or a call, at a place. It gets into the journal's text only if it is ever shown.
struct Label {
  const std::string* name;
  const Place* place;
  journal::Site site;
  bool published = false;

  // A label that is new, or has been seen to take long, has markers to itself for a while: for at most a queue's worth.
  uint64_t marked_until = 0;
  int marks_left = 0;

  void mark_until(uint64_t tick) { marked_until = tick, marks_left = 1024; }
  bool takes_marker(uint64_t tick) { return marked_until >= tick && marks_left > 0 && marks_left--; }
};

struct Communicator;
struct Stream;

// One call to NCCL.
struct Collective {
  std::shared_ptr<Communicator> communicator;
  Label* label;  // Named for its kind.
  int peer;      // The root or the other end, or kNone.
  size_t count;
  const std::string* type;
  bool is_pair;  // A send or a receive.
};

// One run of a collective: a direct call, or its part in a graph's replay.
struct Flight {
  journal::Id node;
  Collective call{};      // Empty if it was claimed, since the claimer records it.
  uint64_t sequence = 0;  // In its lane. 0 until it has one.
  bool finished = false;
};
using Flights = std::vector<std::shared_ptr<Flight>>;

struct Communicator {
  uint64_t id;
  int number, rank, size;
  std::string name;
  std::weak_ptr<Communicator> self{};
  bool destroyed = false;
  journal::Id caller = 0;
  Flights unlaunched;
  std::vector<Collective> uncaptured;
  std::map<journal::Id, std::shared_ptr<Flight>> unpaired;  // Sends and receives whose other end is not known yet.

  // Collectives are counted together, and sends and receives by peer. A lane keeps the last few that have finished.
  std::map<std::pair<int, const std::string*>, std::deque<std::shared_ptr<Flight>>> lanes;
};

// What was captured into a graph.
struct Graph {
  std::vector<Label*> kernels;  // The first few that differ.
  std::vector<Collective> collectives;

  void add(const Graph& other);
  void add(Label* kernel);
};

struct HostFunction {
  Word function, data;
  std::shared_ptr<Stream> stream;
  uint64_t number = 0;
  journal::Id thread = 0;  // While it runs.
  journal::Entry node;
};

// The point of a stream at which its first `count` ops have finished.
struct Point {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;

  bool is_reached() const;
  journal::Edge edge() const;
};

// Something in a stream that may never end. Copies always do, so they are not ops.
struct Op {
  enum class Kind : uint8_t { kernel, graph, host_function, value, follow, follow_unknown };

  // Few ops have any of this, and a plain kernel's op is made and dropped in the time of the job's own launch.
  struct Ties {
    Point followed{};
    Flights flights{};
    std::shared_ptr<const Graph> graph{};
    std::shared_ptr<HostFunction> host_function{};
  };

  Kind kind;
  bool marked = false;  // A marker comes just before it.
  Label* label = nullptr;
  std::unique_ptr<Ties> own_ties{};

  Ties& tie() { return *(own_ties ? own_ties : own_ties = std::make_unique<Ties>()); }
  const Ties& ties() const;
};

inline const Op::Ties& Op::ties() const {
  static const Ties& none = *new Ties;
  return own_ties ? *own_ties : none;
}

struct Context {
  enum class Markers : uint8_t { untried, unusable, ready };

  Word handle;
  uint64_t id = 0;
  int device = 0;
  Markers markers = Markers::untried;
  uint32_t* words = nullptr;  // Never unmapped, so reading them is safe whatever becomes of the context.
  Word words_on_gpu = 0;
  std::vector<uint32_t> free_slots;
  std::shared_ptr<Stream> legacy;
  std::map<pthread_t, std::shared_ptr<Stream>> per_thread;
  std::vector<std::shared_ptr<Stream>> ahead_of_legacy;  // Blocking streams with ops since its last one.
};

struct Stream {
  std::shared_ptr<Context> context;
  Word handle;
  journal::Id id;
  std::string name;
  bool is_blocking;  // It takes turns with the legacy stream.
  bool destroyed = false;
  bool is_listed = false;  // In `Recorder::busy`.
  bool is_ahead_of_legacy = false;
  uint64_t legacy_followed = 0;

  uint64_t submitted = 0;
  uint64_t finished = 0;  // At least this many have.
  std::deque<Op> ops;     // The last ones, including all that are unfinished.
  const Place* last_place = nullptr;

  int slot = kNone;
  uint64_t last_marker = 0;  // Its value, which is the number of ops before it.
  int unmarked = 0;          // Kernels since then, and copies after those.
  int lines_left = 0;        // Times since then that the job has gone on to another line.
  bool wants_marker = false;
  uint32_t word_seen = 0;
  uint32_t calls_since_word = 0;  // Of any kind, since that marker was first seen to be reached.

  uint64_t moved_tick = 0;
  uint64_t busy_tick = 0;  // When the driver last said that it has unfinished work.
  uint64_t polled_tick = 0;
  journal::Id poller = 0;
  uint64_t polls = 0;  // Since the publisher last looked.
  uint64_t spun_tick = 0;
  journal::Id launcher = 0;
  uint64_t timed = 0;  // The number of the last collective that was found under way.

  bool is_busy() const { return finished < submitted; }
  void finish(uint64_t count) { finished = std::max(finished, std::min(count, submitted)); }
};

inline bool Point::is_reached() const {
  return !stream || stream->finished >= count;
}

// An edge's `until` of 0 means no end, so at the wrap it ends one op early.
inline journal::Edge Point::edge() const {
  const auto until = static_cast<uint32_t>(count);
  return {stream->id, 0, until ? until : UINT32_MAX};
}

enum class Blocks : uint8_t {
  surely,   // A sync.
  likely,   // A sync that may not cover all of its points.
  as_copy,  // It may not block at all, and may take long for reasons of its own.
  as_call,  // The same, for a call that the job does not mean as a wait.
};

// A thread inside a call that blocks while these points are not reached.
struct Blocked {
  std::span<const Point> points;
  bool is_sync = false;
  Label* label = nullptr;
  journal::Record* record = nullptr;
  uint64_t serial = 0;
  uint64_t since_tick = 0;
  bool covers_back_end = false;
};

struct PairHash {
  template <typename First, typename Second>
  size_t operator()(const std::pair<First, Second>& pair) const {
    return std::hash<First>()(pair.first) * 31 + std::hash<Second>()(pair.second);
  }
};

struct Capture {
  Word graph = 0;  // The one that it adds to, if any.
  uint64_t id = 0;
};

class Records;

struct Recorder {
  // Null in a process that is not watched, or whose parent had started CUDA before it forked.
  static Recorder* get() {
    Recorder* started = if_started();
    return started ? started : start();
  }
  static Recorder* if_started();
  [[gnu::cold]] static Recorder* start();

  Recorder(const Driver& driver, journal::Journal& journal);

  const std::string* intern(std::string_view name) { return &*names.emplace(name).first; }
  [[gnu::noinline]] Label* label(const std::string* name, const Place* place);

  std::shared_ptr<Context>& context(Word handle);
  [[gnu::cold, gnu::noinline]] std::shared_ptr<Stream> new_stream(const std::shared_ptr<Context>& context, Word handle,
                                                                  bool is_blocking);
  std::shared_ptr<Stream> stream(Word context, Word handle);  // Null unless it is recorded.
  void append(const std::shared_ptr<Stream>& stream, Op&& op);
  void forget(const Context& context);
  void forget_kernels() { kernels.clear(), loaded.clear(), recent_launches = {}; }

  // Reads the markers, draws what follows from them, and drops finished ops.
  void settle();
  bool settle(Stream& stream);  // Returns whether it dropped any.

  // Whether the GPU is known to have unfinished work there, and not merely not known to have finished.
  bool is_surely_busy(const Stream& stream) const;

  const Driver driver;
  journal::Journal& journal;
  const bool launches_block;
  // Made at the start, because making one can throw, which no call of the job's may.
  const journal::Kind driver_kind = journal::intern_kind("driver"), sync_kind = journal::intern_kind("gpu-sync"),
                      collective_kind = journal::intern_kind("collective");
  BriefMutex mutex;

  uint64_t tick = 1;
  int credit = kMostCredit;
  uint64_t finished_ops = 0;

  std::unordered_set<std::string> names;
  const std::string* const no_name = intern("");
  std::unordered_map<std::pair<const std::string*, const Place*>, Label, PairHash> labels;
  std::unordered_map<std::pair<Word, Word>, const std::string*, PairHash> kernels;  // By handle and context.
  struct RecentLaunch {
    Word kernel, context;
    const Place* place;
    Label* label;
  };
  std::array<RecentLaunch, 1024> recent_launches{};  // In front of both.
  std::unordered_set<Word> functions;                // Handles that are known to be CUfunctions, and not CUkernels.
  std::unordered_set<std::pair<Word, Word>, PairHash> loaded;  // Kernels that the job has asked about, in a context.

  std::map<Word, std::shared_ptr<Context>> contexts;
  std::unordered_map<Word, std::shared_ptr<Stream>> streams;
  std::vector<std::shared_ptr<Stream>> busy;
  std::unordered_map<Word, Point> events;
  std::vector<Blocked*> blocked;
  int streams_made = 0;
  bool has_back_end = false;  // Some streams are hangsafe's own, with nodes and markers of their own.

  std::map<std::pair<Word, pthread_t>, Capture> captures;  // By the stream that began it, and its thread if need be.
  std::unordered_map<uint64_t, Graph> captured;            // By capture.
  std::unordered_map<Word, std::shared_ptr<const Graph>> graphs;

  std::list<std::shared_ptr<Communicator>> communicators;
  int communicators_made = 0;

  // No stream or context may end, and no capture begin, while the driver is being asked about it.
  const Stream* asking_about = nullptr;
  int holding_questions = 0;
  std::condition_variable_any answered;
  bool exiting = false;
};

// Records a thread's wait for as long as it lives. Make it and end it with the recorder's lock held.
class BlockingCall {
 public:
  BlockingCall(Recorder& recorder, const char* words, const Place* place, std::span<const Point> points, Blocks how,
               std::span<const journal::Edge> back_end = {});
  BlockingCall(const BlockingCall&) = delete;
  ~BlockingCall();

 private:
  Recorder& recorder_;
  Blocked blocked_;
  std::optional<journal::Wait> wait_;
};

// One call from the job, on its way to the driver.
struct Intercepted {
  Recorder& recorder;
  const Call& call;
  Function real;
  Arguments& arguments;

  int pass() const { return arguments.pass_to(real); }

  // Makes the call as a wait for `points`, without the lock.
  int pass_blocking(Lock& lock, const char* words, const Place* place, std::span<const Point> points, Blocks how,
                    std::span<const journal::Edge> back_end = {}) const;
};

// The ends of what the busy streams of a context have been given.
std::vector<Point> busy_points(const Recorder& recorder, Word context);

// The parts, each in the file of its name.
int submit(const Intercepted& intercepted);
int intercept(const Call& call, Function real, Arguments& arguments);
int intercept_graph_call(Recorder& recorder, const Call& call, Function real, Arguments& arguments);
void mark_before_destroying(Recorder& recorder, Stream& stream, Lock& lock);
// Shows each communicator's latest collectives in the journal, in the records that hangsafe._record.collectives writes.
void show_communicators(Recorder& recorder, Records& records);
void start_publisher(Recorder& recorder);
void start_prober(Recorder& recorder);

bool show_flight(Records& records, const Flight& flight);

// The collectives that the kernel which this thread is launching carries, if it is NCCL's.
Flights take_collectives();
bool is_launching_collectives();
void capture_collectives(Graph& graph);
std::shared_ptr<Flight> start_flight(Recorder& recorder, const Collective& call);
extern const NcclProfiler nccl_profiler;

// Starts a detached thread that takes none of the job's signals.
void start_thread(const char* name, void (*run)(Recorder&), Recorder& recorder);

// The stream that a call's argument means.
inline Word stream_handle(const Call& call, Word given) {
  return given ? given : call.per_thread ? kPerThreadStream : kLegacyStream;
}

// The calling thread, entered in the journal. Its first call takes the loader's lock, so make that without ours.
journal::Thread& calling_thread();

}  // namespace hangsafe::recorder
