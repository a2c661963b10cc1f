"""MPICH removes its shared memory only in MPI_Finalize, so each killed job would leave megabytes in /dev/shm."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from ..evidence.journals import unlink
from ..evidence.procfs import read

_MPICH_SEGMENT = re.compile(r" (/dev/shm/mpich_shm_\w+)$", re.MULTILINE)


def mapped_by(pids: Iterable[int]) -> set[str]:
    return {path for pid in pids for path in _MPICH_SEGMENT.findall(read(pid, "maps"))}


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        unlink(Path(path))
