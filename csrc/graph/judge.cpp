#include "graph/judge.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <unordered_set>

#include "graph/thresholds.h"

namespace hangsafe::graph {
namespace {

using namespace thresholds;

void sort_by_age(const Graph& graph, std::vector<int>& waiters) {
  std::ranges::stable_sort(waiters, std::greater{}, [&](int node) { return graph[node].wait->seconds; });
}

std::vector<Id> ids_of(const Graph& graph, std::span<const int> nodes) {
  std::vector<Id> ids;
  for (int node : nodes) ids.push_back(graph[node].id);
  return ids;
}

// Failing a wait inside the cycle ends the deadlock. The user's own thread is the one most likely to handle the error.
uint64_t choose_victim(const Graph& graph, std::span<const int> waiters, const Components& components) {
  uint64_t victim = 0;
  std::tuple<bool, bool, int64_t> best;
  for (int node : waiters) {
    const Waiting& wait = *graph[node].wait;
    const std::tuple rank(components.is_sink(components.of(node)), !graph[node].worker, wait.since_ns);
    if (wait.raisable && (!victim || rank > best)) {
      victim = wait.serial;
      best = rank;
    }
  }
  return victim;
}

// What lies at and behind one component.
struct Outlook {
  double moved_at = -1;
  bool expected = false;
  bool excused = false;
  bool doomed = false;

  void add(const Outlook& other) {
    moved_at = std::max(moved_at, other.moved_at);
    expected |= other.expected;
    excused |= other.excused;
    doomed |= other.doomed;
  }
};

struct Group {
  std::vector<int> waiters;
  std::vector<int> roots;
};

// Waiters that lead to a common node belong to one incident.
std::vector<Group> group_waiters(const Graph& graph, const Components& components, std::span<const int> waiters) {
  std::vector<int> leader(waiters.size());
  std::iota(leader.begin(), leader.end(), 0);
  auto find = [&](int waiter) {
    while (leader[waiter] != waiter) waiter = leader[waiter] = leader[leader[waiter]];
    return waiter;
  };

  std::vector<int> reached_by(graph.size(), -1);
  for (int waiter = 0; waiter < std::ssize(waiters); ++waiter) {
    std::vector<int> frontier{waiters[waiter]};
    while (!frontier.empty()) {
      const int node = frontier.back();
      frontier.pop_back();
      if (reached_by[node] >= 0) {
        const int other = find(reached_by[node]);
        leader[find(waiter)] = other;
        continue;
      }
      reached_by[node] = waiter;
      frontier.insert(frontier.end(), graph.targets(node).begin(), graph.targets(node).end());
    }
  }

  std::map<int, Group> groups;
  for (int waiter = 0; waiter < std::ssize(waiters); ++waiter) groups[find(waiter)].waiters.push_back(waiters[waiter]);
  for (int node = 0; node < graph.size(); ++node) {
    if (reached_by[node] >= 0 && components.is_sink(components.of(node))) {
      groups[find(reached_by[node])].roots.push_back(node);
    }
  }
  std::vector<Group> result;
  for (auto& [_, group] : groups) result.push_back(std::move(group));
  return result;
}

bool overlap(const std::vector<Id>& some, const std::vector<Id>& others) {
  const std::unordered_set<Id> set(some.begin(), some.end());
  return std::ranges::any_of(others, [&](Id id) { return set.contains(id); });
}

bool same_incident(const Finding& earlier, const Finding& later) {
  if (earlier.verdict != later.verdict) return false;
  if (later.verdict == Verdict::deadlock) return earlier.key == later.key;
  // A slow wait's root blockers keep changing.
  return later.verdict == Verdict::slow ? overlap(earlier.waiters, later.waiters) : overlap(earlier.roots, later.roots);
}

}  // namespace

std::vector<Finding> Judge::observe(std::span<const Node> nodes, double now) {
  if (observations_++ > 0) clock_ += std::clamp(now - last_now_, 0.0, longest_gap_);
  last_now_ = now;

  const Graph graph(nodes);
  const NodeSet unchanged = remember(graph);
  const NodeSet suspect = find_stuck(graph, NodeSet(graph.size(), true));
  const NodeSet stuck = find_stuck(graph, unchanged);

  NodeSet doomed(graph.size());
  suspicious_ = false;
  for (int node = 0; node < graph.size(); ++node) {
    doomed[node] = suspect[node] && graph[node].wait;
    suspicious_ |= doomed[node] && !stuck[node];
  }

  std::vector<Finding> findings;
  find_deadlocks(graph, stuck, findings);
  if (suspicious_) keep_proven(graph, suspect, findings);
  find_stalls(graph, doomed, findings);
  track(graph, findings);
  return findings;
}

double Judge::quiet_for(Id thread) const {
  const auto found = memory_.find(thread);
  return found == memory_.end() ? 0 : clock_ - found->second.quiet_from;
}

// Notes what has moved, and returns the nodes that are just as they were in the previous observation.
NodeSet Judge::remember(const Graph& graph) {
  NodeSet unchanged(graph.size());
  for (int index = 0; index < graph.size(); ++index) {
    const Node& node = graph[index];
    uint64_t state = mix(mix(node.version, static_cast<uint64_t>(node.mode)), node.provable);
    state = mix(state, node.wait ? node.wait->serial : 0);
    for (Id target : node.targets) state = mix(state, target);
    uint64_t targets = 0;
    for (int target : graph.targets(index)) targets = mix(targets, graph[target].id);
    const uint64_t counters = mix(mix(0, node.progress), node.activity);

    auto [found, added] = memory_.try_emplace(node.id);
    Memory& memory = found->second;
    if (added) {
      memory.first_seen = clock_;
      memory.moved_at = clock_ - node.moved_ago;
    } else {
      unchanged[index] = memory.state == state && memory.observation + 1 == observations_;
      if (memory.counters != counters || (!node.thread && !node.guessed && memory.targets != targets))
        memory.moved_at = clock_;
    }
    memory.state = state;
    memory.targets = targets;
    memory.counters = counters;
    memory.observation = observations_;
    memory.last_seen = clock_;
  }
  std::erase_if(memory_, [&](const auto& item) { return clock_ - item.second.last_seen > FORGET_AFTER_S; });
  return unchanged;
}

void Judge::find_deadlocks(const Graph& graph, const NodeSet& stuck, std::vector<Finding>& findings) const {
  const Components components(graph, stuck);
  std::vector<int> core_of(components.size());
  std::map<int, std::vector<int>> waiters_of;
  for (int component = 0; component < components.size(); ++component) {
    core_of[component] = component;
    for (int member : components.members(component)) {
      for (int target : graph.targets(member)) {
        if (stuck[target]) core_of[component] = std::min(core_of[component], core_of[components.of(target)]);
      }
    }
    for (int member : components.members(component)) {
      if (graph[member].wait) waiters_of[core_of[component]].push_back(member);
    }
  }

  for (auto& [core, waiters] : waiters_of) {
    sort_by_age(graph, waiters);
    Finding finding{.waiters = ids_of(graph, waiters), .roots = ids_of(graph, components.members(core))};
    for (int member : components.members(core)) {
      finding.key += mix(graph[member].id, graph[member].wait ? graph[member].wait->serial : 0);
    }
    finding.quiet_for = graph[waiters.back()].wait->seconds;
    finding.victim = choose_victim(graph, waiters, components);
    findings.push_back(std::move(finding));
  }
}

// A proof stands for as long as the same waits do, even if their records are written again.
void Judge::keep_proven(const Graph& graph, const NodeSet& suspect, std::vector<Finding>& findings) const {
  std::vector<Finding> suspects;
  find_deadlocks(graph, suspect, suspects);
  for (Finding& each : suspects) {
    const bool was_proven = std::ranges::any_of(open_, [&](auto& old) { return same_incident(old.finding, each); });
    if (was_proven && !std::ranges::count(findings, each.key, &Finding::key)) findings.push_back(std::move(each));
  }
}

void Judge::follow_wait(Memory& memory, const Node& node, double moved_at) const {
  if (memory.since_ns != node.wait->since_ns) {
    memory.since_ns = node.wait->since_ns;
    memory.watched_from = clock_;
    memory.waiting_from = clock_ - std::min(node.wait->seconds, stall_after_ * VOUCHED_STALLS);
    memory.quiet_from = clock_ - std::min(node.wait->quiet_for, stall_after_ * VOUCHED_STALLS);
    memory.slow = false;
  }
  if (moved_at > memory.watched_from) memory.quiet_from = moved_at;
  memory.progress = node.progress;
}

void Judge::find_stalls(const Graph& graph, const NodeSet& doomed, std::vector<Finding>& findings) {
  const Components components(graph, NodeSet(graph.size(), true));
  std::vector<Outlook> outlooks(components.size());
  for (int component = 0; component < components.size(); ++component) {
    const bool root = components.is_sink(component);
    for (int member : components.members(component)) {
      const Memory& memory = memory_.at(graph[member].id);
      // A thread that is caught between two tries of its wait has no edges, which must not take its excuse away.
      const bool is_between = !graph[member].wait && clock_ - memory.waited_at < RETRY_GRACE_S;
      outlooks[component].add({
          .moved_at = root && !graph[member].guessed ? std::max(memory.moved_at, memory.first_seen) : memory.moved_at,
          .expected = graph[member].expected_for > 0 || (is_between && memory.expected),
          .excused = graph[member].excuse != Excuse::none || (is_between && memory.excused),
          .doomed = doomed[member],
      });
      for (int target : graph.targets(member)) outlooks[component].add(outlooks[components.of(target)]);
    }
  }

  std::vector<int> stalled, slow, behind;
  for (int node = 0; node < graph.size(); ++node) {
    if (!graph[node].wait) continue;
    const Outlook& outlook = outlooks[components.of(node)];
    Memory& memory = memory_.at(graph[node].id);
    memory.waited_at = clock_;
    memory.expected = outlook.expected;
    memory.excused = outlook.excused;
    if (graph[node].idle) continue;
    follow_wait(memory, graph[node], outlook.moved_at);
    if (doomed[node] || outlook.expected) continue;

    const double quiet = clock_ - memory.quiet_from;
    const double exit_patience = outlook.excused ? std::max(EXIT_PATIENCE_S, stall_after_) : EXIT_PATIENCE_S;
    const bool exit_gives_up = graph[node].wait->exiting && quiet >= exit_patience;
    if (exit_gives_up || (quiet >= stall_after_ && !outlook.excused)) {
      memory.slow = false;
      (outlook.doomed ? behind : stalled).push_back(node);
    } else if (!outlook.doomed && clock_ - memory.waiting_from >= stall_after_) {
      // A wait that has been quiet for a while is about to be called stalled: do not call it slow first.
      const bool moving = memory.quiet_from > memory.watched_from && quiet < std::min(stall_after_ / 4, 1.0);
      memory.slow |= outlook.excused || moving;
      if (memory.slow) slow.push_back(node);
    }
  }

  for (const auto& [verdict, waiters] :
       {std::pair(Verdict::stalled, &stalled), std::pair(Verdict::slow, &slow), std::pair(Verdict::behind, &behind)}) {
    if (waiters->empty()) continue;
    for (Group& group : group_waiters(graph, components, *waiters)) {
      sort_by_age(graph, group.waiters);
      Finding finding{.verdict = verdict, .waiters = ids_of(graph, group.waiters), .roots = ids_of(graph, group.roots)};
      for (Id waiter : finding.waiters) finding.quiet_for = std::max(finding.quiet_for, quiet_for(waiter));
      findings.push_back(std::move(finding));
    }
  }
}

// Gives each finding the key of the incident that it continues, or a new one.
void Judge::track(const Graph& graph, std::vector<Finding>& findings) {
  std::vector<Incident> open;
  for (Finding& finding : findings) {
    auto earlier =
        std::ranges::find_if(open_, [&](const Incident& old) { return same_incident(old.finding, finding); });
    finding.is_new = earlier == open_.end();
    if (!finding.is_new) {
      finding.key = earlier->finding.key;
      open_.erase(earlier);
    } else if (finding.verdict != Verdict::deadlock) {
      finding.key = ++keys_;
    }
    open.push_back({finding, clock_});
  }

  // A wait that ends well counts as progress for its thread. These have only timed out, and may try again.
  std::vector<Id> between_tries;
  for (int node = 0; node < graph.size() && !open_.empty(); ++node) {
    if (graph[node].mode == Mode::gone) continue;
    const Memory& memory = memory_.at(graph[node].id);
    if (memory.since_ns >= 0 && !graph[node].wait && memory.progress == graph[node].progress) {
      between_tries.push_back(graph[node].id);
    }
  }
  for (Incident& old : open_) {
    const bool recent = old.finding.verdict != Verdict::deadlock && clock_ - old.last_seen < RETRY_GRACE_S;
    if (recent && overlap(old.finding.waiters, between_tries)) {
      old.finding.is_new = false;
      findings.push_back(old.finding);
      open.push_back(std::move(old));
    }
  }
  open_ = std::move(open);
}

}  // namespace hangsafe::graph
