"""What a case needs of this machine, and the command that starts it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from .catalog import LAUNCHERS, Case

# Open MPI refuses root, and more ranks than cores. Other launchers ignore these.
MPI_VARIABLES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_GPU_PROBE = "import hangsafe.cuda as cuda; raise SystemExit(not cuda.is_available())"


def needs_of(case: Case) -> list[str]:
    return list(dict.fromkeys([*case.needs, *filter(None, [case.launcher])]))


def missing(case: Case) -> list[str]:
    return [need for need in needs_of(case) if not _has(need)]


def command(case: Case, script: Path) -> list[str]:
    if case.launcher == "mpiexec":
        start = [_mpiexec() or "mpiexec", "-n", str(case.ranks), sys.executable]
    elif case.launcher == "torchrun":
        start = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"]
    else:
        start = [sys.executable]
    return [*start, str(script), *case.arguments]


def _mpiexec() -> str | None:
    """One that was installed beside this Python is the one that its mpi4py goes with."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


@cache
def _has(need: str) -> bool:
    if need == "gpu":
        # In a child, since this process loads neither NumPy nor CuPy.
        return subprocess.run([sys.executable, "-c", _GPU_PROBE], capture_output=True).returncode == 0
    if need == "nvcc":
        return shutil.which(need) is not None
    if need in LAUNCHERS:
        return _mpiexec() is not None if need == "mpiexec" else _has("torch")
    return importlib.util.find_spec(need) is not None
