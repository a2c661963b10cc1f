"""The threads of this process, and how threads, tasks and child processes have ended."""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent.references import Reach, stack_of, within_reach
from hangsafe._record.agent.wrapping import is_standard, is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_MOST_DEATHS = 16
_MOST_NAMES = 256
_CRASH_EVERY = 0.1


class Party:
    """A thread that the agent has met."""

    def __init__(self, name: str) -> None:
        self.id = _native.thread_id()
        self.name = name
        self.end: _native.Node | None = None  # What a join waits for.
        self.is_the_programs = False  # The user's code started it.
        self.housekeeping: object = None


class Death:
    def __init__(self, name: str, detail: str, site: int = 0, thread: int = 0) -> None:
        self.thread = thread
        self.reach = Reach()  # What it was working with.
        self.node = _native.Node("death", name, provable=False)
        self.node.detail = detail
        native.place(self.node, site)
        if thread:
            self.node.hold(thread, site)
        self.node.publish()
        deaths.append(self)
        del deaths[:-_MOST_DEATHS]


live: dict[int, Party] = {}  # By threading's ident.
ended: dict[int, str] = {}  # Names by journal id.
left_by_fork: dict[int, str] = {}
idents_left_by_fork: dict[int, Party] = {}
programs_left_by_fork: list[str] = []  # The names of those that the user's code started.
deaths: list[Death] = []
is_worker_process = False
main_thread = 0
_last_crash = -1.0
_threads_at_fork = 1
_threads_left: _native.Node | None = None
_own_node: _native.Node | None = None
_uncaught: _native.Node | None = None
_exit_handlers: _native.Node | None = None


def enter(name: str) -> Party:
    global main_thread
    native.name_thread(name)
    party = live[get_ident()] = Party(name)
    if native.is_main_thread():
        main_thread = party.id
    return party


def leave(party: Party) -> None:
    live.pop(get_ident(), None)
    party.housekeeping = None
    ended[party.id] = party.name
    if len(ended) > 2 * _MOST_NAMES:
        for key in list(ended)[:_MOST_NAMES]:
            ended.pop(key, None)


def leads() -> bool:
    """Whether this thread's waits are the job's. Other threads and worker processes may be waiting for work."""
    return not is_worker_process and native.is_main_thread()


def is_the_programs() -> bool:
    party = live.get(get_ident())
    return native.is_main_thread() or bool(party and party.is_the_programs)


def keep_house(span: Callable[[], Any]) -> None:
    """For the rest of this thread's life, unless the program has a use for it too."""
    party = live.get(get_ident())
    if party and not party.housekeeping and not any(is_users(each.f_code) for each in stack_of(sys._getframe())):
        party.housekeeping = span().begin()


def keeps_house() -> bool:
    return bool((party := live.get(get_ident())) and party.housekeeping)


def fact(role: str, text: object = "", name: str = "") -> _native.Node:
    """Something that a watcher is to know of this process, for as long as the node lives."""
    node = _native.Node("fact", name, provable=False)
    node.detail = marks.mark(role, text)
    node.publish()
    return node


def count_threads() -> None:
    """Before a fork. Those of native libraries count too."""
    global _threads_at_fork
    _threads_at_fork = native.count_threads()


def announce_process(name: str = "", parent: int | None = None) -> None:
    """A node with no holders, which a watcher finds moving whenever this process computes."""
    global _own_node
    _own_node = _native.Node("process", name, provable=False)
    _own_node.detail = marks.mark(marks.SELF, parent or "")
    _own_node.publish()


def after_fork() -> None:
    global is_worker_process, _threads_left
    is_worker_process = True
    _threads_left = fact(marks.THREADS_LEFT, _threads_at_fork - 1) if _threads_at_fork > 1 else None
    forker = live.pop(get_ident(), None)
    left_by_fork.update({party.id: party.name for party in live.values()})
    idents_left_by_fork.update(live)
    programs_left_by_fork.extend(party.name for party in live.values() if party.is_the_programs)
    live.clear()
    deaths.clear()
    party = enter("MainThread")
    party.end = forker.end if forker else None
    announce_process(parent=os.getppid())


def describe_error(error: BaseException) -> str:
    """Like the last line of a traceback, but without calling the exception's own code."""
    arguments = BaseException.__dict__["args"].__get__(error)[:2]
    if isinstance(error, OSError) and len(arguments) == 2:  # Its number says no more than its text.
        file = OSError.__dict__["filename"].__get__(error)
        arguments = arguments[1], f"({file[-80:]})" if type(file) is str else None
    words = [str(each)[:100] for each in arguments if type(each) in (str, int)]
    return f"{type(error).__name__}: {' '.join(words)}" if words else type(error).__name__


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """With their lines, innermost first."""
    frames = []
    traceback = error.__traceback__
    while traceback:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames[::-1]


def site_among(frames: list[tuple[FrameType, int]]) -> int:
    """The first of the user's, else the first of a package's."""
    if not frames:
        return 0
    frame, line = min(frames, key=lambda each: (not is_users(each[0].f_code), is_standard(each[0].f_code)))
    return _native.site(frame.f_code.co_filename, max(line or 0, 0), frame.f_code.co_name)


def record_uncaught() -> None:
    """At exit, the exception that ended the script. It is no `Death`, since that would change how waits are judged."""
    global _uncaught
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or hasattr(sys, "ps1") or not (frames := frames_of(error)):
        return
    outermost = frames[-1][0]
    # pytest and notebooks also leave there the exceptions that they catch.
    if outermost.f_back is None and outermost.f_globals.get("__name__") in ("__main__", "runpy"):
        _uncaught = _native.Node("uncaught", "", provable=False)
        _uncaught.detail = describe_error(error)
        native.place(_uncaught, site_among(frames))
        _uncaught.publish()


def record_exit_handlers() -> None:
    """The threads have been joined, so whatever the main thread waits for from here on holds up the exit."""
    global _exit_handlers
    _exit_handlers = _native.Node("exit-handlers", "", provable=False)
    _exit_handlers.publish()


def may_record_crash() -> bool:
    """For tasks, which may fail by the thousand."""
    return time.monotonic() - _last_crash > _CRASH_EVERY


def record_crash(name: str, error: BaseException | None, thread: int = 0) -> Death | None:
    global _last_crash
    if error is None or sys.is_finalizing():
        return None
    _last_crash = time.monotonic()
    frames = frames_of(error)
    death = Death(name, marks.mark(marks.DEATH, f"died of {describe_error(error)}"), site_among(frames), thread)
    death.reach = within_reach(frame for frame, _ in frames[:32] if not is_standard(frame.f_code))
    return death
