"""Where a captured step's time goes, by kernel. PyTorch's profiler sees every kernel in the process, so it is used."""

from __future__ import annotations

import argparse
import re
from collections import Counter

import contenders
import torch
from workloads import WORKLOADS

STEPS = 3


def family(name: str) -> str:
    own = re.match(r"void (\w+)<.*\(Mark\b", name)
    return own[1] if own else "cuDNN's attention" if re.search("sdpa|fmha|flash", name) else "cuDNN and cuBLAS"


def kernels(runner: contenders.Runner) -> list[tuple[str, float, float]]:
    """Each kernel's name, start and end in microseconds, in order of start."""
    contenders.seconds_for(runner, 5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        contenders.seconds_for(runner, 1 + STEPS)
    on_gpu = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    runs = sorted(((e.name, e.time_range.start, e.time_range.end) for e in on_gpu), key=lambda kernel: kernel[1])
    return runs[len(runs) // (1 + STEPS) :]  # in the first step the GPU waits for the profiler


def print_shares(runs: list[tuple[str, float, float]]) -> None:
    """Kernels overlap, so each moment counts for the one that had been running longest."""
    shares, counts, covered = Counter[str](), Counter[str](), runs[0][1]
    for name, start, end in runs:
        shares["idle"] += max(start - covered, 0)
        shares[family(name)] += max(end - max(start, covered), 0)
        counts[family(name)] += 1
        covered = max(covered, end)
    for name, microseconds in shares.most_common():
        print(f"{name:24} {microseconds / STEPS / 1000:7.3f} ms {counts[name] // STEPS:5} launches")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=WORKLOADS)
    for model in parser.parse_args().models:
        print(model)
        print_shares(kernels(contenders.hangsafe(model)))
