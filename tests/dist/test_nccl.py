"""Two real NCCL ranks on one GPU. Under the simulator, those tests that it can hold run on a pretend NCCL."""

import contextlib
import textwrap

import pytest

from tests import jobs
from tests.dist.programs import SIMULATED, free_port, mpirun, rank_variables

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(240)]

START = """
from tests.dist import programs
programs.share_one_gpu()
if programs.is_simulated():
    from tests.dist import simulated_nccl
    simulated_nccl.install()

import faulthandler
import sys
import hangsafe as hs
from hangsafe import dist, nn, optim

sys.stdout.reconfigure(line_buffering=True, write_through=False)  # or the ranks' words interleave
faulthandler.enable()
faulthandler.dump_traceback_later(120)
dist.init()
rank = dist.get_rank()
"""


@pytest.fixture(autouse=True)
def _tell_ranks_of_the_simulator(pytestconfig, monkeypatch):
    if pytestconfig.pluginmanager.has_plugin("tests.cuda.simulator"):
        monkeypatch.setenv(SIMULATED, "1")


def start(folder, source, watch=None):
    prefix = [*([] if watch is None else [*jobs.HANGSAFE, "run", *watch, "--"]), *mpirun(2)]
    return jobs.Job(folder, START + textwrap.dedent(source), prefix=prefix, env=rank_variables(), timeout=150)


def test_collectives_and_training_match_one_large_batch(tmp_path):
    source = """
        from tests.dist import checks
        more = [] if programs.is_simulated() else [hs.float16, hs.bfloat16, hs.int64]
        checks.everything("cuda", [hs.float32, hs.int16, *more], tolerance=5e-3)
    """
    with start(tmp_path, source) as job:
        assert job.wait() == 0, job.stdout + job.stderr
        assert job.stdout.count("passed") == 2


@pytest.mark.hardware
@pytest.mark.parametrize("capture", [False, True])
def test_resnet50_in_float16(tmp_path, capture):
    source = f"""
        from tests.dist import checks

        hs.manual_seed(rank)
        model = nn.parallel.DistributedDataParallel(hs.models.resnet50(num_classes=10, zero_init_residual=True).cuda())
        optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        scaler = hs.amp.GradScaler(init_scale=1024.0)
        images, labels = hs.randn(16, 3, 64, 64, device="cuda"), hs.randint(0, 10, (16,), device="cuda")
        runs = []

        def step(images, labels):
            runs.append(None)
            optimizer.zero_grad()
            with hs.autocast("cuda", dtype=hs.float16):
                loss = nn.functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        step = hs.capture(step) if {capture} else step
        losses = [step(images, labels) for _ in range(30)]
        losses = [round(loss.item(), 3) for loss in losses]
        print("rank", rank, "ran its Python", len(runs), "times; losses", losses)
        assert len(runs) <= 5 if {capture} else len(runs) == 30
        assert losses[-1] < 0.8 * losses[0]
        checks.assert_same_on_all_ranks([*model.parameters(), *model.buffers()])
        print("passed")
    """
    with start(tmp_path, source, watch=[]) as job:
        assert job.wait() == 0, job.stdout + job.stderr
        print(job.stdout, job.stderr)
        assert job.stdout.count("passed") == 2
        assert all(report["verdict"] == "slow" for report in job.reports), job.stderr


@pytest.mark.parametrize("capture", [False, True])
def test_a_skipped_collective_is_diagnosed_and_raised(tmp_path, capture):
    source = f"""
        import signal

        def step(x):
            x = x * 2
            dist.all_reduce(x)
            return x

        step = hs.capture(step) if {capture} else step
        x = hs.ones(1000, device="cuda")
        for _ in range(4):
            assert step(x).sum().item() == 4000
        dist.barrier()
        # Ends the stuck kernel whatever happens. A timer's thread might yet make the call, so nothing could be proven.
        signal.alarm(25)
        try:
            if rank == 0:
                step(x).sum().item()
            dist.barrier()  # where rank 1 is
        except hs.DeadlockError as error:
            print("rank", rank, "raised", error)
            if rank == 0:
                print("and its GPU still works:", x.sum().item())
    """
    with start(tmp_path, source, watch=["--stall-after=20"]) as job:
        job.wait()
        everything = job.stdout + job.stderr
        print(everything)
        (report,) = [each for each in job.reports if each["verdict"] != "slow"]
        assert report["verdict"] == "deadlock" and "rank 1" in report["summary"], everything
        assert "all_reduce" in report["summary"], everything
        assert "rank 0 raised" in job.stdout and "rank 1 raised" in job.stdout, everything
        assert "still works: 1000.0" in job.stdout, everything


@pytest.mark.hardware
def test_without_mpi(tmp_path):
    source = """
        x = hs.full((3,), rank + 1.0, device="cuda")
        dist.all_reduce(x)
        dist.barrier()
        nn.parallel.DistributedDataParallel(nn.Linear(3, 3).cuda())(x).sum().backward()
        print(x.tolist())
    """
    variables = rank_variables(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                jobs.Job(tmp_path / rank, START + textwrap.dedent(source), env={**variables, "RANK": rank}, timeout=150)
            )
            for rank in "01"
        ]
        for job in ranks:
            assert job.wait() == 0, "".join(each.stdout + each.stderr for each in ranks)
            assert "[3.0, 3.0, 3.0]" in job.stdout


def test_the_survivor_of_a_killed_rank_raises(tmp_path):
    """Started by a shell, which unlike a launcher does not kill the survivor."""
    source = """
        import os, signal
        x = hs.ones(1000, device="cuda")
        for _ in range(2):
            dist.all_reduce(x)
            x.sum().item()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        signal.alarm(25)  # ends the stuck kernel whatever happens
        try:
            dist.all_reduce(x)
            x.sum().item()
        except hs.DeadlockError as error:
            print("raised:", error)
    """
    variables = rank_variables(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    prefix = [*jobs.HANGSAFE, "run", "--", "bash", "-c", 'RANK=1 "$@" & RANK=0 "$@"', "bash"]
    job = jobs.run(tmp_path, START + textwrap.dedent(source), prefix=prefix, env=variables, timeout=150)
    print(job.stdout, job.stderr)
    assert "raised:" in job.stdout and "rank 1" in job.stdout.lower()
    assert [each["cause"]["kind"] for each in job.reports if each["verdict"] != "slow"] == ["rank-dead"]
    assert job.returncode == 0
