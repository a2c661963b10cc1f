// What a thread or an asyncio task is doing for a while: a piece of work, or waiting for some as a server does.
//
// Contract: everything needs the GIL. Beginning and ending take constant time. Only the first kMostShown that are open
// take a record, so that a crowd of requests cannot fill the journal. The header says when the oldest work began.
#pragma once

#include <list>

#include "bindings/recording.h"

namespace hangsafe::agent {

class Span {
 public:
  Span(std::string_view name, std::string_view detail, bool is_work);
  Span(const Span&) = delete;
  ~Span() { end(); }

  void end();

  // It stays in the journal, but its age and its end no longer count.
  void stop_counting();

  bindings::Node node;  // Its first holder is the thread.

 private:
  journal::Journal* journal_;  // Null once it has ended.
  std::optional<std::list<int64_t>::iterator> place_;
  bool is_shown_;
};

}  // namespace hangsafe::agent
