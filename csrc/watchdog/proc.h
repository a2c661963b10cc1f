// What /proc and the kernel say about another process. Whatever cannot be read comes back as zero or unknown.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace hangsafe::watchdog {

inline constexpr char kWatchdogThreadName[] = "hangsafe-watch";
inline constexpr char kNcclThreadPrefix[] = "NCCL ";  // They spin for as long as a collective waits.

// The numeric names in a directory, such as processes, threads or descriptors.
std::vector<int> list_numbers(const std::string& directory);

struct ThreadUsage {
  uint64_t cpu_ns = 0;
  uint64_t turns = 0;  // How often it was given a CPU.
  uint64_t file_bytes = 0;
};

struct Blocked {
  enum class In { unknown, sleep, restarted_call, terminal, descriptor, child };
  In in = In::unknown;
  int fd = -1;            // Negative if it waits on several descriptors.
  uint64_t futex = 0;     // The address that it sleeps on, if any.
  uint64_t deadline = 0;  // Tells one sleep from the next, where it is absolute and can be read.
};

class Process {
 public:
  explicit Process(int pid) : pid_(pid), root_("/proc/" + std::to_string(pid)) {}

  std::vector<int> threads() const { return list_numbers(root_ + "/task"); }
  int id_in_own_namespace(int tid) const;
  bool works_when_stuck(int tid) const {
    const std::string name = thread_file(tid, "comm");
    return name.starts_with(kWatchdogThreadName) || name.starts_with(kNcclThreadPrefix);
  }
  ThreadUsage usage(int tid) const;
  Blocked blocked(int tid) const;

  // The inode of that descriptor if it is a socket, or with a negative `fd` those of all the process's sockets.
  std::vector<uint64_t> sockets(int fd) const;

 private:
  std::string thread_file(int tid, const char* name) const;
  std::string descriptor(int fd) const;
  Blocked on_descriptor(int fd) const;
  bool read_memory(uint64_t address, void* destination, size_t size) const;

  int pid_;
  std::string root_;
};

// Bytes received and acknowledged by each TCP socket, by inode. /proc's `io` does not count recv and send.
std::unordered_map<uint64_t, uint64_t> tcp_bytes();

}  // namespace hangsafe::watchdog
