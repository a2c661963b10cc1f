#include "watchdog/watchdog.h"

#include <signal.h>

#include "journal/wait.h"

namespace hangsafe::watchdog {
namespace {

using journal::load;
using journal::now_ns;
using journal::store;

constexpr int64_t kMillisecond = 1'000'000;
constexpr int64_t kTickNs = 60 * kMillisecond;
constexpr int64_t kDozeNs = 240 * kMillisecond;  // Waking up is nearly all that an idle tick costs.
constexpr int64_t kConfirmNs = 5 * kMillisecond;
constexpr int64_t kYoungWaitNs = 2 * kMillisecond;  // Most waits end before they are worth a look.
constexpr int64_t kExamineEveryNs = 240 * kMillisecond;
constexpr int64_t kRestFactor = 100;  // Examining a large graph takes at most 1% of a core.
constexpr double kSampleAfterSeconds = 0.2;
constexpr int64_t kSummonForNs = 5000 * kMillisecond;
constexpr int64_t kReportGraceNs = 3000 * kMillisecond;
constexpr size_t kIncidentsKept = 16;

// A child that was forked from a thread ends when its last thread does, and this one must not keep it alive.
bool is_last_thread() {
  const std::string stat = journal::read_small_file("/proc/self/stat");
  const size_t command_end = stat.rfind(')');
  return command_end != stat.npos && stat.compare(command_end, 3, ") Z") == 0 && journal::stat_field(stat, 20) == 2;
}

}  // namespace

Watchdog::Watchdog(journal::Journal& journal, const Options& options)
    : journal_(journal),
      options_(options),
      reader_(journal),
      judge_(options.stall_after),
      sampler_(::getpid()),
      reporter_(options.reporter, journal.path(), options.watcher_lock),
      gil_(journal, options.interpreter) {}

void Watchdog::start() {
  if (thread_.joinable() || stopping_) return;
  store(journal_.header().heartbeat_ns, now_ns());
  // The thread inherits this mask, so the job's signals go to the job's threads.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    thread_ = std::thread([this] { run(); });
  } catch (...) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    throw;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

bool Watchdog::pause(int64_t duration_ns) {
  std::unique_lock lock(mutex_);
  return !stop_signal_.wait_for(lock, std::chrono::nanoseconds(duration_ns), [this] { return stopping_; });
}

// Returns false once it is time to stop.
bool Watchdog::rest() {
  if (judge_.suspicious()) return pause(kConfirmNs);
  if (now_ns() - busy_ns_ > kDozeNs) {
    if (journal_.doze(kDozeNs)) return true;
    busy_ns_ = now_ns();
  }
  journal_.forget_rousing();
  return pause(kTickNs);
}

void Watchdog::run() {
  pthread_setname_np(pthread_self(), kWatchdogThreadName);
  while (rest()) {
    try {
      tick();
    } catch (const std::exception& error) {
      journal_.note("watchdog-error", error.what());  // Nothing here is worth ending the job for.
    }
  }
}

void Watchdog::tick() {
  const int64_t now = now_ns();
  store(journal_.header().heartbeat_ns, now);
  serve_mailbox();
  serve_stacks();

  const double gil_wanted_for = gil_.look(now);
  Waits waits = scan_waits(now);
  waits.any |= gil_wanted_for > 0;
  waits.oldest = std::max(waits.oldest, gil_wanted_for);
  if (waits.oldest > 0 || findings_open_) busy_ns_ = now;
  if (waits.digest == 0 && is_last_thread()) {
    finish();
    std::exit(0);
  }
  const bool changed = waits.digest != examined_digest_ && now >= rest_until_ns_;
  const bool due = now - examined_ns_ >= kExamineEveryNs;
  if (judge_.suspicious() || ((waits.any || findings_open_) && (changed || due))) {
    examine(due && waits.oldest >= kSampleAfterSeconds);
    examined_digest_ = waits.digest;
    if (due) examined_ns_ = now;
  }

  // Early enough for the reporter to watch progress for itself and still report on time.
  const bool wanted = waits.oldest >= options_.stall_after / 2 || (now < summon_until_ns_ && has_unreported_incident());
  wanted ? reporter_.summon() : reporter_.reap();
  sampler_.ignore_child(reporter_.pid());
}

// A hint only, so it reads single words and takes no consistent copy.
Watchdog::Waits Watchdog::scan_waits(int64_t now) const {
  const journal::Header& header = journal_.header();
  const size_t count = load(header.threads_used);
  Waits waits;
  for (size_t slot = 0; slot < count; ++slot) {
    const journal::Body& shared = journal_.record(slot).body;
    waits.digest += load(shared.id);
    if (!load(shared.serial)) continue;
    journal::Body body;
    journal::load_words(&body, &shared, offsetof(journal::Body, edges));
    if (!body.serial || now - body.since_ns < kYoungWaitNs) continue;
    waits.digest += body.serial;
    waits.any = true;
    if (!(body.flags & journal::kIdle)) waits.oldest = std::max(waits.oldest, (now - body.since_ns) * 1e-9);
  }
  return waits;
}

void Watchdog::examine(bool sample) {
  timespec before, after;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
  const journal::Image image = reader_.read(journal::Depth::graph);
  journal::Snapshot snapshot(image);
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
  const int64_t cost = (after.tv_sec - before.tv_sec) * 1000 * kMillisecond + after.tv_nsec - before.tv_nsec;
  rest_until_ns_ = image.now_ns + cost * kRestFactor;

  if (sample) sampler_.sample(snapshot);
  sampler_.annotate(snapshot);
  const auto findings = judge_.observe(snapshot.nodes, image.now_ns * 1e-9);
  findings_open_ = !findings.empty();

  // A watcher that arrives later starts from these.
  for (size_t i = 0; i < snapshot.nodes.size(); ++i) {
    if (!snapshot.nodes[i].wait || snapshot.nodes[i].idle) continue;
    journal::Record& record = journal_.record(image.slot_of(snapshot.sources[i].record - image.records.data()));
    store(record.quiet_ns, journal::to_ns(judge_.quiet_for(snapshot.nodes[i].id)));
  }
  for (const graph::Finding& finding : findings) act_on(finding, snapshot);
}

// Stalls are the watcher's to report, as it has more evidence. Only the interpreter's exit cannot wait for one.
void Watchdog::act_on(const graph::Finding& finding, const journal::Snapshot& snapshot) {
  const bool deadlock = finding.verdict == graph::Verdict::deadlock;
  if (!deadlock && finding.verdict != graph::Verdict::stalled) return;
  uint64_t victim = deadlock && options_.raise_deadlocks ? finding.victim : 0;
  for (const graph::Node& node : snapshot.nodes) {
    const bool exiting = node.wait && node.wait->exiting && node.provable;
    if (!victim && exiting && std::ranges::count(finding.waiters, node.id)) victim = node.wait->serial;
  }
  if (!victim && !(deadlock && finding.is_new)) return;
  auto frozen = freeze(finding.verdict, victim, finding.is_new);
  if (victim) fail(victim, std::move(frozen));
}

void Watchdog::serve_mailbox() {
  journal::Mailbox& shared = journal_.header().mailbox;
  if (!load(shared.serial)) return;
  const uint64_t serial = std::atomic_ref(shared.serial).exchange(0);
  auto frozen = freeze(graph::Verdict::deadlock, serial, false);  // The sender writes the report.
  journal::load_words(frozen->header.mailbox.message, shared.message, sizeof shared.message);
  fail(serial, std::move(frozen));
}

void Watchdog::serve_stacks() {
  journal::StacksEntry& shared = journal_.header().stacks;
  const uint64_t wanted = load(shared.wanted);
  if (wanted == load(shared.served) || !options_.interpreter) return;
  store(shared.bytes, journal::write_stacks(journal_, options_.interpreter->stacks()));
  store(shared.served, wanted);
}

std::shared_ptr<journal::Image> Watchdog::freeze(graph::Verdict verdict, uint64_t victim, bool is_new) {
  auto image = std::make_shared<journal::Image>(reader_.read(journal::Depth::everything));
  journal::Header& header = image->header;
  incidents_ += is_new;
  header.frozen_ns = image->now_ns;
  header.incidents = header.incident_id = incidents_;
  header.incident_verdict = static_cast<uint64_t>(verdict);
  header.incident_victim = victim;
  header.mailbox = {};
  if (!is_new) return image;

  // Once the victim has raised, it is too late for anyone to take these.
  if (options_.interpreter && !journal_.path().empty()) image->stacks = options_.interpreter->stacks();
  const std::string path = journal::incident_path(journal_.path(), incidents_);
  if (!journal_.path().empty() && journal::write_image(*image, path)) {
    incident_files_.push_back(path);
    summon_until_ns_ = now_ns() + kSummonForNs;
    if (incident_files_.size() > kIncidentsKept) {
      ::unlink(incident_files_.front().c_str());
      incident_files_.pop_front();
    }
  }
  store(journal_.header().incidents, incidents_);
  journal_.note(verdict == graph::Verdict::deadlock ? "deadlock" : "stalled", "incident " + std::to_string(incidents_));
  return image;
}

void Watchdog::fail(uint64_t serial, std::shared_ptr<const journal::Image> frozen) {
  for (size_t i = 0; i < frozen->records.size(); ++i) {
    const journal::Record& copy = frozen->records[i];
    if (!journal::is_waiting(copy) || copy.body.serial != serial || !(copy.body.flags & journal::kRaisable)) continue;
    journal::Record& record = journal_.record(frozen->slot_of(i));
    {
      const std::lock_guard lock(mutex_);
      frozen_.push_back(frozen);
      if (frozen_.size() > kIncidentsKept) frozen_.pop_front();
    }
    store(record.failed, serial);
    journal::ring(record);
    return;
  }
}

std::shared_ptr<const journal::Image> Watchdog::frozen_for(uint64_t serial) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find(frozen_, serial, [](const auto& image) { return image->header.incident_victim; });
  if (found == frozen_.end()) return nullptr;
  auto image = std::move(*found);
  frozen_.erase(found);
  return image;
}

// Whoever reports an incident deletes its file.
bool Watchdog::has_unreported_incident() {
  std::erase_if(incident_files_, [](const std::string& path) { return ::access(path.c_str(), F_OK) != 0; });
  return !incident_files_.empty();
}

void Watchdog::stop() {
  if (stopping_ || thread_.get_id() == std::this_thread::get_id()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_signal_.notify_all();
  journal_.rouse();
  if (thread_.joinable()) thread_.join();
  finish();
}

void Watchdog::finish() {
  // Let a report appear before the shell's prompt does.
  if (has_unreported_incident()) reporter_.summon();
  const int64_t give_up = now_ns() + kReportGraceNs;
  while (has_unreported_incident() && reporter_.running() && now_ns() < give_up) ::usleep(10'000);

  store(journal_.header().exited, 1);
  const bool needed = has_unreported_incident() || reporter_.running() || reporter_.has_other_watcher();
  if (!needed && !journal_.path().empty()) {
    ::unlink(journal_.path().c_str());
    ::unlink(journal::watcher_lock_path(journal_.path()).c_str());
    ::unlink((journal_.path() + ".state").c_str());  // what a watcher that has gone had published
  }
}

}  // namespace hangsafe::watchdog
