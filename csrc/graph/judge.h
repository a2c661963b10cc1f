// Turns a series of graphs into verdicts. The job's own watchdog thread and every watcher share it.
//
// deadlock: a waiting thread is stuck in a graph made only of nodes that two observations in a row showed unchanged.
//           Those nodes were all in that state at one instant between the two, however the reads were spread out.
// stalled:  for `stall_after`, nothing that a wait leads to has moved.
// slow:     the wait is that old, but something that it leads to is moving or has an excuse.
// behind:   the wait is stalled, and leads to a deadlock by edges that prove nothing.
//
// A node moves when its `progress` or `activity` changes, when it is not a thread and its targets change, or when it
// first appears as a root blocker. The last two do not count for a node that is `guessed`. A thread's own targets do
// not count, because it may be retrying a timeout. A new node may say when it last moved, in `moved_ago`.
//
// Not thread-safe. Each observation takes linear time.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "graph/solver.h"
#include "graph/thresholds.h"

namespace hangsafe::graph {

enum class Verdict : uint32_t { deadlock = 1, stalled, slow, behind };

struct Finding {
  uint64_t key = 0;
  bool is_new = true;
  Verdict verdict = Verdict::deadlock;
  std::vector<Id> waiters;  // Longest wait first.
  std::vector<Id> roots;
  double quiet_for = 0;
  uint64_t victim = 0;  // The serial of the best wait to fail, or 0.
};

class Judge {
 public:
  explicit Judge(double stall_after, double longest_gap = thresholds::LONGEST_GAP_S)
      : stall_after_(stall_after), longest_gap_(longest_gap) {}

  // Returns every open incident. `now` is in seconds, on any monotonic clock.
  std::vector<Finding> observe(std::span<const Node> nodes, double now);

  // Whether the last graph showed a deadlock that one more observation could confirm.
  bool suspicious() const { return suspicious_; }

  // For how long a thread that was waiting in the last graph has seen no progress.
  double quiet_for(Id thread) const;

 private:
  struct Memory {
    uint64_t state = 0;  // Digests of what the solver reads, of the live targets, and of the counters.
    uint64_t targets = 0;
    uint64_t counters = 0;
    uint64_t observation = 0;
    double first_seen = 0;
    double last_seen = 0;
    double moved_at = -1;

    // Of a thread's latest wait.
    int64_t since_ns = -1;
    uint64_t progress = 0;
    double watched_from = 0;
    double waiting_from = 0;
    double quiet_from = 0;
    bool slow = false;

    // What the wait led to when it was last seen.
    double waited_at = 0;
    bool expected = false;
    bool excused = false;
  };

  struct Incident {
    Finding finding;
    double last_seen = 0;
  };

  NodeSet remember(const Graph& graph);
  void find_deadlocks(const Graph& graph, const NodeSet& stuck, std::vector<Finding>& findings) const;
  void keep_proven(const Graph& graph, const NodeSet& suspect, std::vector<Finding>& findings) const;
  void find_stalls(const Graph& graph, const NodeSet& doomed, std::vector<Finding>& findings);
  void follow_wait(Memory& memory, const Node& node, double moved_at) const;
  void track(const Graph& graph, std::vector<Finding>& findings);

  double stall_after_;
  double longest_gap_;
  double clock_ = 0;  // Leaves out the time for which the caller was paused.
  double last_now_ = 0;
  uint64_t observations_ = 0;
  uint64_t keys_ = 0;
  bool suspicious_ = false;
  std::unordered_map<Id, Memory> memory_;
  std::vector<Incident> open_;
};

}  // namespace hangsafe::graph
