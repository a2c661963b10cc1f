#include "journal/reader.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace hangsafe::journal {
namespace {

constexpr int kRecordTries = 4;
constexpr Sizes kLargestSizes{.threads = 1 << 13, .nodes = 1 << 15, .events = 1 << 12, .text_bytes = 1 << 23};

bool is_stable(const Record& first, const Record& second) {
  return first.version % 2 == 0 && std::memcmp(&first, &second, offsetof(Record, progress)) == 0;
}

bool is_plausible(const Sizes& sizes) {
  return sizes.threads <= kLargestSizes.threads && sizes.nodes <= kLargestSizes.nodes &&
         sizes.events <= kLargestSizes.events && sizes.text_bytes <= kLargestSizes.text_bytes;
}

bool write_at(const File& file, size_t offset, const void* bytes, size_t size) {
  return size == 0 || ::pwrite(file.fd(), bytes, size, offset) == static_cast<ssize_t>(size);
}

// Goes through the descriptor, so that it reaches the file that was checked whatever has happened to its name.
File reopen(const File& file, int flags) {
  return File(::open(("/proc/self/fd/" + std::to_string(file.fd())).c_str(), flags | O_CLOEXEC | O_NONBLOCK));
}

// A thread cannot record that it waits for the GIL, so the watchdog marks it, and the reader makes that a wait.
void show_gil_wait(const Header& header, Record& record) {
  Body& body = record.body;
  if (!wants_gil(header, record) || (body.flags & kMoreEdges)) return;
  if (is_waiting(record) && !(body.flags & kIdle)) return;  // The snapshot adds an edge to that wait.
  body.serial = header.gil.since_ns + body.index;
  body.since_ns = header.gil.since_ns;
  body.deadline_ns = 0;
  body.site = 0;
  body.wait_kind = static_cast<Kind>(header.gil.kind);
  body.flags = kUnprovable;
  body.edge_count = 0;
  ++body.generation;
  set_text(body.wait_name, "");
}

}  // namespace

Reader::Reader(const std::string& path) : path_(path) {
  // O_PATH opens nothing, so a device or a pipe in the journal's place has no effect.
  const File place(::open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  struct stat info;
  if (!place || ::fstat(place.fd(), &info) != 0) throw_errno(path);
  if (S_ISLNK(info.st_mode)) {
    errno = ELOOP;
    throw_errno(path);
  }
  if (!S_ISREG(info.st_mode)) throw BadJournal(path + " is not a regular file");
  file_ = reopen(place, O_RDONLY);
  if (!file_) throw_errno(path);
  Image image;
  read_header(image);
}

void Reader::copy(void* destination, size_t offset, size_t bytes) const {
  if (own_) {
    load_words(destination, own_->bytes() + offset, bytes);
  } else if (bytes > 0 && ::pread(file_.fd(), destination, bytes, offset) != static_cast<ssize_t>(bytes)) {
    throw BadJournal(path_ + " is truncated");
  }
}

void Reader::read_header(Image& image) const {
  Header& header = image.header;
  copy(&header, 0, sizeof header);
  if (header.magic != kMagic) throw BadJournal(path_ + " is not a hangsafe journal");
  if (header.format_version != kFormatVersion) {
    throw BadJournal(path_ + " has journal format " + std::to_string(header.format_version) +
                     ", but this hangsafe reads format " + std::to_string(kFormatVersion) + "; upgrade it");
  }
  if (!is_plausible(header.sizes) || header.threads_used > header.sizes.threads ||
      header.nodes_used > header.sizes.nodes || header.streams_used > kStreams || header.pid > INT32_MAX ||
      header.frozen_ns < 0) {
    throw BadJournal(path_ + " is corrupt");
  }
  if (own_) {
    image.uid = ::geteuid();
    return;
  }
  struct stat info;
  if (::fstat(file_.fd(), &info) != 0) throw_errno(path_);
  if (static_cast<size_t>(info.st_size) < Offsets(header.sizes).end) throw BadJournal(path_ + " is truncated");
  image.uid = info.st_uid;
  image.alive = has_owner(file_);
}

// pread copies in no promised order, so a record counts only if two whole reads of it agree.
void Reader::read_records(size_t first_slot, size_t count, std::vector<Record>& records) const {
  const size_t offset = Offsets::records + first_slot * sizeof(Record);
  records.resize(records.size() + count);
  const auto added = std::span(records).last(count);
  std::vector<Record> earlier(count);
  copy(earlier.data(), offset, added.size_bytes());
  copy(added.data(), offset, added.size_bytes());
  for (size_t i = 0; i < count; ++i) {
    for (int tries = 0; tries < kRecordTries && !is_stable(earlier[i], added[i]); ++tries) {
      earlier[i] = added[i];
      copy(&added[i], offset + i * sizeof(Record), sizeof(Record));
    }
    if (!is_stable(earlier[i], added[i])) added[i].version |= 1;
  }
}

void Reader::read_events(Image& image) const {
  const size_t count = std::min<uint64_t>(image.header.event_count, image.header.sizes.events);
  std::vector<Event> earlier(count), later(count);
  copy(earlier.data(), Offsets(image.header.sizes).events, count * sizeof(Event));
  copy(later.data(), Offsets(image.header.sizes).events, count * sizeof(Event));
  for (size_t i = 0; i < count; ++i) {
    if (later[i].number && std::memcmp(&earlier[i], &later[i], sizeof(Event)) == 0) image.events.push_back(later[i]);
  }
  std::ranges::sort(image.events, {}, &Event::number);
}

Image Reader::read(Depth depth) const {
  Image image;
  read_header(image);
  const Header& header = image.header;
  read_records(0, header.threads_used, image.records);
  // In the journals of earlier releases, threads spill into the node table once their own is full.
  if (depth != Depth::threads || header.threads_used == header.sizes.threads) {
    read_records(header.sizes.threads, header.nodes_used, image.records);
  }
  for (Record& record : image.records) show_gil_wait(header, record);
  if (depth != Depth::threads) {
    image.markers.resize(header.streams_used);
    copy(image.markers.data(), Offsets::markers, image.markers.size() * sizeof(Marker));
  }
  if (depth == Depth::everything) {
    read_events(image);
    // Read again, because the records may name sites that are newer than the header.
    copy(&image.header.text_used, offsetof(Header, text_used), sizeof header.text_used);
    image.text.resize(std::min<uint64_t>(header.text_used, header.sizes.text_bytes));
    copy(image.text.data(), Offsets(header.sizes).text, image.text.size());
    if (header.frozen_ns) image.stacks = read_stacks(header);
  }
  image.now_ns = header.frozen_ns ? header.frozen_ns : now_ns();
  return image;
}

void Reader::fail_wait(uint64_t serial, std::string_view message) const {
  Image image;
  read_header(image);
  Mailbox mailbox;
  set_text(mailbox.message, message);
  const File file = reopen(file_, O_WRONLY);
  const size_t offset = offsetof(Header, mailbox);
  if (!file || !write_at(file, offset + offsetof(Mailbox, message), mailbox.message, sizeof mailbox.message) ||
      !write_at(file, offset, &serial, sizeof serial)) {
    throw_errno(path_);
  }
}

void Reader::ask(double seconds) const {
  const int64_t until_ns = now_ns() + to_ns(seconds);
  const File file = reopen(file_, O_WRONLY);
  if (!file || !write_at(file, offsetof(Header, asked_until_ns), &until_ns, sizeof until_ns)) throw_errno(path_);
}

std::string Reader::read_stacks(const Header& header) const {
  std::string stacks(std::min<uint64_t>(header.stacks.bytes, kMostStackBytes), 0);
  copy(stacks.data(), Offsets(header.sizes).end, stacks.size());
  return stacks;
}

std::optional<std::string> Reader::ask_for_stacks(double timeout) const {
  const int64_t asked_ns = now_ns();  // Also the request's number, so a later request's answer will do.
  Image image;
  read_header(image);
  if (!image.alive || !image.header.heartbeat_ns) return std::nullopt;
  const File file = reopen(file_, O_WRONLY);
  const uint64_t number = std::max<uint64_t>(asked_ns, image.header.stacks.served + 1);
  if (!file || !write_at(file, offsetof(Header, stacks.wanted), &number, sizeof number)) throw_errno(path_);
  while (image.alive && !image.header.exited && now_ns() - asked_ns < to_ns(timeout)) {
    ::usleep(5000);
    read_header(image);
    if (image.header.stacks.served >= number) {
      read_header(image);  // The first read may have seen the number before the size.
      return read_stacks(image.header);
    }
  }
  return std::nullopt;
}

size_t write_stacks(const Journal& journal, std::string_view stacks) {
  const File file(::open(journal.path().c_str(), O_WRONLY | O_NOFOLLOW | O_CLOEXEC));
  return file && write_at(file, Offsets(journal.sizes()).end, stacks.data(), stacks.size()) ? stacks.size() : 0;
}

bool write_image(const Image& image, const std::string& path) {
  const std::string draft = path.substr(0, path.rfind('.')) + ".draft";
  const File file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return false;
  Header header = image.header;
  header.event_count = image.events.size();
  header.stacks = {.bytes = image.stacks.size()};
  const Offsets offsets(header.sizes);
  const auto threads = std::span(image.records).first(header.threads_used);
  const auto nodes = std::span(image.records).subspan(header.threads_used);
  const bool written =
      ::ftruncate(file.fd(), offsets.end) == 0 && write_at(file, 0, &header, sizeof header) &&
      write_at(file, offsets.markers, image.markers.data(), image.markers.size() * sizeof(Marker)) &&
      write_at(file, offsets.records, threads.data(), threads.size_bytes()) &&
      write_at(file, offsets.records + header.sizes.threads * sizeof(Record), nodes.data(), nodes.size_bytes()) &&
      write_at(file, offsets.events, image.events.data(), image.events.size() * sizeof(Event)) &&
      write_at(file, offsets.text, image.text.data(), image.text.size()) &&
      write_at(file, offsets.end, image.stacks.data(), image.stacks.size()) &&
      ::rename(draft.c_str(), path.c_str()) == 0;
  if (!written) ::unlink(draft.c_str());
  return written;
}

std::unordered_map<Site, SiteText> read_sites(const Image& image) {
  const std::string_view text(image.text.data(), image.text.size());
  std::unordered_map<uint32_t, std::string_view> strings;
  std::unordered_map<Site, SiteText> sites;
  for (size_t offset = 0; offset + sizeof(TextEntry) <= text.size();) {
    TextEntry entry;
    std::memcpy(&entry, &text[offset], sizeof entry);
    const std::string_view bytes = text.substr(offset + sizeof entry, entry.length);
    if (entry.tag == kStringTag) {
      strings[static_cast<uint32_t>(offset)] = bytes.substr(0, 4096);
    } else if (entry.tag != 0 && bytes.size() == sizeof(SiteEntry)) {
      SiteEntry site;
      std::memcpy(&site, bytes.data(), sizeof site);
      sites[entry.tag] = {strings[site.name], strings[site.file], strings[site.function], site.line};
    }
    offset += sizeof entry + (size_t{entry.length} + 7) / 8 * 8;
  }
  return sites;
}

}  // namespace hangsafe::journal
