// Threads and their waits, as the journal records them.
//
// Contract: a Thread and its Waits are used by that thread alone, except for `ring` and `wake`. Recording a wait reads
// the clock twice and allocates nothing for up to kInlineEdges targets.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "journal/journal.h"
#include "journal/quick_clock.h"

namespace hangsafe::journal {

class Wait;

// Ends the sleep of the thread that owns `record`. Safe from any thread, even after that one has ended.
void ring(Record& record);

// Under `hangsafe explore`, a scheduler does the sleeping. It gets the wait's whole timeout, or -1, and returns 1 once
// the bell may have changed, 0 if the timeout has ended, and -1 for a thread that it does not control.
using SleepHook = int (*)(const uint32_t* bell, uint32_t was, int64_t timeout_ns);
inline SleepHook sleep_hook = nullptr;

class Thread {
 public:
  // The calling thread, entered in the current journal, which must be open.
  static Thread& current();
  static Thread* current_if_known();

  // A thread gets a new id in a forked child. This maps an id that it had before to its present one.
  static Id id_after_fork(Id id);

  ~Thread();

  Id id() const { return entry_.id(); }
  Record& record() const { return entry_.record(); }
  Journal& journal() const { return entry_.journal(); }
  void set_name(std::string_view name);
  void set_state(State state);
  void become_worker() { set_state(State::worker); }
  bool is_worker() const { return entry_.body.state == State::worker; }
  void count_progress() { store(record().progress, load(record().progress) + 1); }

  // What the thread is doing, apart from any wait.
  struct Activity {
    std::string label;
    Site site = 0;
    bool working = false;
    int64_t expected_until_ns = 0;
  };
  const Activity& activity() const { return activity_; }
  void set_activity(Activity activity);

  // A pause is a sleep, or a call that may give up. `seconds` and `site` are 0 if they are not known.
  void begin_pause(bool again, double seconds, Site site);
  void end_pause();
  bool waits_without_timeout() const;

  // To sleep without missing a ring: read the bell, check the condition, then sleep. A signal also ends the sleep.
  uint32_t bell() const { return load(record().bell); }
  void sleep(uint32_t bell, std::optional<int64_t> duration_ns, bool polls = false) const;

  // How many nodes it holds. If it ends with any, its name is kept among the events.
  int holds = 0;

 private:
  friend class Wait;
  explicit Thread(Journal& journal);
  void show(size_t bytes);

  Entry entry_;
  Activity activity_;
  QuickClock clock_;
  Wait* innermost_ = nullptr;
  uint64_t last_serial_;
  struct {
    uint16_t flags = 0;
    Site site = 0;
    int64_t until_ns = 0;
  } pause_;

  // The last wait, if it timed out. One that repeats it before `until_ns` keeps its start.
  struct {
    Kind kind = 0;
    Site site = 0;
    int64_t since_ns = 0;
    int64_t until_ns = 0;
  } expired_;
};

struct WaitSpec {
  Kind kind = 0;
  std::string_view name;
  Site site = 0;
  uint16_t flags = 0;
  std::optional<double> timeout;
  bool fatal = false;  // Expiry ends the job, so the timeout is no way out.
};

// Thrown from a raisable wait that the watchdog has failed.
struct WaitFailed {
  uint64_t serial;
};

// Records, for as long as it lives, that a thread waits for some targets. It does not block by itself.
class Wait {
 public:
  Wait(Thread& thread, const WaitSpec& spec, std::span<const Edge> targets);
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;
  ~Wait();

  void retarget(std::span<const Edge> targets);

  // Clears the edge and ends `sleep`.
  void wake();
  bool woken() const { return woken_.load(); }

  // Says that the wait is ending without what it waited for, so that its end is not progress.
  void expire() { expired_ = true; }

  // How long to sleep next, at most `longest_ns`. Returns 0, and expires, past the deadline. Throws WaitFailed.
  int64_t next_sleep_ns(int64_t longest_ns = 100'000'000);

  Thread& thread() const { return thread_; }
  uint64_t serial() const { return serial_; }
  int64_t since_ns() const { return since_ns_; }

 private:
  friend class Thread;
  void keep_targets(std::span<const Edge> targets);
  std::span<const Edge> targets() const;

  Thread& thread_;
  Record& record_;
  Wait* outer_;
  uint64_t serial_;
  int64_t started_ns_;
  int64_t since_ns_;
  int64_t deadline_ns_ = 0;
  Site site_;
  Kind kind_;
  uint16_t flags_;
  bool expired_ = false;
  std::atomic<bool> woken_ = false;
  char name_[sizeof Body::wait_name];
  size_t target_count_ = 0;
  Edge few_targets_[kInlineEdges];
  std::vector<Edge> many_targets_;
};

}  // namespace hangsafe::journal
