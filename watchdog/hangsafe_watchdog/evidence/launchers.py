"""What the variables of Slurm, torchrun, MPI and Kubernetes say about a job."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence

from hangsafe._base.launchers import job_identity, rank_and_size
from hangsafe._diagnosis.describe import job_name

MAX_NAME = 100

# What launchers fill in when nobody has chosen a name. The script's name says more.
_NO_NAME = re.compile(r"|none|default|interactive|wrap|sbatch|(ba|z|tc)?sh|python[\d.]*|hangsafe|[\da-f-]{36}")


def name_of(command: Sequence[str], variables: Mapping[str, str]) -> str:
    names = [variables.get("SLURM_JOB_NAME", ""), variables.get("TORCHELASTIC_RUN_ID", "")]
    if "KUBERNETES_SERVICE_HOST" in variables:
        names += [variables.get(name, "") for name in ("JOB_NAME", "POD_NAME", "HOSTNAME")]
    return next((name for name in names if not _NO_NAME.fullmatch(name)), job_name(command))[:MAX_NAME]


def job_key(variables: Mapping[str, str], pid: int) -> str | None:
    """The same for all of one launch's ranks. None for a process that is not one of several ranks."""
    if "SLURM_STEP_ID" not in variables:  # a batch script is given a rank too, but what it starts are not ranks
        variables = {name: value for name, value in variables.items() if name != "SLURM_PROCID"}
    _, size = rank_and_size(variables) or (0, 1)
    return hashlib.sha256(ascii(job_identity(variables, pid)).encode()).hexdigest()[:16] if size > 1 else None
