// The native half of wait_stress.py. With no GIL, its threads really race with one another and with the readers.
#include <cstdio>
#include <random>
#include <thread>

#include "engine/engine.h"
#include "watchdog/watchdog.h"

using namespace hangsafe;

namespace {

constexpr int kThreads = 16;
constexpr int kWorkers = 4;
constexpr int kLocks = 6;
constexpr int kVars = 8;

// Follows the rules in docs/internals/journal.md: the holder is cleared before the release, and set after the wait.
class RecordedLock {
 public:
  RecordedLock() {
    node_.open(*journal::Journal::current());
    node_.body.kind = kind_;
    node_.publish();
  }

  void lock() {
    journal::Thread& thread = journal::Thread::current();
    if (!mutex_.try_lock()) {
      const journal::Edge target{node_.id()};
      const journal::Wait wait(thread, {.kind = kind_}, {&target, 1});
      mutex_.lock();
    }
    const journal::Edge holder{thread.id()};
    node_.set_edges({&holder, 1});
    node_.publish();
  }

  void unlock() {
    node_.set_edges({});
    node_.publish();
    mutex_.unlock();
  }

 private:
  const journal::Kind kind_ = journal::intern_kind("lock");
  std::mutex mutex_;
  journal::Entry node_;
};

struct Workload {
  explicit Workload(journal::Journal& journal)
      : engine(journal, [](journal::Thread& thread, uint32_t bell, journal::Wait* wait, int64_t duration_ns) {
          thread.sleep(bell, wait ? std::optional(duration_ns) : std::nullopt);
        }) {
    for (auto& var : vars) var = std::make_shared<engine::Var>("var");
  }

  // Ops take a lock of their own, which pushers also take, but never across a wait.
  void work() {
    while (true) {
      const engine::OpPtr op = engine.take(pool);
      {
        const std::lock_guard held(innermost);
        if (op->task() == 0) ::usleep(5000);  // The watchdog thread looks closely only at waits that have lasted.
      }
      engine.leave(*op);
      engine.finish(*op);
    }
  }

  void push_and_wait(int seed) {
    std::mt19937 random(seed);
    while (true) {
      const int outer = random() % (kLocks - 1), inner = outer + 1 + random() % (kLocks - 1 - outer);
      const engine::VarPtr &read = vars[random() % kVars], &written = vars[random() % kVars];
      std::unique_lock first(locks[outer]), second(locks[inner]);
      std::unique_lock third(innermost);
      engine.push({.task = random() % 10'000, .reads = {read}, .writes = {written}, .pool = &pool});
      third.unlock();
      if (random() % 2) second.unlock();
      if (random() % 4) first.unlock();
      if (random() % 50 == 0) engine.wait_all(std::nullopt, false, 0);
      engine.wait(*written, random() % 2, std::nullopt, 0);
    }
  }

  engine::Engine engine;
  engine::Pool pool{"cpu", kWorkers};
  engine::VarPtr vars[kVars];
  RecordedLock locks[kLocks], innermost;
};

uint64_t waits_in(const journal::Image& image) {
  uint64_t waits = 0;
  for (const journal::KindEntry& kind : image.header.kinds) {
    for (uint64_t count : kind.waits) waits += count;
  }
  return waits;
}

}  // namespace

int main(int, char** arguments) {
  journal::Journal& journal = journal::Journal::open(arguments[1], false);
  watchdog::Watchdog watchdog(journal, {.raise_deadlocks = false});
  watchdog.start();
  Workload workload(journal);
  for (int i = 0; i < kWorkers; ++i) std::thread([&] { workload.work(); }).detach();
  for (int i = 0; i < kThreads; ++i) std::thread([&, i] { workload.push_and_wait(i); }).detach();

  // Through the file, as a watcher reads it.
  const journal::Reader reader(journal.path());
  graph::Judge judge(3600);
  uint64_t waits = 0, looks = 0, suspicions = 0, found = 0, incidents = 0;
  auto look = [&] {
    if (!judge.suspicious()) ::usleep(500);
    const journal::Image image = reader.read(journal::Depth::graph);
    found += judge.observe(journal::Snapshot(image).nodes, image.now_ns * 1e-9).size();
    suspicions += judge.suspicious();
    incidents = image.header.incidents;
    waits = waits_in(image);
    ++looks;
  };
  const int64_t started = journal::now_ns();
  while (waits < std::stoull(arguments[2]) && found + incidents == 0) look();
  std::printf("%lu waits from %d threads and %d workers in %.0f s\n", waits, kThreads, kWorkers,
              (journal::now_ns() - started) * 1e-9);
  std::printf("%lu false deadlocks, with %lu looks from outside, of which %lu saw a cycle that the next did not\n",
              found + incidents, looks, suspicions);
  bool passed = found + incidents == 0;
  if (passed) {
    std::thread([&] {
      workload.innermost.lock();
      workload.locks[0].lock();
    }).detach();
    const int64_t give_up = journal::now_ns() + journal::to_ns(10);
    while (!(found && incidents) && journal::now_ns() < give_up) look();
    passed = found && incidents;
    std::printf("a real deadlock was %s\n", passed ? "found by both" : "MISSED");
  }
  std::fflush(stdout);
  std::_Exit(passed ? 0 : 1);
}
