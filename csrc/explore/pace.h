// How much of the program's time a step (a line, or a use of a lock) takes.
//
// A thread that works until another has slept would work far too long if its steps, which may be whole matrix products,
// counted as plain lines. So the first run measures them, and the later ones, which must repeat, keep to its figure.
#pragma once

#include <algorithm>
#include <ctime>

#include "explore/model.h"

namespace hangsafe::explore {

class Pace {
 public:
  explicit Pace(Nanos step = 1) : step_(step) {}

  Nanos step() const { return step_; }
  int steps_per_rotation() const { return std::clamp<Nanos>(50 * kMilli / step_, 20, 10'000); }

  // Only loops are measured, so this is for each new line.
  void restart() { steps_ = windows_ = 0; }

  // For each step. The cheapest of several windows counts, so that one long call does not.
  void measure() {
    if (steps_++ % kStepsPerLook) return;
    const Nanos cpu = std::clock() * (kSecond / CLOCKS_PER_SEC);
    if (steps_ == 1) window_began_ = cpu;
    if (cpu - window_began_ < kWindow) return;
    const Nanos each = (cpu - window_began_) / steps_;
    cheapest_ = windows_ ? std::min(cheapest_, each) : each;
    steps_ = 0;
    if (++windows_ < kWindows) return;
    while (4 * step_ <= cheapest_) step_ *= 4;  // Coarse, so that a seed names the same schedule next time.
    windows_ = 0;
  }

 private:
  static constexpr int kStepsPerLook = 20, kWindows = 4;
  static constexpr Nanos kWindow = 30 * kMilli;

  Nanos step_, window_began_ = 0, cheapest_ = 0;
  int64_t steps_ = 0;
  int windows_ = 0;
};

}  // namespace hangsafe::explore
