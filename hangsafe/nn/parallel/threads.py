"""A thread for each replica, and the barriers at which they meet.

Every wait here is recorded with the threads that could end it. So replicas that reach different barriers form a cycle,
which the watchdog proves. The end of a pass is a barrier too, for the replica that skips a layer.

The state that threads share is changed under a lock that is never held in a wait.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from hangsafe import _native
from hangsafe._tensor import modes

BARRIER = "replica-barrier"


class _Released(RuntimeError):
    """Unwinds a replica after another has failed. The caller gets that one's error, which is the cause of this."""


class _Worker:
    """A thread that lasts as long as the process, so that its GPU stream and memory pool are used again."""

    def __init__(self, index: int) -> None:
        self._task: Callable[[], Callable[[], None]] | None = None
        self._idle = _native.Wait("replica", name="work", provable=False, idle=True)
        self._index = index
        started = threading.Event()
        threading.Thread(target=self._serve, args=(started,), name=f"replica {index}", daemon=True).start()
        started.wait()

    def give(self, task: Callable[[], Callable[[], None]]) -> None:
        """`task` returns what tells the caller that it is over."""
        self._task = task
        self._idle.wake()

    def _serve(self, started: threading.Event) -> None:
        self.id = _native.thread_id()
        started.set()
        while True:
            with self._idle:
                self._idle.block()
            self._run()

    def _run(self) -> None:
        task, self._task = self._task, None
        assert task is not None
        announce = task()
        del task
        _idle_workers.setdefault(self._index, []).append(self)
        announce()


_idle_workers: dict[int, list[_Worker]] = {}
os.register_at_fork(after_in_child=_idle_workers.clear)


def _take_worker(index: int) -> _Worker:
    try:
        return _idle_workers.get(index, []).pop()
    except IndexError:
        return _Worker(index)


class _Barrier:
    def __init__(self, name: str, workers: Sequence[_Worker], site: int) -> None:
        self.node = _native.Node(BARRIER, name)
        for worker in workers:
            self.node.hold(worker.id, site)
        self.given: dict[int, Any] = {}
        self.waits: list[_native.Wait] = []
        self.result: Any = None


class Team:
    """The replicas of one forward or backward pass."""

    def __init__(self, size: int, phase: str) -> None:
        self.size = size
        self.phase = phase
        self._workers = [_take_worker(index) for index in range(size)]
        self._site = _native.label(phase)
        self._lock = threading.Lock()
        self._barriers: dict[Hashable, _Barrier] = {}
        self._results: list[Any] = [None] * size
        self._error: BaseException | None = None
        self._running = size
        self._all = _native.Node("replicas", f"{phase} pass")
        self._over = _native.Wait("replica", [self._all], name=f"{phase} pass")

    def run(self, job: Callable[[int], Any]) -> list[Any]:
        """`job(index)` on each replica's thread, under the caller's modes. Raises the first error of any."""
        for worker in self._workers:
            self._all.hold(worker.id, self._site)
        try:
            for index, worker in enumerate(self._workers):
                worker.give(functools.partial(self._work, index, job, modes.current()))
            with self._over:
                self._over.block()
        except BaseException as interrupt:
            self._fail(interrupt)
            raise
        error, self._error = self._error, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # or its traceback would keep the replicas' tensors until the next collection
        results, self._results = self._results, []
        return results

    def _work(self, index: int, job: Callable[[int], Any], caller: modes.Modes) -> Callable[[], None]:
        _thread.replica = replica = Replica(self, index)
        try:
            with modes.applied(caller):
                self._results[index] = job(index)
            replica.meet(None, f"the end of the {self.phase} pass", None, lambda given: None, raisable=False)
        except BaseException as error:
            if hasattr(error, "add_note"):
                error.add_note(f"Raised in replica {index} of {self.size}, in the {self.phase} pass")
            self._fail(error)
        finally:
            _thread.replica = None
        self._all.release()
        return self._leave

    def _leave(self) -> None:
        with self._lock:
            self._running -= 1
            if not self._running:
                self._over.wake()

    def _check(self) -> None:
        if self._error is not None:
            raise _Released(f"another replica raised {type(self._error).__name__}: {self._error}") from self._error

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            if self._error is None:
                self._error = error
            for barrier in self._barriers.values():
                for wait in barrier.waits:
                    wait.wake()


class Replica(NamedTuple):
    team: Team
    number: int

    def meet(
        self, key: Hashable, name: str, value: Any, combine: Callable[[list[Any]], Any], raisable: bool = True
    ) -> Any:
        """Waits for every replica to bring a value for `key`. The last one to arrive combines them for all."""
        team = self.team
        with team._lock:
            team._check()
            barrier = team._barriers.get(key)
            if barrier is None:
                barrier = team._barriers[key] = _Barrier(name, team._workers, team._site)
            barrier.given[self.number] = value
            is_last = len(barrier.given) == team.size
            if not is_last:
                barrier.node.release()
                wait = _native.Wait("barrier", [barrier.node], name=name, raisable=raisable)
                barrier.waits.append(wait)
        if is_last:
            self._release(key, barrier, combine)
        else:
            try:
                with wait:
                    wait.block()
            except BaseException as error:
                team._fail(error)  # this replica counts as arrived, so the pass cannot go on even if it is caught
                raise
        team._check()
        return barrier.result

    def _release(self, key: Hashable, barrier: _Barrier, combine: Callable[[list[Any]], Any]) -> None:
        team = self.team
        try:
            barrier.result = combine([barrier.given[index] for index in range(team.size)])
        except BaseException as error:
            team._fail(error)
            raise
        with team._lock:
            del team._barriers[key]
            barrier.node.clear()
            for wait in barrier.waits:
                wait.wake()


class _Thread(threading.local):
    replica: Replica | None = None


_thread = _Thread()


def current() -> Replica | None:
    """The replica that the calling thread is running, if any."""
    return _thread.replica
