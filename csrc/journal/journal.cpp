#include "journal/journal.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <mutex>
#include <stdexcept>

#include "journal/files.h"

namespace hangsafe::journal {
namespace {

std::mutex kinds_mutex;
char kind_names[kKinds][sizeof KindEntry::name];  // Kind 0 has no name.
size_t kind_count = 1;

// Stands in for every record that did not fit. Nobody reads it.
Record spare_record;

void publish_kinds(Journal& journal) {
  for (size_t kind = 1; kind < kind_count; ++kind) {
    store_words(journal.header().kinds[kind].name, kind_names[kind], sizeof KindEntry::name);
  }
}

void write_record(Record& record, const Body& body, size_t bytes) {
  const uint64_t version = load(record.version);
  store(record.version, version + 1);
  store_words(&record.body, &body, bytes);
  store(record.version, version + 2);
}

Header describe_process(const Sizes& sizes, bool is_worker) {
  struct stat pid_namespace{};
  ::stat("/proc/self/ns/pid", &pid_namespace);
  return {
      .magic = kMagic,
      .format_version = kFormatVersion,
      .is_worker = is_worker,
      .sizes = sizes,
      .pid = static_cast<uint64_t>(::getpid()),
      .start_ticks = stat_field(read_small_file("/proc/self/stat"), 22),
      .pid_namespace = pid_namespace.st_ino,
      .started_ns = now_ns(),
  };
}

// Makes the kernel write to the page, which on a full disk gives an error where a store would give SIGBUS.
bool touch(char* page) {
  uint32_t nobody = 0;
  return ::syscall(SYS_futex, &nobody, FUTEX_WAKE_OP_PRIVATE, 0, 0, page, FUTEX_OP(FUTEX_OP_OR, 0, 0, 0)) >= 0;
}

// The file gets its name only once it has its header.
char* map_new_file(const std::string& path, const Header& header, size_t size) {
  const std::string draft = path + ".new";
  const File file(::open(draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) throw_errno("cannot create " + path);
  void* bytes = MAP_FAILED;
  try {
    lock_as_owner(file);
    if (!journals_may_grow(path))
      throw std::runtime_error("journals have taken their share of the room in " + path.substr(0, path.rfind('/')));
    do {
      errno = ::posix_fallocate(file.fd(), 0, Offsets::markers);
    } while (errno == EINTR);
    if (errno != 0 || ::ftruncate(file.fd(), size) != 0) throw_errno("cannot reserve " + path);
    bytes = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd(), 0);
    if (bytes == MAP_FAILED) throw_errno("cannot map " + path);
    std::memcpy(bytes, &header, sizeof header);
    if (::rename(draft.c_str(), path.c_str()) != 0) throw_errno("cannot create " + path);
  } catch (...) {
    if (bytes != MAP_FAILED) ::munmap(bytes, size);
    ::unlink(draft.c_str());
    throw;
  }
  return static_cast<char*>(bytes);
}

// Each journal counts from a random start, so that graphs of many processes and hosts merge without renumbering.
Id random_first_id() {
  uint64_t bits = 0;
  if (::getrandom(&bits, sizeof bits, GRND_NONBLOCK) != sizeof bits)
    bits = (now_ns() + ::getpid()) * 0x9e3779b97f4a7c15;
  return ((bits >> 2) | (uint64_t{1} << 40)) & ~uint64_t{1};
}

}  // namespace

Kind intern_kind(std::string_view name) {
  const std::lock_guard lock(kinds_mutex);
  for (size_t kind = 1; kind < kind_count; ++kind) {
    if (get_text(kind_names[kind]) == name) return static_cast<Kind>(kind);
  }
  if (name.empty() || name.size() > sizeof KindEntry::name || name.find('\0') != name.npos) {
    throw std::invalid_argument("a kind needs a name of 1 to 24 bytes, not \"" + std::string(name) + "\"");
  }
  if (kind_count == kKinds) throw std::invalid_argument("too many kinds of node and wait to add " + std::string(name));
  set_text(kind_names[kind_count++], name);
  if (Journal* journal = Journal::current()) publish_kinds(*journal);
  return static_cast<Kind>(kind_count - 1);
}

Slots::Slots(uint32_t count, uint64_t& high_water)
    : count_(count), high_water_(high_water), next_(new std::atomic<uint32_t>[count]) {
  for (uint32_t slot = 0; slot < count; ++slot) next_[slot].store(slot + 1, std::memory_order_relaxed);
}

int Slots::take(const std::function<bool(uint32_t)>& prepare) {
  uint64_t top = top_.load();
  uint32_t slot;
  do {
    slot = static_cast<uint32_t>(top);
    if (slot == count_ || (prepare && slot >= load(high_water_) && !prepare(slot))) return -1;
  } while (!top_.compare_exchange_weak(top, ((top >> 32) + 1) << 32 | next_[slot].load(std::memory_order_relaxed)));
  uint64_t used = load(high_water_);
  while (used <= slot && !std::atomic_ref(high_water_).compare_exchange_weak(used, slot + 1)) {
  }
  return static_cast<int>(slot);
}

void Slots::give_back(uint32_t slot) {
  uint64_t top = top_.load();
  do {
    next_[slot].store(static_cast<uint32_t>(top), std::memory_order_relaxed);
  } while (!top_.compare_exchange_weak(top, ((top >> 32) + 1) << 32 | slot));
}

Journal& Journal::open(const std::string& directory, bool is_worker) {
  [[maybe_unused]] static const int once = ::pthread_atfork(nullptr, nullptr, detach_in_child);
  const Sizes& sizes = kSizes;
  const size_t size = Offsets(sizes).end;
  const Header header = describe_process(sizes, is_worker);
  std::string path = directory + "/" + std::to_string(header.pid) + "-" + std::to_string(header.start_ticks) + "-" +
                     std::to_string(header.pid_namespace) + ".journal";
  std::string problem;
  void* bytes;
  try {
    prepare_directory(directory);
    if (!is_worker) sweep_directory(directory);
    bytes = map_new_file(path, header, size);
  } catch (const std::runtime_error& error) {
    problem = error.what();
    path.clear();
    bytes = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) throw std::bad_alloc();
    std::memcpy(bytes, &header, sizeof header);
  }
  auto* journal = new Journal(static_cast<char*>(bytes), sizes, std::move(path), std::move(problem));
  const std::lock_guard lock(kinds_mutex);
  publish_kinds(*journal);
  current_.store(journal, std::memory_order_release);
  return *journal;
}

Journal::Journal(char* bytes, const Sizes& sizes, std::string path, std::string problem)
    : bytes_(bytes),
      sizes_(sizes),
      path_(std::move(path)),
      problem_(std::move(problem)),
      reserved_(Offsets(sizes).end / kPage + 1),
      thread_slots_(sizes.threads, header().threads_used),
      node_slots_(sizes.nodes, header().nodes_used),
      marker_slots_(kStreams, header().streams_used),
      next_id_(random_first_id()) {}

bool Journal::reserve(const void* place, size_t size) {
  const size_t offset = static_cast<const char*>(place) - bytes_;
  for (size_t page = offset / kPage; page * kPage < offset + size && !path_.empty(); ++page) {
    if (reserved_[page].load(std::memory_order_acquire)) continue;
    // Adding up a folder's journals is dear, so it is done for every sixteenth page, and not again soon if it fails.
    if (pages_ % 16 == 15 && (now_ns() < refused_until_ns_ || !journals_may_grow(path_))) {
      if (now_ns() >= refused_until_ns_) refused_until_ns_ = now_ns() + 1'000'000'000;
      return false;
    }
    if (!touch(bytes_ + page * kPage)) return false;
    ++pages_;
    reserved_[page].store(true, std::memory_order_release);
  }
  return true;
}

Slots& Journal::marker_slots() {
  if (!reserve(&marker(0), kStreams * sizeof(Marker))) throw std::runtime_error("there is no room left in " + path_);
  return marker_slots_;
}

// A child must neither write to its parent's journal nor keep the owner's lock alive. It inherits the mapping all the
// same, or another fork handler might put something in its place before this one replaces it.
void Journal::detach_in_child() {
  new (&kinds_mutex) std::mutex;
  if (const Journal* journal = current_.exchange(nullptr)) {
    const size_t size = Offsets(journal->sizes_).end;
    ::mmap(journal->bytes_, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1,
           0);
  }
}

Record* Journal::take_record(bool thread) {
  const size_t first = thread ? 0 : sizes_.threads;
  const int slot = (thread ? thread_slots_ : node_slots_).take([&](uint32_t fresh) {
    return reserve(&record(first + fresh), sizeof(Record));
  });
  return slot >= 0 ? &record(first + slot) : nullptr;
}

void Journal::give_back(Record& freed) {
  write_record(freed, Body{}, offsetof(Body, since_ns));
  store(freed.progress, 0);
  const auto slot = static_cast<uint32_t>(&freed - &record(0));
  if (slot < sizes_.threads) {
    thread_slots_.give_back(slot);
  } else {
    node_slots_.give_back(slot - sizes_.threads);
  }
}

uint32_t Journal::add_text(uint32_t tag, std::string_view bytes) {
  std::string padded(bytes);
  padded.resize((padded.size() + 7) / 8 * 8);
  const size_t size = sizeof(TextEntry) + padded.size();
  uint64_t offset = load(header().text_used);
  char* place;
  do {
    place = bytes_ + Offsets(sizes_).text + offset;
    if (offset + size > sizes_.text_bytes || !reserve(place, size)) return UINT32_MAX;
  } while (!std::atomic_ref(header().text_used).compare_exchange_weak(offset, offset + size));

  TextEntry entry{.tag = 0, .length = static_cast<uint32_t>(bytes.size())};
  store_words(place, &entry, sizeof entry);
  store_words(place + sizeof entry, padded.data(), padded.size());
  entry.tag = tag;
  store_words(place, &entry, sizeof entry);
  return static_cast<uint32_t>(offset);
}

uint32_t Journal::add_string(std::string_view text) {
  return add_text(kStringTag, text.substr(0, 4096));
}

void Journal::add_site(Site site, const SiteEntry& entry) {
  add_text(site, {reinterpret_cast<const char*>(&entry), sizeof entry});
}

void Journal::note(std::string_view kind, std::string_view text, Id thread, Site site) {
  auto* const events = reinterpret_cast<Event*>(bytes_ + Offsets(sizes_).events);
  uint64_t index = load(header().event_count);
  do {
    if (!reserve(&events[index % sizes_.events], sizeof(Event))) return;
  } while (!std::atomic_ref(header().event_count).compare_exchange_weak(index, index + 1));
  Event event{.number = 0, .time_ns = now_ns(), .thread = thread, .site = site};
  set_text(event.kind, kind);
  set_text(event.text, text);
  Event& shared = events[index % sizes_.events];
  store_words(&shared, &event, sizeof event);
  store(shared.number, index + 1);
}

void Journal::count_wait(Kind kind, int64_t duration_ns) {
  size_t bucket = 0;
  while (bucket < kWaitBuckets.size() && duration_ns * 1e-9 > kWaitBuckets[bucket]) ++bucket;
  add(header().kinds[kind].waits[bucket], 1);
  add(header().kinds[kind].waited_ns, duration_ns);
}

void Journal::rouse() {
  if (load(attention_) != kRoused && std::atomic_ref(attention_).exchange(kRoused) == kDozing) {
    ::syscall(SYS_futex, &attention_, FUTEX_WAKE_PRIVATE, 1);
  }
}

bool Journal::doze(int64_t duration_ns) {
  uint32_t expected = kQuiet;
  if (!std::atomic_ref(attention_).compare_exchange_strong(expected, kDozing)) return false;
  const timespec time{duration_ns / 1'000'000'000, duration_ns % 1'000'000'000};
  ::syscall(SYS_futex, &attention_, FUTEX_WAIT_PRIVATE, kDozing, &time);
  expected = kDozing;
  return std::atomic_ref(attention_).compare_exchange_strong(expected, kQuiet);
}

void Entry::open(Journal& journal, bool thread) {
  close();
  if (journal_ != &journal) body.id = journal.new_id(thread);
  journal_ = &journal;
  record_ = journal.take_record(thread);
  if (!record_) {
    add(journal.header().unrecorded, 1);
    record_ = &spare_record;
  }
}

void Entry::close() {
  if (!record_) return;
  if (record_ == &spare_record) {
    add(journal_->header().unrecorded, -1);
  } else {
    journal_->give_back(*record_);
  }
  record_ = nullptr;
  set_edges({});
}

bool Entry::set_edges(std::span<const Edge> edges) {
  const auto first = edges.first(std::min(edges.size(), kInlineEdges));
  const auto rest = edges.subspan(first.size());
  if (edges.size() == body.edge_count && std::equal(first.begin(), first.end(), body.edges) &&
      std::ranges::equal(rest, more_edges_)) {
    return false;
  }
  std::ranges::copy(first, body.edges);
  body.edge_count = static_cast<uint32_t>(edges.size());
  ++body.generation;
  if (!rest.empty() || !more_edges_.empty()) {
    more_edges_.assign(rest.begin(), rest.end());
    write_more_edges();
  }
  return true;
}

// If some do not fit, a reader finds fewer edges than `edge_count` and proves nothing from this node.
void Entry::write_more_edges() {
  const size_t wanted = (more_edges_.size() + kInlineEdges - 1) / kInlineEdges;
  for (; more_records_.size() > wanted; more_records_.pop_back()) journal_->give_back(*more_records_.back());
  while (more_records_.size() < wanted) {
    Record* record = journal_->take_record(false);
    if (!record) break;
    more_records_.push_back(record);
  }
  for (size_t run = 0; run < more_records_.size(); ++run) {
    const auto edges = std::span(more_edges_).subspan(run * kInlineEdges);
    Body more{.id = body.id, .index = static_cast<uint32_t>(run), .flags = kMoreEdges, .generation = body.generation};
    more.edge_count = static_cast<uint32_t>(std::min(edges.size(), kInlineEdges));
    std::copy_n(edges.begin(), more.edge_count, more.edges);
    write_record(*more_records_[run], more, offsetof(Body, wait_name));
  }
}

void Entry::publish(size_t bytes) {
  write_record(*record_, body, bytes);
}

}  // namespace hangsafe::journal
