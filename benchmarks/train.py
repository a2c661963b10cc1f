"""Times a whole training step in hangsafe beside PyTorch and JAX, on one card: fp16, channels last, SGD, random data.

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

CHECK = "check"


def work(model: str, contender: str) -> None:
    module = importlib.import_module("agreement" if contender == CHECK else CONTENDERS[contender][0])
    print("imported", flush=True)
    if not sys.stdin.readline():
        return
    print(json.dumps(module.check(model) if contender == CHECK else measure(CONTENDERS[contender][1](model))))


def run_all(model: str, contenders: list[str]) -> dict[str, Any]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen([sys.executable, __file__, "--work", model, name], **pipes) for name in contenders
    }
    for worker in workers.values():
        worker.stdout.readline()
    results = {}
    for name, worker in workers.items():
        output, _ = worker.communicate("go\n")
        results[name] = json.loads(output.splitlines()[-1]) if worker.returncode == 0 else None
        if name == CHECK and not (results[name] and results[name]["agrees"]):
            sys.exit(f"{model}: hangsafe does not agree with PyTorch, so nothing was timed: {results[name]}")
    return results


def print_table(model: str, results: dict[str, Any]) -> None:
    batch, size, _, _ = WORKLOADS[model]
    print(f"\n{model}, batch {batch}, {size} x {size}")
    if check := results.get(CHECK):
        ours, theirs = check["hangsafe_gradient_error"], check["torch_gradient_error"]
        print(f"{check['gpu']}. Gradients' distance from float32: hangsafe {ours:.3f}, PyTorch {theirs:.3f}")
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
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(*args.work)
        return 0
    results = {}
    for model in args.models:
        contenders = [name for name in args.only if name != "jax" or model == "resnet50"]
        # The check comes first, and so leaves hangsafe's disk cache warm.
        results[model] = run_all(model, contenders if args.no_check else [CHECK, *contenders])
        if not args.json:
            print_table(model, results[model])
    if args.json:
        print(json.dumps({"version": 1, "results": results}, indent=2))
    return 0 if all(all(rows.values()) for rows in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
