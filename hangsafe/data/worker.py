"""A loader's worker process.

It receives a plan for each epoch, and answers with ("batch", ...) for each batch and then ("end", None), or with
("error", ...). It fills its slots in turn, and waits for a message that frees one before it uses that again.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from hangsafe import _native
from hangsafe.data import loading, randomness
from hangsafe.data.channel import Channel, Slot
from hangsafe.data.datasets import describe
from hangsafe.data.loading import COLLATING, Plan, Recipe, WorkerInfo

# The words that a worker shares with its loader.
STOP, ANSWERS, PLACE = range(3)
NOT_LOADING = -2
_DETAIL_BYTES = 108
_PARENT_CHECK_MS = 1000


class _Stopped(BaseException):
    """The loader wants no more batches."""


def main(
    connection: socket.socket,
    shared: Any,
    name: str,
    slot_count: int,
    recipe: Recipe,
    info: WorkerInfo,
    initialize: Callable[[int], None] | None,
) -> None:
    gc.freeze()  # collecting the parent's garbage would copy its pages, and run finalizers that are not ours
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the whole group, and is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_follow_parent, name="loader-parent-check", daemon=True).start()
    connection.setblocking(True)
    with contextlib.suppress(ConnectionError, _Stopped):
        _, descriptors, _, _ = socket.recv_fds(connection, 1, slot_count)
        slots = [Slot(descriptor) for descriptor in descriptors]
        _Worker(Channel(connection), shared, name, slots, recipe).serve(info, initialize)


def _follow_parent() -> None:
    """Ends a worker that is stuck in a sample when its parent is killed."""
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    ending = select.poll()
    ending.register(parent.sentinel)
    # The parent's other children may keep the sentinel open.
    with _native.Wait("loader-idle", provable=False, idle=True):  # or a watcher expects this thread to free the worker
        while not ending.poll(_PARENT_CHECK_MS) and os.getppid() == parent_id:
            pass
    os._exit(1)


class _Worker:
    def __init__(self, channel: Channel, shared: Any, name: str, slots: list[Slot], recipe: Recipe) -> None:
        self._channel, self._shared, self._name, self._slots, self._recipe = channel, shared, name, slots, recipe
        # Named for the answer that it is working on. A watcher joins it to the loader's wait for that answer.
        self._node = _native.Node("sample", f"{name}:0")
        self._node.detail = "its start-up"
        self._node.hold()
        self._node.publish()

    def serve(self, info: WorkerInfo, initialize: Callable[[int], None] | None) -> None:
        plan: Plan = self._receive()
        try:
            info.seed = randomness.seed_process(plan.seed)
            _introduce(info)
            if initialize is not None:
                self._node.detail = "worker_init_fn"
                initialize(info.id)
            while True:
                self._run(plan)
                while (plan := self._receive()) is None:
                    pass  # the last slots were freed
                info.seed = randomness.seed_process(plan.seed)
        except Exception as error:
            self._answer("error", (_portable(error), traceback.format_exc()))

    def _run(self, plan: Plan) -> None:
        batches = self._recipe.batches(plan, self._announce)
        for count in itertools.count():
            loaded = next(batches, None)
            if loaded is None:
                return self._answer("end", None)
            if count >= len(self._slots):
                self._receive()
            self._answer("batch", (self._slots[count % len(self._slots)].put(loaded[0]), loaded[1]))

    def _announce(self, place: int, index: Any) -> None:
        if self._shared[STOP]:
            raise _Stopped
        self._shared[PLACE] = place
        text = describe(self._recipe.dataset, index)
        self._node.detail = _shortened(f"the batch that starts with {text}" if place == COLLATING else text)
        self._node.progress()

    def _answer(self, kind: str, value: Any) -> None:
        self._shared[PLACE] = NOT_LOADING
        self._shared[ANSWERS] += 1
        # Renamed first: once the answer is out, nothing that this process waits for holds it up.
        self._node.name = f"{self._name}:{self._shared[ANSWERS]}"
        self._node.detail = "its next batch"
        self._channel.send((kind, value))

    def _receive(self) -> Any:
        with _native.Wait("loader-idle", provable=False, idle=True):
            return self._channel.receive()


def _introduce(info: WorkerInfo) -> None:
    loading.worker_info = info
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
        torch.utils.data._utils.worker._worker_info = info  # what torch.utils.data.get_worker_info returns


def _shortened(text: str) -> str:
    """Fits the journal, and keeps the end of a path."""
    data = text.encode(errors="replace")
    if len(data) > _DETAIL_BYTES:
        head = text.partition("(")[0].encode(errors="replace")[: _DETAIL_BYTES // 2] + b"(..."
        data = head + data[len(head) - _DETAIL_BYTES :]
    return data.decode(errors="ignore")


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
