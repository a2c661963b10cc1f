// The files in a journal directory, and the locks that say who is alive and who is watching.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <string>
#include <utility>

namespace hangsafe::journal {

class File {
 public:
  explicit File(int fd = -1) : fd_(fd) {}
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~File() {
    if (fd_ >= 0) ::close(fd_);
  }

  int fd() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// Throws std::system_error for errno.
[[noreturn]] void throw_errno(const std::string& what);

// The start of a small file such as those in /proc, or nothing if it cannot be read.
std::string read_small_file(const std::string& path);

// Field `number` of a /proc/PID/stat line, counted as in proc(5) and at least 4, or 0.
uint64_t stat_field(const std::string& line, int number);

// Makes the directory if need be. Throws unless only this user or root can replace the files in it.
void prepare_directory(const std::string& directory);

// Whether the journals in this one's folder take less than a quarter of the room that would be free without them.
bool journals_may_grow(const std::string& journal);

// Removes what processes that died over a minute ago left behind, unless somebody is watching them.
void sweep_directory(const std::string& directory);

// The owner's lock belongs to the open file, which its mapping keeps open. So the lock lasts exactly as long as the
// process's memory, whichever descriptors the job closes, and means the same in every PID namespace.
void lock_as_owner(const File& journal);
bool has_owner(const File& journal);

// Whether some process holds flock() on `path`, as watchers do.
bool is_flocked(const std::string& path);

inline std::string watcher_lock_path(const std::string& journal) {
  return journal + ".lock";
}

inline std::string incident_path(const std::string& journal, uint64_t id) {
  return journal + ".incident-" + std::to_string(id);
}

}  // namespace hangsafe::journal
