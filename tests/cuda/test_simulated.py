"""Runs the tests of streams, markers, capture, fusion and NCCL on the simulated GPU, for machines with no real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Each new kernel takes a compile, so of these files only some tests are run.
SOME = {
    "cuda/test_generated.py": "layer or pairs or thread or marked or outlives or garbage",
    "cuda/test_fused_networks.py": "unfolded",
    "cuda/test_long_loss.py": "let_go or None-2051",
    "cuda/test_pointwise.py": "widths0 or optimizer",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("file", ["cuda/test_capture.py", "cuda/test_streams.py", "dist/test_nccl.py", *SOME])
def test_on_the_simulator(file):
    options = ["-k", SOME.get(file, "")]
    options += ["-q", "-p", "tests.cuda.simulator", "-p", "no:cacheprovider", "-m", "not hardware"]
    command = [sys.executable, "-m", "pytest", *options, f"tests/{file}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
