#include "explore/strategy.h"

#include <algorithm>
#include <utility>

namespace hangsafe::explore {

constexpr int kVisitsOfChosenSite = 20;  // After so many, its changes thin out, or a hot loop would crawl.

void Strategy::admit(Thread& thread) {
  thread.priority = uniform();
  if (uniform() < options_.haste_chance) thread.haste = mostly_few();
}

bool Strategy::changes_at(Sort sort, Site site, uint32_t visit) {
  const double chance = options_.chance[sort];
  if (chance == 0) return false;
  if (options_.spread != kBySite) return uniform() * (options_.spread == kFirstVisits ? visit : 1) < chance;
  const auto [entry, is_new] = changes_by_site_.try_emplace(site);
  if (is_new) entry->second = uniform() < chance;
  return entry->second && uniform() * visit < kVisitsOfChosenSite;
}

void Strategy::change(Thread& thread) {
  if (!options_.by_priority) return;
  // Sometimes a timeout ends instead, and its thread is left to its rank: it has given up, but has yet to act on that.
  expires_next_ = uniform() < options_.expiry_chance / 4;
  if (expires_next_) return;
  thread.priority = --lowest_;
  if (uniform() < options_.expiry_chance) thread.delays = mostly_few();
}

Choice Strategy::choose(std::span<Thread* const> ready, std::span<Thread* const> timed) {
  if (!options_.by_priority) {
    Thread* expired = !timed.empty() && uniform() < options_.expiry_chance ? any_of(timed) : nullptr;
    return {expired && random_() % 2 ? expired : any_of(ready), expired};
  }
  Thread* first = *std::ranges::max_element(ready, {}, &Thread::priority);
  for (Thread* each : timed) {
    if (!each->haste || !each->condition.is_sleep() || each->priority < first->priority) continue;
    --each->haste;
    return {each, each};
  }
  const bool expires = std::exchange(expires_next_, false);
  if (timed.empty() || !(expires || first->delays)) {
    first->delays = 0;
    return {first};
  }
  Thread* expired = any_of(timed);
  if (!first->delays) return {expired->priority > first->priority ? expired : first, expired};
  --first->delays;
  return {expired, expired};
}

}  // namespace hangsafe::explore
