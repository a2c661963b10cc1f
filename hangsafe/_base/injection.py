"""How a watcher puts the agent into a job's interpreters."""

from __future__ import annotations

import os
from collections.abc import Mapping

from hangsafe._base import settings

BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_record", "agent", "boot")


def job_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """`variables`, changed so that each Python started with them loads the agent, unless HANGSAFE_WATCH is off.

    The variable reaches a Python that has hangsafe installed, even if the job replaces PYTHONPATH. The path reaches
    the others.
    """
    if not settings.parse("watch", variables.get("HANGSAFE_WATCH", "").strip() or "1", "HANGSAFE_WATCH"):
        return dict(variables)
    path = variables.get("PYTHONPATH", "")
    if BOOT not in path.split(os.pathsep):
        path = f"{BOOT}{os.pathsep}{path}" if path else BOOT
    return {**variables, "HANGSAFE_WATCH": "1", "PYTHONPATH": path}
