"""Runs the tests of streams, markers and capture on the simulated GPU, for machines that have no real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
def test_streams_and_capture_on_the_simulator():
    files = [str(Path(__file__).with_name(name)) for name in ("test_capture.py", "test_streams.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.cuda.simulator", "-p", "no:cacheprovider", *files]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
