#include "explore/strategy.h"

#include <algorithm>
#include <utility>

namespace hangsafe::explore {

bool Strategy::changes_at(Sort sort, uint32_t visit) {
  const double chance = options_.chance[sort];
  return chance > 0 && uniform() * (options_.favours_first ? visit : 1) < chance;
}

void Strategy::change(Thread& thread) {
  if (!options_.by_priority) return;
  // Sometimes a timeout ends instead, and its thread is left to its rank: it has given up, but has yet to act on that.
  expires_next_ = uniform() < options_.expiry_chance / 4;
  if (expires_next_) return;
  thread.priority = --lowest_;
  if (uniform() < options_.expiry_chance) thread.delays = std::min(1 / (1 - uniform()), 30.0);
}

Choice Strategy::choose(std::span<Thread* const> ready, std::span<Thread* const> timed) {
  if (!options_.by_priority) {
    Thread* expired = !timed.empty() && uniform() < options_.expiry_chance ? any_of(timed) : nullptr;
    return {expired && random_() % 2 ? expired : any_of(ready), expired};
  }
  Thread* first = *std::ranges::max_element(ready, {}, &Thread::priority);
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
