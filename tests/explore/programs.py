"""Runs `explore` and `replay` as a user would."""

import sys
from pathlib import Path

from tests import jobs

RACES = Path(__file__).parents[2] / "benchmarks" / "races"
HUNG = 124

LOCK_ORDERS = """
import threading

stats, sink = threading.Lock(), threading.Lock()

def rotate():
    with sink:
        with stats:  # rotation waits
            pass

thread = threading.Thread(target=rotate, name="rotation")
thread.start()
with stats:
    with sink:  # main waits
        pass
thread.join()
print("the end")
"""


def explore(folder, source, *options, arguments=(), runs=3000):
    """The seeds bound the search, so that its result does not depend on the machine's speed."""
    command = ["explore", f"--runs={runs}", *options, "--", sys.executable, "job.py", *arguments]
    return hangsafe(folder, source, *command)


def replay(folder, source):
    return hangsafe(folder, source, "replay", "reports")


def hangsafe(folder, source, *words):
    return jobs.run(folder, source, command=[*jobs.HANGSAFE, *words], timeout=100)


def said(job):
    return " ".join((job.stdout + job.stderr).split())
