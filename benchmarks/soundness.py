"""Generated programs under `hangsafe run --on-hang kill`: none that ends may be proven or killed, and no cycle missed.

python -m benchmarks.soundness [--programs 2000] [--planted 200]
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.agent import generator


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--planted", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=4 * len(os.sched_getaffinity(0)))
    options, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soundness-"))

    def is_right(seed: int, planted: bool) -> bool:
        folder = root / f"{seed}{'-planted' * planted}"
        try:
            fault = generator.fault(folder, seed, planted)
        except AssertionError as error:
            fault = str(error)
        if fault:
            print(f"{folder}: {fault}", flush=True)
        else:
            shutil.rmtree(folder)
        return not fault

    with ThreadPoolExecutor(options.jobs) as pool:
        left_alone, named = (
            sum(pool.map(is_right, range(options.first_seed, options.first_seed + count), [planted] * count))
            for count, planted in ((options.programs, False), (options.planted, True))
        )
    print(f"left alone {left_alone} of {options.programs}; named and ended {named} of {options.planted} cycles")
    return int((left_alone, named) != (options.programs, options.planted))


if __name__ == "__main__":
    sys.exit(main())
