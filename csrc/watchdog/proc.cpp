#include "watchdog/proc.h"

#include <dirent.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <cstring>

#include "journal/files.h"

namespace hangsafe::watchdog {
namespace {

uint64_t number_after(const std::string& text, const char* label) {
  const size_t position = text.find(label);
  return position == text.npos ? 0 : std::strtoull(text.c_str() + position + std::strlen(label), nullptr, 10);
}

void add_socket(const nlmsghdr* message, std::unordered_map<uint64_t, uint64_t>& bytes) {
  const auto* socket = static_cast<const inet_diag_msg*>(NLMSG_DATA(message));
  int left = message->nlmsg_len - NLMSG_LENGTH(sizeof *socket);
  for (auto* part = reinterpret_cast<const rtattr*>(socket + 1); RTA_OK(part, left); part = RTA_NEXT(part, left)) {
    if (part->rta_type != INET_DIAG_INFO) continue;
    tcp_info info{};
    std::memcpy(&info, RTA_DATA(part), std::min<size_t>(RTA_PAYLOAD(part), sizeof info));
    bytes[socket->idiag_inode] = info.tcpi_bytes_received + info.tcpi_bytes_acked;
  }
}

void add_sockets(uint8_t family, std::unordered_map<uint64_t, uint64_t>& bytes) {
  constexpr uint32_t kEstablished = 1 << 1;
  const journal::File link(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  const struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{
      {.nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
      {.sdiag_family = family,
       .sdiag_protocol = IPPROTO_TCP,
       .idiag_ext = 1 << (INET_DIAG_INFO - 1),
       .idiag_states = kEstablished},
  };
  if (!link || ::send(link.fd(), &request, sizeof request, 0) < 0) return;
  alignas(nlmsghdr) char buffer[32768];
  for (int left; (left = ::recv(link.fd(), buffer, sizeof buffer, MSG_DONTWAIT)) > 0;) {
    for (auto* message = reinterpret_cast<nlmsghdr*>(buffer); NLMSG_OK(message, left);
         message = NLMSG_NEXT(message, left)) {
      if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY) return;
      add_socket(message, bytes);
    }
  }
}

}  // namespace

std::vector<int> list_numbers(const std::string& directory) {
  std::vector<int> numbers;
  if (DIR* listing = ::opendir(directory.c_str())) {
    while (const dirent* entry = ::readdir(listing)) {
      if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9') numbers.push_back(std::atoi(entry->d_name));
    }
    ::closedir(listing);
  }
  return numbers;
}

std::string Process::thread_file(int tid, const char* name) const {
  return journal::read_small_file(root_ + "/task/" + std::to_string(tid) + "/" + name);
}

int Process::id_in_own_namespace(int tid) const {
  const std::string status = thread_file(tid, "status");
  const size_t line = status.find("\nNSpid:");
  if (line == status.npos) return tid;
  return std::atoi(status.c_str() + status.rfind('\t', status.find('\n', line + 1)));
}

ThreadUsage Process::usage(int tid) const {
  ThreadUsage usage;
  std::sscanf(thread_file(tid, "schedstat").c_str(), "%lu %*u %lu", &usage.cpu_ns, &usage.turns);
  if (usage.cpu_ns == 0) {  // The kernel keeps no scheduler statistics.
    const std::string stat = thread_file(tid, "stat");
    usage.cpu_ns = (journal::stat_field(stat, 14) + journal::stat_field(stat, 15)) * 10'000'000;
    usage.turns = number_after(thread_file(tid, "status"), "\nvoluntary_ctxt_switches:");
  }
  const std::string io = thread_file(tid, "io");
  usage.file_bytes = number_after(io, "rchar:") + number_after(io, "wchar:");
  return usage;
}

std::string Process::descriptor(int fd) const {
  char target[64];
  const ssize_t length = ::readlink((root_ + "/fd/" + std::to_string(fd)).c_str(), target, sizeof target);
  return std::string(target, std::max<ssize_t>(length, 0));
}

Blocked Process::on_descriptor(int fd) const {
  const std::string target = descriptor(fd);
  const bool terminal = target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
  return {.in = terminal ? Blocked::In::terminal : Blocked::In::descriptor, .fd = fd};
}

bool Process::read_memory(uint64_t address, void* destination, size_t size) const {
  const iovec local{destination, size}, remote{reinterpret_cast<void*>(address), size};
  return ::process_vm_readv(pid_, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(size);
}

Blocked Process::blocked(int tid) const {
  using In = Blocked::In;
  const std::string line = thread_file(tid, "syscall");
  if (line.empty()) {  // That file needs the right to ptrace, and this one does not.
    return {.in = thread_file(tid, "wchan").find("nanosleep") != line.npos ? In::sleep : In::unknown};
  }
  long call = -1;
  uint64_t arguments[3]{};
  std::sscanf(line.c_str(), "%ld %lx %lx %lx", &call, &arguments[0], &arguments[1], &arguments[2]);
  switch (call) {
    case SYS_clock_nanosleep: {
      timespec until{};
      if (arguments[1] & TIMER_ABSTIME) read_memory(arguments[2], &until, sizeof until);
      return {.in = In::sleep, .deadline = static_cast<uint64_t>(until.tv_sec) * 1'000'000'000 + until.tv_nsec};
    }
    case SYS_futex:
      return {.futex = arguments[0]};
    case SYS_nanosleep:
      return {.in = In::sleep};
    case SYS_restart_syscall:
      return {.in = In::restarted_call};
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:
      // Python 3.10 sleeps in a select on nothing, and readline waits in one on standard input.
      if (arguments[0] == 0) return {.in = In::sleep};
      return arguments[0] == 1 ? on_descriptor(0) : Blocked{.in = In::descriptor};
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll: {
      pollfd only;
      const bool one = arguments[1] == 1 && read_memory(arguments[0], &only, sizeof only);
      return one ? on_descriptor(only.fd) : Blocked{.in = In::descriptor};
    }
#ifdef SYS_epoll_wait
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait:
      return {.in = In::descriptor};
    case SYS_read:
    case SYS_readv:
    case SYS_write:
    case SYS_writev:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_sendto:
    case SYS_sendmsg:
      return on_descriptor(static_cast<int>(arguments[0]));
    case SYS_wait4:
    case SYS_waitid:
      return {.in = In::child};
    default:
      return {};
  }
}

std::vector<uint64_t> Process::sockets(int fd) const {
  std::vector<uint64_t> inodes;
  for (int each : fd < 0 ? list_numbers(root_ + "/fd") : std::vector{fd}) {
    const std::string target = descriptor(each);
    if (target.starts_with("socket:[")) inodes.push_back(number_after(target, "["));
  }
  return inodes;
}

std::unordered_map<uint64_t, uint64_t> tcp_bytes() {
  std::unordered_map<uint64_t, uint64_t> bytes;
  add_sockets(AF_INET, bytes);
  add_sockets(AF_INET6, bytes);
  return bytes;
}

}  // namespace hangsafe::watchdog
