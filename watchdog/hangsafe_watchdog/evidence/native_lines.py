"""Turns the native frames that the CUDA recorder takes in a program without Python into a line of its source."""

from __future__ import annotations

import functools
import itertools
import os
import re
import subprocess

NATIVE = "<native>\n"
_TIMEOUT_S = 5.0
_NVIDIAS_OR_SYSTEMS = re.compile(r"lib(cu|nccl|nv|c\.so|stdc\+\+)")
# What nvcc wraps a launch in, and the headers that a sync may be inlined from.
_NOT_THE_USERS = re.compile(r"\.stub\.c$|/tmpxft_|^/usr/include/|/include/(cuda|cub/|thrust/|crt/|cccl/|c\+\+/)")
_RUNTIMES_FUNCTION = re.compile(r"(\w+ )?(_*cuda[A-Z_]|libcudart|__cudart|__device_stub|__wrapper__device_stub|\?\?)")

Place = tuple[str, int, str]  # file, line and function


@functools.lru_cache(maxsize=1024)
def source_line(frames: str) -> Place:
    """Without debug information, the line is 0 and the file is the binary."""
    calls = [line.partition(" ")[::2] for line in frames.splitlines()[1:]]
    places = [
        place
        for binary, run in itertools.groupby(calls, key=lambda call: call[1])
        if not _NVIDIAS_OR_SYSTEMS.match(os.path.basename(binary))
        for place in _addr2line(binary, [address for address, _ in run])
    ]
    # nvcc's stub is called by a host function that has the kernel's own name and line.
    stubs = [number for number, place in enumerate(places) if "__device_stub" in place[2]]
    callers = [each for each in places[stubs[-1] + 2 if stubs else 0 :] if not _RUNTIMES_FUNCTION.match(each[2])]
    with_lines = [place for place in callers if place[1] and not _NOT_THE_USERS.search(place[0])]
    return next(iter(with_lines or callers or places), ("<unknown>", 0, "<unknown>"))


def _addr2line(binary: str, addresses: list[str]) -> list[Place]:
    """With inlined calls as frames of their own."""
    if not os.path.isfile(binary) or not all(re.fullmatch("[0-9a-f]+", each) for each in addresses):
        return []
    command = ["addr2line", "--functions", "--inlines", "--demangle", f"--exe={binary}", *addresses]
    try:
        lines = subprocess.run(command, capture_output=True, errors="replace", timeout=_TIMEOUT_S).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return [(binary, 0, "<unknown>")]
    places = []
    for function, position in zip(lines[::2], lines[1::2], strict=False):
        known = re.match(r"(.+):([1-9]\d*)", position)
        name = function.partition("(")[0] or function
        places.append((os.path.normpath(known[1]), int(known[2]), name) if known else (binary, 0, name))
    return places
