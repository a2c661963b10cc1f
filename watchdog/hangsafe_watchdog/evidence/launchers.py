"""What the variables of Slurm, torchrun, MPI and Kubernetes say about a job."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence

from hangsafe._base.launchers import job_identity, rank_and_size
from hangsafe._diagnosis.describe import job_name

MAX_NAME = 100
LABELS = ("slurm_job_id", "pod", "namespace", "container")

# What launchers fill in when nobody has chosen a name. The script's name says more.
_NO_NAME = re.compile(r"|none|default|interactive|wrap|sbatch|(ba|z|tc)?sh|python[\d.]*|hangsafe|[\da-f-]{36}")


def name_of(command: Sequence[str], variables: Mapping[str, str]) -> str:
    names = [variables.get("SLURM_JOB_NAME", ""), variables.get("TORCHELASTIC_RUN_ID", "")]
    if "KUBERNETES_SERVICE_HOST" in variables:
        names += [variables.get(name, "") for name in ("JOB_NAME", "POD_NAME", "HOSTNAME")]
    return next((name for name in names if not _NO_NAME.fullmatch(name)), job_name(command))[:MAX_NAME]


def labels_of(variables: Mapping[str, str]) -> dict[str, str]:
    """What Slurm or Kubernetes knows the job by. Recent versions of Slurm do not name cgroups by the job's id."""
    host = variables.get("HOSTNAME") if "KUBERNETES_SERVICE_HOST" in variables else None
    pod = variables.get("POD_NAME") or host
    texts = variables.get("SLURM_JOB_ID"), pod, variables.get("POD_NAMESPACE"), pod and variables.get("CONTAINER_NAME")
    return {name: text[:MAX_NAME] for name, text in zip(LABELS, texts, strict=True) if text}


def job_key(variables: Mapping[str, str], pid: int) -> str | None:
    """The same for all of one launch's ranks. None for a process that is not one of several ranks."""
    _, size = rank_and_size(variables) or (0, 1)
    return hashlib.sha256(ascii(job_identity(variables, pid)).encode()).hexdigest()[:16] if size > 1 else None
