// The journal's file format, which docs/internals/journal.md describes. A change that an older reader would misread
// needs a new kFormatVersion.
//
//   Header | stream markers | records (threads first) | events | text | stacks, if any were taken
//
// Everything that changes is read and written as whole, aligned, atomic words.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <string_view>

namespace hangsafe::journal {

using Id = uint64_t;
using Kind = uint16_t;
using Site = uint32_t;  // 0 is no site.

inline constexpr uint64_t kMagic = 0x65666173676e6168;  // "hangsafe"
inline constexpr uint32_t kFormatVersion = 1;
inline constexpr size_t kKinds = 48;
inline constexpr size_t kStreams = 256;
inline constexpr size_t kInlineEdges = 5;
inline constexpr std::array kWaitBuckets{1e-5, 1e-4, 1e-3, 1e-2, 0.1, 0.5, 1.0, 5.0, 10.0, 30.0, 60.0, 300.0};

// Odd ids are threads. An edge to a missing thread leads to something gone; any other missing node has finished.
constexpr bool is_thread(Id id) {
  return id & 1;
}

struct Sizes {
  uint32_t threads;
  uint32_t nodes;
  uint32_t events;
  uint32_t text_bytes;
};

// The file is sparse, so only the pages that are used take room.
inline constexpr Sizes kSizes{.threads = 8192, .nodes = 16384, .events = 128, .text_bytes = 512 << 10};

struct KindEntry {
  char name[24];
  uint64_t waited_ns;
  uint64_t waits[kWaitBuckets.size() + 1];
};

// Another process writes the message first, then the serial of the wait to fail.
struct Mailbox {
  uint64_t serial;
  char message[1016];
};

// While `since_ns` is set, threads whose records say so are waiting for this node.
struct GilEntry {
  Id node;
  uint64_t kind;
  int64_t since_ns;
};

// Stacks are a series of three fields, each ended by a zero byte. A thread is "-1", its OS id, and "gil" if it holds
// that. Its frames follow, innermost first: line, function and file.
struct StacksEntry {
  uint64_t wanted;  // Another process writes a new number here, and finds it in `served` once the stacks are there.
  uint64_t served;
  uint64_t bytes;
};

inline constexpr size_t kMostStackBytes = 512 << 10;

struct Header {
  uint64_t magic;
  uint32_t format_version;
  uint32_t is_worker;
  Sizes sizes;
  uint64_t pid;
  uint64_t start_ticks;
  uint64_t pid_namespace;
  int64_t started_ns;

  int64_t heartbeat_ns;
  uint64_t exited;
  uint64_t unrecorded;  // Nodes that exist now and found no record.
  uint64_t threads_used;
  uint64_t nodes_used;
  uint64_t streams_used;
  uint64_t text_used;
  uint64_t event_count;
  uint64_t pending_ops;
  uint64_t finished_ops;
  uint64_t steps;
  uint64_t incidents;

  // Set only in a frozen copy.
  int64_t frozen_ns;
  uint64_t incident_id;
  uint64_t incident_verdict;
  uint64_t incident_victim;

  KindEntry kinds[kKinds];
  Mailbox mailbox;
  GilEntry gil;
  StacksEntry stacks;
  int64_t asked_until_ns;  // Written by a watcher. Until then the agent looks into its threads' loops and waits.
  int64_t last_step_ns;
  int64_t longest_step_gap_ns;
  int64_t oldest_work_ns;  // When the oldest open piece of work began, or 0.
  uint64_t finished_work;
};

struct Marker {
  uint64_t words[4];  // Written by the GPU.
  uint64_t submitted;
  uint64_t padding[3];
};

// Whether a wrapping sequence, in the low half of a marker word, has got to `wanted`.
constexpr bool reached(uint64_t word, uint32_t wanted) {
  return static_cast<int32_t>(static_cast<uint32_t>(word) - wanted) >= 0;
}

struct Edge {
  Id target;
  uint32_t site;   // Where a holder took the node. From a stream: the sequence at which the edge applies.
  uint32_t until;  // To a stream: the sequence at which the edge ends, or 0.

  bool operator==(const Edge&) const = default;
};

enum Flag : uint16_t {
  kAnyOf = 1 << 0,
  kUnprovable = 1 << 1,
  kIdle = 1 << 2,
  kRaisable = 1 << 3,
  kExiting = 1 << 4,
  kWorking = 1 << 5,
  kStream = 1 << 6,
  kMoreEdges = 1 << 7,  // Not a node: further edges of the node with this id and generation.
  kPausing = 1 << 8,    // In a sleep or a call that gives up. With no wait, `deadline_ns` is when, if that is known.
  kAgain = 1 << 9,      // It has paused there before, and made no progress since.
};

enum class State : uint16_t { none, worker, blocked, queued, running, awaiting_done, timer, housekeeper, unnamed };

// The fields that every wait changes come first, so that it can leave the rest alone.
struct Body {
  Id id;            // 0 in a free record.
  uint64_t serial;  // Of a thread's current wait, or 0.
  int64_t since_ns;
  int64_t deadline_ns;
  int64_t expected_until_ns;
  Site site;
  uint32_t index;  // A thread's OS id, a stream's marker, or the position of a run of further edges.
  Kind kind;
  Kind wait_kind;
  uint16_t flags;
  State state;
  uint32_t edge_count;
  uint32_t generation;
  Edge edges[kInlineEdges];
  char wait_name[32];
  char name[48];
  char detail[112];
};

struct Record {
  uint64_t version;  // Odd while the body is being written, by one writer at a time.
  Body body;

  // Any thread may write these.
  uint64_t progress;
  uint64_t woken;   // The serial of a wait that is over, although its thread has not run yet.
  uint64_t failed;  // The serial of a wait that must raise.
  int64_t quiet_ns;
  uint32_t bell;       // The futex that the thread sleeps on.
  uint32_t wants_gil;  // Its OS id, while it is kept waiting for the GIL.
};

struct Event {
  uint64_t number;  // From 1, and 0 while it is being written.
  int64_t time_ns;
  Id thread;
  uint64_t site;
  char kind[24];
  char text[136];
};

// The text area is a log of these, each followed by its bytes and padded to whole words. A string's bytes are its text.
// A site's are a SiteEntry. A length is written before its bytes, and `tag` after them.
struct TextEntry {
  uint32_t tag;  // 0 while unfinished, kStringTag, or a site's id.
  uint32_t length;
};

inline constexpr uint32_t kStringTag = UINT32_MAX;

struct SiteEntry {
  uint32_t line;
  uint32_t name;  // Offsets of strings in the text area.
  uint32_t file;
  uint32_t function;
};

struct Offsets {
  explicit constexpr Offsets(const Sizes& sizes)
      : events(records + (size_t{sizes.threads} + sizes.nodes) * sizeof(Record)),
        text(events + sizes.events * sizeof(Event)),
        end(text + sizes.text_bytes) {}

  static constexpr size_t markers = 8192;
  static constexpr size_t records = markers + kStreams * sizeof(Marker);
  size_t events;
  size_t text;
  size_t end;
};

static_assert(sizeof(Header) <= Offsets::markers && sizeof(Record) == 384 && sizeof(Event) == 192);

template <typename T>
T load(const T& word) {
  return std::atomic_ref(const_cast<T&>(word)).load(std::memory_order_acquire);
}

template <typename T>
void store(T& word, std::type_identity_t<T> value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

template <typename T>
T add(T& word, std::type_identity_t<T> amount) {
  return std::atomic_ref(word).fetch_add(amount, std::memory_order_acq_rel);
}

inline void store_words(void* shared, const void* local, size_t bytes) {
  for (size_t i = 0; i < bytes / 8; ++i) {
    uint64_t word;
    std::memcpy(&word, static_cast<const char*>(local) + 8 * i, 8);
    store(static_cast<uint64_t*>(shared)[i], word);
  }
}

inline void load_words(void* local, const void* shared, size_t bytes) {
  for (size_t i = 0; i < bytes / 8; ++i) {
    const uint64_t word = load(static_cast<const uint64_t*>(shared)[i]);
    std::memcpy(static_cast<char*>(local) + 8 * i, &word, 8);
  }
}

// Cuts UTF-8 between characters. A field that is full has no terminator.
template <size_t N>
void set_text(char (&field)[N], std::string_view text) {
  size_t length = std::min(text.size(), N);
  while (length > 0 && length < text.size() && (text[length] & 0xc0) == 0x80) --length;
  std::memset(field, 0, N);
  text.copy(field, length);
}

template <size_t N>
std::string_view get_text(const char (&field)[N]) {
  return {field, strnlen(field, N)};
}

inline int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Limited to about 30 years, so that sums of times cannot overflow.
inline int64_t to_ns(double seconds) {
  return seconds > 0 ? static_cast<int64_t>(std::min(seconds, 1e9) * 1e9) : 0;
}

}  // namespace hangsafe::journal
