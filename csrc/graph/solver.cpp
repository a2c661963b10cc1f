#include "graph/solver.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <numeric>

namespace hangsafe::graph {

namespace {

// Positions by id, in one flat table: with a node for each entry, cache misses were most of the solver's time.
class Positions {
 public:
  explicit Positions(size_t count) : bits_(std::bit_width(count) + 1), slots_(size_t{1} << bits_) {}

  // Negative until it is set.
  int& operator[](Id id) {
    const uint64_t mixed = (id ^ seed_) * 0x9e3779b97f4a7c15;
    size_t slot = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15 >> (64 - bits_);
    while (slots_[slot].position >= 0 && slots_[slot].id != id) slot = (slot + 1) & (slots_.size() - 1);
    slots_[slot].id = id;
    return slots_[slot].position;
  }

 private:
  struct Slot {
    Id id = 0;
    int position = -1;
  };

  // So that a hostile journal cannot choose ids that collide.
  uint64_t seed_ = std::chrono::steady_clock::now().time_since_epoch().count();
  int bits_;
  std::vector<Slot> slots_;
};

}  // namespace

Graph::Graph(std::span<const Node> nodes) {
  Positions positions(nodes.size());
  nodes_.reserve(nodes.size());
  first_edge_.reserve(nodes.size() + 1);
  for (const Node& node : nodes) {
    if (int& position = positions[node.id]; position < 0) {
      position = size();
      nodes_.push_back(&node);
    } else {
      nodes_[position] = &node;
    }
  }
  for (const Node* node : nodes_) {
    const size_t first = edges_.size();
    first_edge_.push_back(static_cast<int>(first));
    if (node->mode == Mode::gone) continue;
    for (Id target : node->targets) {
      if (const int position = positions[target]; position >= 0) {
        edges_.push_back(position);
      } else if (node->mode == Mode::any) {
        edges_.resize(first);
        break;
      }
    }
  }
  first_edge_.push_back(static_cast<int>(edges_.size()));
}

NodeSet find_stuck(const Graph& graph, const NodeSet& trusted) {
  const int count = graph.size();
  std::vector<int> first_waiter(count + 1);
  for (int node = 0; node < count; ++node) {
    for (int target : graph.targets(node)) ++first_waiter[target];
  }
  std::partial_sum(first_waiter.begin(), first_waiter.end(), first_waiter.begin());
  std::vector<int> waiters(first_waiter.back());
  for (int node = 0; node < count; ++node) {
    for (int target : graph.targets(node)) waiters[--first_waiter[target]] = node;
  }

  std::vector<int> needed(count);
  std::vector<int> finished;
  for (int node = 0; node < count; ++node) {
    const int targets = static_cast<int>(graph.targets(node).size());
    if (!trusted[node] || !graph[node].provable) {
      needed[node] = 0;
    } else if (graph[node].mode == Mode::gone) {
      needed[node] = 1;
    } else {
      needed[node] = graph[node].mode == Mode::any ? std::min(targets, 1) : targets;
    }
    if (needed[node] == 0) finished.push_back(node);
  }

  NodeSet stuck(count, true);
  while (!finished.empty()) {
    const int node = finished.back();
    finished.pop_back();
    stuck[node] = false;
    for (int i = first_waiter[node]; i < first_waiter[node + 1]; ++i) {
      if (--needed[waiters[i]] == 0) finished.push_back(waiters[i]);
    }
  }
  return stuck;
}

// Tarjan's algorithm, with the call stack made explicit because chains can be as long as the graph.
Components::Components(const Graph& graph, const NodeSet& within) : component_(graph.size(), -1) {
  struct Call {
    int node;
    size_t next_edge;
  };
  std::vector<int> order(graph.size()), low(graph.size()), stack;
  std::vector<Call> calls;
  int visited = 0;
  auto visit = [&](int node) {
    order[node] = low[node] = ++visited;
    stack.push_back(node);
    calls.push_back({node, 0});
  };

  for (int start = 0; start < graph.size(); ++start) {
    if (within[start] && !order[start]) visit(start);
    while (!calls.empty()) {
      const int node = calls.back().node;
      if (calls.back().next_edge < graph.targets(node).size()) {
        const int target = graph.targets(node)[calls.back().next_edge++];
        if (!within[target]) continue;
        if (!order[target]) {
          visit(target);
        } else if (component_[target] < 0) {
          low[node] = std::min(low[node], order[target]);
        }
        continue;
      }
      calls.pop_back();
      if (!calls.empty()) low[calls.back().node] = std::min(low[calls.back().node], low[node]);
      if (low[node] == order[node]) close_component(graph, stack, node);
    }
  }
}

void Components::close_component(const Graph& graph, std::vector<int>& stack, int last) {
  const int component = size();
  do {
    members_.push_back(stack.back());
    component_[stack.back()] = component;
    stack.pop_back();
  } while (members_.back() != last);
  first_.push_back(static_cast<int>(members_.size()));

  bool sink = true;
  for (int member : members(component)) {
    for (int target : graph.targets(member)) {
      if (component_[target] >= 0 && component_[target] != component) sink = false;
    }
  }
  sink_.push_back(sink);
}

namespace {

NodeSet reached_by_waiters(const Graph& graph) {
  NodeSet reached(graph.size());
  std::vector<int> frontier;
  for (int node = 0; node < graph.size(); ++node) {
    if (graph[node].wait && !graph[node].idle) frontier.push_back(node);
  }
  while (!frontier.empty()) {
    const int node = frontier.back();
    frontier.pop_back();
    if (reached[node]) continue;
    reached[node] = true;
    frontier.insert(frontier.end(), graph.targets(node).begin(), graph.targets(node).end());
  }
  return reached;
}

std::vector<std::vector<Id>> sinks(const Graph& graph, const NodeSet& within) {
  const Components components(graph, within);
  std::vector<std::vector<Id>> result;
  for (int component = 0; component < components.size(); ++component) {
    if (!components.is_sink(component)) continue;
    auto& ids = result.emplace_back();
    for (int member : components.members(component)) ids.push_back(graph[member].id);
  }
  return result;
}

}  // namespace

Solution solve(std::span<const Node> nodes) {
  const Graph graph(nodes);
  const NodeSet stuck = find_stuck(graph, NodeSet(graph.size(), true));
  Solution solution{.cores = sinks(graph, stuck), .roots = sinks(graph, reached_by_waiters(graph))};
  for (int node = 0; node < graph.size(); ++node) {
    if (stuck[node]) solution.deadlocked.push_back(graph[node].id);
  }
  return solution;
}

}  // namespace hangsafe::graph
