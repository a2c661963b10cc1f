// Prints how many nanoseconds it takes to record a wait's start and end, as the median of many batches.
#include <cstdio>

#include "journal/wait.h"

using namespace hangsafe::journal;

int main(int, char** arguments) {
  constexpr int kWaitsPerBatch = 10'000;
  Journal::open(arguments[1], false);
  const Kind kind = intern_kind("var");
  const Edge target{2};
  std::vector<double> batches(201);
  for (double& batch : batches) {
    const int64_t started = now_ns();
    for (int i = 0; i < kWaitsPerBatch; ++i) const Wait wait(Thread::current(), {kind, "batch", 1}, {&target, 1});
    batch = static_cast<double>(now_ns() - started) / kWaitsPerBatch;
  }
  std::ranges::sort(batches);
  std::printf("%.1f\n", batches[batches.size() / 2]);
}
