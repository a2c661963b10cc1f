// The seeded part of a schedule: where to pause a thread, who goes on, and whose timeout ends.
#pragma once

#include <array>
#include <random>
#include <span>
#include <unordered_map>

#include "explore/model.h"

namespace hangsafe::explore {

struct Choice {
  Thread* next = nullptr;
  Thread* expired = nullptr;
};

// How the chance of a change is spread over the visits to a site: evenly; as 1/n for the nth, so that loops do not take
// it all; or drawn once for the site, so that every thread is paused there every time.
enum Spread { kEven, kFirstVisits, kBySite, kSpreads };

class Strategy {
 public:
  struct Options {
    uint64_t seed = 0;
    bool by_priority = false;             // PCT. Otherwise a random walk.
    std::array<double, kSorts> chance{};  // Of a change at each point.
    Spread spread = kEven;
    double expiry_chance = 0;
    double haste_chance = 0;  // For each thread, that its first sleeps do not make it yield.
  };

  explicit Strategy(const Options& options) : options_(options), random_(options.seed) {}

  void admit(Thread& thread);
  void promote(Thread& thread) { thread.priority = ++highest_; }
  bool changes_at(Sort sort, Site site, uint32_t visit);

  // Under priorities, a thread that has just been woken may outrank the one that woke it.
  bool looks_at(Sort sort) const { return options_.by_priority && sort <= kNestedLock; }

  // Lowers the thread at a change point, and draws how long it stays paused.
  void change(Thread& thread);

  // `ready` is not empty. `timed` are the blocked threads whose timeouts may be ended.
  Choice choose(std::span<Thread* const> ready, std::span<Thread* const> timed);

 private:
  double uniform() { return (random_() >> 11) * 0x1p-53; }
  int mostly_few() { return std::min(1 / (1 - uniform()), 30.0); }
  Thread* any_of(std::span<Thread* const> threads) { return threads[random_() % threads.size()]; }

  Options options_;
  std::mt19937_64 random_;
  double lowest_ = 0, highest_ = 1;
  std::unordered_map<Site, bool> changes_by_site_;
  bool expires_next_ = false;
};

}  // namespace hangsafe::explore
