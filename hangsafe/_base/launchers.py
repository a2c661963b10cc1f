"""What torchrun, mpirun and srun tell a process about its place in a job."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Each launcher with its names for the rank, the world's size and the local rank. The innermost comes first, since srun
# may start torchrun.
_LAUNCHERS = (
    ("torchrun", "RANK", ("WORLD_SIZE",), "LOCAL_RANK"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpirun", "PMI_RANK", ("PMI_SIZE",), "MPI_LOCALRANKID"),
    ("srun", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), "SLURM_LOCALID"),
)
_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here
_MOST_ANCESTORS = 8


def launchers_of(variables: Mapping[str, str]) -> list[tuple[str, str, tuple[str, ...], str]]:
    """Those that have given this process a rank, innermost first."""
    return [each for each in _LAUNCHERS if each[1] in variables and (each[0] != "srun" or _is_srun_task(variables))]


def _is_srun_task(variables: Mapping[str, str]) -> bool:
    """A batch script and salloc's shell are told that they are task 0 of many too, but the others never start."""
    if (step := variables.get("SLURM_STEP_ID", "")).isdecimal():
        return int(step) < _FIRST_SPECIAL_STEP
    return "SLURM_STEP_NUM_TASKS" in variables or variables["SLURM_PROCID"] != "0"


def rank_and_size(variables: Mapping[str, str]) -> tuple[int, int] | None:
    for _, rank, sizes, _ in launchers_of(variables):
        size = next((variables[name] for name in sizes if name in variables), "")
        if variables[rank].isdecimal() and size.isdecimal():
            return int(variables[rank]), int(size)
    return None


def job_identity(variables: Mapping[str, str], pid: int | str = "self") -> str:
    """Text that all ranks of a job share, on any host, and that no other running job has. `pid` is /proc's."""
    if "MASTER_ADDR" in variables and "MASTER_PORT" in variables:
        return address_identity(variables["MASTER_ADDR"], variables["MASTER_PORT"], pid)
    for name in _MPI_JOB:
        if name in variables:
            return variables[name]
    if "PMI_RANK" in variables and (address := _hydra_address(pid)):
        return address
    if "SLURM_JOB_ID" in variables:
        return f"{variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID', '')}"
    return f"children of {_parent(pid)}"


def address_identity(host: str, port: object, pid: int | str = "self") -> str:
    """Each network namespace of each machine has a loopback address of its own."""
    if not is_loopback(host):
        return f"{port} {host}"
    try:
        namespace = os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        namespace = ""
    return f"{port} {host} {namespace} {boot_id()}"


def boot_id() -> str:
    return _read("sys", "kernel/random/boot_id").strip()


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def first_host(variables: Mapping[str, str]) -> str:
    """Where rank 0 runs, or "" if the launcher does not say. In Slurm's lists, "gpu[07-09,12],big1" begins at gpu07."""
    if host := variables.get("MASTER_ADDR"):
        return host
    first, *ranges = (variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST", "")).split("[")
    for numbers, _, rest in (each.partition("]") for each in ranges):
        first += numbers.replace("-", ",").partition(",")[0] + rest
    return first.partition(",")[0]


def _hydra_address(pid: int | str) -> str | None:
    """MPICH's launcher names the job in no variable, but gives each host's proxy its own address."""
    for _ in range(_MOST_ANCESTORS):
        pid = _parent(pid)
        words = _read(pid, "cmdline").split("\0")
        if "--control-port" in words[:-1]:
            return words[words.index("--control-port") + 1]
    return None


def _parent(pid: int | str) -> int:
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if len(fields) > 1 else 0


def _read(pid: int | str, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
