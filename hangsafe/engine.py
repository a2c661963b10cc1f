"""The dependency engine: push functions with the vars that they read and write, and wait for the results.

The native engine decides when an op may run, and records that in the journal. This module runs the ops, and carries
their exceptions to whoever reads their outputs. `docs/engine.md` is the manual.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

from hangsafe import _native
from hangsafe._base import capturing, settings
from hangsafe._record import runtime
from hangsafe.errors import DeadlockError
from hangsafe.sync import Barrier, Lock, Queue, QueueClosed, checked_timeout

__all__ = ["Barrier", "Lock", "Pool", "Queue", "QueueClosed", "Var", "push", "push_async", "wait_all"]


class Var:
    """A token for something that ops share. Ops that use it run in push order, except that reads may overlap."""

    __slots__ = ("_core", "_failure", "__weakref__")

    def __init__(self, name: str = "var") -> None:
        if not isinstance(name, str):
            raise TypeError(f"Var: name must be a str, not {type(name).__name__}")
        self._core = _native.Var(name)
        self._failure: _Failure | None = None

    @property
    def name(self) -> str:
        return self._core.name

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the writes pushed so far, and raise the exception of the last one if it failed."""
        if not self._core.wait(False, checked_timeout("Var.wait", timeout)):
            raise TimeoutError(f'var "{self.name}" was not written within {timeout} s')
        if self._failure is not None:
            self._failure.throw()

    def _wait_to_read(self) -> None:
        self._core.wait(False, None)
        if self._failure is not None:
            self._failure.throw()

    def _wait_to_write(self, overwrite: bool = False) -> None:
        """Wait for reads too. With `overwrite` the old value does not matter, so neither does a failure."""
        self._core.wait(True, None)
        if overwrite:
            self._failure = None
        elif self._failure is not None:
            self._failure.throw()

    def _engine_var(self, write: bool) -> Var:
        return self

    def __repr__(self) -> str:
        return f"Var({self.name!r})"


class _HasVar(Protocol):
    def _engine_var(self, write: bool) -> Var: ...


class Pool:
    """Worker threads that take only the ops pushed to them. Pools of equal name and size share their threads."""

    def __init__(self, name: str, workers: int) -> None:
        if not isinstance(name, str) or not isinstance(workers, int):
            raise TypeError(f"Pool takes a str and an int, not {type(name).__name__} and {type(workers).__name__}")
        if not 1 <= workers <= 256:
            raise ValueError(f"Pool: workers must be from 1 to 256, not {workers}")
        self.name = name
        self.workers = workers

    def __repr__(self) -> str:
        return f"Pool({self.name!r}, workers={self.workers})"


def push(
    fn: Callable[[], object],
    reads: Iterable[_HasVar] = (),
    writes: Iterable[_HasVar] = (),
    name: str | None = None,
    *,
    priority: int = 0,
    pool: Pool | None = None,
) -> None:
    """Run `fn()` on a worker, after the earlier ops that conflict with it. Of ready ops, a higher priority is first."""
    capturing.refuse("hs.engine.push")
    _submit(_Task("push", fn, reads, writes, name), priority, pool)


def push_async(
    fn: Callable[[Callable[..., None]], object],
    reads: Iterable[_HasVar] = (),
    writes: Iterable[_HasVar] = (),
    name: str | None = None,
    *,
    priority: int = 0,
    pool: Pool | None = None,
) -> None:
    """Like `push`, but it runs `fn(done)`, and the op lasts until any thread calls `done()` or `done(error)`."""
    capturing.refuse("hs.engine.push_async")
    _submit(_Task("push_async", fn, reads, writes, name), priority, pool)


def wait_all(timeout: float | None = None) -> None:
    """Wait for every op pushed so far, and those that they push. Raise the oldest failure that nobody has seen."""
    if not _native.wait_all(checked_timeout("wait_all", timeout), False):
        raise TimeoutError(f"{len(_state.tasks)} op(s) were still pending after {timeout} s")
    if unseen := _state.take_unseen():
        unseen[0].throw()


class _Failure:
    """An op's exception, shared by all the vars that it has spoiled."""

    def __init__(self, error: BaseException, task: _Task) -> None:
        self.error = error
        self.traceback = error.__traceback__
        _, file, line = _native.describe_label(task.site)
        _add_note(error, f'hangsafe: in op "{task.name}", pushed at {file}:{line}')
        if len(_state.unseen) < _MOST_UNSEEN:
            _state.unseen[self] = None
        _native.note("op-failed", f"{task.name}: {type(error).__name__}", task.site)

    def throw(self) -> NoReturn:
        _state.unseen.pop(self, None)
        raise self.error.with_traceback(self.traceback)


class _Task:
    """What an op does. It is in `_state.tasks` until the op has an outcome."""

    __slots__ = ("caller", "fn", "key", "name", "reads", "site", "writes")

    def __init__(
        self,
        caller: str,
        fn: Callable[..., object],
        reads: Iterable[_HasVar],
        writes: Iterable[_HasVar],
        name: str | None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"{caller}: fn must be callable, not {type(fn).__name__}")
        if name is None:
            name = str(getattr(fn, "__name__", type(fn).__name__))
        elif not isinstance(name, str):
            raise TypeError(f"{caller}: name must be a str, not {type(name).__name__}")
        self.caller = caller
        self.fn = fn
        self.name = name
        self.reads = _vars_of(caller, "reads", reads)
        self.writes = _vars_of(caller, "writes", writes)
        self.key = next(_keys)
        self.site = _native.label("")

    def run(self, op: _native.Op) -> None:
        for var in self.reads:
            if var._failure is not None:
                self.settle(op, var._failure)
                return
        for var in self.writes:
            var._failure = None
        try:
            if self.caller == "push_async":
                self.fn(_Done(self, op))
            else:
                self.fn()
                self.settle(op, None)
        except BaseException as error:
            self.settle(op, _Failure(error, self))
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise  # The op ran on its pusher's thread, and Ctrl-C is meant for that.

    def settle(self, op: _native.Op, failure: _Failure | None) -> None:
        """Give the op its outcome. Only the first call counts."""
        if _state.tasks.pop(self.key, None) is None:
            return
        try:
            for var in self.writes:
                var._failure = failure
        finally:
            op.finish()


class _Done:
    """The `done` of an async op."""

    __slots__ = ("_called", "_op", "_task", "__weakref__")

    def __init__(self, task: _Task, op: _native.Op) -> None:
        self._task = task
        self._op = op
        self._called = False

    def __call__(self, error: BaseException | None = None) -> None:
        if isinstance(error, type) and issubclass(error, BaseException):
            error = error()
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"done takes an exception or nothing, not {type(error).__name__}")
        if self._called:
            raise RuntimeError(f'done was called twice for op "{self._task.name}"')
        self._called = True
        self._task.settle(self._op, None if error is None else _Failure(error, self._task))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._called and not is_finalizing() and self._task.key in _state.tasks:
            self(RuntimeError(f'async op "{self._task.name}" dropped its done callback without calling it'))


class _State:
    """What belongs to one process. A forked child starts with a new one."""

    def __init__(self) -> None:
        self.tasks: dict[int, _Task] = {}
        self.pools: dict[tuple[str, int], _native.Pool] = {}
        self.unseen: collections.OrderedDict[_Failure, None] = collections.OrderedDict()
        # Exit handlers run on the main thread after it has ended, and no later one would wait for workers.
        main = threading.main_thread()
        self.exiting = threading.get_ident() == main.ident and not main.is_alive()

    def take_unseen(self) -> list[_Failure]:
        unseen, self.unseen = self.unseen, collections.OrderedDict()
        return list(unseen)


_MOST_UNSEEN = 16  # Each keeps its op's frames alive.
_LONGEST_EXIT = 600  # Seconds. An op that spins for ever looks like one that works.
_keys = itertools.count()
_state = _State()
_inherited_states: list[_State] = []


def _vars_of(caller: str, role: str, items: Iterable[Any]) -> list[Var]:
    if hasattr(items, "_engine_var") or isinstance(items, str) or not hasattr(items, "__iter__"):
        raise TypeError(f"{caller}: {role} must be a list of vars or tensors, not one {type(items).__name__}")
    found = []
    for item in items:
        if not hasattr(item, "_engine_var"):
            raise TypeError(f"{caller}: {role} must hold vars or tensors, not {type(item).__name__}")
        found.append(item._engine_var(role == "writes"))
    return found


def _add_note(error: BaseException, note: str) -> None:
    notes = error.__dict__.setdefault("__notes__", [])
    if note in notes:
        return
    notes.append(note)
    if sys.version_info < (3, 11):
        # Notes are not printed yet, but the start of the exception's chain is.
        seen = {id(error)}
        while (earlier := error.__cause__ or error.__context__) is not None and id(earlier) not in seen:
            if error.__cause__ is None and error.__suppress_context__:
                break
            seen.add(id(earlier))
            error = earlier
        BaseException.__setattr__(error, "__cause__", RuntimeError(note))


def _submit(task: _Task, priority: int, pool: Pool | None) -> None:
    if not isinstance(priority, int) or abs(priority) >= 2**31:
        raise TypeError(f"{task.caller}: priority must be a 32-bit int, not {priority!r}")
    if pool is not None and not isinstance(pool, Pool):
        raise TypeError(f"{task.caller}: pool must be an hs.engine.Pool, not {type(pool).__name__}")
    workers = None if _state.exiting or settings.current().engine == "naive" else _workers_of(pool)
    reads = [var._core for var in task.reads]
    writes = [var._core for var in task.writes]
    is_async = task.caller == "push_async"
    # The native call enters the task in the table, so that Ctrl-C cannot come between that and the push.
    op = _native.push(_state.tasks, task.key, task, task.name, reads, writes, workers, priority, is_async, task.site)
    if workers is None:
        _run_here(op, pool)


def _run_here(op: _native.Op, pool: Pool | None) -> None:
    try:
        # Inside an op, waiting for our turn could mean waiting for that very op.
        if op.ready or not _native.inside_op():
            op.claim()
            _run(op)
    finally:
        if not op.started and (workers := _workers_of(pool)) is not None:
            op.hand_to(workers)


def _run(op: _native.Op) -> None:
    try:
        if (task := _state.tasks.get(op.task)) is not None:
            task.run(op)
    finally:
        op.leave()


def _work(state: _State, workers: _native.Pool) -> None:
    while state is _state:
        _run(workers.take())
    # An op has forked and returned in the child, which has nothing more to do.
    runtime.finish_child()
    os._exit(0)


def _workers_of(pool: Pool | None) -> _native.Pool | None:
    """The pool's native side, with its threads started. None if the interpreter allows no more threads."""
    key = name, size = ("cpu", settings.current().workers) if pool is None else (pool.name, pool.workers)
    if key in _state.pools:
        return _state.pools[key]
    workers = _native.Pool(name, size)
    if _state.pools.setdefault(key, workers) is not workers:
        return _state.pools[key]
    started = 0
    try:
        for index in range(size):
            threading.Thread(target=_work, args=(_state, workers), name=f"{name}-{index}", daemon=True).start()
            started += 1
    except RuntimeError:
        pass  # Fewer workers will do, and with none the pusher runs its own ops.
    finally:
        if not started:
            del _state.pools[key]
    return workers if started else None


def _finish_at_exit() -> None:
    """Let pending ops finish for as long as they make progress, then say what was lost."""
    if not _native.started():
        return
    try:
        if getattr(sys, "last_type", None) is not KeyboardInterrupt:
            _native.wait_all(max(settings.current().kill_after, _LONGEST_EXIT), True)
    except (DeadlockError, KeyboardInterrupt):
        pass  # The watchdog or the user has given up on them.
    _state.exiting = True

    for failure in _state.take_unseen():
        text = traceback.format_exception(type(failure.error), failure.error, failure.traceback)
        runtime.warn("an op failed, and nothing waited for it:\n" + "".join(text).rstrip())
    abandoned = list(_state.tasks.values())
    _state.tasks.clear()
    if abandoned:
        _, file, line = _native.describe_label(abandoned[0].site)
        oldest = f'"{abandoned[0].name}", pushed at {file}:{line}'
        runtime.warn(f"exiting with {len(abandoned)} unfinished op(s); the oldest is {oldest}")
        failure = _Failure(RuntimeError("the interpreter is exiting, and gave up on this var's writer"), abandoned[0])
        for task in abandoned:
            for var in task.writes:
                var._failure = failure
        _state.take_unseen()
    _native.abandon()


def _after_fork() -> None:
    global _state
    _inherited_states.append(_state)  # Freeing the parent's tasks would run their finalizers a second time.
    _state = _State()


runtime.at_exit(_finish_at_exit)
os.register_at_fork(after_in_child=_after_fork)
