// Nodes and waits that Python code records. The GIL makes their writers take turns.
#pragma once

#include "bindings/python.h"

namespace hangsafe::bindings {

// Something that can be waited for. It lives in the process, and in the journal only while it is pinned.
class Node {
 public:
  Node(journal::Kind kind, std::string_view name, uint16_t flags, journal::Site site);

  // `pin` returns its id. After a fork the pins start again from none.
  journal::Id pin();
  void unpin(const journal::Journal* pinned_in);
  journal::Id pin_for_good();

  void hold(const journal::Edge& holder);
  bool release(journal::Id holder);
  void clear();
  void count_progress();

  // Change the body, then call `update`.
  journal::Body& body() { return entry_.body; }
  void update();

 private:
  bool is_shown() const { return entry_.is_open_in(journal::Journal::current()); }
  void follow_fork();

  journal::Entry entry_;
  std::vector<journal::Edge> holders_;
  const journal::Journal* journal_ = nullptr;
  uint64_t progress_ = 0;
  int pins_ = 0;
  bool pinned_for_good_ = false;
};

// The Python class Wait.
class RecordedWait {
 public:
  RecordedWait(const journal::WaitSpec& spec, std::vector<py::object> targets);
  ~RecordedWait();

  void enter();
  void exit();
  void wake();
  bool block();
  void expire();
  bool is_idle() const { return spec_.flags & journal::kIdle; }

 private:
  bool is_on_this_thread() const;

  journal::WaitSpec spec_;
  std::string name_;
  std::vector<py::object> targets_;
  std::vector<Node*> pinned_;
  std::unique_ptr<journal::Wait> wait_;
  const journal::Journal* journal_ = nullptr;
  journal::Id thread_ = 0;
  bool woken_ = false;
};

// The edge to a Node, a Stream or a thread's id. A Node stays in the journal from then on.
journal::Edge edge_to(py::handle target);

// The edge to all that a Stream has been given so far, if `target` is one.
std::optional<journal::Edge> edge_to_stream(py::handle target);

// The same for every stream that has not got that far. Valid until the next call.
std::span<const journal::Edge> edges_to_busy_streams();

// The number of a Stream's next op, which is then counted as submitted.
uint32_t next_in_stream(py::handle stream);

}  // namespace hangsafe::bindings
