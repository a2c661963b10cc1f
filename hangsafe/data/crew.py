"""A loader's worker processes, as the loader sees them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from hangsafe import _native
from hangsafe.data import worker
from hangsafe.data.channel import Channel, Slot
from hangsafe.data.datasets import describe
from hangsafe.data.loading import COLLATING, Plan, Recipe, WorkerInfo

_CHECK_SECONDS = 0.25
_GRACE_SECONDS = 1.0  # to finish a sample, so that a worker is not killed while it holds a lock of the user's


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


class _Member:
    def __init__(self, crew: Crew, number: int, context: Any, slots: int, arguments: tuple[Any, ...]) -> None:
        self.number = number
        self.name = os.urandom(8).hex()
        self.answers = 0
        self.plan: Plan | None = None
        self.answers_before_plan = 0
        self.node = _native.Node("loader-worker", str(number), provable=False)
        self.shared = context.RawArray("q", [0, 0, worker.NOT_LOADING])
        self.socket, theirs = socket.socketpair()
        self.channel = Channel(self.socket, crew.check)
        with theirs:
            self.process = context.Process(
                target=worker.main,
                args=(theirs, self.shared, self.name, slots, *arguments),
                name=f"loader-worker-{number}",
                daemon=True,
            )
            self.process.start()
        self.slots = [Slot() for _ in range(slots)]
        self.socket.settimeout(_CHECK_SECONDS)
        with contextlib.suppress(ConnectionError):  # if it has died already, the first wait says how
            socket.send_fds(self.socket, [b"s"], [slot.descriptor for slot in self.slots])


class Crew:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._members: list[_Member] = []
        self._awaited: _Member | None = None
        self.stopped = False

    def start(self, count: int, slots: int, context: Any, initialize: Callable[[int], None] | None) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context or "fork")
        for number in range(count):
            info = WorkerInfo(number, count, 0, self._recipe.dataset)
            self._members.append(_Member(self, number, context, slots, (self._recipe, info, initialize)))

    def batches(self, plan: Plan, convert: Callable[[Any], Any]) -> Iterator[tuple[Any, int]]:
        """Takes from the workers in turn. `convert` must copy the batch, which is in shared memory."""
        for member in self._members:
            if plan.batches is None:
                member.plan = Plan(f"{plan.seed} worker {member.number}", None)
            else:
                share = plan.batches[member.number :: len(self._members)]
                member.plan = Plan(plan.seed, share)
            member.answers_before_plan = member.answers
            with self._waiting_for(member):
                member.channel.send(member.plan)

        turns = deque(self._members)
        while turns:
            member = turns.popleft()
            with self._waiting_for(member):
                kind, value = member.channel.receive()
            slot = member.slots[(member.answers - member.answers_before_plan) % len(member.slots)]
            member.answers += 1
            if kind == "error":
                raise value[0] from WorkerTraceback(f"in loader worker {member.number}:\n{value[1]}")
            if kind == "batch":
                batch = convert(slot.get(value[0]))
                with contextlib.suppress(ConnectionError):  # it has failed on a later batch, and will say so in turn
                    member.channel.send(None)
                turns.append(member)
                yield batch, value[1]

    @contextlib.contextmanager
    def _waiting_for(self, member: _Member) -> Iterator[None]:
        self._awaited = member
        member.node.detail = f"{member.name}:{member.answers} {member.process.pid}"  # for a watcher to follow
        try:
            # Idle, because nothing is wrong until somebody needs the batch.
            with _native.Wait("loader", [member.node], idle=True):
                yield
        except ConnectionError:
            self._wait_for_exits([member], _GRACE_SECONDS)
            raise self._death_of(member) from None

    def check(self) -> None:
        """Raises if waiting any longer is pointless."""
        if self.stopped:
            raise RuntimeError("the loader has been stopped")
        for member in self._members:
            # One that has ended normally has sent an error, which is raised in its turn.
            if (code := member.process.exitcode) or (code == 0 and member is self._awaited and self._is_silent(member)):
                raise self._death_of(member)

    def _is_silent(self, member: _Member) -> bool:
        return member.shared[worker.ANSWERS] == member.answers

    def _death_of(self, member: _Member) -> RuntimeError:
        code = member.process.exitcode
        if code is None:
            how = "closed its connection"
        elif code >= 0:
            how = f"exited with code {code}"
        else:
            how = f"was killed by {_signal_name(-code)}"
        advice = ". The kernel does that when memory runs out" if code == -signal.SIGKILL else ""
        return RuntimeError(
            f"loader worker {member.number} (pid {member.process.pid}) {how}{self._doing(member)}{advice}"
        )

    def _doing(self, member: _Member) -> str:
        place, count = member.shared[worker.PLACE], member.shared[worker.ANSWERS] - member.answers_before_plan
        if place == worker.NOT_LOADING or member.plan is None:
            return ""
        if place == COLLATING:
            return " while collating a batch"
        if member.plan.batches is None:
            return f" while loading sample {place} of its stream"
        with contextlib.suppress(IndexError):  # it may have moved on between the two reads
            return f" while loading {describe(self._recipe.dataset, member.plan.batches[count][1][place])}"
        return ""

    def awaited(self) -> str:
        member = self._awaited
        return (
            f"loader worker {member.number} (pid {member.process.pid}){self._doing(member)}" if member else "a worker"
        )

    def stop(self) -> None:
        """Asks the workers to end, and wakes a thread that is in `batches`."""
        self.stopped = True
        for member in self._members:
            member.shared[worker.STOP] = 1
            with contextlib.suppress(OSError):
                member.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Returns within seconds, whatever the workers are doing."""
        self.stop()
        members, self._members, self._awaited = self._members, [], None
        try:
            self._wait_for_exits(members, _GRACE_SECONDS)
        finally:
            for member in members:
                if member.process.exitcode is None:
                    member.process.kill()
        self._wait_for_exits(members, _GRACE_SECONDS)
        for member in members:
            member.socket.close()
            for slot in member.slots:
                slot.close()
            if member.process.exitcode is None:
                # It is stuck in the kernel, as on a dead file server, and the interpreter would wait for it at exit.
                multiprocessing.process._children.discard(member.process)  # type: ignore[attr-defined]
            else:
                member.process.close()  # its pipes would otherwise stay open until the garbage is collected

    @staticmethod
    def _wait_for_exits(members: list[_Member], seconds: float) -> None:
        # Not `join`, which waits without a limit once a worker has closed its files.
        deadline = time.monotonic() + seconds
        while any(member.process.exitcode is None for member in members) and time.monotonic() < deadline:
            time.sleep(0.002)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
