"""Times a whole training step in hangsafe beside PyTorch and JAX, on one card, in mixed precision on random data.

Each contender has a process of its own. They all start at once, since imports are slow, and use the GPU in turn.
"""

from __future__ import annotations

import argparse
import importlib
import json
import subprocess
import sys
from typing import Any

from contenders import CONTENDERS, measure
from workloads import WORKLOADS

CHECK, WAITING = "check", "waiting for a turn"
SLOW_TO_START = ("torch-compile", "jax")


def _wait_for_turn() -> None:
    print(WAITING, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def work(model: str, contender: str) -> None:
    """Waits for its turn twice: before its first step, and before the timed ones."""
    module = importlib.import_module("agreement" if contender == CHECK else CONTENDERS[contender][0])
    _wait_for_turn()
    result = module.check(model) if contender == CHECK else measure(CONTENDERS[contender][1](model), _wait_for_turn)
    print(json.dumps(result), flush=True)


class Worker:
    def __init__(self, model: str, contender: str) -> None:
        command = [sys.executable, __file__, "--work", model, contender]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.result: Any = None
        self.is_done = False

    def settle(self) -> None:
        """Returns once it waits for a turn, has its result, or has failed."""
        for line in self.process.stdout:
            if line.strip() == WAITING:
                return
            if line.startswith("{"):
                self.result = json.loads(line)
                break
        self.is_done = True

    def go(self) -> None:
        if not self.is_done:
            print(file=self.process.stdin, flush=True)


def run_all(contenders: dict[str, list[str]], together: bool) -> dict[str, dict[str, Any]]:
    workers = {(model, name): Worker(model, name) for model, names in contenders.items() for name in names}
    for worker in workers.values():
        worker.settle()
    if together:
        compiling = [worker for (_, name), worker in workers.items() if name in SLOW_TO_START]
        for worker in compiling:
            worker.go()
        for worker in workers.values():
            if worker not in compiling:
                worker.go()
                worker.settle()
        for worker in compiling:
            worker.settle()
    for (model, name), worker in workers.items():
        while not worker.is_done:
            worker.go()
            worker.settle()
        if name == CHECK and not (worker.result and worker.result["agrees"]):
            sys.exit(f"{model}: hangsafe does not agree with PyTorch, so it was not timed: {worker.result}")
    for worker in workers.values():
        worker.process.communicate()
    return {model: {name: workers[model, name].result for name in names} for model, names in contenders.items()}


def print_table(model: str, results: dict[str, Any]) -> None:
    work = WORKLOADS[model]
    size = f"{work.size} tokens" if work.is_text else f"{work.size} x {work.size}"
    print(f"\n{model}, batch {work.batch}, {size}, {work.dtype}, {work.optimizer}")
    if check := results.get(CHECK):
        ours, theirs = check["hangsafe_gradient_error"], check["torch_gradient_error"]
        print(f"{check['gpu']}. A gradient's median distance from float32: hangsafe {ours:.3f}, PyTorch {theirs:.3f}")
    peers = [row["median_ms"] for name, row in results.items() if row and name.startswith(("torch", "jax"))]
    print(
        f"{'':20} {'ms':>7} {'spread':>15} {'vs best peer':>12} {'first s':>8} {'warm-up s':>9} {'GiB':>6} {'loss':>7}"
    )
    for name, row in results.items():
        if row is None:
            print(f"{name:20} failed")
        elif name != CHECK:
            spread = f"{row['min_ms']:.2f} to {row['max_ms']:.2f}"
            ratio = f"{min(peers) / row['median_ms']:.2f}x" if peers else ""
            rest = f"{row['first_step_s']:8.1f} {row['warm_up_s']:9.1f} {row['peak_gib']:6.2f} {row['loss']:7.3f}"
            print(f"{name:20} {row['median_ms']:7.2f} {spread:>15} {ratio:>12} {rest}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="these contenders")
    parser.add_argument("--no-check", action="store_true", help="skip the comparison of gradients, which needs PyTorch")
    parser.add_argument(
        "--together", action="store_true", help="let the peers compile at once, which needs memory for all the models"
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(*args.work)
        return 0
    results: dict[str, dict[str, Any]] = {}
    # The check comes first, and so leaves hangsafe's kernels in its disk cache.
    names = args.only if args.no_check else [CHECK, *args.only]
    for models in [args.models] if args.together else [[model] for model in args.models]:
        contenders = {model: [name for name in names if name != "jax" or model == "resnet50"] for model in models}
        results |= run_all(contenders, args.together)
        for model in [] if args.json else models:
            print_table(model, results[model])
    if args.json:
        print(json.dumps({"version": 1, "results": results}, indent=2))
    return 0 if all(all(rows.values()) for rows in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
