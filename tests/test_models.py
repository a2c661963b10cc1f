import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.loss_curves import CASES, curves


@pytest.mark.parametrize("name", CASES)
def test_the_first_steps_follow_pytorch(name):
    ours, theirs = curves(name, steps=2)
    np.testing.assert_allclose(ours, theirs, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("name", CASES)
def test_twenty_captured_steps_follow_pytorch(name):
    # In a process of its own, which has TF32 off from the start.
    command = [sys.executable, "-m", "benchmarks.loss_curves", name, "--device=cuda"]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    first, last, percent, _ = (float(word.rstrip("%")) for word in result.stdout.split()[-4:])
    assert last < first and percent < 1, result.stdout
