#include "engine/engine.h"

#include <ranges>
#include <stdexcept>
#include <utility>

namespace hangsafe::engine {
namespace {

constexpr size_t kMostPending = 1024;  // Bounds the memory that a fast producer's ops hold.

using journal::Edge;
using journal::State;
using journal::Thread;

// A wait on more ops than this shows the oldest, and moves on as they finish. Fewer edges never prove too much.
constexpr size_t kEdgesPerWait = 80;

// The ops that this thread is inside: more than one only when it claims an op from within another.
thread_local std::vector<OpPtr> ops_entered;

void drop_repeats(std::vector<VarPtr>& vars, const std::vector<VarPtr>& covered) {
  std::unordered_set<const Var*> seen;
  if (vars.size() + covered.size() < 2) return;
  for (const VarPtr& var : covered) seen.insert(var.get());
  std::erase_if(vars, [&](const VarPtr& var) { return !seen.insert(var.get()).second; });
}

void list_vars(std::string& text, const char* verb, const std::vector<VarPtr>& vars) {
  for (size_t i = 0; i < vars.size() && text.size() < sizeof journal::Body::detail; ++i) {
    text += i > 0 ? ", " : text.empty() ? "" : "; ";
    text += i == 0 ? verb : "";
    text += vars[i]->name();
  }
}

void ring_all(std::vector<journal::Record*>& sleepers) {
  for (journal::Record* sleeper : sleepers) journal::ring(*sleeper);
  sleepers.clear();
}

}  // namespace

Engine::Engine(journal::Journal& journal, Sleep sleep) : journal_(journal), sleep_(std::move(sleep)) {}

void Engine::adopt(Var& var) {
  if (var.engine_ == this) return;
  if (!var.is_ready(false)) {
    throw std::runtime_error("var \"" + var.name() + "\" was still to be written when this process was forked, and " +
                             "its op runs only in the parent; wait for it before forking");
  }
  var.engine_ = this;
  var.readers_.clear();
  var.users_ = 0;
}

OpPtr Engine::push(OpSpec spec) {
  static const journal::Kind kind = journal::intern_kind("op");
  Thread& thread = Thread::current();
  drop_repeats(spec.writes, {});
  drop_repeats(spec.reads, spec.writes);
  std::string vars;
  list_vars(vars, "writes ", spec.writes);
  list_vars(vars, "reads ", spec.reads);

  auto op = std::make_shared<Op>();
  op->task_ = spec.task;
  op->priority_ = spec.priority;
  op->is_async_ = spec.is_async;
  op->engine_ = this;
  op->pool_ = spec.pool;
  op->thread_ = thread.id();
  op->reads_ = std::move(spec.reads);
  op->writes_ = std::move(spec.writes);
  journal::Body& body = op->entry_.body;
  body.kind = kind;
  body.site = spec.site;
  journal::set_text(body.name, spec.name);
  journal::set_text(body.detail, vars);

  Lock lock(mutex_);
  for (const VarPtr& var : op->reads_) adopt(*var);
  for (const VarPtr& var : op->writes_) adopt(*var);
  const bool inside = is_inside_op();
  // Holding up an op could stop the very work that makes room.
  if (!inside && pending_.size() >= kMostPending) wait_for_room(lock, thread, spec.site);

  op->number_ = ++pushed_;
  op->family_ = inside ? ops_entered.back()->family_ : op->number_;
  op->entry_.open(journal_);
  pending_.emplace_hint(pending_.end(), op->number_, op);
  journal::store(journal_.header().pending_ops, pending_.size());
  link(op);
  if (op->unfinished_before_ > 0) {
    show_blocked(*op);
  } else {
    make_ready(*op);
  }
  return op;
}

void Engine::link(const OpPtr& op) {
  auto follow = [&](Op* earlier) {
    if (!earlier || (!earlier->after_.empty() && earlier->after_.back() == op.get())) return;
    earlier->after_.push_back(op.get());
    op->before_.push_back(earlier->shared_from_this());
  };
  for (const VarPtr& var : op->reads_) {
    follow(var->last_writer_);
    var->readers_.push_back(op.get());
    ++var->users_;
  }
  for (const VarPtr& var : op->writes_) {
    // Readers follow the last writer themselves.
    if (var->readers_.empty()) follow(var->last_writer_);
    for (Op* reader : var->readers_) follow(reader);
    var->readers_.clear();
    var->last_writer_ = op.get();
    ++var->users_;
    ++var->writers_;
  }
  std::ranges::sort(op->before_, std::greater{}, [](const OpPtr& earlier) { return earlier->number_; });
  op->unfinished_before_ = op->before_.size();
}

void Engine::show(Op& op, State state, std::span<const Edge> edges) {
  journal::Body& body = op.entry_.body;
  if (!op.entry_.set_edges(edges) && body.state == state) return;
  if (body.state != state) body.since_ns = journal::now_ns();
  body.state = state;
  // From its start, an async op may be completed by any thread.
  const bool started = state == State::running || state == State::awaiting_done;
  body.flags = op.is_async_ && started ? journal::kUnprovable : 0;
  op.entry_.publish();
}

// An op has one record, so it shows only the oldest few of the ops that it follows.
void Engine::show_blocked(Op& op) {
  Edge edges[journal::kInlineEdges];
  size_t count = 0;
  for (size_t i = op.before_.size(); i-- > 0 && count < std::size(edges);) {
    if (op.before_[i]->finished_) {
      op.before_.erase(op.before_.begin() + i);
    } else {
      edges[count++] = {op.before_[i]->entry_.id()};
    }
  }
  show(op, State::blocked, std::span(edges, count));
}

void Engine::make_ready(Op& op) {
  op.before_.clear();
  Pool* pool = op.pool_;
  if (!pool) {
    const Edge pusher{op.thread_};
    show(op, State::queued, {&pusher, 1});
    return;
  }
  if (!pool->entry_.is_open_in(&journal_)) pool->entry_.open(journal_);  // Its first worker will publish it.
  const Edge workers{pool->entry_.id()};
  show(op, State::queued, {&workers, 1});
  pool->queue_.emplace(std::pair(-int64_t{op.priority_}, op.number_), &op);
  if (!pool->sleeping_.empty()) {
    journal::ring(*pool->sleeping_.back());
    pool->sleeping_.pop_back();
  }
}

void Engine::start(Op& op, Thread& thread) {
  op.thread_ = thread.id();
  const Edge runner{op.thread_};
  show(op, State::running, {&runner, 1});
  thread.count_progress();
  ops_entered.push_back(op.shared_from_this());
}

OpPtr Engine::take(Pool& pool) {
  static const journal::Kind kind = journal::intern_kind("pool");
  Thread& thread = Thread::current();
  Lock lock(mutex_);
  if (!thread.is_worker()) {
    thread.become_worker();
    if (!pool.entry_.is_open_in(&journal_)) pool.entry_.open(journal_);
    pool.workers_.push_back({thread.id()});
    pool.entry_.body.kind = kind;
    pool.entry_.body.flags = journal::kAnyOf | (pool.workers_.size() < pool.size_ ? journal::kUnprovable : 0);
    journal::set_text(pool.entry_.body.name, pool.name_);
    pool.entry_.set_edges(pool.workers_);
    pool.entry_.publish();
  }
  while (pool.queue_.empty()) {
    const uint32_t bell = thread.bell();
    pool.sleeping_.push_back(&thread.record());
    lock.unlock();
    sleep_(thread, bell, nullptr, 0);
    lock.lock();
    std::erase(pool.sleeping_, &thread.record());
  }
  Op& op = *pool.queue_.extract(pool.queue_.begin()).mapped();
  start(op, thread);
  return op.shared_from_this();
}

void Engine::claim(const OpPtr& op) {
  static const journal::Kind kind = journal::intern_kind("var");
  Thread& thread = Thread::current();
  Lock lock(mutex_);
  if (op->unfinished_before_ > 0) {
    const std::vector<OpPtr> before(op->before_.rbegin(), op->before_.rend());
    journal::Wait wait(thread, {.kind = kind, .site = op->entry_.body.site, .flags = journal::kRaisable}, {});
    await(lock, wait, before, nullptr);
  }
  if (op->finished_) throw std::runtime_error("the op was abandoned, because the interpreter is exiting");
  start(*op, thread);
}

void Engine::hand_to(Op& op, Pool& pool) {
  const Lock lock(mutex_);
  if (op.finished_) return;
  op.pool_ = &pool;
  if (op.unfinished_before_ == 0) make_ready(op);
}

bool Engine::is_ready(const Op& op) {
  const Lock lock(mutex_);
  return op.unfinished_before_ == 0;
}

bool Engine::has_started(const Op& op) {
  const Lock lock(mutex_);
  return op.finished_ || op.entry_.body.state == State::running || op.entry_.body.state == State::awaiting_done;
}

bool Engine::is_inside_op() const {
  return !ops_entered.empty() && ops_entered.back()->engine_ == this;
}

const Op* Engine::outermost_op() const {
  return is_inside_op() && ops_entered.front()->engine_ == this ? ops_entered.front().get() : nullptr;
}

void Engine::leave(Op& op) {
  const Lock lock(mutex_);
  if (op.engine_ == this && op.is_async_ && !op.finished_) show(op, State::awaiting_done, {});
  std::erase_if(ops_entered, [&](const OpPtr& entered) { return entered.get() == &op; });
}

void Engine::finish(Op& op) {
  const Lock lock(mutex_);
  if (op.engine_ == this && !op.finished_) finish_locked(op);
}

void Engine::finish_locked(Op& op) {
  const OpPtr alive = std::move(pending_.extract(op.number_).mapped());
  // Its record goes before anyone is woken, so no woken thread still looks blocked.
  op.finished_ = true;
  op.entry_.close();
  journal::store(journal_.header().pending_ops, pending_.size());
  journal::add(journal_.header().finished_ops, 1);
  for (const VarPtr& var : std::exchange(op.reads_, {})) {
    std::erase(var->readers_, &op);
    --var->users_;
  }
  for (const VarPtr& var : std::exchange(op.writes_, {})) {
    if (var->last_writer_ == &op) var->last_writer_ = nullptr;
    --var->writers_;
    --var->users_;
  }
  for (Op* later : std::exchange(op.after_, {})) {
    if (--later->unfinished_before_ > 0) {
      show_blocked(*later);
    } else {
      make_ready(*later);
    }
  }
  ring_all(op.sleepers_);
  // Waking a producer for each free place would cost a context switch for each op.
  if (pending_.size() <= kMostPending * 3 / 4) ring_all(waiting_for_room_);
}

void Engine::abandon() {
  const Lock lock(mutex_);
  while (!pending_.empty()) {
    Op& oldest = *pending_.begin()->second;
    if (oldest.pool_) oldest.pool_->queue_.erase({-int64_t{oldest.priority_}, oldest.number_});
    finish_locked(oldest);
  }
}

size_t Engine::awaiting_done() {
  const Lock lock(mutex_);
  return std::ranges::count(pending_ | std::views::values, State::awaiting_done,
                            [](const OpPtr& op) { return op->entry_.body.state; });
}

// One sleep, with the thread listed in `sleepers` meanwhile. Returns false once the wait has timed out.
bool Engine::sleep_once(Lock& lock, journal::Wait& wait, std::vector<journal::Record*>& sleepers) {
  Thread& thread = wait.thread();
  const uint32_t bell = thread.bell();
  const int64_t duration_ns = wait.next_sleep_ns();
  if (duration_ns == 0) return false;
  sleepers.push_back(&thread.record());
  lock.unlock();
  std::exception_ptr interruption;
  try {
    sleep_(thread, bell, &wait, duration_ns);
  } catch (const std::exception&) {
    interruption = std::current_exception();
  }
  lock.lock();
  if (auto listed = std::ranges::find(sleepers, &thread.record()); listed != sleepers.end()) sleepers.erase(listed);
  if (interruption) std::rethrow_exception(interruption);
  return true;
}

// Waits for all of `ops`, oldest first. The edges start at `via` if there is one, else at the thread.
bool Engine::await(Lock& lock, journal::Wait& wait, std::span<const OpPtr> ops, journal::Entry* via) {
  while (true) {
    std::vector<Edge> edges;
    Op* newest = nullptr;
    while (!ops.empty() && ops.front()->finished_) ops = ops.subspan(1);
    for (size_t i = 0; i < ops.size() && edges.size() < kEdgesPerWait; ++i) {
      if (ops[i]->finished_) continue;
      newest = ops[i].get();
      edges.push_back({newest->entry_.id()});
    }
    if (!newest) return true;
    if (!via) {
      wait.retarget(edges);
    } else if (via->set_edges(edges)) {
      via->publish();
    }
    if (!sleep_once(lock, wait, newest->sleepers_)) return false;
  }
}

void Engine::wait_for_room(Lock& lock, Thread& thread, journal::Site site) {
  static const journal::Kind kind = journal::intern_kind("backpressure");
  journal::Wait wait(thread, {.kind = kind, .site = site, .flags = journal::kAnyOf | journal::kRaisable}, {});
  while (pending_.size() >= kMostPending) {
    // Room needs some op to finish, and the first to do so is one that is not blocked. One op stands for its queue.
    std::vector<Edge> edges;
    std::unordered_set<const Pool*> queues;
    size_t awaiting = 0;
    for (const auto& [_, op] : pending_) {
      const State state = op->entry_.body.state;
      if (state == State::blocked) continue;
      if (state == State::queued && op->pool_ && !queues.insert(op->pool_).second) continue;
      // These can always finish, so leaving some out changes no proof.
      if (state == State::awaiting_done && ++awaiting > kEdgesPerWait) continue;
      edges.push_back({op->entry_.id()});
    }
    wait.retarget(edges);
    sleep_once(lock, wait, waiting_for_room_);
  }
}

bool Engine::is_declared(const Var& var, bool write) const {
  auto lists = [&](const std::vector<VarPtr>& vars) { return std::ranges::count(vars, &var, &VarPtr::get) > 0; };
  for (const OpPtr& op : ops_entered) {
    if (op->engine_ != this) continue;
    if (lists(op->writes_)) return true;
    if (!lists(op->reads_)) continue;
    if (!write) return true;
    throw std::runtime_error("op \"" + std::string(journal::get_text(op->entry_.body.name)) + "\" writes to \"" +
                             var.name() + "\", but lists it only in reads; add it to writes");
  }
  return false;
}

bool Engine::wait(Var& var, bool write, Timeout timeout, journal::Site site) {
  static const journal::Kind kind = journal::intern_kind("var");
  Thread& thread = Thread::current();
  Lock lock(mutex_);
  adopt(var);
  if (var.is_ready(write) || is_declared(var, write)) return true;

  std::vector<OpPtr> ops;
  if (var.last_writer_) ops.push_back(var.last_writer_->shared_from_this());
  if (write) {
    for (Op* reader : var.readers_) ops.push_back(reader->shared_from_this());
  }
  // Each wait has a node of its own for the var, because later pushes do not concern it.
  journal::Entry node;
  node.open(journal_);
  node.body.kind = kind;
  journal::set_text(node.body.name, var.name());
  journal::set_text(node.body.detail, write ? "to write" : "to read");
  const Edge edge{node.id()};
  const journal::WaitSpec spec{kind, var.name(), site, journal::kRaisable, timeout};
  journal::Wait wait(thread, spec, {&edge, 1});
  return await(lock, wait, ops, &node);
}

bool Engine::wait_all(Timeout timeout, bool exiting, journal::Site site) {
  static const journal::Kind kind = journal::intern_kind("wait_all");
  static const journal::Kind exit_kind = journal::intern_kind("exit");
  Thread& thread = Thread::current();
  Lock lock(mutex_);
  if (pending_.empty()) return true;

  const uint64_t last_family = pushed_;
  const uint16_t flags = journal::kRaisable | (exiting ? journal::kExiting : 0);
  journal::Wait wait(thread, {exiting ? exit_kind : kind, "", site, flags, timeout, exiting}, {});
  while (true) {
    std::vector<OpPtr> ops;
    for (const auto& [_, op] : pending_) {
      if (op->family_ <= last_family) ops.push_back(op);
    }
    if (ops.empty()) return true;
    if (!await(lock, wait, ops, nullptr)) return false;
  }
}

}  // namespace hangsafe::engine
