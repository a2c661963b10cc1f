// The watchdog thread. It proves deadlocks in its own process, freezes them, fails a victim's wait, serves the mailbox,
// and summons a reporter when a wait grows old.
//
// Contract: it sees the job only through the journal, /proc and an Interpreter. It takes neither the GIL nor an engine
// lock, and calls nothing in CUDA. With nobody waiting, a tick reads the thread table and no more.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "graph/judge.h"
#include "journal/reader.h"
#include "watchdog/gil.h"
#include "watchdog/reporter.h"
#include "watchdog/sampler.h"

namespace hangsafe::watchdog {

struct Options {
  double stall_after = 30;
  bool raise_deadlocks = true;
  std::string watcher_lock;
  std::vector<std::string> reporter;
  const Interpreter* interpreter = nullptr;
};

class Watchdog {
 public:
  Watchdog(journal::Journal& journal, const Options& options);
  ~Watchdog() { stop(); }

  // Starts the thread, unless that has been done. Calls of this and `stop` must take turns.
  void start();
  bool is_needed() const { return !thread_.joinable() && !stopping_ && reporter_.has_lost_watcher(); }

  // Ends the thread, marks the journal as exited, and removes it unless a watcher still needs it.
  void stop();

  // The journal as it was just before that wait was failed, or null if many have been failed since.
  std::shared_ptr<const journal::Image> frozen_for(uint64_t serial);

 private:
  struct Waits {
    uint64_t digest = 0;
    double oldest = 0;  // Of those that are not idle.
    bool any = false;
  };

  void run();
  void finish();
  bool pause(int64_t duration_ns);
  bool rest();
  void tick();
  Waits scan_waits(int64_t now) const;
  void examine(bool sample);
  void act_on(const graph::Finding& finding, const journal::Snapshot& snapshot);
  void serve_mailbox();
  void serve_stacks();
  std::shared_ptr<journal::Image> freeze(graph::Verdict verdict, uint64_t victim, bool is_new);
  void fail(uint64_t serial, std::shared_ptr<const journal::Image> frozen);
  bool has_unreported_incident();

  journal::Journal& journal_;
  const Options options_;
  const journal::Reader reader_;
  graph::Judge judge_;
  Sampler sampler_;
  Reporter reporter_;
  GilWatch gil_;

  uint64_t examined_digest_ = 0;
  int64_t examined_ns_ = 0;
  int64_t rest_until_ns_ = 0;
  bool findings_open_ = false;
  int64_t busy_ns_ = 0;  // When it last had anything to watch.
  uint64_t incidents_ = 0;
  std::deque<std::string> incident_files_;
  int64_t summon_until_ns_ = 0;

  std::mutex mutex_;  // Guards the next two, and is never held while blocking.
  bool stopping_ = false;
  std::deque<std::shared_ptr<const journal::Image>> frozen_;
  std::condition_variable stop_signal_;
  std::thread thread_;
};

}  // namespace hangsafe::watchdog
