"""Time to each finding of `hangsafe explore`, and its schedules a second, beside plain repetition and interleave-test.

The programs are those in races/. One is mended by `--fixed`, or by the library version in its `# fixed:` line.
Exits with 1 if under 75% of the hangs are found and replayed, or if a mended program gives a finding.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RACES = Path(__file__).resolve().parent / "races"
HANGSAFE = [sys.executable, "-m", "hangsafe_watchdog"]
HUNG, LEAST_SHARE = 124, 0.75
PLAIN_HANG_S = 10  # Far longer than any of the programs takes.

# It runs a function, so the script becomes one. Pools and logging cannot be imported while it patches `threading`.
INTERLEAVE = """
import concurrent.futures.thread, itertools, logging, runpy, sys, interleave_test
script, sys.argv = sys.argv[1], sys.argv[1:]
for seed in itertools.count():
    try:
        interleave_test.explore(
            lambda: runpy.run_path(script, run_name="__main__"), iterations=50, seed=seed, granularity="line",
            strategy=("pct", "random")[seed % 2], include=[script, *filter(None, sys.argv[1:])],
        )
    except interleave_test.DeadlockError:
        sys.exit(124)
"""


class Race:
    def __init__(self, script: Path, scratch: Path, mended: bool = False) -> None:
        versions = dict(re.findall(r"^# (faulty|fixed): (.*)$", script.read_text(), re.MULTILINE))
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.words = [str(script), *["--fixed"] * (mended and not versions)]
        self.site = ""
        if requirement := versions.get("fixed" if mended else "faulty"):
            self.site = str(self.folder / "site")
            install = [sys.executable, "-m", "pip", "install", "--target", self.site, requirement]
            subprocess.run(install, check=True, capture_output=True)

    def run(self, command: list[str], timeout: float) -> tuple[int | None, str]:
        """The exit code, or None at the timeout, and what it wrote to stderr."""
        with tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**os.environ, "PYTHONPATH": self.site},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                preexec_fn=os.setpgrp,
            )
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            errors.seek(0)
            return code, errors.read()

    def explore(self, seconds: float) -> tuple[bool, int, float]:
        """Whether it found a hang, the schedules tried, and the seconds of searching."""
        command = [*HANGSAFE, "explore", f"--seconds={seconds}", "--report-dir=reports", "--", sys.executable]
        code, said = self.run([*command, *self.words], seconds + 120)
        counts = re.search(r"in ([\d,]+) schedules? \(([\d.]+) s\)", said)
        if code not in (0, HUNG) or not counts:
            raise SystemExit(f"exploring {self.words[0]} failed:\n{said}")
        return code == HUNG, int(counts[1].replace(",", "")), float(counts[2])

    def replays(self) -> bool:
        return self.run([*HANGSAFE, "replay", "reports"], 120)[0] == HUNG

    def repeat(self, seconds: float) -> str:
        runs, began = 0, time.monotonic()
        while (spent := time.monotonic() - began) < seconds:
            runs += 1
            if self.run([sys.executable, *self.words], PLAIN_HANG_S + 50 * ("torch" in self.words[0]))[0] is None:
                return f"{spent:.1f} s, run {runs}"
        return f"none in {runs}"

    def interleave(self, python: str, seconds: float) -> str:
        began = time.monotonic()
        code, _ = self.run([python, "-c", INTERLEAVE, self.words[0], self.site], seconds)
        return {HUNG: f"{time.monotonic() - began:.1f} s", None: "none"}.get(code, "raises")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scripts", nargs="*", type=Path, default=sorted(RACES.glob("*.py")))
    add("--seconds", type=float, default=60, help="that `explore` has to find a hang")
    add("--others", type=float, default=10, help="seconds for the mended program, and for each other tool")
    add("--interleave", metavar="PYTHON", help="a Python of 3.12 or later that has interleave-test")
    options = parser.parse_args()
    print("| Program | Found after | Schedules | Schedules a second | Plain repetition | interleave-test |")
    print("|---|---|---|---|---|---|")
    found = false = 0
    with tempfile.TemporaryDirectory() as scratch:
        for script in map(Path.resolve, options.scripts):
            race = Race(script, Path(scratch))
            hangs, schedules, seconds = race.explore(options.seconds)
            replays = hangs and race.replays()
            after = f"{seconds:.1f} s" if replays else "NOT REPLAYED" if hangs else "NOT FOUND"
            wrong, tried, seconds = Race(script, Path(scratch), mended=True).explore(options.others)
            rate = "FALSE FINDING" if wrong else f"{tried / seconds:.0f}"
            other = race.interleave(options.interleave, options.others) if options.interleave else ""
            print(f"| {script.stem} | {after} | {schedules} | {rate} | {race.repeat(options.others)} | {other} |")
            sys.stdout.flush()
            found, false = found + replays, false + wrong
    print(f"\nFound and replayed {found} of {len(options.scripts)}, with {false} findings in the mended programs.")
    return int(false > 0 or found < LEAST_SHARE * len(options.scripts))


if __name__ == "__main__":
    sys.exit(main())
