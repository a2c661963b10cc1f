"""Which rank this process is, by the variables that its launcher set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from hangsafe._base.launchers import first_host, launchers_of
from hangsafe.dist.errors import DistError


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launcher: str = ""  # empty for a process that was started by itself
    has_mpi: bool = False


def find_place(variables: Mapping[str, str]) -> Place:
    """Under MPI, RANK and WORLD_SIZE are taken as claims, which `hs.dist.init` checks against MPI's own numbers."""
    has_mpi = "TORCHELASTIC_RUN_ID" not in variables and any(
        name in variables for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
    )
    found = launchers_of(variables)
    if not found:
        if _number(variables, "WORLD_SIZE", 1) != 1:
            raise DistError(f"WORLD_SIZE is {variables['WORLD_SIZE']}, but RANK is not set")
        if has_mpi:
            raise DistError(f"PMIX_RANK is {variables['PMIX_RANK']}, but RANK and WORLD_SIZE are not set")
        return Place()
    launcher, rank_name, size_names, _ = found[0]
    size_name = next((name for name in size_names if name in variables), None)
    if size_name is None:
        raise DistError(f"{rank_name} is {variables[rank_name]}, but {size_names[0]} is not set")
    rank, size = _number(variables, rank_name, 0), _number(variables, size_name, 1)
    if rank >= size and not has_mpi:
        raise DistError(f"rank {rank} is outside the world: {rank_name} must be less than {size_name}, which is {size}")
    local_name = next((names[3] for names in found if names[3] in variables), "")
    return Place(rank, size, _number(variables, local_name, 0), found[-1][0] if has_mpi else launcher, has_mpi)


def _number(variables: Mapping[str, str], name: str, default: int) -> int:
    text = variables.get(name, str(default)).strip()
    if not (text.isascii() and text.isdigit()):
        raise DistError(f"{name} is {text!r}, expected a whole number of 0 or more")
    return int(text)


def meeting_point(variables: Mapping[str, str], port: int | None) -> tuple[str, int]:
    """Where rank 0 listens for the others, when there is no MPI to introduce them."""
    host = first_host(variables)
    if not host:
        raise DistError("MASTER_ADDR is not set: set it to the host of rank 0")
    if port is None and "MASTER_PORT" in variables:
        port = _number(variables, "MASTER_PORT", 0)
        if "TORCHELASTIC_RUN_ID" in variables and 0 < port < 65536:
            # torchrun's own store listens there, and the ports beside it are what people give to their other jobs.
            port = port % 10000 + (20000 if 10000 <= port < 20000 else 10000)
    elif port is None and "SLURM_JOB_ID" in variables:
        job, step = _number(variables, "SLURM_JOB_ID", 0), _number(variables, "SLURM_STEP_ID", 0)
        port = 20000 + (job * 16 + step) % 10000
    if port is None or not 0 < port < 65536:
        raise DistError(f"got the port {port} to meet rank 0 at: set MASTER_PORT to a free one, from 1 to 65535")
    return host, port
