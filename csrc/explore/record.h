// What one run did, for hangsafe_watchdog/explore/plans.py to read.
#pragma once

#include <array>
#include <deque>
#include <set>

#include "explore/pace.h"
#include "explore/strategy.h"

namespace hangsafe::explore {

struct Record {
  std::deque<Source> places{1};
  std::deque<Thread> threads;
  std::vector<Switch> switches;
  std::set<Place> sync_places;
  // How many points there were, as each spread weighs them: in all, and while there was another thread.
  struct Points {
    std::array<std::array<double, kSorts>, kSpreads> counts{};
    std::vector<bool> seen;
  } points[2];
  Pace pace;
  uint64_t longest_repetition = 0;
  Nanos forced_time = 0;  // By which the clock was put forward while a thread could have run.
  unsigned outsiders = 0;
  std::string error;  // The first exception that ended a thread.

  void count_point(Sort sort, Site site, uint32_t visit, bool has_company);

  // Writes JSON to `path`, which appears whole. `could_wake` are the outsiders that were there at the end.
  void write(const std::string& path, const char* end, unsigned could_wake) const;
};

}  // namespace hangsafe::explore
