#include "watchdog/sampler.h"

#include "graph/thresholds.h"

namespace hangsafe::watchdog {
namespace {

constexpr double kShortestInterval = 0.08;

constexpr double kTickSeconds = 0.01;

int thread_id_of(const journal::Snapshot::Source& source) {
  return static_cast<int>(source.record->body.index);
}

}  // namespace

void Sampler::sample(const journal::Snapshot& snapshot) {
  const int64_t now = journal::now_ns();
  const double seconds = journal::seconds_between(sampled_ns_, now);
  if (seconds < kShortestInterval) return;
  const bool first = std::exchange(sampled_ns_, now) == 0;

  std::unordered_map<int, const graph::Node*> recorded;
  for (size_t i = 0; i < snapshot.nodes.size(); ++i) {
    if (snapshot.nodes[i].thread && snapshot.sources[i].record) {
      recorded[thread_id_of(snapshot.sources[i])] = &snapshot.nodes[i];
    }
  }

  const bool children_work = sample_children(seconds) && !first;
  bool process_works = children_work;
  std::unordered_map<int, Task> tasks;
  std::vector<Task*> waiting_on_process;
  for (int tid : process_.threads()) {
    const auto known = tasks_.find(tid);
    Task& task = tasks[tid] = known == tasks_.end() ? Task{} : known->second;
    if (!task.own_id) task.own_id = process_.id_in_own_namespace(tid);
    const graph::Node* node = recorded[task.own_id];

    // A waiting thread is read too, or its spinning would count once the wait has ended.
    const Effort effort = sample_task(tid, task, seconds);
    if (node && node->wait) continue;
    const bool active = !first && (effort.own || children_work);
    task.activity += active;
    process_works |= !first && effort.notable && !process_.works_when_stuck(tid);
    const bool progressed = node && std::exchange(task.progress, node->progress) != node->progress;
    count_sleeps(task, active || progressed);
    if (task.blocked.in != Blocked::In::descriptor && task.blocked.in != Blocked::In::child) {
      waiting_on_process.push_back(&task);
    }
  }
  process_activity_ += process_works;
  for (Task* task : waiting_on_process) task->activity += process_works;
  tasks_ = std::move(tasks);
  tcp_bytes_.reset();
}

Sampler::Effort Sampler::sample_task(int tid, Task& task, double seconds) {
  const ThreadUsage before = std::exchange(task.usage, process_.usage(tid));
  if (task.usage.cpu_ns <= before.cpu_ns) {  // It has not run, but a socket may have taken more of what it sends.
    return {.own = socket_traffic(task) > 0};
  }
  const Blocked blocked = process_.blocked(tid);
  // After a stop, as by py-spy, a call that was interrupted no longer shows which it is.
  if (blocked.in != Blocked::In::restarted_call) task.blocked = blocked;

  const double cpu = (task.usage.cpu_ns - before.cpu_ns) * 1e-9;
  const double turn = cpu / std::max<uint64_t>(task.usage.turns - before.turns, 1);
  const double share = turn >= thresholds::REAL_TURN_S || cpu / seconds >= thresholds::BUSY_SHARE ? cpu / seconds : 0;
  const uint64_t bytes =
      task.usage.file_bytes - std::min(task.usage.file_bytes, before.file_bytes) + socket_traffic(task);
  return {
      .own = share >= thresholds::OWN_SHARE || bytes > 0,
      .notable = share >= thresholds::WORK_SHARE || bytes / seconds >= thresholds::WORK_BYTES_PER_S,
  };
}

// Bytes since the last sample, on the sockets that the thread is blocked on.
uint64_t Sampler::socket_traffic(Task& task) {
  if (task.blocked.in != Blocked::In::descriptor) return 0;
  uint64_t key = 0, bytes = 0;
  for (uint64_t inode : process_.sockets(task.blocked.fd)) {
    if (!tcp_bytes_) tcp_bytes_ = tcp_bytes();
    key += inode;
    bytes += (*tcp_bytes_)[inode];
  }
  const uint64_t before = std::exchange(task.socket_bytes, bytes);
  const bool same_sockets = std::exchange(task.socket_key, key) == key;
  return same_sockets ? bytes - std::min(bytes, before) : bytes;
}

void Sampler::count_sleeps(Task& task, bool did_something) {
  if (did_something) task.sleeps = task.sleep_id = 0;
  if (task.blocked.in != Blocked::In::sleep) return;
  const uint64_t id = task.blocked.deadline ? task.blocked.deadline : task.usage.turns + 1;
  task.sleeps += std::exchange(task.sleep_id, id) != id;
}

bool Sampler::is_descendant(int pid) const {
  for (int depth = 0; depth < 64 && pid != ignored_child_ && pid != ::getpid(); ++depth) {
    const auto found = processes_.find(pid);
    if (found == processes_.end()) return false;
    pid = found->second.parent;
    if (pid == pid_) return true;
  }
  return false;
}

// Not every kernel has /proc/PID/task/TID/children, so this keeps each process's parent, and reads only new ones.
bool Sampler::sample_children(double seconds) {
  auto stat_of = [](int pid) { return journal::read_small_file("/proc/" + std::to_string(pid) + "/stat"); };
  std::unordered_map<int, Child> processes;
  for (int pid : list_numbers("/proc")) {
    const auto known = processes_.find(pid);
    processes[pid] =
        known != processes_.end() ? known->second : Child{static_cast<int>(journal::stat_field(stat_of(pid), 4))};
  }
  processes_ = std::move(processes);

  uint64_t most = 0;
  for (auto& [pid, child] : processes_) {
    if (!is_descendant(pid)) continue;
    const std::string stat = stat_of(pid);
    uint64_t ticks = 0;
    for (int field : {14, 15, 16, 17}) ticks += journal::stat_field(stat, field);  // Its own, and its dead children's.
    most = std::max(most, ticks - std::min(ticks, child.ticks));
    child.ticks = ticks;
  }
  // One tick can come from a single wake-up.
  return most > 1 && most * kTickSeconds / seconds >= thresholds::WORK_SHARE;
}

void Sampler::annotate(journal::Snapshot& snapshot) const {
  std::unordered_map<int, const Task*> tasks;
  for (const auto& [_, task] : tasks_) tasks[task.own_id] = &task;
  double expected_for = 0;
  bool working = false;
  for (const graph::Node& node : snapshot.nodes) {
    expected_for = std::max(expected_for, node.expected_for);
    working |= node.excuse == graph::Excuse::work;
  }

  for (size_t i = 0; i < snapshot.nodes.size(); ++i) {
    graph::Node& node = snapshot.nodes[i];
    const auto& source = snapshot.sources[i];
    if (!source.record || source.marker) continue;
    if (node.thread && !node.wait) {
      const Task* task = tasks[thread_id_of(source)];
      if (!task) continue;
      node.activity = task->activity;
      if (node.excuse != graph::Excuse::none) continue;
      // Without its deadline, one sleep that was interrupted by a stack dump looks like several.
      const int most_sleeps = task->blocked.deadline ? 1 : 3;
      if (task->blocked.in == Blocked::In::sleep && task->sleeps <= most_sleeps) node.excuse = graph::Excuse::sleep;
      if (task->blocked.in == Blocked::In::terminal) node.excuse = graph::Excuse::terminal;
    } else if (node.targets.empty()) {
      node.activity = process_activity_;
      node.expected_for = expected_for;
      if (working) node.excuse = graph::Excuse::work;
    }
  }
}

}  // namespace hangsafe::watchdog
