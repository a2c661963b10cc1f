"""What the CUDA and NCCL recorders add to PyTorch's steps: python benchmarks/recorders.py [WORKLOAD...]

Workers with the recorders on and off live side by side, each under `hangsafe run`, and take turns on the GPU. Each step
ends in an all_reduce of one rank, so that NCCL has loaded its recorder. A process has a speed of its own for work that
the host bounds, so the loop of tiny ops is run in several pairs of them.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], Any]


def resnet50(torch: Any) -> Step:
    import torchvision

    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    images = torch.randn(256, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (256,), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return _training(torch, optimizer, lambda: torch.nn.functional.cross_entropy(model(images), labels))


def gpt2(torch: Any) -> Step:
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50304, use_cache=False)).cuda()
    # These choose kernels by timing them, so two workers could get different ones.
    untuned = dict.fromkeys(["triton.autotune_pointwise", "shape_padding", "dynamic_scale_rblock"], False)
    tokens, compiled = torch.randint(50257, (16, 1024), device="cuda"), torch.compile(model, options=untuned)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return _training(torch, optimizer, lambda: compiled(tokens, labels=tokens).loss)


def tiny(torch: Any) -> Step:
    x = torch.zeros(16, device="cuda")

    def step() -> Any:
        for _ in range(2000):
            x.add_(1)
        return x

    return step


def _training(torch: Any, optimizer: Any, loss_of: Step) -> Step:
    def step() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


# The function, the pairs of workers, the turns that each takes, and the steps in a turn.
WORKLOADS = {"tiny": (tiny, 8, 12, 5), "resnet50": (resnet50, 1, 16, 6), "gpt2": (gpt2, 1, 16, 6)}


def work(name: str) -> None:
    """Times one turn for each line on stdin."""
    import torch
    import torch.distributed as dist

    from hangsafe import _native

    make, _, _, steps = WORKLOADS[name]
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    step = make(torch)

    def turn() -> float:
        started = time.perf_counter()
        for _ in range(steps):
            dist.all_reduce(step())
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    for _ in range(5):
        turn()
    torch.cuda.empty_cache()  # for the workers that are still starting
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ in speed, so every worker gets the same
    assert _native.records_nccl() == (os.environ["HANGSAFE_RECORD_CUDA"] == "1")
    print("ready", flush=True)
    for _ in sys.stdin:
        print(turn(), flush=True)
    dist.destroy_process_group()


def start(name: str, on: bool) -> subprocess.Popen[str]:
    watched = [sys.executable, "-m", "hangsafe_watchdog", "run", "--stall-after=600", "--"]
    variables = os.environ | {"HANGSAFE_RECORD_CUDA": str(int(on)), "NCCL_SOCKET_IFNAME": "lo"}
    command = [*watched, sys.executable, __file__, "--worker", name]
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def take_turn(worker: Any) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(name: str, pairs: list[dict[bool, Any]]) -> None:
    ratios: list[list[float]] = [[] for _ in pairs]
    plain = []
    for turn in range(WORKLOADS[name][2]):
        for pair, own in zip(pairs, ratios, strict=True):
            seconds = {on: take_turn(pair[on]) for on in ((True, False) if turn % 2 else (False, True))}
            own.append(seconds[True] / seconds[False] - 1)
            plain.append(seconds[False])
    samples, unit = (list(map(statistics.median, ratios)), "pairs") if len(pairs) > 1 else (ratios[0], "turns")
    low, median, high = statistics.quantiles(samples)
    spread = f"quartiles of {len(samples)} {unit}: {low:+.2%} and {high:+.2%}"
    print(f"{name}: {median:+.2%} of {statistics.median(plain) * 1e3:.1f} ms ({spread})", flush=True)


def main(names: list[str]) -> None:
    workers = {
        name: [{on: start(name, on) for on in (True, False)} for _ in range(WORKLOADS[name][1])] for name in names
    }
    everyone: list[Any] = [worker for pairs in workers.values() for pair in pairs for worker in pair.values()]
    try:
        for worker in everyone:
            if "ready\n" not in iter(worker.stdout.readline, ""):
                sys.exit("a worker failed")
        for name, pairs in workers.items():
            compare(name, pairs)
            for worker in (worker for pair in pairs for worker in pair.values()):
                worker.communicate()
    finally:
        for worker in everyone:
            worker.terminate()
        for worker in everyone:
            worker.wait()


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--worker"] else main(sys.argv[1:] or list(WORKLOADS))
