// What the kernel knows of the things that the scheduler does not control. None of it needs the GIL.
#pragma once

#include <vector>

#include "explore/model.h"

namespace hangsafe::explore {

// Whatever else could end a wait, as bits.
enum Outsider : unsigned {
  kChildren = 1,
  kPeers = 2,
  kNativeCalls = 4,
  kNativeThreads = 8,
  kAlarm = 16,
};
inline constexpr const char* kOutsiderNames[] = {"children", "peers", "native-calls", "native-threads", "alarm"};

Nanos real_now();
Nanos cpu_time_of(int tid);

// True as well for a thread that has gone.
bool is_asleep(int tid);

size_t count_threads();
std::vector<int> list_threads();
bool is_hangsafe_watchdog(int tid);

// Whether it is in a system call that only someone else can end.
bool is_dormant(int pid, int tid);
bool children_are_dormant();

bool has_children();
bool has_alarm();

// Whether a socket leads out of this process, or holds data that the kernel has yet to send.
bool has_peers();

}  // namespace hangsafe::explore
