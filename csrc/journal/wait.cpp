#include "journal/wait.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <utility>

namespace hangsafe::journal {
namespace {

constexpr size_t kWaitBytes = offsetof(Body, name);

thread_local Thread* this_thread = nullptr;

// Apart from `this_thread`, because each use of a thread_local with a destructor checks whether it is initialised.
struct ThreadOwner {
  ~ThreadOwner() { delete std::exchange(this_thread, nullptr); }
};
thread_local ThreadOwner thread_owner;

// The ids of the thread that made the latest fork: those from before it, and its present one.
std::vector<Id> ids_before_fork;
Id forker_id = 0;

}  // namespace

void ring(Record& record) {
  add(record.bell, 1);
  ::syscall(SYS_futex, &record.bell, FUTEX_WAKE_PRIVATE, INT_MAX);
}

[[gnu::hot]] Thread* Thread::current_if_known() {
  Thread* thread = this_thread;
  return thread && thread->entry_.is_open_in(Journal::current()) ? thread : nullptr;
}

Thread& Thread::current() {
  if (Thread* thread = current_if_known()) return *thread;
  // An inherited Thread is left as it is, since waits that began before the fork still refer to it.
  const Thread* inherited = this_thread;
  static_cast<void>(&thread_owner);
  this_thread = new Thread(*Journal::current());
  if (inherited) {
    if (inherited->id() != forker_id) ids_before_fork.clear();
    ids_before_fork.push_back(inherited->id());
    forker_id = this_thread->id();
  }
  return *this_thread;
}

Id Thread::id_after_fork(Id id) {
  return std::ranges::find(ids_before_fork, id) == ids_before_fork.end() ? id : forker_id;
}

Thread::Thread(Journal& journal) {
  static const Kind kind = intern_kind("thread");
  static std::atomic<uint64_t> threads{0};
  last_serial_ = ++threads << 36;
  entry_.open(journal, true);
  entry_.body.kind = kind;
  entry_.body.index = static_cast<uint32_t>(::syscall(SYS_gettid));
  entry_.body.since_ns = now_ns();
  set_text(entry_.body.name, "thread-" + std::to_string(entry_.body.index));
  set_state(State::unnamed);
}

Thread::~Thread() {
  if (holds > 0) journal().note("thread-exit", get_text(entry_.body.name), id());
}

void Thread::set_name(std::string_view name) {
  set_text(entry_.body.name, name);
  if (entry_.body.state == State::unnamed) entry_.body.state = State::none;
  entry_.publish();
}

void Thread::set_state(State state) {
  entry_.body.state = state;
  entry_.publish();
}

void Thread::begin_pause(bool again, double seconds, Site site) {
  const int64_t now = clock_.now();
  pause_ = {static_cast<uint16_t>(kPausing | (again ? kAgain : 0)), site, seconds > 0 ? now + to_ns(seconds) : 0};
  if (!innermost_) entry_.body.since_ns = now;
  show(kWaitBytes);
}

void Thread::end_pause() {
  pause_ = {};
  show(kWaitBytes);
}

bool Thread::waits_without_timeout() const {
  return innermost_ && !(innermost_->deadline_ns_ && (innermost_->flags_ & kUnprovable));
}

void Thread::set_activity(Activity activity) {
  activity_ = std::move(activity);
  set_text(entry_.body.detail, activity_.label);
  entry_.body.expected_until_ns = activity_.expected_until_ns;
  show(sizeof(Body));
}

void Thread::sleep(uint32_t bell, std::optional<int64_t> duration_ns, bool polls) const {
  // The GPU rings no bell, so the short sleeps between looks at a stream stay real.
  if (sleep_hook && !polls) {
    const bool is_timed = duration_ns && innermost_ && innermost_->deadline_ns_;
    const int rang =
        sleep_hook(&record().bell, bell, is_timed ? innermost_->deadline_ns_ - innermost_->started_ns_ : -1);
    if (rang == 0) innermost_->deadline_ns_ = innermost_->started_ns_;
    if (rang >= 0) return;
  }
  const timespec time{duration_ns.value_or(0) / 1'000'000'000, duration_ns.value_or(0) % 1'000'000'000};
  ::syscall(SYS_futex, &record().bell, FUTEX_WAIT_PRIVATE, bell, duration_ns ? &time : nullptr);
}

void Thread::show(size_t bytes) {
  Body& body = entry_.body;
  body.flags = (activity_.working ? kWorking : 0) | pause_.flags;
  if (const Wait* wait = innermost_) {
    body.serial = wait->serial_;
    body.since_ns = wait->since_ns_;
    body.deadline_ns = wait->deadline_ns_;
    body.site = wait->site_;
    body.wait_kind = wait->kind_;
    body.flags |= wait->flags_;
    std::memcpy(body.wait_name, wait->name_, sizeof body.wait_name);
    entry_.set_edges(wait->targets());
  } else {
    body.serial = 0;
    body.deadline_ns = pause_.until_ns;
    body.site = pause_.site ? pause_.site : activity_.site;
    entry_.set_edges({});
  }
  entry_.publish(bytes);
}

Wait::Wait(Thread& thread, const WaitSpec& spec, std::span<const Edge> targets)
    : thread_(thread),
      record_(thread.record()),
      outer_(thread.innermost_),
      serial_(++thread.last_serial_),
      started_ns_(thread.clock_.now()),
      since_ns_(started_ns_),
      site_(spec.site),
      kind_(spec.kind),
      flags_(spec.flags) {
  if (spec.timeout) {
    deadline_ns_ = started_ns_ + to_ns(*spec.timeout);
    if (!spec.fatal) flags_ |= kUnprovable;
  }
  if (const auto& last = thread.expired_; started_ns_ < last.until_ns && last.kind == kind_ && last.site == site_) {
    since_ns_ = last.since_ns;
  }
  set_text(name_, spec.name);
  keep_targets(targets);
  thread.innermost_ = this;
  thread.show(kWaitBytes);
}

Wait::~Wait() {
  // Waits that are held by generators need not end in the reverse of their order.
  Wait** link = &thread_.innermost_;
  while (*link != this) link = &(*link)->outer_;
  *link = outer_;

  const int64_t now = thread_.clock_.now();
  if (expired_) {
    // A thread that spends longer between tries than in them is doing something else.
    thread_.expired_ = {kind_, site_, since_ns_, now + (now - started_ns_) + 1'000'000};
  } else {
    if (thread_.expired_.site == site_) thread_.expired_ = {};
    thread_.count_progress();
  }
  if (!(flags_ & kIdle)) thread_.journal().count_wait(kind_, now - started_ns_);

  const Wait* shown = thread_.innermost_;
  if (shown && shown->woken()) store(record_.woken, shown->serial_);
  if (!shown) thread_.entry_.body.since_ns = now;
  thread_.show(shown ? kWaitBytes : offsetof(Body, edges));
}

void Wait::keep_targets(std::span<const Edge> targets) {
  target_count_ = targets.size();
  if (targets.size() <= kInlineEdges) {
    std::ranges::copy(targets, few_targets_);
  } else {
    many_targets_.assign(targets.begin(), targets.end());
  }
}

std::span<const Edge> Wait::targets() const {
  return target_count_ <= kInlineEdges ? std::span(few_targets_, target_count_) : std::span(many_targets_);
}

void Wait::retarget(std::span<const Edge> edges) {
  if (std::ranges::equal(edges, targets())) return;
  keep_targets(edges);
  thread_.show(kWaitBytes);
}

void Wait::wake() {
  // Once `woken_` is set the waiter may destroy this object.
  Record& record = record_;
  store(record.woken, serial_);
  woken_.store(true);
  ring(record);
}

int64_t Wait::next_sleep_ns(int64_t longest_ns) {
  if ((flags_ & kRaisable) && load(record_.failed) == serial_) throw WaitFailed{serial_};
  if (!(flags_ & kIdle)) thread_.journal().rouse();
  if (!deadline_ns_) return longest_ns;
  const int64_t left = deadline_ns_ - now_ns();
  if (left <= 0) expire();
  return std::clamp<int64_t>(left, 0, longest_ns);
}

}  // namespace hangsafe::journal
