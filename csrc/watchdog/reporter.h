// The process that writes reports when nobody else watches this one. Used by the watchdog thread alone.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hangsafe::watchdog {

class Reporter {
 public:
  // `command` gets "--journal PATH" added. `watcher_lock` is a file that a watcher of the whole job may hold.
  Reporter(std::vector<std::string> command, std::string journal_path, std::string watcher_lock);

  // Starts it, unless it runs already, another watcher is there, or the last try was too recent.
  void summon();

  // Not while another watcher follows a long wait: reaping adds the reporter's CPU time to that of the job's ended
  // children, which is progress.
  void reap();

  bool running();
  bool has_other_watcher() const;
  bool has_lost_watcher() const;
  int pid() const { return pid_; }

 private:
  void spawn();

  std::vector<std::string> command_;
  std::string journal_path_;
  std::string watcher_lock_;
  std::vector<std::string> environment_;  // Copied at the start, because reading it races with the job's setenv.
  int pid_ = 0;
  int failures_ = 0;
  int64_t next_try_ns_ = 0;
};

}  // namespace hangsafe::watchdog
