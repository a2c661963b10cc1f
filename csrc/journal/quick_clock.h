// `now_ns()` for one thread that asks often. The system's clock is most of the cost of recording a wait, so for a
// millisecond or two after each reading of it, this counts the processor's ticks instead.
#pragma once

#include "journal/layout.h"

namespace hangsafe::journal {

class QuickClock {
 public:
  // Normally within a microsecond of `now_ns()`, and never less than its last answer.
  int64_t now() { return last_ns_ = std::max(last_ns_, read()); }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kWindow = 1 << 22;  // In ticks. It bounds the harm of a counter that drifts or jumps.
  static constexpr uint64_t kSlowestReading = 2000;

  int64_t read() {
    const uint64_t ticks = __builtin_ia32_rdtsc(), elapsed = ticks - anchor_ticks_;
    if (elapsed < kWindow && ns_per_tick_ > 0) return anchor_ns_ + static_cast<int64_t>(elapsed * ns_per_tick_);
    const int64_t ns = now_ns();
    const bool was_interrupted = __builtin_ia32_rdtsc() - ticks > kSlowestReading;
    if (elapsed >= kWindow && !was_interrupted) {
      const double rate = static_cast<double>(ns - anchor_ns_) / static_cast<double>(elapsed);
      ns_per_tick_ = anchor_ticks_ && rate > 0.1 && rate < 2 ? rate : 0;
      anchor_ticks_ = ticks;
      anchor_ns_ = ns;
    }
    return ns;
  }

  uint64_t anchor_ticks_ = 0;
  int64_t anchor_ns_ = 0;
  double ns_per_tick_ = 0;
#else
  int64_t read() { return now_ns(); }
#endif

  int64_t last_ns_ = 0;
};

}  // namespace hangsafe::journal
