// A mutex that is only ever held briefly. Every launch takes three, and std::mutex's calls and second atomic
// instruction are a third of what recording it costs.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>

namespace hangsafe::recorder {

class BriefMutex {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // It sleeps in the end, since the holder may have a lower priority.
  [[gnu::cold, gnu::noinline]] void wait() {
    for (unsigned tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries) {
      tries < 64 ? ::sched_yield() : ::usleep(50);
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace hangsafe::recorder
