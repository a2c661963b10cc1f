"""The `device` fixture, the `gpu` marker, and private places for journals and reports."""

import fcntl
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="run the programs of tests/verdicts, and save their facts")


def pytest_configure(config):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # BLAS threads spin, which slows small tests on a busy machine
    # A shell starts a background command with Ctrl-C ignored, which the tests' jobs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Set before anything starts the engine, and inherited by the jobs that tests launch. A GPU can write its markers
    # only into a journal that is in memory.
    scratch = Path(tempfile.mkdtemp(prefix="hangsafe-tests-", dir="/dev/shm"))
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    for variable, name in (("HANGSAFE_JOURNAL_DIR", "journals"), ("HANGSAFE_REPORT_DIR", "reports")):
        (scratch / name).mkdir(mode=0o700)
        os.environ[variable] = str(scratch / name)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu:
        return
    import hangsafe as hs

    if not hs.cuda.is_available():
        for item in on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and the cuda12 or cuda13 extra"))


@pytest.fixture(scope="session", autouse=True)
def own_watcher():
    """Holding the watcher's lock keeps a deadlock in this process from starting a reporter."""
    from hangsafe import _native

    with open(f"{_native.journal_path()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
