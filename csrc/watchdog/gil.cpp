#include "watchdog/gil.h"

#include <unistd.h>

#include <utility>

#include "watchdog/proc.h"

namespace hangsafe::watchdog {
namespace {

constexpr int64_t kShowGilAfterNs = 150'000'000;
constexpr int64_t kFindWaitersEveryNs = 500'000'000;
constexpr size_t kMostStandIns = 16;  // They must not fill the journal.

}  // namespace

GilWatch::GilWatch(journal::Journal& journal, const Interpreter* interpreter)
    : journal_(journal), interpreter_(interpreter) {
  node_.open(journal);
  node_.close();
  node_.body.kind = journal::intern_kind("gil");
  node_.body.flags = journal::kUnprovable;
  journal::set_text(node_.body.name, "GIL");
  journal::store(journal.header().gil.node, node_.id());
  journal::store(journal.header().gil.kind, node_.body.kind);
}

double GilWatch::look(int64_t now) {
  if (!interpreter_) return 0;
  const GilState state = interpreter_->gil();
  const GilState before = std::exchange(last_, state);
  // A thread that waits gets the GIL as soon as it is dropped, so with no switch it has been held all along.
  if (!state.locked || state.switches != before.switches) {
    hide();
    return 0;
  }
  if (!wanted_since_ns_ && state.knocks != before.knocks) wanted_since_ns_ = now;
  if (!wanted_since_ns_ || now - wanted_since_ns_ < kShowGilAfterNs) return 0;
  if (now - shown_ns_ >= kFindWaitersEveryNs) {
    shown_ns_ = now;
    show();
  }
  return waiters_.empty() ? 0 : (now - wanted_since_ns_) * 1e-9;
}

void GilWatch::show() {
  const Process process(::getpid());
  const int holder = interpreter_->gil_holder();
  const journal::Record* holding = holder ? record_of(holder) : nullptr;
  if (!holding) return;
  if (!node_.is_open_in(&journal_)) {
    const journal::Edge edge{journal::load(holding->body.id)};
    node_.open(journal_);
    node_.body.since_ns = wanted_since_ns_;
    node_.set_edges({&edge, 1});
    node_.publish();
    journal::store(journal_.header().gil.since_ns, wanted_since_ns_);
  }
  for (int task : process.threads()) {
    if (!interpreter_->is_in_gil(process.blocked(task).futex)) continue;
    const int tid = process.id_in_own_namespace(task);
    if (journal::Record* record = tid == holder ? nullptr : record_of(tid)) {
      waiters_[tid] = record;
      journal::store(record->wants_gil, tid);
    }
  }
}

void GilWatch::hide() {
  wanted_since_ns_ = shown_ns_ = 0;
  if (!node_.is_open_in(&journal_)) return;
  journal::store(journal_.header().gil.since_ns, 0);
  for (const auto& [_, record] : std::exchange(waiters_, {})) journal::store(record->wants_gil, 0);
  node_.close();
  stand_ins_.clear();
}

// Threads come and go only while they hold the GIL or are ending, so the table holds still enough for this.
journal::Record* GilWatch::record_of(int tid) {
  const journal::Header& header = journal_.header();
  const size_t count = journal::load(header.threads_used);
  for (size_t slot = 0; slot < count; ++slot) {
    journal::Body body;
    journal::load_words(&body, &journal_.record(slot).body, offsetof(journal::Body, edges));
    if (journal::is_thread(body.id) && !(body.flags & journal::kMoreEdges) && std::cmp_equal(body.index, tid)) {
      return &journal_.record(slot);
    }
  }
  if (stand_ins_.size() >= kMostStandIns) return nullptr;
  journal::Entry& entry = stand_ins_[tid];
  entry.open(journal_, true);
  entry.body.index = tid;
  entry.body.since_ns = wanted_since_ns_;
  journal::set_text(entry.body.name, tid == ::getpid() ? "MainThread" : "thread-" + std::to_string(tid));
  entry.publish();
  return &entry.record();
}

}  // namespace hangsafe::watchdog
