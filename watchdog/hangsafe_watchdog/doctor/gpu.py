"""The driver, NVIDIA's libraries, and whether they go together."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ..respond.gpu_health import Health
from . import Finding

# The packages of each library. The CUDA that one is built for is in its name, or else is its own version.
_PACKAGES = {
    "CUDA": r"nvidia-cuda-runtime(-cu(?P<cuda>\d+))?",
    "NVRTC": r"nvidia-cuda-nvrtc(-cu(?P<cuda>\d+))?",
    "cuDNN": r"nvidia-cudnn-cu(?P<cuda>\d+)",
    "CuPy": r"cupy(-cuda(?P<cuda>\d+)x)?",
    "NCCL": r"nvidia-nccl-cu(?P<cuda>\d+)",
}
_NEEDED = ("CUDA", "NVRTC", "cuDNN", "CuPy")
_OLDEST = {"cuDNN": 9, "CuPy": 14}


def check(health: Health, packages: Mapping[str, str], loaded: Mapping[str, str]) -> Iterator[Finding]:
    """`packages` has the installed versions, and `loaded` those of the libraries that a job would really load."""
    driver_cuda = health.driver_cuda // 1000
    extra = f'pip install ".[cuda{12 if driver_cuda == 12 else 13}]"'
    yield from _check_driver(health)

    built_for: dict[int, list[str]] = {}
    for library, pattern in _PACKAGES.items():
        found = [match for name in sorted(packages) if (match := re.fullmatch(pattern, name))]
        for match in found:
            if cuda := int(match["cuda"] or (0 if library == "CuPy" else _major(packages[match[0]]))):
                built_for.setdefault(cuda, []).append(match[0])
        installed = {match[0]: packages[match[0]] for match in found}
        yield _check_library(library, installed, loaded.get(library), bool(health.driver), extra)

    if len(built_for) > 1:
        groups = "; ".join(f"CUDA {cuda}: {', '.join(names)}" for cuda, names in sorted(built_for.items()))
        fix = f"use a fresh environment with one CUDA's packages: {extra}"
        yield Finding("warning", "versions", f"the packages are for different CUDAs ({groups})", fix)
    for cuda, names in built_for.items():
        if 0 < driver_cuda < cuda:
            text = f"{', '.join(names)} need CUDA {cuda}, but the driver runs at most CUDA {driver_cuda}"
            yield Finding("problem", "versions", text, f"upgrade the driver, or uninstall those and {extra}")


def _check_driver(health: Health) -> Iterator[Finding]:
    reasons = "; ".join(health.missing)
    if health.driver:
        cuda = f"{health.driver_cuda // 1000}.{health.driver_cuda % 1000 // 10}"
        if 0 < health.driver_cuda < 12000:
            yield Finding("problem", "driver", f"{health.driver} runs only CUDA {cuda}", "install driver 525 or later")
        else:
            yield Finding("ok", "driver", f"{health.driver}, which runs up to CUDA {cuda}")
    elif "mismatch" in reasons.lower():
        yield Finding("problem", "driver", reasons, "the driver was upgraded while it was loaded; reboot")
    elif "did not answer" in reasons or "crashed" in reasons:
        yield Finding("problem", "driver", reasons, "look for Xid errors in `sudo dmesg`, and reboot the node")
    else:
        fix = "for a GPU, install NVIDIA's driver; in Docker, add `--gpus all`. The CPU needs nothing"
        yield Finding("warning", "driver", f"none was found ({reasons})", fix)
    for name, text in health.facts.items():
        yield Finding("ok", "GPU", f"{name}: {text}")
    for fault in health.faults:
        yield Finding("problem", "GPU", fault, "drain the node, and reset or reboot it")


def _check_library(library: str, installed: dict[str, str], loaded: str | None, has_gpu: bool, extra: str) -> Finding:
    listed = ", ".join(f"{name} {version}" for name, version in installed.items())
    if len(installed) > 1 and library in ("CuPy", "cuDNN", "NCCL"):
        fix = f"pip uninstall {' '.join(installed)}, and then {extra}"
        return Finding("problem", library, f"{listed} overwrite each other's files", fix)
    version = loaded or next(iter(installed.values()), None)
    if version is None:
        if has_gpu and library in _NEEDED:
            return Finding("warning", library, "not found, and hangsafe's GPU tensors need it", extra)
        return Finding("ok", library, "not installed")
    if _major(version) < _OLDEST.get(library, 0):
        return Finding("problem", library, f"{version} is too old; hangsafe needs {_OLDEST[library]} or later", extra)
    if loaded and installed and not any(f"{each}.".startswith(f"{loaded}.") for each in installed.values()):
        text = f"{listed} is installed, but {loaded} is what gets loaded"
        return Finding("warning", library, text, "take the other copy out of LD_PRELOAD and LD_LIBRARY_PATH")
    return Finding("ok", library, listed or f"{loaded}, from the system")


def _major(version: str) -> int:
    return int(match[0]) if (match := re.match(r"\d+", version)) else 0
