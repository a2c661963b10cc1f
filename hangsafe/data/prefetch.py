"""A thread that keeps a few batches ready. On a GPU each thread has a stream, so this one's is the copy stream."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from hangsafe import _native

_READY_BATCHES = 2
_JOIN_SECONDS = 1.0


class Prefetcher:
    """One thread may call `take`. Each side shows its wait before it looks, and the other acts before it wakes."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._ready: deque[tuple[Any, BaseException | None]] = deque()
        self._taker: _native.Wait | None = None
        self._maker: _native.Wait | None = None
        self._stopped = False
        self._node = _native.Node("batch")
        self._thread = threading.Thread(target=self._run, args=(items,), name="loader-prefetch", daemon=True)
        self._thread.start()

    def take(self, name: str, timeout: float | None) -> tuple[Any, BaseException | None] | None:
        """The next item, or the exception that ended them, which may be StopIteration. None after the timeout."""
        while not self._ready:
            self._node.name = name
            self._taker = wait = _native.Wait("loader", [self._node], timeout=timeout, raisable=True)
            if not self._ready:
                with wait:
                    if not wait.block():
                        wait.expire()
                        return None
        outcome = self._ready.popleft()
        _wake(self._maker)
        return outcome

    def _run(self, items: Iterator[Any]) -> None:
        self._node.hold()
        try:
            while self._wait_for_room():
                self._deliver(next(items), None)
        except BaseException as error:
            self._deliver(None, error)
        finally:
            self._node.release()

    def _deliver(self, item: Any, error: BaseException | None) -> None:
        self._ready.append((item, error))
        self._node.progress()
        _wake(self._taker)

    def _wait_for_room(self) -> bool:
        while self._is_full():
            self._maker = wait = _native.Wait("loader-idle", provable=False, idle=True)
            if self._is_full():
                with wait:
                    wait.block()
        return not self._stopped

    def _is_full(self) -> bool:
        return len(self._ready) >= _READY_BATCHES and not self._stopped

    def stop(self) -> None:
        self._stopped = True
        _wake(self._maker)
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join(_JOIN_SECONDS)
        self._ready.clear()


def _wake(wait: _native.Wait | None) -> None:
    if wait is not None:
        wait.wake()
