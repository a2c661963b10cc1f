"""Each framework's training step, at its best settings, and how a step is timed."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from workloads import make_loss, make_step, model_and_batch

ROUNDS = 7
ROUND_SECONDS = 0.25


class Runner(NamedTuple):
    step: Callable[[], Any]  # returns the loss
    synchronize: Callable[[], object]
    peak_bytes: Callable[[], int]
    empty_cache: Callable[[], object] = lambda: None


def hangsafe(name: str, captured: bool = True) -> Runner:
    import hangsafe as hs

    model, inputs, labels = model_and_batch(hs, name)
    step = make_step(hs, name, model, make_loss(hs, name, model))
    if captured:
        step = hs.capture(step)
    return _runner(lambda: step(inputs, labels), hs.cuda)


def _runner(step: Callable[[], Any], cuda: Any) -> Runner:
    def peak_bytes() -> int:
        # Tuning tries very large workspaces, which a training run does not need again.
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
        for _ in range(2):
            step()
        return cuda.max_memory_reserved()

    return Runner(step, cuda.synchronize, peak_bytes, cuda.empty_cache)


def pytorch(name: str, graphed: bool = False, compiled: bool = False) -> Runner:
    import torch

    torch.backends.cudnn.benchmark = True
    model, inputs, labels = model_and_batch(torch, name)
    loss = make_loss(torch, name, model)
    step = make_step(torch, name, model, torch.compile(loss) if compiled else loss)
    graph, calls, losses = torch.cuda.CUDAGraph(), itertools.count(), []
    warm_up = torch.cuda.Stream()

    def eager() -> Any:
        losses[:] = [step(inputs, labels)]
        return losses[0]

    def replay() -> Any:
        call = next(calls)
        if call < 3:
            warm_up.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warm_up):
                return eager()
        if call == 3:
            with torch.cuda.graph(graph):
                eager()
        graph.replay()
        return losses[0]

    return _runner(replay if graphed else eager, torch.cuda)


def jax(name: str) -> Runner:
    import jax_resnet

    return Runner(*jax_resnet.training(name))


# For each: the module to import before the clock starts, and how to make its runner.
CONTENDERS: dict[str, tuple[str, Callable[[str], Runner]]] = {
    "hangsafe": ("hangsafe.models", hangsafe),
    "hangsafe-uncaptured": ("hangsafe.models", lambda name: hangsafe(name, captured=False)),
    "torch-eager": ("torch._dynamo", pytorch),
    "torch-graph": ("torch._dynamo", lambda name: pytorch(name, graphed=True)),
    # Faster than mode="reduce-overhead", which leaves the optimizer out of the graph.
    "torch-compile": ("torch._dynamo", lambda name: pytorch(name, graphed=True, compiled=True)),
    "jax": ("jax_resnet", jax),
}


def seconds_for(runner: Runner, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        runner.step()
    runner.synchronize()
    return time.perf_counter() - start


def measure(runner: Runner, after_first_step: Callable[[], object] = lambda: None) -> dict[str, float]:
    runner.synchronize()
    first = seconds_for(runner, 1)
    runner.empty_cache()
    after_first_step()
    warm_up = first + seconds_for(runner, 4)
    steps = max(int(ROUND_SECONDS * 3 / seconds_for(runner, 3)), 3)
    times = [1000 * seconds_for(runner, steps) / steps for _ in range(ROUNDS)]
    return {
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "max_ms": max(times),
        "first_step_s": first,
        "warm_up_s": warm_up,
        "loss": runner.step().item(),
        "peak_gib": runner.peak_bytes() / 2**30,
    }
