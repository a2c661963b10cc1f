"""Collectives on CPU tensors, through mpi4py.

A blocking MPI call cannot be interrupted and burns a core. So collectives are non-blocking ones, run one after another:
the caller polls briefly, and then sleeps in a recorded wait while a thread polls for it.

MPI does not check that ranks make the same call, and can mix their data if they do not. Each collective therefore
starts by comparing a digest of the call.
"""

from __future__ import annotations

import collections
import hashlib
import importlib.util
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hangsafe import _native, collectives
from hangsafe._base import settings
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import read, write
from hangsafe.dist.calls import Call, Finish, ReduceOp, grace_seconds
from hangsafe.dist.errors import DistError, by_rank, flush_output

_SPIN_SECONDS = 0.002
_TRANSFER_SPIN_SECONDS = 1.0  # MPI moves data only while it is polled
_LONGEST_SLEEP = 0.01
_END_AFTER = 10.0  # seconds that a rank gets to handle its error
_FORWARDING_SECONDS = 0.5  # for the launcher to pass on a rank's last output
_TEXT_BYTES = 256
_PIECE_BYTES = 8 << 20
_OPS = {ReduceOp.SUM: "SUM", ReduceOp.PRODUCT: "PROD", ReduceOp.MAX: "MAX", ReduceOp.MIN: "MIN"}


def is_installed() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


class _Transfer:
    def __init__(self, steps: Iterator[Any], op: collectives.Op | None) -> None:
        self.steps = steps  # gives the requests to wait for, in turn
        self.op = op
        self.request: Any = None
        self.is_done = False
        if op is None:  # the other ranks may have any amount of work left
            self.wait = _native.Wait("collective", name="exit", provable=False, idle=True)
        else:
            self.wait = _native.Wait("collective", [op.node], raisable=True)


class Mpi:
    def __init__(self, record: collectives.World, fail: Callable[[Exception], None]) -> None:
        """Blocks until every rank has started."""
        from mpi4py import MPI

        self._mpi: Any = MPI
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise DistError("MPI was started for one thread only, expected MPI_THREAD_SERIALIZED or MULTIPLE")
        self.communicator: Any = MPI.COMM_WORLD.Dup()  # the user's own calls never match ours
        self._farewell: Any = MPI.COMM_WORLD.Dup()  # still works when a collective on the other is stuck
        self.rank: int = self.communicator.rank
        self.size: int = self.communicator.size
        self.is_broken = False  # a collective has begun that will never end
        self._group = record.group("mpi")
        self._fail_world = fail
        self._error: Exception | None = None
        self._queue: collections.deque[_Transfer] = collections.deque()
        self._polling = threading.Lock()
        self._moved_at = 0.0
        self._spin_for = _SPIN_SECONDS
        self._idle = _native.Wait("collective", name="work", provable=False, idle=True)
        threading.Thread(target=self._serve, name="MPI progress", daemon=True).start()

    def start(self, call: Call, source: Array, target: Array, overlaps: bool) -> Finish:
        requests = self._requests(call, read(source), write(target))
        transfer = self._submit(self._steps(call, requests), call.enqueue(self._group))
        if overlaps:
            self._advance()
            self._idle.wake()
        return lambda: self._finish(transfer)

    def barrier(self) -> None:
        call = Call("barrier")
        self._finish(self._submit(self._steps(call), call.enqueue(self._group)))

    def fail(self, error: Exception) -> None:
        """Makes every wait, now and later, raise `error`."""
        self._error = self._error or error
        for transfer in list(self._queue):
            self.is_broken = True
            transfer.wait.wake()
        self._idle.wake()

    def leave(self, has_failed: bool) -> None:
        """MPI_Finalize would wait for ever if another rank is in a collective, so this meets them first."""
        if self._mpi.Is_finalized():
            return
        if not self.is_broken:
            transfer = self._submit(self._steps(Call("exit")), None)
            self._idle.wake()
            limit = time.monotonic() + (grace_seconds() if has_failed else math.inf)
            with transfer.wait:
                while not (transfer.is_done or self.is_broken) and time.monotonic() < limit:
                    time.sleep(_LONGEST_SLEEP)
            if transfer.is_done:
                return
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        self._let_others_finish()

    def _let_others_finish(self) -> None:
        """The launcher kills every rank when one aborts, and they may still be handling their errors."""
        flush_output()
        with self._polling, _native.Wait("collective", name="exit", provable=False, idle=True):
            self.is_broken = True
            request, limit = self._farewell.Ibarrier(), time.monotonic() + grace_seconds()
            while not request.Test() and time.monotonic() < limit:
                time.sleep(_LONGEST_SLEEP)
            time.sleep(_FORWARDING_SECONDS)

    def _end_job(self) -> None:
        """For a rank that does not end by itself after a failure. MPI cannot cancel a collective."""
        time.sleep(_END_AFTER)
        print(f"hangsafe: rank {self.rank} ends the MPI job, which cannot go on", file=sys.stderr)
        flush_output()
        time.sleep(_FORWARDING_SECONDS)
        os._exit(1)

    def _submit(self, steps: Iterator[Any], op: collectives.Op | None) -> _Transfer:
        transfer = _Transfer(steps, op)
        self._queue.append(transfer)
        return transfer

    def _steps(self, call: Call, requests: Iterator[Any] | None = None) -> Iterator[Any]:
        text = str(call).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
        extremes = np.array([digest, -digest], np.int64)
        self._spin_for = _SPIN_SECONDS
        yield self.communicator.Iallreduce(self._mpi.IN_PLACE, extremes, self._mpi.MAX)
        if extremes[0] != -extremes[1]:
            yield from self._disagree(text)
        if requests is not None:
            self._spin_for = _TRANSFER_SPIN_SECONDS
            yield from requests

    def _requests(self, call: Call, values: Any, out: Any) -> Iterator[Any]:
        """Moves the data in pieces, each of which is progress, so that a long transfer is not taken for a stall."""
        communicator, mpi = self.communicator, self._mpi
        if call.kind == "all_reduce":
            for piece in _pieces(out.reshape(-1)):
                yield communicator.Iallreduce(mpi.IN_PLACE, piece, getattr(mpi, _OPS[call.op]))
        elif call.kind == "broadcast":
            for piece in _pieces(_as_bytes(out)):
                yield communicator.Ibcast(piece, call.root)
        else:
            rows = _as_bytes(out).reshape(self.size, values.nbytes)
            for piece, places in zip(_pieces(_as_bytes(values)), _pieces(rows), strict=True):
                gathered = np.empty(places.shape, np.uint8)
                yield communicator.Iallgather(piece, gathered)
                places[...] = gathered

    def _disagree(self, text: bytes) -> Iterator[Any]:
        texts = np.zeros(self.size, f"S{_TEXT_BYTES}")
        own = np.array([text], texts.dtype)
        yield self.communicator.Iallgather(_as_bytes(own), _as_bytes(texts))
        options = settings.current()
        is_left_to_watcher = options.watcher and options.on_hang != "raise"
        yield _Timer(math.inf if is_left_to_watcher else grace_seconds())
        raise DistError(f"the ranks made different calls: {by_rank([each.decode() for each in texts])}")

    def _finish(self, transfer: _Transfer) -> None:
        limit = time.monotonic() + _SPIN_SECONDS
        while not transfer.is_done and self._error is None and time.monotonic() < limit:
            self._advance()
            os.sched_yield()
        if not transfer.is_done and self._error is None:
            self._idle.wake()
            try:
                with transfer.wait:
                    transfer.wait.block()
            except Exception as error:
                self._fail_world(error)
                raise
        if not transfer.is_done:
            assert self._error is not None
            self.fail(self._error)
            raise self._error

    def _advance(self) -> None:
        if not self._polling.acquire(blocking=False):
            return
        try:
            while self._queue and not self.is_broken and self._step(self._queue[0]):
                self._moved_at = time.monotonic()
        except DistError as error:
            self.is_broken = True
            self._fail_world(error)
        except self._mpi.Exception as error:
            self.is_broken = True
            self._fail_world(DistError(f"MPI failed on rank {self.rank}: {error}"))
        finally:
            self._polling.release()

    def _step(self, transfer: _Transfer) -> bool:
        if transfer.request is not None and not transfer.request.Test():
            return False
        transfer.request = next(transfer.steps, None)
        if transfer.request is None:
            self._queue.popleft()
            transfer.is_done = True
            transfer.wait.wake()
            if transfer.op is not None:
                transfer.op.finish()
        elif transfer.op is not None:
            transfer.op.node.progress()
        return True

    def _serve(self) -> None:
        while True:
            with self._idle:
                self._idle.block()
            # Inside a recorded wait, so that polling is never taken for progress.
            with _native.Wait("collective", name="polling", provable=False, idle=True):
                while self._queue and not self.is_broken:
                    self._advance()
                    quiet = time.monotonic() - self._moved_at
                    if quiet < self._spin_for:
                        os.sched_yield()
                    else:
                        time.sleep(min(quiet / 32, _LONGEST_SLEEP))
                if self.is_broken:
                    self._end_job()


class _Timer:
    """Stands in for a request."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def Test(self) -> bool:
        return time.monotonic() >= self._end


def _pieces(values: Any) -> Iterator[Any]:
    """Along the last axis."""
    step = _PIECE_BYTES // values.itemsize
    return (values[..., start : start + step] for start in range(0, values.shape[-1], step))


def _as_bytes(values: Any) -> Any:
    return values.reshape(-1).view(np.uint8)
