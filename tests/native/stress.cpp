// Drives the engine, the journal, a reader and the watchdog from many threads at once, for ThreadSanitizer. The vars'
// values are plain memory, so an op that the engine fails to order is a data race too.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "engine/engine.h"
#include "watchdog/watchdog.h"

using namespace hangsafe;

namespace {

constexpr int kVars = 8;
constexpr int kPushers = 4;
constexpr int kWorkers = 6;
constexpr int kOpsEach = 1500;
constexpr uint64_t kStop = UINT64_MAX;
constexpr uint64_t kWaitForAll = kStop - 1;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

struct Stress {
  explicit Stress(journal::Journal& journal)
      : engine(journal, [](journal::Thread& thread, uint32_t bell, journal::Wait* wait, int64_t duration_ns) {
          thread.sleep(bell, wait ? std::optional(duration_ns) : std::nullopt);
        }) {
    for (auto& var : vars) var = std::make_shared<engine::Var>("var");
  }

  // A task's key holds the var that it reads and the one that it writes.
  void run(uint64_t task) {
    require(values[task / kVars] >= 0, "a value is never negative");
    ++values[task % kVars];
  }

  void work() {
    for (bool more = true; more;) {
      const engine::OpPtr op = engine.take(pool);
      more = op->task() != kStop;
      if (op->task() == kWaitForAll) {
        try {
          engine.wait_all(std::nullopt, false, 0);
        } catch (const journal::WaitFailed&) {
          ++deadlocks;
        }
      } else if (more) {
        run(op->task());
      }
      engine.leave(*op);
      engine.finish(*op);
    }
  }

  void push_many(int seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < kOpsEach; ++i) {
      const uint64_t task = random() % (kVars * kVars);
      const bool here = random() % 400 == 0;
      const engine::OpPtr op = engine.push({task,
                                            "op",
                                            {vars[task / kVars]},
                                            {vars[task % kVars]},
                                            here ? nullptr : &pool,
                                            static_cast<int>(random() % 3),
                                            random() % 4 == 0});
      if (here) {
        engine.claim(op);
        run(task);
        engine.leave(*op);
        std::thread([&] { engine.finish(*op); }).join();
      }
      if (random() % 300 == 0) engine.wait(*vars[random() % kVars], random() % 2, std::nullopt, 0);
      if (random() % 100 == 0) engine.wait_all(1e-4, false, 0);
    }
  }

  engine::Engine engine;
  engine::Pool pool{"cpu", kWorkers};
  engine::VarPtr vars[kVars];
  long values[kVars]{};
  std::atomic<int> deadlocks = 0;
};

void record_and_read(journal::Journal& journal) {
  journal.add_site(journal.add_string("text") + 1, {});
  journal.note("event", "text");
  const std::vector<journal::Edge> edges(12, {2});
  journal::Wait wait(journal::Thread::current(), {.kind = journal::intern_kind("other")}, edges);
  std::thread([&] { wait.wake(); }).join();
  const journal::Image image = journal::Reader(journal).read(journal::Depth::everything);
  require(!journal::Snapshot(image).nodes.empty(), "a snapshot shows this thread");
}

}  // namespace

int main(int, char** arguments) {
  journal::Journal& journal = journal::Journal::open(arguments[1], true);  // Small, so that backpressure comes soon.
  watchdog::Watchdog watchdog(journal, {});
  watchdog.start();
  Stress stress(journal);
  std::atomic<bool> pushing = true;
  std::vector<std::thread> workers, pushers, readers;
  for (int i = 0; i < kWorkers; ++i) workers.emplace_back([&] { stress.work(); });
  for (int i = 0; i < kPushers; ++i) pushers.emplace_back([&, i] { stress.push_many(i); });
  for (int i = 0; i < 2; ++i) {
    readers.emplace_back([&] {
      for (; pushing; ::usleep(2000)) std::thread(record_and_read, std::ref(journal)).join();
    });
  }
  for (auto& thread : pushers) thread.join();
  pushing = false;
  for (auto& thread : readers) thread.join();
  stress.engine.wait_all(std::nullopt, false, 0);

  long total = 0;
  for (long value : stress.values) total += value;
  require(total == kPushers * kOpsEach, "every op ran once");
  require(journal::load(journal.header().incidents) == 0, "no false deadlock");

  stress.engine.push({.task = kWaitForAll, .pool = &stress.pool});
  stress.engine.wait_all(std::nullopt, false, 0);
  require(stress.deadlocks == 1, "a real deadlock has one victim");

  for (int i = 0; i < kWorkers; ++i) stress.engine.push({.task = kStop, .pool = &stress.pool});
  for (auto& thread : workers) thread.join();
  std::printf("%ld ops\n", total);
}
