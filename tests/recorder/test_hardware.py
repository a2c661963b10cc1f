"""Healthy jobs on a real GPU give the same numbers with the recorders as without hangsafe, and no alarm."""

import contextlib
import shutil
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.jobs import Job

pytestmark = [pytest.mark.gpu, pytest.mark.hardware, pytest.mark.timeout(300)]

JOBS = str(Path(__file__).with_name("gpu_jobs.py"))
WATCH = ["--stall-after=3", "--kill-after=3", "--on-hang=kill"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start(folder, name, watch, ranks=1, tool=()):
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", *options] if ranks > 1 else []
    env = {"JAX_PORT": str(free_port())}
    return Job(folder, "", command=[*tool, sys.executable, *launcher, JOBS, name], watch=watch, env=env, timeout=240)


def results(job):
    assert job.wait() == 0, job.stderr
    return sorted(line for line in job.stdout.splitlines() if line.startswith("result"))


@pytest.mark.parametrize(
    ("name", "needs", "ranks"),
    [
        ("compiled", "triton", 1),
        ("fsdp", "torch", 2),
        ("graphs_and_pairs", "torch", 2),
        ("other_processes", "torch", 1),
        ("jax_ranks", "jax", 2),
        ("generate", "transformers", 1),
        ("eager", "torch", 1),
        ("captured", "torch", 1),
        ("profiled", "torch", 1),
        ("cupy_streams", "cupy", 1),
        ("kernels_that_meet", "cupy", 1),
        ("device_reset", "cupy", 1),
    ],
)
def test_a_healthy_job_is_unchanged(tmp_path, name, needs, ranks):
    if not find_spec(needs):
        pytest.skip(f"needs {needs}")
    with contextlib.ExitStack() as jobs:
        plain = jobs.enter_context(start(tmp_path / "plain", name, None, ranks))
        watched = jobs.enter_context(start(tmp_path / "watched", name, WATCH, ranks))
        assert results(watched) == results(plain) != []
    print(watched.stdout)
    assert watched.hangs == [] and "recorded False" not in watched.stdout


def test_the_rank_that_makes_the_other_wait_on_the_gpu_waits_least(tmp_path):
    pytest.importorskip("torch")
    with start(tmp_path, "straggle", ["--listen=127.0.0.1:0"], ranks=2) as job:
        job.until(lambda: job.stdout.count("done") == 2)
        name = "hangsafe_collective_wait_seconds_total"
        waits = job.until(lambda: all(found := [job.metric(name, rank=rank) for rank in "01"]) and found)
    print(waits)
    assert waits[0] - waits[1] > 3


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_nothing_of_the_recorders(tmp_path):
    with start(tmp_path, "device_reset", WATCH, tool=["compute-sanitizer", "--error-exitcode=1"]) as job:
        assert results(job) == ["result  (0, 41)"] * 3
    assert "ERROR SUMMARY: 0 errors" in job.stdout
