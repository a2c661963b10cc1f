// Adds what /proc shows of a process to its nodes, as `activity` and `excuse`. Samples never prove a deadlock.
//
// A thread that is in no recorded wait is active when it really uses a CPU or moves bytes, or a child process works.
// Where nobody knows who will end a wait, any such thread of the process might, so their real work counts there too.
// A thread inside a recorded wait is never active, however hard it spins.
//
// Not thread-safe. A sample reads about three small files for each thread.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "journal/reader.h"
#include "watchdog/proc.h"

namespace hangsafe::watchdog {

class Sampler {
 public:
  explicit Sampler(int pid) : pid_(pid), process_(pid) {}

  int pid() const { return pid_; }

  // Leaves out the work of this child and its descendants. The calling process is always left out.
  void ignore_child(int pid) { ignored_child_ = pid; }

  // Reads /proc, unless the last sample is too recent to compare with.
  void sample(const journal::Snapshot& snapshot);

  // Fills in the nodes from the samples so far.
  void annotate(journal::Snapshot& snapshot) const;

 private:
  struct Task {
    int own_id = 0;
    ThreadUsage usage;
    Blocked blocked;
    uint64_t socket_key = 0;
    uint64_t socket_bytes = 0;
    uint64_t progress = 0;
    uint64_t activity = 0;
    uint64_t sleep_id = 0;
    int sleeps = 0;  // Different sleeps seen since it last did anything.
  };

  struct Child {
    int parent = 0;
    uint64_t ticks = 0;
  };

  struct Effort {
    bool own = false;      // Enough to show that this thread is not stuck.
    bool notable = false;  // More than a heartbeat.
  };

  Effort sample_task(int tid, Task& task, double seconds);
  uint64_t socket_traffic(Task& task);
  bool sample_children(double seconds);
  bool is_descendant(int pid) const;
  static void count_sleeps(Task& task, bool did_something);

  int pid_;
  Process process_;
  int ignored_child_ = 0;
  int64_t sampled_ns_ = 0;
  uint64_t process_activity_ = 0;
  std::unordered_map<int, Task> tasks_;
  std::unordered_map<int, Child> processes_;
  std::optional<std::unordered_map<uint64_t, uint64_t>> tcp_bytes_;  // Read at most once in a sample.
};

}  // namespace hangsafe::watchdog
