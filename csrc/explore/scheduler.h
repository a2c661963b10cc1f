// Lets one of a program's threads run at a time, and keeps its clock.
//
// Contract: the scheduler only ever delays a thread or puts the clock forward. Locks and queues stay the real ones, so
// every state is one that the program could reach alone. Giving up the turn has two steps: a call that changes the
// thread's state, made with the GIL so that no wake-up is missed, and then `await_turn`, made without it.
// Locking: one mutex guards everything. Nothing here takes the GIL or calls Python.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "explore/record.h"
#include "explore/strategy.h"

namespace hangsafe::explore {

struct Plan {
  std::optional<Strategy::Options> strategy;  // Without one, the default choices and `switches` decide.
  std::vector<Switch> switches;
  uint64_t repetition_limit = 0;  // The work that may be done with no new line reached, before a run counts as endless.
  uint64_t leap_limit = 0;        // The same in leaps of the clock, for a first look. 0 is none.
  Nanos patience = 0;             // The real time for which outsiders may leave everyone waiting.
  Nanos time_limit = 0;           // Real time for the whole run. 0 is none.
  Nanos step = 0;                 // The program's time that a step takes. See pace.h.
  bool measures_pace = false;
  bool lets_go = false;  // At a hang, hand the threads to the real primitives. Otherwise, exit.
  std::string record_path;
};

class Scheduler {
 public:
  Place intern(const Source& source);

  // The caller becomes the first thread, and has the turn.
  Thread& begin(Plan plan);
  bool has_begun() const { return began_at_ != 0; }
  bool is_in_control() const { return in_control_; }

  Thread& add_thread(Thread& parent, std::string name);
  void enter_thread(Thread& me);
  void end_thread(Thread& thread);

  // Each of these must be followed by `await_turn`; `pass` only if it returns true.
  bool pass(Thread& me, Place place, Moment moment, bool takes_lock);
  void block(Thread& me, Place place, Condition condition);
  void come_back(Thread& me);
  bool await_turn(Thread& me);  // False if a signal came first. It must then be called again.

  void notify(const void* key);
  void note_taken(Thread& me, const void* lock, Place place);
  void note_released(const void* lock);
  void note_error(std::string error);
  void note_activity() { activity_.store(activity_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed); }

  // The program's time since `begin`. Reading it takes a moment, or a loop that watches the clock would never end.
  Nanos now(bool ticks = false);

  // The program is about to exit, and no other thread will run again. What is left could still hang.
  void finish(Thread& me);

 private:
  using Lock = std::unique_lock<std::mutex>;

  // A choice of who runs next, which may have to wait for the world outside.
  struct Decision {
    Thread* from;
    Site site;
    uint32_t visit;
    bool is_due_to_rotate = false;
    Nanos opened_at = 0;  // Real time, once it has had to wait.
  };

  // scheduler.cpp
  uint32_t count_visit(Thread& thread, Site site, uint64_t work);
  void open_decision(Thread& from, Site site, uint32_t visit);
  void decide();
  Thread* default_choice(std::span<Thread* const> ready);
  std::optional<Choice> choose(std::span<Thread* const> ready, Thread* by_default);
  void carry_out(Choice choice, Thread* by_default);
  void wake(Thread& thread, bool expired);
  void wake_those_due();
  void notify_locked(const void* key);
  Thread* find(const std::string& id) const;
  bool is_overdue() const { return repetition_ > plan_.repetition_limit / 2; }
  Nanos oversleep();

  // monitor.cpp
  void monitor();
  void watch_running_thread();
  bool outside_threads_have_settled();
  bool pass_idle_time();
  unsigned find_outsiders();
  bool are_active(unsigned outsiders) const;
  bool all_are_asleep() const;
  Nanos time_spent_deciding();
  void give_up(const char* end, unsigned could_wake);
  void let_go();
  void rouse_monitor();

  std::mutex mutex_;
  Plan plan_;
  Record record_;
  std::optional<Strategy> strategy_;
  std::map<std::pair<std::string, int>, Place> places_;
  std::map<std::tuple<Site, uint32_t, std::string>, const Switch*> planned_;
  std::vector<uint8_t> site_flags_;

  std::atomic<bool> in_control_ = false;
  std::vector<Thread*> live_;
  Thread* running_ = nullptr;
  std::optional<Decision> decision_;  // There is one whenever no thread is running.
  uint64_t turns_ = 0;

  Nanos began_at_ = 0;
  std::atomic<Nanos> now_ = 0;
  Nanos let_go_at_ = 0;

  // Since a site was last reached for the first time.
  uint64_t repetition_ = 0, leaps_ = 0;
  Nanos waited_ = 0;
  int steps_to_rotation_ = 0;
  std::mt19937_64 jitter_;

  int monitor_tid_ = 0;
  uint32_t monitor_bell_ = 0;
  std::atomic<uint64_t> activity_ = 0;
  Nanos idle_seen_at_ = 0;
  Nanos outside_cpu_ = 0;
  struct {
    uint64_t activity = 0;
    Nanos cpu = 0, first_cpu = 0, still_since = 0;
  } watched_;
};

Scheduler& scheduler();

// Apart from its key and its deadline.
bool has_come_true(Condition& condition);

// False if a signal ended it.
bool sleep_on(uint32_t& bell, uint32_t was, Nanos duration);
void wake_sleeper(uint32_t& bell);

}  // namespace hangsafe::explore
