// What the scheduler, its strategies and its record speak of. docs/internals/explore.md has the design.
#pragma once

#include <poll.h>
#include <semaphore.h>

#include <atomic>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace hangsafe::explore {

using Nanos = int64_t;
inline constexpr Nanos kMicro = 1'000, kMilli = 1'000'000, kSecond = 1'000'000'000;
inline constexpr Nanos kNever = std::numeric_limits<Nanos>::max();

// A line of source, as an index. 0 is nowhere.
using Place = uint32_t;

struct Source {
  std::string file;
  int line = 0;
  std::string function;
  bool is_near = false;  // In the user's code, or in a file that uses locks or queues itself.
};

// Why the scheduler got a say: a line begins, a lock or queue is used, a thread waits, a native call blocks, a thread
// ends.
enum class Moment : uint32_t { line, sync, wait, native, end };
inline constexpr const char* kMomentNames[] = {"line", "sync", "wait", "native", "end"};

// A place and a moment in one number.
using Site = uint32_t;
inline Site site_of(Place place, Moment moment) {
  return place * 8 + static_cast<uint32_t>(moment);
}
inline Place place_of(Site site) {
  return site / 8;
}
inline Moment moment_of(Site site) {
  return static_cast<Moment>(site % 8);
}

// The sorts of point at which a running thread can be paused. Strategies weigh them apart. `kNestedLock` is
// about to take a lock while it holds another.
enum Sort { kSync, kNestedLock, kNearLine, kFarLine, kSorts };

// What a blocked thread waits for. Any one of these ends the wait.
struct Condition {
  const void* key = nullptr;  // Someone notifies this.
  std::vector<pollfd> files;
  sem_t* semaphore = nullptr;
  const uint32_t* word = nullptr;  // It no longer holds `word_was`.
  uint32_t word_was = 0;
  Nanos deadline = kNever;

  bool is_sleep() const { return !key && !word && !is_external(); }
  bool is_external() const { return semaphore || !files.empty(); }
};

// The key of the waits for a thread's end, where that is not a lock. It is no object's address.
inline const void* const kAnyThreadEnds = reinterpret_cast<void*>(1);

// `outside` is in a native call that blocks or lasts, while the others go on.
enum class State { ready, running, blocked, outside, ended };

struct Thread {
  std::string id;  // "0.2.1" is the first thread started by the second that the main thread started.
  std::string name;
  std::atomic<State> state = State::ready;
  int tid = 0;
  int children = 0;
  uint32_t bell = 0;  // The futex on which it waits for its turn.
  const void* end_key = kAnyThreadEnds;

  Condition condition;
  bool is_new = true;
  bool expired = false;
  bool woke_externally = false;
  bool is_computing = false;  // Outside, and not about to fall asleep.
  std::atomic<bool> in_debugger = false;
  uint64_t paused_at = 0;  // When it was last paused, if it has not run since.
  uint64_t ran_at = 0;

  std::vector<uint32_t> visits;  // By site.
  Place place = 0, users_place = 0;
  std::vector<std::pair<const void*, Place>> held;

  double priority = 0;
  int delays = 0;  // How many timeouts are to expire before it goes on.
  int haste = 0;   // How many of its own sleeps are to end at once, if it outranks those that are ready.
};

// A departure from the default choice: at this visit of `thread` to `site`, the timeout of `expired` ends and `to`
// runs.
struct Switch {
  std::string thread;
  Site site = 0;
  uint32_t visit = 0;
  std::string to;
  std::string expired;

  // For the story alone.
  Place users_place = 0, other_place = 0;
  std::vector<Place> held;
  bool was_sleep = false;
};

}  // namespace hangsafe::explore
