// The scheduler's own thread, and whatever else depends on real time and the world outside.
#include <unistd.h>

#include <algorithm>

#include "explore/outside.h"
#include "explore/scheduler.h"

namespace hangsafe::explore {
namespace {

constexpr Nanos kShortestLook = 200 * kMicro, kLongestLook = 4 * kMilli;
constexpr Nanos kLongNativeCall = kSecond;  // Of CPU time. A shorter call counts as one step, so that runs repeat.
constexpr Nanos kSettleWithin = 100 * kMilli;
constexpr Nanos kSignalArrivesWithin = 2 * kMilli;

}  // namespace

void Scheduler::rouse_monitor() {
  wake_sleeper(monitor_bell_);
}

void Scheduler::monitor() {
  ::pthread_setname_np(::pthread_self(), "hangsafe-sched");
  Lock lock(mutex_);
  monitor_tid_ = ::gettid();
  for (Nanos pause = kShortestLook; in_control_;) {
    const uint32_t was = monitor_bell_;
    lock.unlock();
    sleep_on(monitor_bell_, was, pause);
    lock.lock();
    if (running_) watch_running_thread();
    decide();
    if (plan_.time_limit && real_now() - began_at_ > plan_.time_limit) give_up("late", find_outsiders());
    const bool is_eventful = was != monitor_bell_ || (running_ && record_.outsiders & kNativeCalls);
    pause = is_eventful ? kShortestLook : std::min(pause + pause / 4, kLongestLook);
  }
}

// Takes the turn from a thread that is blocked in a native call, or has been computing in one for long.
void Scheduler::watch_running_thread() {
  Thread& thread = *running_;
  if (!thread.tid || thread.in_debugger) return;
  const Nanos cpu = cpu_time_of(thread.tid), now = real_now();
  if (const uint64_t activity = activity_; activity != watched_.activity || !watched_.still_since) {
    watched_ = {activity, cpu, cpu, now};
    return;
  }
  const bool is_still = std::exchange(watched_.cpu, cpu) == cpu && is_asleep(thread.tid);
  if (!is_still) watched_.still_since = now;
  // While another thread is at work, this one may only be waiting for the GIL, or for its own helpers.
  const bool is_blocked =
      is_still && (now - watched_.still_since > kSettleWithin || all_are_asleep()) && cpu_time_of(thread.tid) == cpu;
  if (!is_blocked && (live_.size() == 1 || cpu - watched_.first_cpu < kLongNativeCall)) return;
  thread.state = State::outside;
  thread.is_computing = !is_blocked;
  if (live_.size() > 1) record_.outsiders |= kNativeCalls;
  const Site site = site_of(thread.place, Moment::native);
  open_decision(thread, site, count_visit(thread, site, 1));
}

bool Scheduler::all_are_asleep() const {
  const int me = ::gettid();
  return std::ranges::all_of(list_threads(),
                             [&](int tid) { return tid == me || tid == monitor_tid_ || is_asleep(tid); });
}

Nanos Scheduler::time_spent_deciding() {
  if (!decision_->opened_at) decision_->opened_at = real_now();
  return real_now() - decision_->opened_at;
}

// A native call that the last step has ended must have come back before the next choice, or runs would not repeat.
bool Scheduler::outside_threads_have_settled() {
  for (int round = 0; round < 2; ++round) {  // One may hand the GIL to another that has been looked at.
    for (Thread* thread : live_) {
      if (thread->state != State::outside || thread->is_computing || is_asleep(thread->tid)) continue;
      if (time_spent_deciding() < kSettleWithin) return false;
      thread->is_computing = true;
    }
  }
  return true;
}

unsigned Scheduler::find_outsiders() {
  unsigned found = (has_children() ? +kChildren : 0u) | (has_alarm() ? +kAlarm : 0u);
  bool waits_for_files = false;
  for (const Thread* thread : live_) {
    if (thread->state == State::outside) found |= kNativeCalls;
    waits_for_files |= thread->state == State::blocked && !thread->condition.files.empty();
  }
  if ((waits_for_files || found & kNativeCalls) && has_peers()) found |= kPeers;
  if (monitor_tid_ && count_threads() > live_.size() + 1) {
    for (const int tid : list_threads()) {
      const bool is_known = std::ranges::find(record_.threads, tid, &Thread::tid) != record_.threads.end();
      if (!is_known && tid != monitor_tid_ && !is_hangsafe_watchdog(tid)) found |= kNativeThreads;
    }
  }
  return found;
}

// Whether any may act of itself. Time then passes for real, since it would not keep up with a clock that leaps.
bool Scheduler::are_active(unsigned outsiders) const {
  const auto may_return = [](Thread* each) { return each->state == State::outside && !is_dormant(0, each->tid); };
  const auto is_due = [](Thread* each) { return each->state == State::blocked && has_come_true(each->condition); };
  // Children first: one that has just answered and fallen asleep has left a thread or a file ready.
  if (outsiders & kPeers || (outsiders & kChildren && !children_are_dormant())) return true;
  return outsiders && (std::ranges::any_of(live_, may_return) || std::ranges::any_of(live_, is_due));
}

// Nobody can run. True if the clock has leapt to the next timeout.
bool Scheduler::pass_idle_time() {
  Nanos deadline = kNever, outside_cpu = 0;
  for (const Thread* thread : live_) {
    if (thread->state == State::blocked) deadline = std::min(deadline, thread->condition.deadline);
    if (thread->state == State::outside) outside_cpu += cpu_time_of(thread->tid);
  }
  const unsigned outsiders = find_outsiders();
  record_.outsiders |= outsiders & ~kNativeCalls;
  const bool helpers_work = outsiders & kNativeThreads && !all_are_asleep();
  if (helpers_work && time_spent_deciding() < kSettleWithin) return false;
  const bool keeps_real_time = helpers_work || are_active(outsiders);
  if (deadline != kNever && !keeps_real_time) {
    now_ = deadline + oversleep();
    if (++leaps_ == plan_.leap_limit) give_up("endless", outsiders);
    return true;
  }

  const Nanos real = real_now(), passed = idle_seen_at_ ? real - idle_seen_at_ : 0;
  idle_seen_at_ = real;
  if (keeps_real_time) now_ = std::min(now_ + passed, deadline);
  waited_ = std::exchange(outside_cpu_, outside_cpu) == outside_cpu ? waited_ + passed : 0;
  const bool has_waited_enough = outsiders ? waited_ > plan_.patience / (keeps_real_time ? 1 : 10)
                                           : time_spent_deciding() > kSignalArrivesWithin && all_are_asleep();
  if (has_waited_enough) give_up(deadline == kNever ? "stuck" : "late", outsiders);
  return false;
}

void Scheduler::give_up(const char* end, unsigned could_wake) {
  if (!in_control_) return;
  record_.write(plan_.record_path, end, could_wake);
  if (!plan_.lets_go) ::_exit(0);
  let_go();
  for (Thread* thread : live_) wake_sleeper(thread->bell);
}

void Scheduler::let_go() {
  if (!in_control_) return;
  let_go_at_ = real_now();
  in_control_ = false;
}

}  // namespace hangsafe::explore
