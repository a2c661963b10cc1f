"""Finds the library that a thread is blocked in, or polls the clock for, from the addresses on its stack.

If reading the clock takes a system call, a pause nearly always finds such a thread in the vDSO, from which py-spy loses
the caller. But /proc gives a paused thread's stack pointer, and the caller's address lies just above that.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from .. import procfs
from . import memory

_POLL_S = 0.002
_WORDS = 32  # cover the frames of the vDSO and of libc
_LIBC_WORDS = 4  # at most, in the frame of its clock_gettime
_LIBC = ("libc.so", "libc-")

_BLOCKED_WORDS = 192
_SYSTEM = (*_LIBC, "libpthread", "libstdc++", "libgcc", "ld-", "[vdso]")


def blocked_library(pid: int, tid: int) -> str:
    """Such as "libgomp (torch)". Empty if the interpreter itself waits."""
    fields = procfs.read(pid, f"task/{tid}/syscall").split()
    if len(fields) < 3:
        return ""
    code = [each for each in procfs.mappings(pid) if "x" in each.permissions and each.path]
    for word in int(fields[-1], 16), *(memory.unpack(pid, int(fields[-2], 16), f"{_BLOCKED_WORDS}Q") or ()):
        path = next((each.path for each in code if 0 <= word - each.start < each.size), "")
        name = os.path.basename(path)
        if name.startswith(("python", "libpython")):
            return ""
        if path and not name.startswith(_SYSTEM):
            package = path.partition("-packages/")[2].partition("/")[0].removesuffix(".libs").strip("_")
            library = name.partition(".")[0].partition("-")[0]
            return f"{library} ({package})" if package and library.startswith("lib") else package or library
    return ""


@contextlib.contextmanager
def clock_callers(pid: int, tid: int) -> Iterator[list[set[str]]]:
    """Collects the likely callers each time that something else pauses the thread in the vDSO."""
    code = [each for each in procfs.mappings(pid) if "x" in each.permissions and each.path]
    callers, done = list[set[str]](), threading.Event()

    def library_at(address: int) -> str:
        return next((os.path.basename(each.path) for each in code if 0 <= address - each.start < each.size), "")

    def poll() -> None:
        while not done.wait(_POLL_S):
            fields = procfs.read(pid, f"task/{tid}/syscall").split()  # "running", or it ends with the two pointers
            if len(fields) >= 3 and library_at(int(fields[-1], 16)) == "[vdso]":
                words = memory.unpack(pid, int(fields[-2], 16), f"{_WORDS}Q") or ()
                callers.append(_callers_of_libc([library_at(word) for word in words]))

    poller = threading.Thread(target=poll, name="clock callers", daemon=True)
    poller.start()
    try:
        yield callers
    finally:
        done.set()
        poller.join()


def _callers_of_libc(libraries: list[str]) -> set[str]:
    """Unused words keep old addresses, so only one that closely follows a return into libc counts."""
    after = (libraries[at + 1 :][:_LIBC_WORDS] for at, name in enumerate(libraries) if name.startswith(_LIBC))
    return {next(filter(None, names), "") for names in after}
