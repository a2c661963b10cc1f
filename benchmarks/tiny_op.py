"""The time for `a + b` on four floats on the CPU, beside MXNet 1.9.1, which needs a venv of its own (numpy<1.24)."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time

OPS = 20_000


def microseconds(library: str) -> float:
    if library == "mxnet":
        import mxnet

        ones, wait = mxnet.nd.ones, mxnet.nd.waitall
    else:
        import hangsafe

        ones, wait = hangsafe.ones, hangsafe.engine.wait_all
    a, b, rounds = ones(4), ones(4), []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(OPS):
            a + b
        wait()
        rounds.append((time.perf_counter() - start) / OPS * 1e6)
    return statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mxnet-python", metavar="PATH", help="a Python that has MXNet")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        print(microseconds(args.work))
        sys.exit()
    ours = microseconds("hangsafe")
    print(f"hangsafe: {ours:.2f} us")
    if args.mxnet_python:
        theirs = float(subprocess.check_output([args.mxnet_python, __file__, "--work", "mxnet"]))
        print(f"MXNet: {theirs:.2f} us ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
