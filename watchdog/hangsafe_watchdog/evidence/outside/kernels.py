"""Names the kernels that a stuck GPU is running, from a CUDA core dump. That breaks the job, so only a kill may ask."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from hangsafe._diagnosis.vocabulary import listed

from ..procfs import Process

_ENABLE, _PIPE, _FILE = "CUDA_ENABLE_USER_TRIGGERED_COREDUMP", "CUDA_COREDUMP_PIPE", "CUDA_COREDUMP_FILE"
_WITHOUT_MEMORY = "skip_global_memory,skip_shared_memory,skip_local_memory"
_TRIGGER_BYTES = 1 << 20  # the driver does not notice a short write
_DUMP_S, _SETTLE_S, _DEBUGGER_S = 8.0, 0.7, 15.0
_INVOCATION = re.compile(r"^[* ] *\d+ .*\(\d+,\d+,\d+\) +\(\d+,\d+,\d+\) +(.+?)(\(.*)? *$", re.MULTILINE)
_INNERMOST_FRAME = re.compile(r"^#\d+ +(?:0x\w+ in )?(.+?)(?:\(.*\))?<<<", re.MULTILINE)


def dump_variables(folder: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """What lets a job be dumped later. Nothing if no debugger could read the dump, or the user has set this up."""
    if _find_debugger() is None or any("COREDUMP" in name for name in variables if name.startswith("CUDA_")):
        return {}
    return {
        _ENABLE: "1",
        _PIPE: str(folder / "cuda-pipe-%p"),
        _FILE: str(folder / "cuda-core-%p"),
        "CUDA_COREDUMP_GENERATION_FLAGS": _WITHOUT_MEMORY,
    }


def running_kernels(process: Process) -> str:
    """A sentence that names them, or says why it cannot."""
    variables, debugger = process.variables(), _find_debugger()
    unnamed = f"the kernel that pid {process.pid} is stuck in cannot be named"
    if debugger is None:
        return f"{unnamed}: cuda-gdb was not found."
    pipe, core = (Path(variables.get(name, "").replace("%p", str(process.pid))) for name in (_PIPE, _FILE))
    # The job chose its environment, so a watcher with other rights does not write where that points.
    ours = (pipe.name, core.name) == (f"cuda-pipe-{process.pid}", f"cuda-core-{process.pid}")
    try:
        if not ours or os.stat(f"/proc/{process.pid}").st_uid != os.geteuid():
            return f"{unnamed}: that needs `hangsafe run --on-hang kill`."
        _dump(process, pipe, core)
        commands = ["-ex", f"target cudacore {core}", "-ex", "info cuda kernels", "-ex", "backtrace"]
        output = subprocess.run(
            [debugger, "-nx", "-batch", "-ex", "set width 0", *commands],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_DEBUGGER_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{unnamed}: {error}."
    finally:
        if ours:
            with contextlib.suppress(OSError):
                core.unlink()
    if names := kernel_names(output.stdout):
        quoted = listed([f'"{name}"' for name in names])
        return f"the GPU of pid {process.pid} was running kernel {quoted}. Any CUDA error after this comes from asking."
    return f"{unnamed}: the dump shows none running ({(output.stderr or output.stdout).strip()[-200:]})."


def kernel_names(debugger_output: str) -> list[str]:
    names = [match[1] for match in _INVOCATION.finditer(debugger_output)] or _INNERMOST_FRAME.findall(debugger_output)
    return list(dict.fromkeys(name.strip()[:200] for name in names))


def _dump(process: Process, pipe: Path, core: Path) -> None:
    deadline = time.monotonic() + _DUMP_S
    with open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "wb", buffering=0) as trigger:
        if not stat.S_ISFIFO(os.fstat(trigger.fileno()).st_mode):
            raise OSError(f"{pipe} is not a pipe")
        left = _TRIGGER_BYTES
        with contextlib.suppress(BrokenPipeError):
            while left > 0 and not core.exists() and time.monotonic() < deadline:
                left -= trigger.write(bytes(left)) or 0
                time.sleep(0.005)
    size, grew_at = 0, time.monotonic()
    while time.monotonic() < deadline and process.now():  # the driver aborts the process once the dump is complete
        if (latest := core.stat().st_size if core.exists() else 0) != size:
            size, grew_at = latest, time.monotonic()
        if size and time.monotonic() - grew_at > _SETTLE_S:
            break
        time.sleep(0.05)
    if not core.exists():
        raise OSError("the driver wrote no core dump")


def _find_debugger() -> str | None:
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("cuda-gdb", path=os.pathsep.join([*os.get_exec_path(), toolkit]))
