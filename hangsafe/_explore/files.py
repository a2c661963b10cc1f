"""Waits for sockets and pipes. The data moves for real: only the waiting and its timeout are the scheduler's.

A call that is not here, such as a write to a full pipe, blocks for real, and the scheduler notices that.
"""

from __future__ import annotations

import os
import select
import sys

from hangsafe._explore import _scheduler as scheduler
from hangsafe._explore.waiting import TIMED_OUT, seconds_in, until
from hangsafe._record.agent.imports import when_imported
from hangsafe._record.agent.wrapping import around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_registered: dict[int, dict[int, int]] = {}  # By the id of a poll object, which does not tell what it holds.


def install() -> None:
    poll = type(select.poll())
    scheduler.intercept(select.select, _select)
    scheduler.intercept(select.epoll.poll, _epoll)
    scheduler.intercept(select.poll, _make_poll)
    scheduler.intercept(poll.register, _register)
    scheduler.intercept(poll.modify, _register)
    scheduler.intercept(poll.unregister, _unregister)
    scheduler.intercept(poll.poll, _poll)
    scheduler.intercept(os.read, _read)
    scheduler.intercept(os.write, _switch_first)
    when_imported("socket", lambda socket: _install_sockets(socket.SocketType))
    when_imported(
        "asyncio.selector_events", lambda module: around(module.selectors.EpollSelector, "select", _loop_sleep)
    )


def _install_sockets(socket: Any) -> None:
    for name, flags_at in {"recv": 1, "recvfrom": 1, "recv_into": 2, "recvfrom_into": 2, "_accept": 0}.items():
        scheduler.intercept(getattr(socket, name), lambda real, *args, at=flags_at: _receive(real, args, at))
    for method in (socket.send, socket.sendall, socket.sendto, socket.shutdown):
        scheduler.intercept(method, _switch_first)


def _switch_first(real: Any, *args: object) -> object:
    scheduler.sync_point()
    return NotImplemented


def _number(file: Any) -> int:
    if not isinstance(file, int) and not hasattr(file, "fileno"):
        raise TypeError
    return file if isinstance(file, int) else file.fileno()


def _select(real: Any, readers: Any, writers: Any, errors: Any, timeout: float | None = None) -> object:
    seconds, groups = seconds_in(timeout), (list(readers), list(writers), list(errors))
    events = (select.POLLIN, select.POLLOUT, select.POLLPRI)
    files = [(_number(file), event) for group, event in zip(groups, events, strict=True) for file in group]
    result = until(lambda: ready if any(ready := real(*groups, 0)) else None, seconds, files=files)
    return ([], [], []) if result is TIMED_OUT else result


def _epoll(real: Any, timeout: float | None = None, maxevents: int = -1) -> object:
    seconds = None if timeout is None or timeout < 0 else timeout
    result = until(lambda: real(0, maxevents), seconds, files=[(real.__self__.fileno(), select.POLLIN)])
    return [] if result is TIMED_OUT else result


def _loop_sleep(real: Any, selector: Any, timeout: float | None = None) -> object:
    """In front of the agent, which cuts an event loop's sleep into pieces, and so would hide a missing wake-up."""
    if scheduler.is_controlled():
        if timeout is not None and timeout <= 0:
            return real(selector, 0)
        seconds = timeout and -(-timeout // 0.001) * 0.001  # As the real one rounds it.
        file = selector.fileno()
        result = until(lambda: scheduler.is_readable(file), seconds, files=[(file, select.POLLIN)])
        if result is not NotImplemented:
            return [] if result is TIMED_OUT else real(selector, 0)
    while not (events := real(selector, timeout)) and timeout is None:
        pass
    return events


def _make_poll(real: Any) -> object:
    made = real()
    _registered[id(made)] = {}
    return made


def _register(real: Any, file: object, events: int = select.POLLIN | select.POLLPRI | select.POLLOUT) -> None:
    real(file, events)
    _registered.get(id(real.__self__), {})[_number(file)] = events & 0x7FFF


def _unregister(real: Any, file: object) -> None:
    real(file)
    _registered.get(id(real.__self__), {}).pop(_number(file), None)


def _poll(real: Any, milliseconds: float | None = None) -> object:
    if (files := _registered.get(id(real.__self__))) is None:
        return NotImplemented
    seconds = None if milliseconds is None or milliseconds < 0 else milliseconds / 1000
    result = until(lambda: real(0), seconds, files=list(files.items()))
    return [] if result is TIMED_OUT else result


def _read(real: Any, file: int, size: int) -> object:
    return _once_readable(file, None, lambda copy: real(copy, size)) if size > 0 and file >= 0 else NotImplemented


def _receive(real: Any, args: tuple[object, ...], flags_at: int) -> object:
    socket = real.__self__

    def from_copy(copy: int) -> object:
        with sys.modules["socket"].socket(fileno=os.dup(copy)) as other:
            return getattr(other, real.__name__)(*args)

    if any(args[flags_at:]) or socket.fileno() < 0:
        return NotImplemented
    return _once_readable(socket.fileno(), socket.gettimeout(), from_copy)


def _once_readable(file: int, seconds: float | None, read_copy: Callable[[int], object]) -> object:
    scheduler.sync_point()
    if seconds == 0 or scheduler.is_readable(file) or not (seconds or os.get_blocking(file)):
        return NotImplemented
    # A real read keeps its file open, and so goes on when another thread closes the descriptor.
    copy = os.dup(file)
    try:
        if until(lambda: scheduler.is_readable(copy), seconds, files=[(copy, select.POLLIN)]) is TIMED_OUT:
            raise TimeoutError("timed out")
        return NotImplemented if seconds or _is_same_file(file, copy) else read_copy(copy)
    finally:
        os.close(copy)


def _is_same_file(file: int, copy: int) -> bool:
    try:
        return os.path.sameopenfile(file, copy)
    except OSError:
        return False
