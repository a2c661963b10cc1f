#include "watchdog/reporter.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <utility>

#include "journal/files.h"
#include "journal/layout.h"
#include "watchdog/proc.h"

namespace hangsafe::watchdog {
namespace {

constexpr int kMostFailures = 3;
constexpr int64_t kPauseNs = 1'000'000'000;

std::vector<char*> to_pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Reporter::Reporter(std::vector<std::string> command, std::string journal_path, std::string watcher_lock)
    : command_(std::move(command)), journal_path_(std::move(journal_path)), watcher_lock_(std::move(watcher_lock)) {
  if (journal_path_.empty()) command_.clear();
  if (!command_.empty()) command_.insert(command_.end(), {"--journal", journal_path_});
  for (char** variable = environ; variable && *variable; ++variable) environment_.emplace_back(*variable);
}

bool Reporter::has_other_watcher() const {
  return journal::is_flocked(watcher_lock_) || journal::is_flocked(journal::watcher_lock_path(journal_path_)) ||
         journal::is_flocked(journal_path_ + ".claim");  // a daemon is taking over
}

bool Reporter::has_lost_watcher() const {
  return ::access(watcher_lock_.c_str(), R_OK) == 0 && !has_other_watcher();
}

bool Reporter::running() {
  siginfo_t ended{};
  if (pid_ && ::waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT) != 0) pid_ = 0;  // The job has reaped it.
  return pid_ && !ended.si_pid;
}

void Reporter::reap() {
  int status = 0;
  if (running() || !pid_) return;
  ::waitpid(std::exchange(pid_, 0), &status, WNOHANG);
  failures_ = status == 0 ? 0 : failures_ + 1;
}

void Reporter::summon() {
  if (command_.empty() || running() || failures_ >= kMostFailures || journal::now_ns() < next_try_ns_) return;
  next_try_ns_ = journal::now_ns() + kPauseNs;
  if (has_other_watcher()) return;
  reap();
  if (failures_ < kMostFailures) spawn();
}

void Reporter::spawn() {
  // A session of its own keeps it clear of the job's Ctrl-C, and of its own kill.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t no_signals;
  sigemptyset(&no_signals);
  posix_spawnattr_setsigmask(&attributes, &no_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);

  // It must not hold the job's pipes and sockets open.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  for (int fd : list_numbers("/proc/self/fd")) {
    if (fd > STDERR_FILENO) posix_spawn_file_actions_addclose(&actions, fd);
  }

  const auto arguments = to_pointers(command_);
  if (::posix_spawn(&pid_, arguments[0], &actions, &attributes, arguments.data(), to_pointers(environment_).data())) {
    pid_ = 0;
    ++failures_;
  } else {
    ::prctl(PR_SET_PTRACER, pid_);  // Under Yama, py-spy needs the job's consent.
  }
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
}

}  // namespace hangsafe::watchdog
