// The reading side of a journal: bytes to Image, and Image to wait graph.
//
// Contract: a file is untrusted. It is read with pread and never mapped, so truncation cannot cause SIGBUS, and every
// count, index and offset in it is checked. Reading never blocks or disturbs a writer.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/node.h"
#include "journal/files.h"
#include "journal/journal.h"

namespace hangsafe::journal {

struct BadJournal : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// A private copy of the used parts of a journal. Each record is consistent in itself, or has an odd version.
struct Image {
  Header header;
  int64_t now_ns = 0;
  bool alive = true;
  uint32_t uid = 0;
  std::vector<Record> records;  // `header.threads_used` from the thread table, then those from the node table.
  std::vector<Marker> markers;
  std::vector<Event> events;  // Oldest first.
  std::vector<char> text;
  std::string stacks;  // Only in a frozen copy.

  size_t slot_of(size_t index) const {
    return index < header.threads_used ? index : index - header.threads_used + header.sizes.threads;
  }
  std::string_view kind_name(Kind kind) const { return kind < kKinds ? get_text(header.kinds[kind].name) : ""; }
};

enum class Depth {
  threads,  // Enough for counters and the oldest waits.
  graph,
  everything,
};

class Reader {
 public:
  explicit Reader(const Journal& own) : own_(&own) {}
  explicit Reader(const std::string& path);

  Image read(Depth depth) const;
  void fail_wait(uint64_t serial, std::string_view message) const;

  // Has the process's agent look into its threads' loops and waits for that long.
  void ask(double seconds) const;

  // Asks the process's watchdog thread for stacks, and sleeps until it answers or the time is up.
  std::optional<std::string> ask_for_stacks(double timeout) const;

 private:
  void copy(void* destination, size_t offset, size_t bytes) const;
  void read_header(Image& image) const;
  void read_records(size_t first_slot, size_t count, std::vector<Record>& records) const;
  void read_events(Image& image) const;
  std::string read_stacks(const Header& header) const;

  const Journal* own_ = nullptr;
  File file_;
  std::string path_;
};

// Writes an image as a journal file, atomically. Returns whether it could.
bool write_image(const Image& image, const std::string& path);

// Puts stacks at the end of this process's journal file, and returns how many bytes it could.
size_t write_stacks(const Journal& journal, std::string_view stacks);

inline bool wants_gil(const Header& header, const Record& record) {
  return header.gil.since_ns && is_thread(record.body.id) && record.wants_gil && record.wants_gil == record.body.index;
}

inline bool is_waiting(const Record& record) {
  const Body& body = record.body;
  return record.version % 2 == 0 && is_thread(body.id) && body.serial && body.serial != record.woken;
}

inline double seconds_between(int64_t from_ns, int64_t to_ns) {
  return std::max(0.0, (static_cast<double>(to_ns) - static_cast<double>(from_ns)) * 1e-9);
}

// An image as a wait graph. The proof rules that depend on the journal's contents are applied here.
struct Snapshot {
  struct Source {
    const Record* record;  // In the image. Null for a thread that is gone.
    const Marker* marker;  // Null unless it is a stream.
    std::vector<Site> target_sites;
  };

  explicit Snapshot(const Image& image);

  const Image& image;
  std::vector<graph::Node> nodes;
  std::vector<Source> sources;  // One for each node.
};

struct SiteText {
  std::string_view name;
  std::string_view file;
  std::string_view function;
  uint32_t line;
};

std::unordered_map<Site, SiteText> read_sites(const Image& image);

}  // namespace hangsafe::journal
