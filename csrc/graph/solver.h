// The one solver. It knows nothing of kinds: a new kind of wait is a new source of nodes.
//
// Contract: a node is stuck if no order of events lets it finish. Everything here is a pure function of the nodes,
// takes time linear in nodes plus edges, and does not recurse.
#pragma once

#include <span>
#include <vector>

#include "graph/node.h"

namespace hangsafe::graph {

// Nodes by position, with their edges resolved. It refers to `nodes`, which must outlive it.
class Graph {
 public:
  // Of two nodes with one id, the later counts.
  explicit Graph(std::span<const Node> nodes);

  int size() const { return static_cast<int>(nodes_.size()); }
  const Node& operator[](int node) const { return *nodes_[node]; }

  // What the node still waits for: nothing, if it needed any one target and that has finished.
  std::span<const int> targets(int node) const {
    return std::span(edges_).subspan(first_edge_[node], first_edge_[node + 1] - first_edge_[node]);
  }

 private:
  std::vector<const Node*> nodes_;
  std::vector<int> first_edge_;
  std::vector<int> edges_;
};

using NodeSet = std::vector<bool>;

// Strikes out whatever can finish, and returns the rest. Nodes outside `trusted` are taken to be able to finish.
NodeSet find_stuck(const Graph& graph, const NodeSet& trusted);

// The strongly connected components of the nodes in a set. Each comes after all those that it waits for.
class Components {
 public:
  Components(const Graph& graph, const NodeSet& within);

  int size() const { return static_cast<int>(sink_.size()); }
  int of(int node) const { return component_[node]; }  // Negative outside the set.
  bool is_sink(int component) const { return sink_[component]; }
  std::span<const int> members(int component) const {
    return std::span(members_).subspan(first_[component], first_[component + 1] - first_[component]);
  }

 private:
  void close_component(const Graph& graph, std::vector<int>& stack, int last);

  std::vector<int> component_;
  std::vector<int> members_;
  std::vector<int> first_{0};
  std::vector<bool> sink_;
};

struct Solution {
  std::vector<Id> deadlocked;
  std::vector<std::vector<Id>> cores;  // The causes: each a cycle, or one node that is gone.
  std::vector<std::vector<Id>> roots;  // Where the edges from waiting threads end.
};

Solution solve(std::span<const Node> nodes);

}  // namespace hangsafe::graph
