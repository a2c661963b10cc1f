#include "journal/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <system_error>
#include <vector>

#include "journal/layout.h"

namespace hangsafe::journal {
namespace {

constexpr int kSafeRead = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY;
constexpr uint64_t kRoomForAnyJob = uint64_t{4} << 30;
constexpr uint64_t kGrowth = 64 << 10;  // What a journal may take before it asks again.
constexpr int64_t kKeepDeadNs = 60'000'000'000;

bool is_abandoned(const std::string& path) {
  const File file(::open(path.c_str(), kSafeRead));
  Header header;
  if (!file || has_owner(file) || ::pread(file.fd(), &header, sizeof header, 0) != sizeof header) return false;
  if (header.magic != kMagic || header.format_version != kFormatVersion) return false;
  // A heartbeat in the future was written before a reboot.
  const int64_t now = now_ns();
  const bool old = header.heartbeat_ns < now - kKeepDeadNs || header.heartbeat_ns > now;
  return old && !is_flocked(watcher_lock_path(path));
}

std::vector<std::string> names_in(const std::string& directory) {
  std::vector<std::string> names;
  if (DIR* listing = ::opendir(directory.c_str())) {
    while (const dirent* entry = ::readdir(listing)) names.emplace_back(entry->d_name);
    ::closedir(listing);
  }
  return names;
}

}  // namespace

void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

std::string read_small_file(const std::string& path) {
  const File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char buffer[4096];
  const ssize_t length = file ? ::read(file.fd(), buffer, sizeof buffer) : 0;
  return std::string(buffer, std::max<ssize_t>(length, 0));
}

uint64_t stat_field(const std::string& line, int number) {
  // Field 2 is the command, which may itself hold spaces and brackets.
  size_t position = line.rfind(')');
  for (int field = 2; field < number && position != line.npos; ++field) position = line.find(' ', position + 1);
  return position == line.npos ? 0 : std::strtoull(line.c_str() + position, nullptr, 10);
}

void prepare_directory(const std::string& directory) {
  for (size_t slash = directory.find('/', 1); slash != directory.npos; slash = directory.find('/', slash + 1)) {
    ::mkdir(directory.substr(0, slash).c_str(), 0700);
  }
  if (::mkdir(directory.c_str(), 0700) != 0 && errno != EEXIST) throw_errno("cannot make " + directory);
  struct stat link, info;
  if (::lstat(directory.c_str(), &link) != 0 || ::stat(directory.c_str(), &info) != 0) throw_errno(directory);
  for (uid_t owner : {link.st_uid, info.st_uid}) {
    if (owner != ::geteuid() && owner != 0) throw std::runtime_error(directory + " belongs to another user");
  }
  if ((info.st_mode & S_IWOTH) && !(info.st_mode & S_ISVTX)) {
    throw std::runtime_error(directory + " can be changed by every user");
  }
}

bool journals_may_grow(const std::string& journal) {
  const std::string directory = journal.substr(0, journal.rfind('/') + 1);
  struct statvfs disk;
  if (::statvfs(directory.c_str(), &disk) != 0 || disk.f_blocks == 0)
    return true;  // A tmpfs with no limit has no size.
  const uint64_t free = disk.f_bavail * disk.f_frsize;
  if (free > kRoomForAnyJob) return true;
  uint64_t used = 0;
  for (const std::string& name : names_in(directory)) {
    struct stat info;
    if (name.find(".journal") != name.npos && ::lstat((directory + name).c_str(), &info) == 0)
      used += info.st_blocks * 512;
  }
  return 4 * (used + kGrowth) <= used + free;
}

void sweep_directory(const std::string& directory) {
  const std::vector<std::string> names = names_in(directory);
  for (const std::string& journal : names) {
    if (!journal.ends_with(".journal") || !is_abandoned(directory + "/" + journal)) continue;
    for (const std::string& name : names) {
      if (name.starts_with(journal)) ::unlink((directory + "/" + name).c_str());
    }
  }
}

void lock_as_owner(const File& journal) {
  struct flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 1};
  if (::fcntl(journal.fd(), F_OFD_SETLK, &lock) != 0) throw_errno("cannot lock the journal");
}

bool has_owner(const File& journal) {
  struct flock lock{.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = 0, .l_len = 1};
  return ::fcntl(journal.fd(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool is_flocked(const std::string& path) {
  const File file(::open(path.c_str(), kSafeRead));
  if (!file) return false;
  if (::flock(file.fd(), LOCK_SH | LOCK_NB) != 0) return errno == EWOULDBLOCK;
  ::flock(file.fd(), LOCK_UN);  // Closing is not enough if another thread has just forked.
  return false;
}

}  // namespace hangsafe::journal
