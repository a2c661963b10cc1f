"""What a reader of a report needs to know about the job and its host."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
from pathlib import Path
from typing import Any

from hangsafe._diagnosis.masking import Mask

from ..evidence import procfs
from ..evidence.jobs import Job
from ..evidence.procfs import Process

# Other variables are left out altogether, because no list of what secrets look like is complete.
_RELEVANT_VARIABLE = re.compile(
    r"(HANGSAFE|CUDA|CUDNN|CUBLAS|CUPY|NVIDIA|NCCL|GLOO|TORCH|TORCHELASTIC|PYTORCH|OMP|MKL|OPENBLAS|KMP|OMPI|PMI|MPICH"
    r"|UCX|FI|SLURM|POD|MASTER|LOCAL|LD|HF|WANDB)_.*|PYTHON.*|RANK|WORLD_SIZE|PATH|VIRTUAL_ENV|CONDA_PREFIX"
)
_GPU_LIBRARY = re.compile(r"/\S*/lib(?:cuda|cudart|cudnn|cublas|nvrtc|nccl|mpi)\.so\S*")
_PACKAGES = ["hangsafe", "numpy", "cupy-cuda12x", "cupy-cuda13x", "nvidia-cudnn-frontend", "torch", "py-spy"]


def environment_of(job: Job, process: Process) -> dict[str, Any]:
    """From the process at fault. If that has ended, from how the job was started."""
    command = process.command() if job.may_inspect(process) else []
    variables = (command and process.variables()) or job.variables
    relevant = {name: variables[name] for name in sorted(variables) if _RELEVANT_VARIABLE.fullmatch(name)}
    facts = {
        "command": Mask(variables).command(command or job.command),
        "directory": command and procfs.link(process.pid, "cwd"),
        "executable": command and procfs.link(process.pid, "exe"),
        "libraries": command and sorted(set(_GPU_LIBRARY.findall(procfs.read(process.pid, "maps")))),
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpus": len(os.sched_getaffinity(0)),
        "load": " ".join(f"{load:.2f}" for load in os.getloadavg()),
        "nvidia_driver": _nvidia_driver(),
        "watcher": {"python": platform.python_version(), **{name: v for name in _PACKAGES if (v := version_of(name))}},
        "variables": Mask(variables).variables(relevant),
    }
    return {name: value for name, value in facts.items() if value}


@functools.cache
def version_of(package: str) -> str | None:
    from importlib import metadata  # slow to import, and needed only for a report

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _nvidia_driver() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"\b\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            return found[0]
    return ""
