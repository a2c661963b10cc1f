#include "engine/engine.h"

namespace hangsafe::engine {

// An earlier op that has started is no hazard. A later one is, since only luck gave it a worker.
std::optional<PoolHazard> Engine::find_hazard(Var& var, bool write) {
  constexpr size_t kMostSearched = 64;
  const Op* waiter = outermost_op();
  if (!waiter || !waiter->pool_) return std::nullopt;
  const Lock lock(mutex_);
  adopt(var);
  if (is_declared(var, write)) return std::nullopt;

  std::vector<const Op*> needed;
  if (var.last_writer_) needed.push_back(var.last_writer_);
  if (write) needed.insert(needed.end(), var.readers_.begin(), var.readers_.end());
  for (size_t i = 0; i < std::min(needed.size(), kMostSearched); ++i) {
    const Op& op = *needed[i];
    if (op.finished_) continue;
    const journal::Body &body = op.entry_.body, &own = waiter->entry_.body;
    const bool started = body.state == journal::State::running || body.state == journal::State::awaiting_done;
    if (op.pool_ == waiter->pool_ && (!started || op.number_ > waiter->number_)) {
      return PoolHazard{std::string(journal::get_text(own.name)),
                        own.site,
                        std::string(journal::get_text(body.name)),
                        body.site,
                        op.pool_->name_,
                        op.pool_->size_};
    }
    for (const OpPtr& earlier : op.before_) needed.push_back(earlier.get());
  }
  return std::nullopt;
}

}  // namespace hangsafe::engine
