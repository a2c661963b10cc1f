// Shows the GIL in the journal while one thread keeps it from others. It is sampled, so it never proves a deadlock.
//
// Contract: for the watchdog thread alone. While the GIL changes hands or nobody wants it, a look reads a few words.
#pragma once

#include <map>

#include "journal/journal.h"
#include "watchdog/interpreter.h"

namespace hangsafe::watchdog {

class GilWatch {
 public:
  GilWatch(journal::Journal& journal, const Interpreter* interpreter);

  // Returns for how many seconds others have been kept waiting, or 0 while the node is not shown.
  double look(int64_t now);

 private:
  void show();
  void hide();
  journal::Record* record_of(int tid);

  journal::Journal& journal_;
  const Interpreter* interpreter_;
  GilState last_;
  int64_t wanted_since_ns_ = 0;
  int64_t shown_ns_ = 0;
  journal::Entry node_;
  std::map<int, journal::Entry> stand_ins_;  // For threads that have recorded nothing, by OS id.
  std::map<int, journal::Record*> waiters_;
};

}  // namespace hangsafe::watchdog
