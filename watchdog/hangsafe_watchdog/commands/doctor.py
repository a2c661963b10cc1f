"""Check the driver, NVIDIA's libraries, ptrace, /dev/shm and the settings. Exits with 1 if there is a problem."""

from __future__ import annotations

import argparse
import os
import platform
import re
from collections import Counter
from importlib import metadata

from hangsafe._diagnosis.text import printable

from ..console import put
from ..doctor import Finding, gpu, host
from ..doctor.libraries import loaded_versions
from ..respond import gpu_health


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def main(arguments: argparse.Namespace) -> int:
    packages = _installed()
    versions = f"{packages.get('hangsafe', '(not installed)')}, on Python {platform.python_version()}"
    findings = [
        Finding("ok", "hangsafe", f"{versions} and Linux {platform.release()}"),
        *gpu.check(gpu_health.collect(), packages, loaded_versions()),
        *host.check(os.environ),
    ]
    lines = []
    for finding in findings:
        lines.append(printable(f"{finding.level:9}{finding.subject:10}{finding.text}"))
        if finding.fix:
            lines.append(printable(f"{'':19}Fix: {finding.fix}"))
    counts = Counter(finding.level for finding in findings)
    totals = " and ".join(f"{counts[level]} {level}{'s' * (counts[level] != 1)}" for level in ("problem", "warning"))
    put("\n".join([*lines, "", f"{totals}."]))
    return 1 if counts["problem"] else 0


def _installed() -> dict[str, str]:
    """Of two copies of a package, the one that comes first on the path."""
    named = [(name, each.version) for each in metadata.distributions() if (name := each.metadata["Name"])]
    return {re.sub(r"[-_.]+", "-", name).lower(): version for name, version in reversed(named)}
