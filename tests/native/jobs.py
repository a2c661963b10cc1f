"""Running small programs in a process of their own, and polling for what they do."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import textwrap
import time

PRELUDE = """
import os, signal, sys, threading, time
import hangsafe as hs
from hangsafe import _native, engine
"""


def until(condition, seconds=30):
    """Poll `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def job(folder, code, **variables):
    """A running program. It has a journal folder of its own, and this process plays its watcher."""
    script = folder / "job.py"
    script.write_text(PRELUDE + textwrap.dedent(code))
    environment = {
        **os.environ,
        "HANGSAFE_JOURNAL_DIR": str(folder / "journals"),
        "HANGSAFE_WATCHER": str(folder / "watcher.lock"),
        **{f"HANGSAFE_{name.upper()}": str(value) for name, value in variables.items()},
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with open(folder / "watcher.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen(
            [sys.executable, str(script)], env=environment, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run(folder, code, **variables):
    """Run a program that must succeed, and return its standard output and error."""
    with job(folder, code, **variables) as process:
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0, err
    return out, err


def journal_of(folder):
    return until(lambda: list((folder / "journals").glob("*.journal")))[0]
