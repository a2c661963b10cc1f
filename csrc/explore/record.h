// What one run did, for hangsafe_watchdog/explore/runs.py to read.
#pragma once

#include <array>
#include <deque>
#include <set>

#include "explore/model.h"

namespace hangsafe::explore {

struct Record {
  std::deque<Source> places{1};
  std::deque<Thread> threads;
  std::vector<Switch> switches;
  std::set<Place> sync_places;
  std::array<double, kSorts> points{}, first_points{};  // The second counts a site's nth visit as 1/n.
  uint64_t longest_repetition = 0;
  Nanos forced_time = 0;  // By which the clock was put forward while a thread could have run.
  unsigned outsiders = 0;
  std::string error;  // The first exception that ended a thread.

  // Writes JSON to `path`, which appears whole. `could_wake` are the outsiders that were there at the end.
  void write(const std::string& path, const char* end, unsigned could_wake) const;
};

}  // namespace hangsafe::explore
