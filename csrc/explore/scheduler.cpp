// Whose turn it is. monitor.cpp has what depends on real time and the world outside.
#include "explore/scheduler.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "explore/outside.h"

namespace hangsafe::explore {
namespace {

constexpr int kOverdueStepsPerRotation = 200;
constexpr uint64_t kWorkOfWait = 100, kWorkOfFileWait = 500;  // In lines, roughly as their cost in real time.
constexpr Nanos kClockRead = 5 * kMicro;
constexpr Nanos kLongestForcedExpiry = 60 * kSecond;  // Nobody expects a program to survive a longer pause.
constexpr Nanos kLongestOversleep = 10 * kSecond;
constexpr Nanos kLongestDelayForOutsiders = 100 * kMilli;

enum SiteFlag : uint8_t { kSeen = 1, kPlanned = 2 };

template <typename Item>
Item& grown_to(std::vector<Item>& items, size_t index) {
  if (index >= items.size()) items.resize(2 * index + 1);
  return items[index];
}

bool is_held_back(const Thread* thread) {
  return thread->state == State::ready || (thread->state == State::blocked && thread->condition.deadline != kNever);
}

bool depends_on_outside(const Thread* thread) {
  return thread->state == State::outside || (thread->state == State::blocked && thread->condition.is_external());
}

}  // namespace

bool has_come_true(Condition& condition) {
  int value = 0;
  if (condition.word && __atomic_load_n(condition.word, __ATOMIC_ACQUIRE) != condition.word_was) return true;
  if (condition.semaphore && ::sem_getvalue(condition.semaphore, &value) == 0 && value > 0) return true;
  return !condition.files.empty() && ::poll(condition.files.data(), condition.files.size(), 0) > 0;
}

Scheduler& scheduler() {
  static auto& the_one = *new Scheduler;
  return the_one;
}

bool sleep_on(uint32_t& bell, uint32_t was, Nanos duration) {
  const timespec time{duration / kSecond, duration % kSecond};
  return ::syscall(SYS_futex, &bell, FUTEX_WAIT_PRIVATE, was, duration == kNever ? nullptr : &time) == 0 ||
         errno != EINTR;
}

void wake_sleeper(uint32_t& bell) {
  __atomic_add_fetch(&bell, 1, __ATOMIC_RELEASE);
  ::syscall(SYS_futex, &bell, FUTEX_WAKE_PRIVATE, 1);
}

Place Scheduler::intern(const Source& source) {
  const Lock lock(mutex_);
  const auto [entry, is_new] = places_.try_emplace({source.file, source.line}, record_.places.size());
  if (is_new) record_.places.emplace_back();
  if (Source& known = record_.places[entry->second]; known.function.empty()) known = source;
  return entry->second;
}

Thread& Scheduler::begin(Plan plan) {
  const Lock lock(mutex_);
  plan_ = std::move(plan);
  record_.pace = Pace(plan_.step);
  for (const Switch& each : plan_.switches) {
    planned_[{each.site, each.visit, each.thread}] = &each;
    grown_to(site_flags_, each.site) |= kPlanned;
  }
  Thread& me = record_.threads.emplace_back();
  me.id = "0";
  me.name = "MainThread";
  me.tid = ::gettid();
  me.state = State::running;
  if (plan_.strategy) strategy_.emplace(*plan_.strategy).admit(me);
  live_.push_back(running_ = &me);
  began_at_ = real_now();
  in_control_ = true;
  // A forked child is outside: it has one thread, and the mutex may be held by one that it lacks.
  ::pthread_atfork(nullptr, nullptr, [] { scheduler().let_go(); });

  sigset_t all, before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(&Scheduler::monitor, this).detach();
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return me;
}

Thread& Scheduler::add_thread(Thread& parent, std::string name) {
  const Lock lock(mutex_);
  Thread& thread = record_.threads.emplace_back();
  thread.id = parent.id + "." + std::to_string(++parent.children);
  thread.name = std::move(name);
  if (strategy_) strategy_->admit(thread);
  live_.push_back(&thread);
  return thread;
}

void Scheduler::enter_thread(Thread& me) {
  const Lock lock(mutex_);
  me.tid = ::gettid();
}

void Scheduler::end_thread(Thread& thread) {
  if (!in_control_) return;
  const Lock lock(mutex_);
  thread.state = State::ended;
  thread.visits = {};
  thread.users_place = 0;
  std::erase(live_, &thread);
  notify_locked(thread.end_key);
  if (running_ == &thread) open_decision(thread, site_of(0, Moment::end), 1);
  decide();
  if (!running_) rouse_monitor();
}

uint32_t Scheduler::count_visit(Thread& thread, Site site, uint64_t work) {
  if (uint8_t& flags = grown_to(site_flags_, site); !(flags & kSeen)) {
    flags |= kSeen;
    repetition_ = leaps_ = waited_ = 0;
    steps_to_rotation_ = record_.pace.steps_per_rotation();
    record_.pace.restart();
    if (moment_of(site) == Moment::sync) record_.sync_places.insert(place_of(site));
  }
  repetition_ += work;
  if (plan_.measures_pace) {
    // Unless another waits for its turn or a timeout, the pace makes no difference.
    std::ranges::any_of(live_, is_held_back) ? record_.pace.measure() : record_.pace.restart();
  }
  steps_to_rotation_ = std::min(steps_to_rotation_, record_.pace.steps_per_rotation()) - 1;
  record_.longest_repetition = std::max(record_.longest_repetition, repetition_);
  if (repetition_ > plan_.repetition_limit) give_up("endless", find_outsiders());
  thread.place = place_of(site);
  return ++grown_to(thread.visits, site);
}

bool Scheduler::pass(Thread& me, Place place, Moment moment, bool takes_lock) {
  const Lock lock(mutex_);
  if (running_ != &me) return false;
  const Site site = site_of(place, moment);
  const uint32_t visit = count_visit(me, site, 1);
  Sort sort = record_.places[place].is_near ? kNearLine : kFarLine;
  if (std::exchange(me.is_new, false) || moment == Moment::sync)
    sort = takes_lock && !me.held.empty() ? kNestedLock : kSync;
  bool has_say = steps_to_rotation_ <= 0 || (site_flags_[site] & kPlanned && planned_.contains({site, visit, me.id}));
  record_.count_point(sort, site, visit, live_.size() > 1);
  if (strategy_ && live_.size() > 1 && !is_overdue()) {
    const bool changes = strategy_->changes_at(sort, site, visit);
    if (changes) strategy_->change(me);
    has_say |= changes || strategy_->looks_at(sort);
  }
  if (!has_say || !in_control_) return false;
  me.state = State::ready;
  open_decision(me, site, visit);
  return true;
}

void Scheduler::block(Thread& me, Place place, Condition condition) {
  const Lock lock(mutex_);
  const Site site = site_of(place, Moment::wait);
  const uint32_t visit = count_visit(me, site, condition.files.empty() ? kWorkOfWait : kWorkOfFileWait);
  me.condition = std::move(condition);
  me.expired = false;
  me.state = State::blocked;
  if (running_ == &me) open_decision(me, site, visit);
}

void Scheduler::come_back(Thread& me) {
  const Lock lock(mutex_);
  me.state = State::ready;
  me.woke_externally = true;
  waited_ = 0;
}

bool Scheduler::await_turn(Thread& me) {
  Lock lock(mutex_);
  decide();
  if (!running_) rouse_monitor();
  while (in_control_ && running_ != &me) {
    const uint32_t was = me.bell;
    lock.unlock();
    const bool interrupted = !sleep_on(me.bell, was, kNever);
    lock.lock();
    if (!interrupted) continue;
    if (me.state == State::blocked) wake(me, false);  // So that Python can run the signal's handler.
    return false;
  }
  return true;
}

void Scheduler::open_decision(Thread& from, Site site, uint32_t visit) {
  running_ = nullptr;
  decision_ = Decision{&from, site, visit, steps_to_rotation_ <= 0};
  if (!decision_->is_due_to_rotate) return;
  // Lines take time too, so that a thread that spins does not keep a sleeping one from waking.
  const int steps = record_.pace.steps_per_rotation();
  now_ += steps * record_.pace.step() + oversleep();
  steps_to_rotation_ = is_overdue() ? 1 + jitter_() % kOverdueStepsPerRotation : steps;
}

// Grows as a run nears its limit, so that a loop is called endless only after it has outlasted any likely timeout.
Nanos Scheduler::oversleep() {
  if (!is_overdue()) return 0;
  const double share = 2.0 * repetition_ / plan_.repetition_limit - 1;
  const Nanos extra = share * share * share * kLongestOversleep;
  record_.forced_time += extra;
  return extra;
}

// Gives someone the turn if it can. If not, the monitor tries again.
void Scheduler::decide() {
  if (running_ || !in_control_ || !outside_threads_have_settled()) return;
  std::vector<Thread*> ready;
  do {
    wake_those_due();
    std::ranges::copy_if(live_, std::back_inserter(ready), [](Thread* each) { return each->state == State::ready; });
  } while (ready.empty() && pass_idle_time());
  if (ready.empty()) return;
  Thread* by_default = default_choice(ready);
  if (const std::optional<Choice> choice = choose(ready, by_default)) carry_out(*choice, by_default);
}

// It must not depend on how often a strategy looked, or a schedule would not replay without that strategy.
Thread* Scheduler::default_choice(std::span<Thread* const> ready) {
  if (decision_->is_due_to_rotate) return *std::ranges::min_element(ready, {}, &Thread::ran_at);
  if (is_overdue()) return ready[jitter_() % ready.size()];  // Two threads that back off in step would never part.
  const auto moment = moment_of(decision_->site);
  if (moment == Moment::line || moment == Moment::sync) return decision_->from;
  return *std::ranges::min_element(ready, {},
                                   [](Thread* each) { return std::pair(each->paused_at, each->woke_externally); });
}

// Nothing, if the choice is to wait for something outside.
std::optional<Choice> Scheduler::choose(std::span<Thread* const> ready, Thread* by_default) {
  std::vector<Thread*> timed;
  std::ranges::copy_if(live_, std::back_inserter(timed), [&](Thread* each) {
    return each->state == State::blocked && each->condition.deadline - now_ <= kLongestForcedExpiry;
  });
  const auto outsiders_may_act = [&](Nanos limit) {
    return are_active(find_outsiders()) && time_spent_deciding() < limit;
  };

  if (const auto found = planned_.find({decision_->site, decision_->visit, decision_->from->id});
      found != planned_.end()) {
    Thread *to = find(found->second->to), *expired = find(found->second->expired);
    if (std::ranges::find(timed, expired) == timed.end()) expired = nullptr;
    const bool can_run = to && (to == expired || to->state == State::ready);
    if (!can_run && to && depends_on_outside(to) && outsiders_may_act(plan_.patience)) return std::nullopt;
    return Choice{can_run ? to : by_default, expired};
  }
  if (!strategy_ || is_overdue()) return Choice{by_default};
  if (decision_->is_due_to_rotate) {
    strategy_->promote(*by_default);
    return Choice{by_default};
  }
  const bool only_delayed_are_ready = std::ranges::all_of(ready, &Thread::delays);
  if (only_delayed_are_ready && std::ranges::any_of(live_, depends_on_outside) &&
      outsiders_may_act(kLongestDelayForOutsiders)) {
    return std::nullopt;
  }
  return strategy_->choose(ready, timed);
}

void Scheduler::carry_out(Choice choice, Thread* by_default) {
  Thread &from = *decision_->from, &next = *choice.next;
  const auto moment = moment_of(decision_->site);
  const bool was_running = moment == Moment::line || moment == Moment::sync;
  if (&next != by_default || choice.expired) {
    const Thread& other = choice.expired ? *choice.expired : next;
    Switch& made = record_.switches.emplace_back(from.id, decision_->site, decision_->visit, next.id);
    if (choice.expired) made.expired = choice.expired->id;
    made.was_sleep = other.condition.is_sleep();
    made.users_place = from.users_place;
    made.other_place = other.users_place ? other.users_place : other.place;
    for (const auto& [lock, place] : from.held) made.held.push_back(place);
  }
  if (choice.expired) {
    record_.forced_time += choice.expired->condition.deadline - now_;
    now_ = choice.expired->condition.deadline;
    wake_those_due();
  }
  if (&next != &from || !was_running) {
    next.ran_at = ++turns_;
    if (was_running) from.paused_at = turns_;
  }
  next.paused_at = 0;
  next.woke_externally = false;
  next.state = State::running;
  running_ = &next;
  decision_.reset();
  idle_seen_at_ = 0;
  note_activity();
  if (next.tid != ::gettid()) wake_sleeper(next.bell);
}

void Scheduler::wake(Thread& thread, bool expired) {
  thread.state = State::ready;
  thread.expired = expired;
  thread.woke_externally = !expired && thread.condition.is_external();
  if (thread.woke_externally) waited_ = 0;
}

void Scheduler::wake_those_due() {
  for (Thread* thread : live_) {
    if (thread->state != State::blocked) continue;
    const bool came_true = has_come_true(thread->condition);
    if (came_true || thread->condition.deadline <= now_) wake(*thread, !came_true);
  }
}

void Scheduler::notify(const void* key) {
  if (!in_control_) return;
  const Lock lock(mutex_);
  notify_locked(key);
}

void Scheduler::notify_locked(const void* key) {
  for (Thread* thread : live_) {
    const Condition& condition = thread->condition;
    if (thread->state == State::blocked && condition.key == key) wake(*thread, condition.deadline <= now_);
  }
}

void Scheduler::note_taken(Thread& me, const void* lock, Place place) {
  const Lock guard(mutex_);
  me.held.emplace_back(lock, place);
}

void Scheduler::note_released(const void* lock) {
  if (!in_control_) return;
  const Lock guard(mutex_);
  for (Thread* thread : live_) {
    auto& held = thread->held;
    const auto last = std::find_if(held.rbegin(), held.rend(), [&](const auto& each) { return each.first == lock; });
    if (last != held.rend()) held.erase(std::next(last).base());
  }
  notify_locked(lock);
}

void Scheduler::note_error(std::string error) {
  const Lock lock(mutex_);
  if (record_.error.empty()) record_.error = std::move(error);
}

Thread* Scheduler::find(const std::string& id) const {
  const auto found = std::ranges::find(live_, id, &Thread::id);
  return found == live_.end() ? nullptr : *found;
}

Nanos Scheduler::now(bool ticks) {
  if (!in_control_) return now_ + real_now() - let_go_at_;
  return ticks ? now_ += kClockRead : now_.load();
}

void Scheduler::finish(Thread& me) {
  const Lock lock(mutex_);
  record_.write(plan_.record_path, "finished", has_children() ? +kChildren : 0u);
  for (Thread* thread : live_) thread->state = State::ended;
  live_ = {&me};
  me.state = State::outside;
  me.is_computing = true;
  open_decision(me, site_of(0, Moment::end), 0);
}

}  // namespace hangsafe::explore
