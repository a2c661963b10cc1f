#include "agent/holders.h"

#include <unordered_map>
#include <unordered_set>

#include "agent/blocking.h"

namespace hangsafe::agent {
namespace {

using journal::Id;
using journal::Thread;

struct LockState {
  Id holder = 0;
  unsigned long depth = 0;
  Position taken_at;
  Grip grip = Grip::plain;
  const bindings::Frame* generator = nullptr;  // Only compared.
  bool is_signal = false;
  bool shared = false;
  std::array<Id, 4> users{};  // Latest first.
  py::object node;
  const journal::Journal* pinned_in = nullptr;
};

auto& lock_states = *new std::unordered_map<PyObject*, LockState>;
auto& held_by_generators = *new std::unordered_multimap<const bindings::Frame*, PyObject*>;
auto& awaited_locks = *new std::unordered_set<PyObject*>;
PyObject* latest_lock = nullptr;
LockState* latest_state = nullptr;
PyObject* make_site = nullptr;

LockState* find_state(PyObject* lock, bool add = false) {
  if (lock == latest_lock) return latest_state;
  const auto found = add ? lock_states.try_emplace(lock).first : lock_states.find(lock);
  if (found == lock_states.end()) return nullptr;
  latest_lock = lock;
  return latest_state = &found->second;
}

// Just after a fork there is no journal. The id from before it serves, since `id_after_fork` translates that.
Id own_id() {
  static thread_local Id id = 0;
  if (const Thread* known = Thread::current_if_known()) return id = known->id();
  return journal::Journal::current() ? id = bindings::this_thread().id() : id;
}

bool holds(const LockState& state, Id thread) {
  return state.holder == thread || Thread::id_after_fork(state.holder) == thread;
}

journal::Site site_of(const Position& position) {
  if (!position.code) return 0;
  const py::handle file = position.code->co_filename, function = position.code->co_name;
  return py::handle(make_site)(file, std::max(position.line(), 0), function).cast<journal::Site>();
}

void show_holder(LockState& state) {
  if (!state.node || !journal::Journal::current()) return;
  try {
    auto& node = state.node.cast<bindings::Node&>();
    const bool provable =
        state.holder && (state.grip == Grip::with_block || state.grip == Grip::reentrant) && !state.is_signal;
    node.clear();
    node.body().flags = provable ? 0 : journal::kUnprovable;
    node.count_progress();
    if (state.pinned_in) node.unpin(std::exchange(state.pinned_in, nullptr));
    if (!state.holder) return node.update();
    node.hold({Thread::id_after_fork(state.holder), site_of(state.taken_at)});
    if (state.shared) {
      node.pin();
      state.pinned_in = journal::Journal::current();
    }
  } catch (const std::exception&) {  // The lock's caller must not see the recorder fail.
    state.holder = 0;
  }
}

void leave_generator(LockState& state, PyObject* lock) {
  if (!state.generator) return;
  const auto [first, last] = held_by_generators.equal_range(std::exchange(state.generator, nullptr));
  held_by_generators.erase(std::find_if(first, last, [&](const auto& item) { return item.second == lock; }));
}

}  // namespace

RunningGenerators::RunningGenerators() {
  bindings::Frame* frame = held_by_generators.empty() ? nullptr : bindings::innermost(PyThreadState_Get());
  for (; frame; frame = bindings::caller(frame)) {
    const auto [first, last] = held_by_generators.equal_range(frame);
    for (auto item = first; item != last; ++item) locks_.push_back(item->second);
  }
  for (PyObject* lock : locks_) {
    LockState& state = *find_state(lock);
    state.holder = own_id();
    state.grip = Grip::with_block;
    show_holder(state);
  }
}

RunningGenerators::~RunningGenerators() {
  for (PyObject* lock : locks_) {
    if (LockState* state = find_state(lock); state && state->generator) {
      state->grip = Grip::in_generator;
      show_holder(*state);
    }
  }
}

bool holds_awaited_lock() {
  const Id thread = own_id();
  return std::ranges::any_of(awaited_locks, [&](PyObject* lock) { return holds(*find_state(lock), thread); });
}

void note_taken(PyThreadState* thread_state, PyObject* lock, Grip grip, unsigned long depth) {
  const Id thread = own_id();
  const Position position = user_position(thread_state);
  LockState& state = *find_state(lock, true);
  // A shared lock that its holder takes again is an RLock, or a signal that proves nothing anyway.
  if ((grip == Grip::reentrant || state.shared) && state.depth > 0 && holds(state, thread)) {
    ++state.depth;
    return;
  }
  leave_generator(state, lock);
  if (grip == Grip::with_block) {
    bindings::Frame* frame = entering_frame(thread_state);
    grip = !frame ? Grip::plain : is_generator(frame) ? Grip::in_generator : grip;
    if (grip == Grip::in_generator) held_by_generators.emplace(state.generator = frame, lock);
  }
  state.holder = thread;
  state.depth = depth;
  state.taken_at = position;
  state.grip = grip;
  if (state.users[0] != thread) {
    const auto place = std::find(state.users.begin(), state.users.end() - 1, thread);
    std::shift_right(state.users.begin(), place + 1, 1);
    state.users[0] = thread;
  }
  show_holder(state);
}

void note_wanted_bare(PyObject* lock) {
  if (LockState* state = find_state(lock); state && holds(*state, own_id())) {
    state->is_signal = true;
    show_holder(*state);
  }
}

void note_released(PyObject* lock, bool entirely) {
  const Id thread = own_id();
  LockState* state = find_state(lock);
  if (state && !entirely && state->depth > 1) {
    --state->depth;
    return;
  }
  // A waiter for the lock itself follows its node. One that uses it as a signal is about to run.
  if (!state || !state->node) wake_waiters_of(lock);
  if (!state) return;
  state->is_signal |= !entirely && state->holder && !state->generator && !holds(*state, thread);
  leave_generator(*state, lock);
  state->holder = state->depth = 0;
  show_holder(*state);
}

void forget_lock(PyObject* lock) {
  if (LockState* state = find_state(lock)) {
    leave_generator(*state, lock);
    if (state->node) awaited_locks.erase(lock);
  }
  latest_lock = nullptr;
  lock_states.extract(lock);  // Its node is freed only once the table is whole again.
}

bool is_shared(PyObject* lock) {
  const LockState* state = find_state(lock);
  return state && state->shared;
}

bool is_held_by_another(PyObject* lock) {
  const Id thread = own_id();
  const LockState* state = find_state(lock);
  return state && state->holder && !holds(*state, thread);
}

bool is_held_since_before_fork(py::handle lock) {
  const LockState* state = find_state(lock.ptr());
  return state && state->holder && Thread::id_after_fork(state->holder) != state->holder;
}

py::object node_of_lock(py::handle lock) {
  LockState& state = *find_state(lock.ptr(), true);
  if (!state.node) {
    state.node = py::cast(std::make_unique<bindings::Node>(journal::intern_kind("lock"), "", journal::kUnprovable, 0));
    awaited_locks.insert(lock.ptr());
    show_holder(state);
  }
  return state.node;
}

void share_lock(py::handle lock, py::object node) {
  LockState& state = *find_state(lock.ptr(), true);
  state.shared = true;
  state.node = std::move(node);
  state.holder = state.depth = 0;
  state.pinned_in = nullptr;
  show_holder(state);
}

py::tuple facts_of_lock(py::handle lock) {
  const LockState* found = find_state(lock.ptr());
  const LockState state = found ? *found : LockState{};
  std::vector<Id> users;
  for (Id user : state.users) {
    if (user) users.push_back(Thread::id_after_fork(user));
  }
  return py::make_tuple(Thread::id_after_fork(state.holder), users);
}

void start_tracking(py::object site) {
  make_site = site.release().ptr();
}

}  // namespace hangsafe::agent
