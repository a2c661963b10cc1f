"""The time for tiny ops on the CPU, beside MXNet 1.9.1, which needs a venv of its own (numpy<1.24)."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
import timeit

OPS = 20_000
STATEMENTS = ("a + b", "x = a; x += 1")


def microseconds(library: str, statement: str) -> float:
    if library == "mxnet":
        import mxnet

        ones, wait = mxnet.nd.ones, mxnet.nd.waitall
    else:
        import hangsafe

        ones, wait = hangsafe.ones, hangsafe.engine.wait_all
    timer, rounds = timeit.Timer(statement, globals={"a": ones(4), "b": ones(4)}), []
    for _ in range(9):
        start = time.perf_counter()
        timer.timeit(OPS)
        wait()
        rounds.append((time.perf_counter() - start) / OPS * 1e6)
    return statistics.median(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mxnet-python", metavar="PATH", help="a Python that has MXNet")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        print(microseconds(*args.work))
        sys.exit()
    for statement in STATEMENTS:
        ours = microseconds("hangsafe", statement)
        print(f"{statement}\n  hangsafe: {ours:.2f} us")
        if args.mxnet_python:
            theirs = float(subprocess.check_output([args.mxnet_python, __file__, "--work", "mxnet", statement]))
            print(f"  MXNet: {theirs:.2f} us ({theirs / ours:.1f}x)")


if __name__ == "__main__":
    main()
