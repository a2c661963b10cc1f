#include "explore/outside.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <sstream>

namespace hangsafe::explore {
namespace {

Nanos read_clock(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

std::string read_task_file(int tid, const char* name, int pid = 0) {
  const std::string process = pid ? std::to_string(pid) : "self";
  const int file =
      ::open(("/proc/" + process + "/task/" + std::to_string(tid) + "/" + name).c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  char text[4096];
  const ssize_t size = ::read(file, text, sizeof text);
  ::close(file);
  return {text, static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

std::vector<int> numbers_in(const char* folder) {
  std::vector<int> numbers;
  if (DIR* entries = ::opendir(folder)) {
    while (const dirent* entry = ::readdir(entries)) {
      if (entry->d_name[0] != '.') numbers.push_back(std::atoi(entry->d_name));
    }
    ::closedir(entries);
  }
  return numbers;
}

// Of the process's descendants, and of its own threads if it is not this one.
bool is_tree_dormant(int pid) {
  for (const int tid : numbers_in(("/proc/" + std::to_string(pid) + "/task").c_str())) {
    if (pid != ::getpid() && !is_dormant(pid, tid)) return false;
    std::istringstream children(read_task_file(tid, "children", pid));
    for (int child; children >> child;) {
      if (!is_tree_dormant(child)) return false;
    }
  }
  return true;
}

}  // namespace

Nanos real_now() {
  return read_clock(CLOCK_MONOTONIC);
}

Nanos cpu_time_of(int tid) {
  return read_clock(static_cast<clockid_t>(~static_cast<unsigned>(tid) << 3 | 6));  // As pthread_getcpuclockid has it.
}

bool is_asleep(int tid) {
  const std::string stat = read_task_file(tid, "stat");
  const size_t name_end = stat.rfind(')');
  return name_end == std::string::npos || stat[name_end + 2] == 'S';
}

size_t count_threads() {
  struct stat status{};
  return ::stat("/proc/self/task", &status) == 0 ? status.st_nlink - 2 : 0;
}

std::vector<int> list_threads() {
  return numbers_in("/proc/self/task");
}

bool is_hangsafe_watchdog(int tid) {
  return read_task_file(tid, "comm").starts_with("hangsafe");
}

bool is_dormant(int pid, int tid) {
  long call = -1;
  unsigned long arguments[5] = {};
  std::sscanf(read_task_file(tid, "syscall", pid).c_str(), "%ld %lx %lx %lx %lx %lx", &call, &arguments[0],
              &arguments[1], &arguments[2], &arguments[3], &arguments[4]);
  switch (call) {
    case SYS_read:
    case SYS_write:
    case SYS_recvfrom:
    case SYS_sendto:
    case SYS_accept4:
    case SYS_wait4:
    case SYS_waitid:
      return read_task_file(tid, "stat", pid).find(") S ") != std::string::npos;
    case SYS_futex:
      return !arguments[3];
    case SYS_ppoll:
      return !arguments[2];
    case SYS_pselect6:
      return !arguments[4];
#ifdef SYS_poll
    case SYS_poll:
      return static_cast<int>(arguments[2]) < 0;
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
      return static_cast<int>(arguments[3]) < 0;
  }
  return false;
}

bool children_are_dormant() {
  static const bool can_be_listed = ::access("/proc/thread-self/children", R_OK) == 0;
  // Twice, since one that has been looked at may be woken by another that then falls asleep.
  return can_be_listed && is_tree_dormant(::getpid()) && is_tree_dormant(::getpid());
}

bool has_children() {
  siginfo_t child;
  return ::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool has_alarm() {
  itimerval timer{};
  ::getitimer(ITIMER_REAL, &timer);
  return timer.it_value.tv_sec || timer.it_value.tv_usec;
}

bool has_peers() {
  std::set<in_port_t> own_ports, peer_ports;
  for (const int file : numbers_in("/proc/self/fd")) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    if (::getsockname(file, reinterpret_cast<sockaddr*>(&address), &size) != 0) continue;
    if (address.ss_family == AF_UNIX) {
      ucred peer{};
      size = sizeof peer;
      if (::getsockopt(file, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid && peer.pid != ::getpid()) {
        return true;
      }
    }
    if (address.ss_family != AF_INET && address.ss_family != AF_INET6) continue;
    const in_port_t& port = reinterpret_cast<sockaddr_in&>(address).sin_port;  // IPv6 has it at the same offset.
    own_ports.insert(port);
    tcp_info tcp{};
    size = sizeof tcp;
    if (::getsockopt(file, IPPROTO_TCP, TCP_INFO, &tcp, &size) == 0) {
      int unsent = 0;
      ::ioctl(file, SIOCOUTQNSD, &unsent);
      // Nagle's algorithm holds a small write back until a delayed acknowledgement comes.
      if (tcp.tcpi_state == TCP_SYN_SENT || (unsent && tcp.tcpi_unacked)) return true;
      if (tcp.tcpi_state != TCP_ESTABLISHED) continue;
    }
    size = sizeof address;
    if (::getpeername(file, reinterpret_cast<sockaddr*>(&address), &size) == 0) peer_ports.insert(port);
  }
  return !std::ranges::includes(own_ports, peer_ports);
}

}  // namespace hangsafe::explore
