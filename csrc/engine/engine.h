// The dependency engine: it decides when each op may run, and records that in the journal.
//
// Contract: ops that share a var run in the order of their pushes, except that reads may overlap one another. The
// engine owns no threads and runs no code of the user's: callers take a ready op, run it, and finish it.
// Locking: one mutex guards every Var, Op and Pool. It is never held while sleeping. Any thread may call anything.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "journal/wait.h"

namespace hangsafe::engine {

class Engine;
class Op;
using OpPtr = std::shared_ptr<Op>;

// It costs no journal record, except while a thread waits for it.
class Var {
 public:
  explicit Var(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }

  // Whether a read, or a write, could go ahead now. It takes no lock.
  bool is_ready(bool write) const { return (write ? users_ : writers_).load(std::memory_order_acquire) == 0; }

 private:
  friend class Engine;
  std::string name_;
  const Engine* engine_ = nullptr;  // Differs from the present one in a forked child.
  Op* last_writer_ = nullptr;       // Pending ops only.
  std::vector<Op*> readers_;        // Those pushed since `last_writer_`.
  std::atomic<int> writers_ = 0;
  std::atomic<int> users_ = 0;
};

using VarPtr = std::shared_ptr<Var>;

// A queue of ready ops, and the threads that take from it. It must outlive its ops.
class Pool {
 public:
  Pool(std::string name, size_t size) : name_(std::move(name)), size_(size) {}

 private:
  friend class Engine;
  std::string name_;
  size_t size_;
  journal::Entry entry_;
  std::vector<journal::Edge> workers_;
  std::vector<journal::Record*> sleeping_;
  std::map<std::pair<int64_t, uint64_t>, Op*> queue_;  // By falling priority, then by order of push.
};

struct OpSpec {
  uint64_t task = 0;  // The caller's own key for what the op does.
  std::string_view name;
  std::vector<VarPtr> reads;
  std::vector<VarPtr> writes;
  Pool* pool = nullptr;  // If null, the pusher must `claim` the op or `hand_to` a pool.
  int priority = 0;
  bool is_async = false;
  journal::Site site = 0;
};

class Op : public std::enable_shared_from_this<Op> {
 public:
  uint64_t task() const { return task_; }

 private:
  friend class Engine;
  uint64_t task_ = 0;
  uint64_t number_ = 0;
  uint64_t family_ = 0;  // The number of the op pushed from outside that led to this one.
  int priority_ = 0;
  bool is_async_ = false;
  bool finished_ = false;
  const Engine* engine_ = nullptr;
  Pool* pool_ = nullptr;
  journal::Id thread_ = 0;  // The pusher, until the op starts.
  std::vector<VarPtr> reads_;
  std::vector<VarPtr> writes_;
  std::vector<OpPtr> before_;  // Newest first. Those that have finished are dropped lazily.
  size_t unfinished_before_ = 0;
  std::vector<Op*> after_;
  std::vector<journal::Record*> sleepers_;
  journal::Entry entry_;
};

// An op is about to wait for one that needs a worker of its own pool.
struct PoolHazard {
  std::string waiter;
  journal::Site waiter_site;
  std::string needed;
  journal::Site needed_site;
  std::string pool;
  size_t workers;
};

class Engine {
 public:
  // Sleeps like Thread::sleep, with no limit if there is no Wait. It may throw to interrupt a wait.
  using Sleep = std::function<void(journal::Thread&, uint32_t bell, journal::Wait*, int64_t duration_ns)>;
  using Timeout = std::optional<double>;

  Engine(journal::Journal& journal, Sleep sleep);

  // Outside ops, it first waits while the journal's share for pending ops is used up.
  OpPtr push(OpSpec spec);

  // Each starts an op on the calling thread, which is then inside it until `leave`.
  OpPtr take(Pool& pool);
  void claim(const OpPtr& op);
  void leave(Op& op);

  void hand_to(Op& op, Pool& pool);
  bool is_ready(const Op& op);
  bool has_started(const Op& op);
  bool is_inside_op() const;

  // From any thread, once the op has started. A second call does nothing.
  void finish(Op& op);

  // These return false after the timeout, and throw journal::WaitFailed in a deadlock. `wait_all` covers the ops that
  // are pending at the call and all that those push.
  bool wait(Var& var, bool write, Timeout timeout, journal::Site site);
  bool wait_all(Timeout timeout, bool exiting, journal::Site site);

  // What is wrong, if anything, with this thread waiting for `var`.
  std::optional<PoolHazard> find_hazard(Var& var, bool write);

  // Finishes every pending op, whether it has run or not.
  void abandon();

  size_t awaiting_done();

 private:
  using Lock = std::unique_lock<std::mutex>;

  const Op* outermost_op() const;
  void adopt(Var& var);
  void wait_for_room(Lock& lock, journal::Thread& thread, journal::Site site);
  void link(const OpPtr& op);
  void show(Op& op, journal::State state, std::span<const journal::Edge> edges);
  void show_blocked(Op& op);
  void make_ready(Op& op);
  void start(Op& op, journal::Thread& thread);
  void finish_locked(Op& op);
  bool is_declared(const Var& var, bool write) const;
  bool sleep_once(Lock& lock, journal::Wait& wait, std::vector<journal::Record*>& sleepers);
  bool await(Lock& lock, journal::Wait& wait, std::span<const OpPtr> ops, journal::Entry* via);

  journal::Journal& journal_;
  const Sleep sleep_;
  std::mutex mutex_;
  uint64_t pushed_ = 0;
  std::map<uint64_t, OpPtr> pending_;
  std::vector<journal::Record*> waiting_for_room_;
};

}  // namespace hangsafe::engine
