"""A GPU for machines that have none: the real back end and its real kernels, over a pretend driver.

Work is queued and runs as late as CUDA would allow, so a missing event or memory that is reused too early gives a wrong
result. New memory is full of NaN. cuDNN and cuBLAS are played by PyTorch. It says nothing about a real GPU's speed,
limits or races within a kernel.

`pytest -p tests.cuda.simulator -m gpu` runs the GPU tests on it.
"""

import pytest

from tests.cuda.simulator.gpu import install


def pytest_configure(config):
    install(pytest.MonkeyPatch())


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hardware"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
