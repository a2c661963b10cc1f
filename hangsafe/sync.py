"""The runtime's lock, barrier and queue. `docs/sync.md` is the manual.

Their waits are recorded, Ctrl-C interrupts them, and in a proven deadlock they can raise DeadlockError.
"""

from __future__ import annotations

import _thread
import collections
import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from hangsafe import _native, hazards

_Item = TypeVar("_Item")


def checked_timeout(caller: str, timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not hasattr(timeout, "__float__"):
        raise TypeError(f"{caller}: timeout must be a number of seconds or None, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"{caller}: timeout must be 0 or more, not {timeout}")
    return None if timeout == float("inf") else float(timeout)


def _deadline(caller: str, timeout: float | None) -> float | None:
    seconds = checked_timeout(caller, timeout)
    return None if seconds is None else time.monotonic() + seconds


def _check_count(what: str, count: int, least: int) -> None:
    if not isinstance(count, int):
        raise TypeError(f"{what} must be an int, not {type(count).__name__}")
    if count < least:
        raise ValueError(f"{what} must be {least} or more, not {count}")


class _Waiters:
    """A node of the wait graph, and the threads that sleep on it.

    To miss no wake-up, `enlist`, then check the condition (or do both under the waker's guard), then `sleep`.
    """

    def __init__(self, kind: str, name: str, *, any_of: bool = False, provable: bool = True) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a {kind}'s name must be a str, not {type(name).__name__}")
        self.node = _native.Node(kind, name, any_of=any_of, provable=provable)
        self._kind = kind
        self._waits: dict[_native.Wait, None] = {}

    def enlist(self, deadline: float | None, idle: bool = False) -> _native.Wait:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        wait = _native.Wait(self._kind, [self.node], name=self.node.name, timeout=timeout, idle=idle, raisable=True)
        self._waits[wait] = None
        return wait

    def sleep(self, wait: _native.Wait) -> bool:
        try:
            with wait:
                return wait.block()
        finally:
            self._waits.pop(wait, None)

    def wake_all(self) -> None:
        # Waking only one would strand the rest, should that one be interrupted.
        if self._waits:
            for wait in self._waits.copy():
                wait.wake()


class _HeldLocks(threading.local):
    def __init__(self) -> None:
        self.takings: list[tuple[int, str, int]] = []


_held = _HeldLocks()
_lock_keys = itertools.count()


class Lock:
    """A lock that only its holder may release, so that a cycle through it is proven."""

    def __init__(self, name: str = "lock") -> None:
        self._waiters = _Waiters("lock", name)
        self.name = name
        self._key = next(_lock_keys)
        self._free = [True]  # Popping from a list is atomic, and unlike a threading.Lock is never recorded twice.

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        """Take the lock. Returns False if it was not free in time."""
        deadline = _deadline("Lock.acquire", None if timeout == -1 else timeout)
        taking = (self._key, self.name, _native.label(""))
        if _held.takings and blocking and deadline is None:
            hazards.taking_lock(_held.takings, taking)
        while not self._try():
            if not blocking:
                return False
            wait = self._waiters.enlist(deadline)
            if self._free:
                wait.wake()
            if not self._waiters.sleep(wait):
                return False
        self._waiters.node.hold(None, taking[2])
        _held.takings.append(taking)
        return True

    def release(self) -> None:
        if not self._waiters.node.release():
            raise RuntimeError(f'lock "{self.name}" is not held by this thread')
        self._waiters.node.progress()
        self._free.append(True)
        self._waiters.wake_all()
        _held.takings = [taking for taking in _held.takings if taking[0] != self._key]

    def locked(self) -> bool:
        return not self._free

    def _try(self) -> bool:
        try:
            return self._free.pop()
        except IndexError:
            return False

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Lock({self.name!r})"


class _Round:
    """One filling of a barrier."""

    def __init__(self) -> None:
        self.arrived = 0
        self.passed = False


class Barrier:
    """A meeting of `parties` threads. Once all of them have called `join`, a missing one is named and proven."""

    def __init__(self, parties: int, name: str = "barrier", action: Callable[[], object] | None = None) -> None:
        _check_count("Barrier: parties", parties, 1)
        self._waiters = _Waiters("barrier", name, provable=False)
        self.name = name
        self.parties = parties
        self._action = action
        self._guard = _thread.RLock()  # A finalizer may call `abort` while its own thread holds this.
        self._joined: dict[int, int] = {}  # The line at which each thread did.
        self._round = _Round()
        self._error: BaseException | None = None

    @property
    def broken(self) -> bool:
        return self._error is not None

    def join(self) -> None:
        """Make this thread one of the parties, for the life of the barrier."""
        self._enrol(_native.thread_id())

    def _enrol(self, thread: int) -> None:
        with self._guard:
            if thread in self._joined:
                return
            if len(self._joined) == self.parties:
                raise RuntimeError(f'barrier "{self.name}" already has its {self.parties} parties')
            self._joined[thread] = _native.label("")
            self._waiters.node.hold(thread, self._joined[thread])
            self._waiters.node.provable = len(self._joined) == self.parties

    def wait(self, timeout: float | None = None) -> int:
        """Wait for all the parties, and return this one's place, from 0. Leaving early breaks the barrier."""
        deadline = _deadline("Barrier.wait", timeout)
        thread = _native.thread_id()
        if self._joined:
            self._enrol(thread)
        try:
            with self._guard:
                self._refuse_if_broken()
                meeting = self._round
                place, meeting.arrived = meeting.arrived, meeting.arrived + 1
                if meeting.arrived < self.parties:
                    self._waiters.node.release(thread)
                    self._waiters.node.progress()
                    wait = self._waiters.enlist(deadline)
                else:
                    self._round, wait = _Round(), None
            if wait is None:
                self._open(meeting)
            while wait is not None:
                if not self._waiters.sleep(wait) and not meeting.passed:
                    raise TimeoutError(
                        f'{meeting.arrived} of {self.parties} reached barrier "{self.name}" within {timeout} s'
                    )
                with self._guard:
                    if meeting.passed:
                        break
                    self._refuse_if_broken()
                    wait = self._waiters.enlist(deadline)
        except BaseException as error:
            self.abort(error)
            raise
        return place

    def abort(self, error: BaseException | None = None) -> None:
        """Make every wait, now and later, raise threading.BrokenBarrierError from `error`. The first error counts."""
        with self._guard:
            if self._error is None:
                self._error = error or RuntimeError("it was aborted")
            self._waiters.wake_all()
            self._waiters.node.clear()

    def _open(self, meeting: _Round) -> None:
        if self._action:
            self._action()
        with self._guard:
            meeting.passed = True
            self._waiters.wake_all()
            node = self._waiters.node
            node.progress()
            node.clear()
            for thread, site in self._joined.items():
                node.hold(thread, site)

    def _refuse_if_broken(self) -> None:
        if self._error is not None:
            reason = type(self._error).__name__ + ": " + str(self._error).partition("\n")[0]
            raise threading.BrokenBarrierError(f'barrier "{self.name}" is broken by {reason}') from self._error

    def __repr__(self) -> str:
        return f"Barrier({self.parties}, {self.name!r})"


class QueueClosed(Exception):
    """The queue takes no more items, or has no more to give."""


class _End(_Waiters):
    """Those who wait at one end of a queue. Its holders are the threads that serve the other end."""

    def __init__(self, name: str, servers: str, expected: int | None) -> None:
        super().__init__("queue", name, any_of=True, provable=False)
        if expected is not None:
            _check_count(f"Queue: {servers}", expected, 1)
        self.node.detail = "empty" if servers == "producers" else "full"
        self._servers = servers
        self._expected = expected
        self._joined: set[object] = set()

    def join(self, server: int | _native.Node) -> None:
        if server in self._joined:
            return
        if len(self._joined) == self._expected:
            raise RuntimeError(f'queue "{self.node.name}" already has its {self._expected} {self._servers}')
        self._joined.add(server)
        self.node.hold(server)
        self.node.provable = len(self._joined) == self._expected

    def admit(self) -> None:
        """A proof counts on there being no others, so with a known number whoever serves must be one of them."""
        if self._expected is not None:
            self.join(_native.thread_id())


class Queue(Generic[_Item]):
    """First in, first out. Given how many threads put or get, a wait that none of them can end is proven."""

    def __init__(
        self, maxsize: int = 0, name: str = "queue", *, producers: int | None = None, consumers: int | None = None
    ) -> None:
        _check_count("Queue: maxsize", maxsize, 0)
        self._getters = _End(name, "producers", producers)
        self._putters = _End(name, "consumers", consumers)
        self.name = name
        self.maxsize = maxsize
        self._guard = _thread.RLock()  # A finalizer may call `close` while its own thread holds this.
        self._items: collections.deque[_Item] = collections.deque()
        self._closed: BaseException | None = None

    def join_as_producer(self) -> None:
        """Say that this thread will put items, so that a wait for one leads to it."""
        with self._guard:
            self._getters.join(_native.thread_id())

    def join_as_consumer(self) -> None:
        """Say that this thread will get items, so that a wait for room leads to it."""
        with self._guard:
            self._putters.join(_native.thread_id())

    def put(self, item: _Item, timeout: float | None = None, *, idle: bool = False) -> None:
        """Add an item once there is room. Raises queue.Full after `timeout`, and QueueClosed."""
        deadline = _deadline("Queue.put", timeout)
        while True:
            with self._guard:
                self._getters.admit()
                if self._closed is not None:
                    raise QueueClosed(f'queue "{self.name}" is closed')
                if not 0 < self.maxsize <= len(self._items):
                    self._items.append(item)
                    self._moved(self._getters)
                    return
                wait = self._enlist(self._putters, deadline, idle)
            if not self._putters.sleep(wait):
                raise queue.Full(f'queue "{self.name}" had no room within {timeout} s')

    def get(self, timeout: float | None = None, *, idle: bool = False) -> _Item:
        """Take the oldest item. Raises queue.Empty after `timeout`, and once closed and empty what `close` says."""
        deadline = _deadline("Queue.get", timeout)
        while True:
            with self._guard:
                self._putters.admit()
                if self._items:
                    item = self._items.popleft()
                    self._moved(self._putters)
                    return item
                if self._closed is not None:
                    raise self._closed
                wait = self._enlist(self._getters, deadline, idle)
            if not self._getters.sleep(wait):
                raise queue.Empty(f'queue "{self.name}" had no item within {timeout} s')

    def close(self, error: BaseException | None = None) -> None:
        """Take no more items. Once the rest have been got, `get` raises `error`, or else QueueClosed."""
        with self._guard:
            if self._closed is None:
                self._closed = error or QueueClosed(f'queue "{self.name}" is closed')
            self._getters.wake_all()
            self._putters.wake_all()

    def qsize(self) -> int:
        return len(self._items)

    def _enlist(self, end: _End, deadline: float | None, idle: bool) -> _native.Wait:
        wait = end.enlist(deadline, idle)
        if self._closed is not None:  # By a finalizer, since the caller looked.
            wait.wake()
        return wait

    def _moved(self, served: _End) -> None:
        served.wake_all()
        served.node.progress()

    def __repr__(self) -> str:
        return f"Queue({self.maxsize}, {self.name!r})"
