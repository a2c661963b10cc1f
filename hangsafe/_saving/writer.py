"""What a process owes as the writer of a folder of checkpoints: to be the only one, and not to hide a failure."""

from __future__ import annotations

import ctypes
import fcntl
import multiprocessing
import os
import sys
import weakref
from pathlib import Path

from hangsafe import _native, engine
from hangsafe._record import runtime

unwritten: dict[object, Path] = {}  # by its writer, each checkpoint that is not on disk, unless the job has been told
_claims: weakref.WeakValueDictionary[tuple[int, int], Claim] = weakref.WeakValueDictionary()


class Claim:
    """A lock on the folder itself, which leaves no file behind. It ends with this object or with the process."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        self.release.atexit = False  # the last checkpoint may still be on its way
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise FileExistsError(
                f"{folder}: another process is saving checkpoints here: stop it, or use another folder"
            ) from None
        except OSError:
            pass  # Not every file system has locks. The other's checkpoints still give it away.


def claim(folder: Path) -> Claim:
    status = folder.stat()
    key = status.st_dev, status.st_ino
    found = _claims[key] = _claims.get(key) or Claim(folder)
    return found


def _forget_in_child() -> None:
    """A loader's worker must not keep the folder locked against the job's restart."""
    for each in list(_claims.values()):
        each.release()
    _claims.clear()
    unwritten.clear()


def _fail_if_unwritten() -> None:
    if unwritten:
        engine._finish_at_exit()
    if not unwritten:
        return
    runtime.warn(f"exiting with an error, because {' and '.join(map(str, unwritten.values()))} could not be written")
    if multiprocessing.parent_process() is not None:  # which ends with os._exit
        _native.stop()
        sys.stdout.flush()
        os._exit(1)
    if not hasattr(sys, "last_value"):  # an uncaught exception gives a status of its own
        # An exit handler cannot set Python's status, and os._exit would skip the other handlers. C's run after those.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


os.register_at_fork(after_in_child=_forget_in_child)
runtime.at_exit(_fail_if_unwritten)
