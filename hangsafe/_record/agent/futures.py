"""concurrent.futures: a future waits for the thread that runs it, or else for a worker of its executor."""

from __future__ import annotations

import sys
from _weakref import ref

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import MOST_EDGES, awaited
from hangsafe._record.agent.processes import workers_of
from hangsafe._record.agent.references import name_of
from hangsafe._record.agent.threads import STAND_INS, party_of
from hangsafe._record.agent.turns import POLLED
from hangsafe._record.agent.waits import DESCRIBERS, bare_future
from hangsafe._record.agent.wrapping import around, guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from hangsafe._record.agent.waits import Blocked, Plan

_MOST_FUTURES = 16  # A wait for more leads straight to their executors.
_STATE = "_hangsafe_state"


class _State:
    __slots__ = ("executor", "name", "node", "runner")

    def __init__(self) -> None:
        self.executor: Callable[[], Any] | None = None
        self.name = ""
        self.node: _native.Node | None = None
        self.runner: int | None = None  # A thread's id, and 0 once it has finished.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _State, ()


def _state_of(future: object) -> _State:
    return future.__dict__.get(_STATE) or future.__dict__.setdefault(_STATE, _State())


def install_threads(module: Any) -> None:
    around(module.ThreadPoolExecutor, "submit", _submit)
    around(module._WorkItem, "run", _run)


def install_processes(module: Any) -> None:
    around(module.ProcessPoolExecutor, "submit", _submit)
    STAND_INS["_ExecutorManagerThread"] = lambda manager: _workers_managed_by(manager, sys._getframe())


def _workers_managed_by(manager: Any, frame: FrameType | None) -> _native.Node:
    def name() -> str:
        executor = manager.executor_reference()
        return "" if executor is None else name_of(executor, frame)

    return workers_of(manager, name, manager.call_queue, [], [manager]).node


def _submit(real: Callable[..., Any], executor: object, /, *args: Any, **kwargs: Any) -> Any:
    future = real(executor, *args, **kwargs)
    state = _state_of(future)
    # A process executor may be shut down or dropped with tasks pending. Its manager thread keeps the workers.
    keeper = getattr(executor, "_executor_manager_thread", executor)
    state.executor = None if keeper is None else ref(keeper)
    if args and type(args[0]).__name__ in ("function", "method", "builtin_function_or_method"):
        state.name = getattr(args[0], "__name__", "")
    return future


def _run(real: Callable[..., None], item: Any, *args: object) -> None:
    if not _native.started():
        return real(item, *args)
    future = item.future
    state = _state_of(future)
    _hand_to(state, _native.thread_id())
    try:
        real(item, *args)
    finally:
        _hand_to(state, 0)
        native.count_progress()
        if future._exception is not None:
            guarded(_record_failure, state.name, future._exception)
        del item, future  # The exception's traceback leads back to this frame.
    return None


def _record_failure(name: str, error: BaseException) -> None:
    """Nobody may ever ask for the result, while someone waits for what the task should have done."""
    if parties.may_record_crash():
        parties.record_crash(f"the executor's task {name}".strip(), error)


def _hand_to(state: _State, runner: int) -> None:
    state.runner = runner
    if state.node:
        _hand_to_node(state.node, runner)


def _executor_node(executor: Any, frame: FrameType | None) -> _native.Node:
    if not hasattr(executor, "_threads"):
        return _workers_managed_by(executor, frame)
    known = awaited(executor, "executor", lambda: name_of(executor, frame))
    workers = [party_of(thread) for thread in executor._threads.copy()]
    ids = sorted(party.id for party in workers if party)
    known.point_to(ids)
    left = [parties.left_by_fork[each] for each in ids if each in parties.left_by_fork]
    known.node.detail = marks.mark(marks.FORKED, left[0]) if left else marks.mark(marks.WORKERS)
    known.node.provable = len(ids) == executor._max_workers <= MOST_EDGES
    return known.node


def future_node(future: Any, frame: FrameType | None) -> _native.Node | None:
    """None for a future that no executor made."""
    state = _state_of(future)
    executor = state.executor() if state.executor else None
    if state.runner is None and executor is None:
        return None
    workers = _executor_node(executor, frame) if state.runner is None else None
    if state.node is None:
        state.node = _native.Node("future", state.name)
        if workers:
            state.node.provable, state.node.detail = False, marks.mark(marks.QUEUED)
            state.node.hold(workers, 0)
        # Read after the node exists, since a worker may have taken the task in between.
        while (runner := state.runner) is not None:
            _hand_to_node(state.node, runner)
            if runner == state.runner:
                break
    return state.node


def _hand_to_node(node: _native.Node, runner: int) -> None:
    node.clear()
    node.provable, node.detail = True, ""
    if runner:
        node.hold(runner, 0)


def _result(blocked: Blocked, variables: dict[str, Any]) -> Plan:
    future = variables["self"]
    if node := future_node(future, blocked.frame):
        return blocked.wait("future", [node]), lambda: future_node(future, blocked.frame)
    return bare_future(blocked, variables)


def _several(blocked: Blocked, futures: list[Any], any_of: bool) -> Plan | None:
    unfinished = [future for future in futures if future._state in ("PENDING", "RUNNING")]

    def nodes() -> list[Any]:
        if len(unfinished) <= _MOST_FUTURES:
            return [future_node(future, blocked.frame) for future in unfinished]
        makers = {_state_of(future).executor for future in unfinished[:: len(unfinished) // _MOST_FUTURES]}
        return [_executor_node(executor, blocked.frame) for maker in makers if maker and (executor := maker())]

    targets = nodes()
    if not targets or None in targets:
        return blocked.for_anyone("future", unfinished[0], None) if unfinished else None
    return blocked.wait("future", targets, any_of=any_of, provable=len(unfinished) <= _MOST_FUTURES), nodes


def _wait(blocked: Blocked, variables: dict[str, Any]) -> Plan | None:
    return _several(blocked, list(variables["not_done"]), variables["return_when"] != "ALL_COMPLETED")


POLLED["concurrent.futures._base", "Future"] = lambda future: (
    future._state in ("PENDING", "RUNNING") and future_node(future, None)
)
DESCRIBERS.update(
    {
        ("concurrent.futures._base", "result"): _result,
        ("concurrent.futures._base", "exception"): _result,
        ("concurrent.futures._base", "wait"): _wait,
        ("concurrent.futures._base", "as_completed"): lambda blocked, each: _several(blocked, [*each["pending"]], True),
        ("concurrent.futures.thread", "_worker"): lambda blocked, _: (
            blocked.wait("work", [], idle=True, provable=False),
            None,
        ),
    }
)
