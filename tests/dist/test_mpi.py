import textwrap

import pytest

from tests import jobs
from tests.dist.programs import mpirun, rank_variables

START = "import hangsafe as hs\nfrom hangsafe import dist, nn\ndist.init()\nrank = dist.get_rank()\n"


def run(folder, source, ranks=2, watch=None, start=START):
    prefix = [*([] if watch is None else [*jobs.HANGSAFE, "run", *watch, "--"]), *mpirun(ranks)]
    return jobs.run(folder, start + textwrap.dedent(source), prefix=prefix, env=rank_variables(), timeout=100)


@pytest.mark.parametrize("ranks", [2, 4])
def test_collectives_and_training_match_one_large_batch(tmp_path, ranks):
    source = """
        from tests.dist import checks
        checks.everything("cpu", [hs.float16, hs.bfloat16, hs.float32, hs.float64, hs.uint8, hs.int16, hs.int64])
        checks.buckets_overlap_the_backward_pass()
        checks.replicas_inside_ranks()
        checks.bad_arguments()
    """
    job = run(tmp_path, source, ranks)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("passed") == ranks


def test_a_long_transfer_goes_in_pieces_and_is_no_stall(tmp_path):
    source = """
        from hangsafe.dist import mpi

        x, rows = hs.arange(21.0) + 100 * rank, [hs.empty(21), hs.empty(21)]
        mpi._PIECE_BYTES = 16
        dist.all_gather(rows, x)
        assert [row.tolist() for row in rows] == [list(range(21)), list(range(100, 121))]
        dist.broadcast(rows[rank], src=1)
        assert rows[rank].tolist() == list(range(100, 121))

        def over_a_slow_link(self, *arguments, requests=mpi.Mpi._requests):
            for request in requests(self, *arguments):
                yield from (request, mpi._Timer(0.5))

        mpi.Mpi._requests = over_a_slow_link
        dist.all_reduce(x)
        assert x.tolist() == list(range(100, 142, 2))
    """
    job = run(tmp_path, source, watch=["--stall-after=1.5"])
    assert job.returncode == 0, job.stderr
    assert {report["verdict"] for report in job.reports} <= {"slow"}, job.stderr


def test_different_calls_raise_on_every_rank_with_no_watcher(tmp_path):
    source = """
        x = hs.ones(2, 3) if rank == 2 else hs.ones(3, 2)
        try:
            dist.all_reduce(x)
        except (dist.DistError, hs.DeadlockError) as error:
            print(f"rank {rank} raised with {x.sum().item()}: {error}\\n", end="")
    """
    job = run(tmp_path, source, 3)
    assert job.returncode != 0
    assert job.stdout.count("raised with 6.0") == 3, job.stdout + job.stderr
    assert "ranks 0, 1: all_reduce of float32 (3, 2); rank 2: all_reduce of float32 (2, 3)" in job.stdout


def test_after_a_proven_mismatch_the_survivors_raise_and_the_job_ends(tmp_path):
    source = """
        import threading, time
        x, began = hs.ones(3), time.monotonic()
        try:
            dist.all_reduce(x) if rank == 0 else dist.broadcast(x)
        except hs.DeadlockError as error:
            assert 0 < error.report["seconds"] <= time.monotonic() - began + 0.001
            assert "all_reduce(x) if" in error.report["cause"]["sites"][0]["code"]
            print(f"rank {rank} raised\\n", end="")
            threading.Event().wait()
    """
    job = run(tmp_path, source, watch=[])
    assert job.returncode != 0
    assert job.stdout.count("raised") == 2, job.stdout + job.stderr
    assert [report["verdict"] for report in job.reports] == ["deadlock"], job.stderr


def test_a_rank_that_ends_early_does_not_hang_the_others(tmp_path):
    job = run(tmp_path, "for _ in range(1 + rank):\n    dist.barrier()")
    assert job.returncode != 0
    assert "rank 0: exit; rank 1: barrier" in job.stderr


def test_variables_that_contradict_mpi(tmp_path):
    source = """
        import os
        from hangsafe._base.launchers import rank_and_size
        rank, _ = rank_and_size(os.environ)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(2 + rank))
        import hangsafe as hs
        hs.dist.init()
    """
    job = run(tmp_path, source, start="")
    assert job.returncode != 0
    assert "different world sizes (rank 0: 2; rank 1: 3)" in job.stderr
