#include "agent/spans.h"

namespace hangsafe::agent {
namespace {

constexpr size_t kMostShown = 1024;

// A forked child starts with none, and leaves its parent's alone.
struct OpenSpans {
  const journal::Journal* journal;
  std::list<int64_t> began_ns;  // Of the work, oldest first.
  size_t shown = 0;
};

OpenSpans& spans_of(const journal::Journal& journal) {
  static OpenSpans* spans = nullptr;
  if (!spans || spans->journal != &journal) spans = new OpenSpans{&journal};
  return *spans;
}

journal::Kind span_kind() {
  static const journal::Kind kind = journal::intern_kind("span");
  return kind;
}

}  // namespace

Span::Span(std::string_view name, std::string_view detail, bool is_work)
    : node(span_kind(), name, journal::kUnprovable, 0), journal_(&bindings::the_journal()) {
  OpenSpans& spans = spans_of(*journal_);
  if (is_work) {
    place_ = spans.began_ns.insert(spans.began_ns.end(), journal::now_ns());
    journal::store(journal_->header().oldest_work_ns, spans.began_ns.front());
  }
  if ((is_shown_ = spans.shown < kMostShown)) {
    ++spans.shown;
    journal::set_text(node.body().detail, detail);
    node.hold({bindings::this_thread().id()});
    node.pin();
  }
}

void Span::stop_counting() {
  if (!place_ || !journal_ || journal_ != journal::Journal::current()) return;
  std::list<int64_t>& began_ns = spans_of(*journal_).began_ns;
  began_ns.erase(*std::exchange(place_, std::nullopt));
  journal::store(journal_->header().oldest_work_ns, began_ns.empty() ? 0 : began_ns.front());
  journal::add(journal_->header().finished_work, 1);
}

void Span::end() {
  stop_counting();
  if (is_shown_ && journal_ && journal_ == journal::Journal::current()) {
    --spans_of(*journal_).shown;
    node.unpin(journal_);
    node.clear();
  }
  journal_ = nullptr;
}

}  // namespace hangsafe::agent
