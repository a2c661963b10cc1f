// The writing side of a process's journal.
//
// Contract: once it is open, recording takes no lock, and makes system calls only when it first uses a page. If there
// is no room for that, the journal counts as full. It is never unmapped or freed, so a pointer to it or into it stays
// valid. After a fork the old one becomes private memory that nobody reads, and `current()` is null until the child
// opens its own.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "journal/layout.h"

namespace hangsafe::journal {

// The number of a kind of node or wait, the same in every journal of this process. Takes a lock, so keep the result.
Kind intern_kind(std::string_view name);

// A lock-free stack of free indices. It hands out the most recently freed first, which keeps readers' scans short.
class Slots {
 public:
  Slots(uint32_t count, uint64_t& high_water);
  // Negative if there is none, or if `prepare` refuses one that has never been used.
  int take(const std::function<bool(uint32_t)>& prepare = {});
  void give_back(uint32_t slot);

 private:
  uint32_t count_;
  uint64_t& high_water_;
  std::unique_ptr<std::atomic<uint32_t>[]> next_;
  std::atomic<uint64_t> top_{0};  // A count of changes in the high half prevents ABA.
};

class Journal {
 public:
  // Makes the current journal. If no file can be made it lives in private memory, and `problem()` says why.
  static Journal& open(const std::string& directory, bool is_worker);
  static Journal* current() { return current_.load(std::memory_order_acquire); }

  const std::string& path() const { return path_; }
  const std::string& problem() const { return problem_; }
  const Sizes& sizes() const { return sizes_; }
  const char* bytes() const { return bytes_; }
  Header& header() const { return *reinterpret_cast<Header*>(bytes_); }
  Record& record(size_t slot) const { return reinterpret_cast<Record*>(bytes_ + Offsets::records)[slot]; }
  Marker& marker(size_t slot) const { return reinterpret_cast<Marker*>(bytes_ + Offsets::markers)[slot]; }
  Slots& marker_slots();  // Makes room for all the markers, or throws.

  Id new_id(bool thread) { return next_id_.fetch_add(2, std::memory_order_relaxed) + thread; }
  Record* take_record(bool thread);  // Null if the table is full.
  void give_back(Record& record);

  // Both return quietly when the text area is full: the site then reads as unknown.
  uint32_t add_string(std::string_view text);
  void add_site(Site site, const SiteEntry& entry);

  void note(std::string_view kind, std::string_view text, Id thread = 0, Site site = 0);
  void count_wait(Kind kind, int64_t duration_ns);

  // A thread that is about to block calls `rouse`, which makes a system call only if the watchdog is dozing. `doze`
  // returns false at once if anyone has done so since `forget_rousing`, and true if it slept for the whole time.
  void rouse();
  void forget_rousing() { store(attention_, kQuiet); }
  bool doze(int64_t duration_ns);

 private:
  Journal(char* bytes, const Sizes& sizes, std::string path, std::string problem);
  uint32_t add_text(uint32_t tag, std::string_view bytes);
  bool reserve(const void* place, size_t size);
  static void detach_in_child();

  static constexpr size_t kPage = 4096;
  static constexpr uint32_t kQuiet = 0, kRoused = 1, kDozing = 2;
  static inline std::atomic<Journal*> current_{nullptr};

  char* bytes_;
  Sizes sizes_;
  std::string path_;
  std::string problem_;
  std::vector<std::atomic<bool>> reserved_;  // By page.
  std::atomic<size_t> pages_ = 0;
  std::atomic<int64_t> refused_until_ns_ = 0;
  Slots thread_slots_;
  Slots node_slots_;
  Slots marker_slots_;
  std::atomic<Id> next_id_;
  uint32_t attention_ = kQuiet;
};

// One node. Change `body`, then publish it. The owner makes sure that only one thread does so at a time.
class Entry {
 public:
  Entry() = default;
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() { close(); }

  // Takes a record, and an id unless it has one from this journal. With the table full it counts as an overflow.
  void open(Journal& journal, bool thread = false);
  void close();
  bool is_open_in(const Journal* journal) const { return record_ && journal_ == journal; }

  // Returns whether they differ from the present edges. They show at the next `publish`.
  bool set_edges(std::span<const Edge> edges);
  void publish(size_t bytes = sizeof(Body));

  Id id() const { return body.id; }
  Record& record() const { return *record_; }
  Journal& journal() const { return *journal_; }

  Body body{};

 private:
  void write_more_edges();

  Journal* journal_ = nullptr;
  Record* record_ = nullptr;
  std::vector<Edge> more_edges_;
  std::vector<Record*> more_records_;
};

}  // namespace hangsafe::journal
