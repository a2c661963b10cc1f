"""What torchrun, mpirun and srun tell a process about its place in a job."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# The innermost launcher first: srun may start torchrun.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_JOB = (("MASTER_PORT", "MASTER_ADDR"), ("PMIX_NAMESPACE",), ("OMPI_MCA_ess_base_jobid",))
_MOST_ANCESTORS = 8


def rank_and_size(variables: Mapping[str, str]) -> tuple[int, int] | None:
    for rank, size in _RANK_AND_SIZE:
        if variables.get(rank, "").isdecimal() and variables.get(size, "").isdecimal():
            return int(variables[rank]), int(variables[size])
    return None


def job_identity(variables: Mapping[str, str], pid: int) -> str:
    """Text that all ranks of a job share, on any host, and that no other running job has."""
    for names in _JOB:
        if all(name in variables for name in names):
            return " ".join(variables[name] for name in names)
    if "PMI_RANK" in variables and (address := _hydra_address(pid)):
        return address
    if "SLURM_JOB_ID" in variables:
        return f"{variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID', '')}"
    return f"children of {_parent(pid)}"


def _hydra_address(pid: int) -> str | None:
    """MPICH's launcher names the job in no variable, but gives each host's proxy its own address."""
    for _ in range(_MOST_ANCESTORS):
        pid = _parent(pid)
        words = _read(pid, "cmdline").split("\0")
        if "--control-port" in words[:-1]:
            return words[words.index("--control-port") + 1]
    return None


def _parent(pid: int) -> int:
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if len(fields) > 1 else 0


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
