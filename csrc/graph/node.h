// The wait graph's one kind of node. Threads, vars, ops, pools, locks, streams and ranks all look like this.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

namespace hangsafe::graph {

using Id = uint64_t;

inline uint64_t mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15;
  return (digest ^ (digest >> 29)) + 1;
}

enum class Mode : uint8_t {
  all,   // Finishes once all of its targets have.
  any,   // Finishes once one of its targets has.
  gone,  // Never finishes.
};

// Why a node that shows no progress is slow rather than stalled.
enum class Excuse : uint8_t { none, work, sleep, terminal };

struct Waiting {
  uint64_t serial = 0;
  int64_t since_ns = 0;  // Compared only for equality and order, so hosts need no common clock.
  double seconds = 0;
  double quiet_for = 0;  // As judged by the job's own watchdog thread.
  bool raisable = false;
  bool exiting = false;  // The interpreter's last wait, which gives up sooner.
};

struct Node {
  // The solver reads these. A target that is not in the graph has finished.
  Id id = 0;
  std::vector<Id> targets;
  Mode mode = Mode::all;
  bool provable = true;  // False if the node may finish without its targets.

  // The judge reads these too.
  uint64_t version = 0;
  uint64_t progress = 0;
  uint64_t activity = 0;
  double moved_ago = INFINITY;  // For a node that is new, whose counters have nothing to be compared with.
  std::optional<Waiting> wait;
  bool thread = false;
  bool worker = false;
  bool idle = false;
  bool guessed = false;  // It and its targets come from a search, which may be late, and only shape the words.
  Excuse excuse = Excuse::none;
  double expected_for = 0;
};

}  // namespace hangsafe::graph
