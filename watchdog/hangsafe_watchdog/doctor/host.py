"""Permissions, room and settings."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from hangsafe._base import settings

from ..evidence import stacks
from ..evidence.journals import ROOM_FOR_JOURNALS, has_room
from ..evidence.procfs import Process
from . import Finding

_MB = 1 << 20
_ROOM_FOR_BATCHES = 1024 * _MB

# A variable, the values that are risky (None for any but 0), and why.
_RISKY = [
    ("CUDA_LAUNCH_BLOCKING", None, "every launch waits: training is slow, and kernels that must overlap deadlock"),
    ("CUDA_DEVICE_MAX_CONNECTIONS", {"1"}, "all streams share one queue, so a kernel that waits can block the others"),
    ("CUDA_VISIBLE_DEVICES", {"", "-1"}, "every GPU is hidden"),
    ("NCCL_P2P_DISABLE", None, "GPUs exchange data through the host, which is slower"),
    ("NCCL_SHM_DISABLE", None, "ranks on one host may fall back on the network, which is slower"),
    ("NCCL_IB_DISABLE", None, "hosts exchange data over sockets, which is slower than InfiniBand"),
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", {"0"}, "PyTorch waits for ever after a failed collective"),
    ("HANGSAFE_ENGINE", {"naive"}, "ops run one at a time, which is meant for debugging"),
    ("HANGSAFE_MARKERS", {"0", "off", "false", "no"}, "a stalled stream's report cannot name the op"),
]


def check(variables: Mapping[str, str]) -> Iterator[Finding]:
    yield check_ptrace()
    yield check_shared_memory(Path("/dev/shm"))
    try:
        given = settings.load(variables)
    except ValueError as error:
        yield Finding("problem", "settings", str(error), "correct or unset it; no job starts with it")
        given = settings.load({})
    for warning in settings.unknown_variables(variables):
        yield Finding("warning", "settings", warning, "correct it, unless it is another program's")
    yield _check_folder("journals", Path(given.journal_dir), "HANGSAFE_JOURNAL_DIR")
    yield _check_folder("reports", Path(given.report_dir), "HANGSAFE_REPORT_DIR")
    yield from list(_risky(variables)) or [Finding("ok", "settings", "none of the known risky variables is set")]


def check_ptrace() -> Finding:
    """Tries it, on a process that is no more py-spy's child than a job is."""
    if stacks.find_py_spy() is None:
        return Finding("warning", "ptrace", "py-spy was not found, so there are no native stacks", "pip install py-spy")
    command = [sys.executable, "-ISc", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        child.stdout.readline()
        dumps = stacks.collect([Process.find(child.pid) or Process(0, 0)], [], paused=[])
    if dumps.stacks:
        return Finding("ok", "ptrace", "allowed, so reports have py-spy's stacks")
    reason = dumps.notes[0].partition(": ")[2].rstrip(".") if dumps.notes else "py-spy gave no stacks"
    if reason != stacks.HOW_TO_ALLOW:
        return Finding("warning", "ptrace", reason, "pip install --upgrade py-spy")
    fix = "in Docker, add `--cap-add SYS_PTRACE`; on a host, `sudo sysctl kernel.yama.ptrace_scope=0`, or use root"
    return Finding("warning", "ptrace", "refused, so reports have verdicts and lines, but no native stacks", fix)


def check_shared_memory(path: Path) -> Finding:
    fix = f"in Docker, add `--shm-size 8g`; on a host, remove stale files from {path}"
    try:
        usage = shutil.disk_usage(path)
    except OSError as error:
        return Finding("problem", str(path), error.strerror or str(error), fix)
    room = f"{usage.free // _MB:,} of {usage.total // _MB:,} MB free"
    if usage.free < ROOM_FOR_JOURNALS:
        return Finding("problem", str(path), f"{room}, and each job's journal needs 2 MB", fix)
    if usage.free < _ROOM_FOR_BATCHES:
        return Finding("warning", str(path), f"{room}: enough for journals, but loaders and NCCL can run out", fix)
    return Finding("ok", str(path), room)


def _check_folder(subject: str, folder: Path, variable: str) -> Finding:
    fix = f"set {variable} to a folder of your own"
    if problem := why_unwritable(folder):
        return Finding("problem", subject, f"cannot write into {folder}: {problem}", fix)
    if subject == "journals" and folder.exists() and folder.stat().st_uid not in (0, os.geteuid()):
        return Finding("problem", subject, f"{folder} belongs to another user", fix)
    if subject == "journals" and not has_room(folder):
        fix = f"make room there, or set {variable} to another folder"
        return Finding("problem", subject, f"{folder} has under {ROOM_FOR_JOURNALS // _MB} MB free", fix)
    return Finding("ok", subject, str(folder))


def why_unwritable(folder: Path) -> str | None:
    """The folder need not exist yet, and is not made."""
    try:
        nearest = next(path for path in [folder, *folder.parents] if os.path.exists(path))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        return error.strerror
    return None


def _risky(variables: Mapping[str, str]) -> Iterator[Finding]:
    for name, values, why in _RISKY:
        value = variables.get(name)
        if value is not None and (value.lower() in values if values else value not in ("", "0")):
            yield Finding("warning", "settings", f"{name}={value}: {why}", f"unset {name}, unless that is meant")
