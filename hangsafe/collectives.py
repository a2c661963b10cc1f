"""Records a process's rank, groups and collectives in its journal, for hs.dist, PyTorch and mpi4py alike.

    world = World("hangsafe", rank, size, on_abort=abort_communicators)
    with world.rendezvous():
        connect()
    group = world.group("world")
    op = group.enqueue("all_reduce", shape, dtype)
    with op.wait():  # only while the thread is really blocked on it
        block()
    op.finish()

Nothing here knows about other ranks: a watcher matches the records. They are published nodes whose `detail` is words
that `hangsafe._diagnosis.ranks.records` reads back; docs/internals/journal.md has the format. It loads no NumPy.
"""

from __future__ import annotations

import _thread
import atexit
import itertools
import math
import os
import sys
import zlib
from collections import deque

from hangsafe import _native
from hangsafe._base import launchers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

    Site = tuple[str, int, str]

FORMAT = 1
ANY = -1  # as a peer or a tag

# A rank's journal may have only about 400 records.
_MOST_OPS = 192
_KEPT_FINISHED = 4
_KEPT_UNFINISHED = 64  # the host runs ahead of the GPU, so the collective that is stuck may be well behind the latest
_MOST_MEMBERS_TEXT = 60
_LONGEST_HOST = 76  # that a record has room for

_numbers = itertools.count(1)
_exit_site: Site | None = None
_generations: dict[str, int] = {}
_worlds: dict[str, World] = {}  # each library's latest, kept after it is left so that a watcher can say so


class World:
    """This process as one rank of a job.

    `job` is the same text on all ranks and differs between jobs; by default the launcher's variables give it.
    They also give `host`, where rank 0 runs, which is where `--peers auto` links the job's watchers.
    `on_abort(error)` is called on a thread of its own once a watcher has proven, and reported, that the job is stuck.
    """

    def __init__(
        self,
        library: str,
        rank: int,
        size: int,
        *,
        job: str | None = None,
        host: str | None = None,
        on_abort: Callable[[Exception], object] | None = None,
    ) -> None:
        self.rank, self.size = rank, size
        self.error: Exception | None = None
        self._library = library
        self._number = next(_numbers)
        self._pid = os.getpid()
        self._state = "joining"
        self._complete = True
        self._ops: dict[Op, None] = {}  # oldest first
        self._groups: list[Group] = []
        self._ending: _native.Node | None = None
        self._listening: _native.Wait | None = None

        # torchrun's count of restarts is no part of this, since each node counts only the failures that it saw.
        name = f"{library} {job or launchers.job_identity(os.environ)}"
        host = launchers.first_host(os.environ) if host is None else host
        self._host = host if 0 < len(host) <= _LONGEST_HOST and " " not in host else "-"
        _generations[name] = _generations.get(name, 0) + 1
        self._node = _native.Node("world", f"{_digest(name)}.{_generations[name]}", provable=False)
        self._show()
        self._node.publish()
        _worlds[library] = self
        if on_abort:
            self._listening = _native.Wait("abort", name=self._node.name, provable=False, idle=True, raisable=True)
            _thread.start_new_thread(self._listen, (self._listening, on_abort))

    def rendezvous(self, name: str = "rendezvous") -> _Rendezvous:
        """`with world.rendezvous():` around whatever blocks until all ranks have started."""
        return _Rendezvous(self, self.group("start-up").enqueue(name))

    def joined(self) -> None:
        """Say that all ranks have met, where `rendezvous` was not used."""
        self._state = "joined"
        self._show()

    def group(self, name: str, members: Sequence[int] | None = None, *, device: bool = False) -> Group:
        """One sequence of collectives, such as a communicator. All of its `members` must give it the same name.

        Members are ranks of the world, all by default. With `device`, its collectives run on a GPU stream.
        """
        group = Group(self, name, range(self.size) if members is None else members, device)
        self._groups.append(group)
        return group

    def check(self) -> None:
        """Raise the DeadlockError that a watcher has sent, if it has."""
        if self.error:
            raise self.error

    def leave(self) -> None:
        """This rank will enqueue nothing more."""
        self._end("left", *_failure(sys.exc_info()[1]))
        if self._listening:
            self._listening.wake()

    def lose_count(self) -> None:
        """This rank's records may be wrong from now on, so nothing is to be proven from them."""
        self._complete = False
        self._show()

    def _end(self, state: str, why: str, site: Site | None) -> None:
        if self._pid != os.getpid() or self._state == "left":
            return
        self._ending = node_at(site, "world-end", str(self._number))
        self._ending.detail = why
        self._ending.publish()
        self._state = state
        self._show()

    def _show(self) -> None:
        words = (FORMAT, self._number, self._library, self.rank, self.size, self._state, int(self._complete))
        self._node.detail = " ".join(map(str, (*words, self._host)))

    def _listen(self, wait: _native.Wait, on_abort: Callable[[Exception], object]) -> None:
        try:
            with wait:
                wait.block()
        except RuntimeError as error:
            self.error = error
            on_abort(error)

    def _keep(self, op: Op) -> None:
        if self._state == "exiting":  # a later exit handler is at work
            self.joined()
        if isinstance(handled := sys.exc_info()[1], Exception):
            self._end(self._state, *_failure(handled))
        elif self._ending and self._state == "joined" and not hasattr(sys, "last_value"):
            self._ending = None
        self._ops[op] = None
        if len(self._ops) <= _MOST_OPS:
            return
        # The latest of a lane is its count, and without that nothing can be proven.
        ops = list(self._ops)
        spare = [each for each in ops if each._lane and each is not each._lane[-1]]
        dropped = next((each for each in spare if each.finished or each.group.device), (spare or ops)[0])
        if self._complete and not spare:
            self.lose_count()
        dropped._forget()


class Group:
    def __init__(self, world: World, name: str, members: Sequence[int], device: bool) -> None:
        self.world, self.name, self.members, self.device = world, name, members, device
        self._number = next(_numbers)
        self._lanes: dict[object, tuple[itertools.count[int], deque[Op]]] = {}
        self._thread = 0
        text = _as_runs(members)
        key = _digest(f"{name} {text} {device}")
        shown = text if len(text) <= _MOST_MEMBERS_TEXT else f"?{len(members)}"
        self._words = f"{world._number} {self._number} {key} {int(device)} {shown}"
        self._node = _native.Node("group", name, provable=False)
        self._node.detail = f"{self._words} 0"
        self._node.publish()

    def enqueue(
        self,
        kind: str,
        shape: Sequence[int] | None = None,
        dtype: object = None,
        *,
        peer: int | None = None,
        tag: int = 0,
        site: Site | None = None,
        thread: int | None = None,
    ) -> Op:
        """Record the next collective, *before* really starting it.

        `kind` is all_reduce, broadcast, all_gather, barrier, reduce, gather, scatter, reduce_scatter, all_to_all, send,
        recv or any other word. Give `shape` and `dtype` only if all ranks must agree on them. `peer` is the root, or
        the other end of a send or recv, as a rank of the world. When working on another thread's behalf, pass its
        `_native.user_site()` and `_native.thread_id()`.
        """
        thread = thread or _native.thread_id()
        if thread != self._thread:
            self._thread = thread
            self._node.detail = f"{self._words} {thread:x}"
        key = (kind, peer) if kind in ("send", "recv") else None
        counter, lane = self._lanes.get(key) or self._lanes.setdefault(key, (itertools.count(1), deque()))
        count = "-" if shape is None else math.prod(shape)
        extent = "-" if shape is None else f"[{','.join(map(str, shape))}]"
        type_name = "-" if dtype is None else str(dtype).rpartition(".")[2].replace(" ", "")[:16]
        words = f"{self._number} {next(counter)} {'-' if peer is None else peer} {tag} {count} {type_name} {extent}"
        words += f" {_native.agent.digest_of_stack() & 0xFFFF:x}"
        op = Op(self, node_at(site, "collective", kind), words, lane)
        lane.append(op)
        while len(lane) > _KEPT_UNFINISHED or (len(lane) > _KEPT_FINISHED and lane[0].finished):
            lane[0]._forget()
        self.world._keep(op)
        return op

    def latest(self) -> list[Op]:
        """The last collective, and the last send and recv for each peer."""
        return [lane[-1] for _, lane in list(self._lanes.values()) if lane]

    def finish_all(self) -> None:
        """Everything enqueued so far has completed, as after a sync of its stream."""
        for _, lane in list(self._lanes.values()):
            for op in tuple(lane):
                op.finish()

    def close(self) -> None:
        """Give up the records of a communicator that has been freed."""
        for _, lane in list(self._lanes.values()):
            for op in tuple(lane):
                op._forget()
        if self in self.world._groups:
            self.world._groups.remove(self)


class Op:
    """One collective on one rank. Any wait that leads to `node` waits for it, as by `Stream.depend(n, op.node)`."""

    __slots__ = ("__weakref__", "_lane", "_words", "finished", "group", "node")

    def __init__(self, group: Group, node: _native.Node, words: str, lane: deque[Op]) -> None:
        self.group, self.node, self.finished = group, node, False
        self._words, self._lane = words, lane
        node.detail = f"0 {words}"
        node.publish()

    def wait(self, *, provable: bool = True, timeout: float | None = None) -> _native.Wait:
        """`with op.wait():` around a call that blocks on it. Give `timeout` only if its expiry is not fatal."""
        return wait_for([self], provable=provable, timeout=timeout)

    def finish(self) -> None:
        """It has completed or failed on this rank."""
        if not self.finished:
            self.finished = True
            self.node.detail = f"1 {self._words}"

    def cancel(self) -> None:
        """It was refused before it started, so the next one takes its number."""
        lanes = self.group._lanes
        for key, (_, lane) in list(lanes.items()):
            if lane and lane[-1] is self:
                lanes[key] = (itertools.count(int(self._words.split()[1])), lane)
        self._forget()
        self.node.detail = ""

    def _forget(self) -> None:
        self.group.world._ops.pop(self, None)
        try:
            self._lane.remove(self)
        except ValueError:
            pass  # another thread was first


class _Rendezvous:
    def __init__(self, world: World, op: Op) -> None:
        self._world, self._op = world, op
        # Who takes part is not certain until all have met.
        self._wait = op.wait(provable=False)

    def __enter__(self) -> None:
        self._wait.__enter__()

    def __exit__(self, error_type: object, *rest: object) -> None:
        self._wait.__exit__()
        self._op.finish()
        if error_type is None:
            self._world.joined()


def wait_for(
    ops: Iterable[Op], *, any_of: bool = False, provable: bool = True, timeout: float | None = None
) -> _native.Wait:
    return _native.Wait("collective", [op.node for op in ops], any_of=any_of, provable=provable, timeout=timeout)


def node_at(site: Site | None, kind: str, name: str) -> _native.Node:
    """A node takes its line from the stack, so one for another line is made from a frame that claims to be there."""
    if site is None:
        return _make_node(kind, name)
    code = _make_node.__code__.replace(co_filename=site[0], co_firstlineno=max(site[1], 1), co_name=site[2])
    return type(_make_node)(code, globals())(kind, name)


# On one line, so that the line of its call is its first.
_make_node: Any = lambda kind, name: _native.Node(kind, name, provable=False)  # noqa: E731


def _digest(text: str) -> str:
    data = text.encode(errors="replace")
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


def _as_runs(members: Sequence[int]) -> str:
    """Sorted ranks as `first:last:step` runs, which is short for the groups of any mesh."""
    runs: list[list[int]] = []
    for rank in sorted(members):
        if runs and (runs[-1][0] == runs[-1][1] or rank - runs[-1][1] == runs[-1][2]):
            runs[-1][1:] = rank, rank - runs[-1][1]
        else:
            runs.append([rank, rank, 1])
    return ",".join(":".join(map(str, run)) for run in runs)


def exit_at(site: Site) -> None:
    """The line that called `sys.exit`, which no exit handler can find out."""
    global _exit_site
    _exit_site = site


@atexit.register
def _at_exit() -> None:
    """MPI and NCCL block at exit until the other ranks get there, so the process's end would come too late to tell."""
    why, site = _failure(None)
    for world in _worlds.values():
        world._end("exiting", why, site or _exit_site)


def _failure(handled: BaseException | None) -> tuple[str, Site | None]:
    """The exception that a `finally` block or an exit handler is cleaning up after, and where it was raised."""
    error, site = handled if isinstance(handled, Exception) else getattr(sys, "last_value", None), None
    trace = error.__traceback__ if error else None
    while trace:
        code = trace.tb_frame.f_code
        if site is None or not ("-packages/" in code.co_filename or code.co_filename.startswith(_LIBRARIES)):
            site = (code.co_filename, trace.tb_lineno, code.co_name)
        trace = trace.tb_next
    return "".join(f"{type(error).__name__}: {error}".splitlines()[:1]) if error else "", site


_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen ")
