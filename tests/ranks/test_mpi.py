"""Programs that use mpi4py directly, under mpiexec."""

import os
import shutil
import sys

import pytest

from tests.jobs import Job, blamed_lines

MPIEXEC = shutil.which("mpiexec", path=f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec")

OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def one_run_per_rank(folder, source, *options):
    return Job(folder, source, watch=["--stall-after=2", *options], prefix=[MPIEXEC, "-n", "2"], env=OPEN_MPI)


def test_hooked_calls_do_what_they_did(tmp_path):
    source = """
        import pickle
        import numpy as np
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        other = 1 - comm.rank
        assert type(comm) is MPI.Intracomm and pickle.loads(pickle.dumps(comm)) is comm
        assert comm.bcast(comm.rank, root=1) == 1 and comm.allreduce(2, op=MPI.PROD) == 4
        assert comm.sendrecv(comm.rank, dest=other, source=other) == other
        requests = [comm.isend(comm.rank, other, tag=3), comm.irecv(source=other, tag=3)]
        assert MPI.Request.waitall(requests) == [None, other]
        comm.send("probed", other)
        assert comm.probe(other) and comm.recv() == "probed"
        comm.send(1, MPI.PROC_NULL)
        values = np.ones(3)
        comm.Iallreduce(MPI.IN_PLACE, [values, MPI.DOUBLE]).Wait()
        assert values.sum() == 6
        half = comm.Split(0 if comm.rank else MPI.UNDEFINED)
        assert (half.allgather(7) == [7]) if comm.rank else half == MPI.COMM_NULL
        row = comm.Create_cart([2, 1]).Sub([True, False])
        assert row.gather(1) in ([1, 1], None)
        row.Free()
        try:
            comm.send(1, dest=9)
        except MPI.Exception:
            print("refused")
    """
    with one_run_per_rank(tmp_path, source) as job:
        assert job.wait() == 0, job.stderr
    assert job.stdout.count("refused") == 2
    assert job.stderr == ""


def test_one_run_per_rank_gives_one_report(tmp_path):
    source = """
        import sys
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 1:
            sys.exit()
        MPI.COMM_WORLD.irecv(source=1).wait()
    """
    with one_run_per_rank(tmp_path, source, "--on-hang=kill") as job:
        assert job.wait() != 0
    (report,) = job.reports
    assert (report["verdict"], report["cause"]["kind"]) == ("deadlock", "rank-missing")
    assert blamed_lines(report) == {job.line("sys.exit()"), job.line("irecv")}


def test_every_survivor_raises(tmp_path):
    source = """
        import hangsafe as hs

        hs.dist.init()
        try:
            hs.dist.barrier() if hs.dist.get_rank() else hs.dist.all_reduce(hs.ones(2))
        except hs.DeadlockError as error:
            print("raised:", error)
            raise
    """
    with one_run_per_rank(tmp_path, source) as job:
        assert job.wait() != 0
    assert job.stdout.count("do not match in order") == 2, job.stderr
    assert [report["cause"]["kind"] for report in job.reports] == ["collective-mismatch"]
