"""Ending a process whose GPU may be stuck.

Freeing memory, unloading a module and CUDA's own exit handler each wait for every running kernel, and a kernel cannot
be cancelled. The operating system can end one, so a process with a stuck stream skips all three.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterable

from hangsafe._device.cuda.stream import Stream
from hangsafe._record import runtime
from hangsafe.errors import DeadlockError

_PATIENCE_SECONDS = 5.0


def keep_for_good(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def finish(streams: Iterable[Stream]) -> None:
    """Gives the streams time for as long as they make progress. It calls nothing in CUDA that could block."""
    for stream in streams:
        if not _drains(stream):
            runtime.warn(f"exiting while the GPU is still busy. The last op to start was {stream.last_op()}")
            _skip_cuda_teardown()
            return


def _drains(stream: Stream) -> bool:
    """The project's own kernels always end, so only the work before the last explicit marker is in doubt."""
    while not stream.has_faulted:
        position = stream.words[:2]
        try:
            stream.node.wait(stream.last_marked, None, _PATIENCE_SECONDS)
            break
        except (TimeoutError, DeadlockError):
            if stream.words[:2] == position:
                return False
    return True


def _skip_cuda_teardown() -> None:
    # Other objects must still be finalised, or unclosed files would lose their last writes.
    candidates = (x for holder in gc.get_objects() for x in (holder, *gc.get_referents(holder)))
    keep_for_good([x for x in candidates if str(type(x).__module__).startswith("cupy")])
    # Exit handlers run last to first, and this one is passed the exit status.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
