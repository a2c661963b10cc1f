"""Launchers' variables, and meeting without MPI."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hangsafe as hs
from hangsafe.dist import DistError, launchers, rendezvous
from hangsafe.dist.errors import by_rank
from tests import jobs
from tests.dist.programs import free_port

SLURM = "SLURM_PROCID=5 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    "text, place",
    [
        ("", (0, 1, 0, "", False)),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1", (3, 4, 1, "torchrun", False)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1", (3, 4, 1, "mpirun", True)),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1", (3, 4, 1, "mpirun", True)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7", (0, 1, 0, "", False)),  # an sbatch script
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290", (0, 1, 0, "", False)),  # salloc's shell
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0", (0, 4, 0, "srun", False)),
        (SLURM, (5, 8, 1, "srun", False)),
        (f"{SLURM} PMIX_RANK=5", (5, 8, 1, "srun", True)),
        (f"{SLURM} PMIX_RANK=5 RANK=2 WORLD_SIZE=3 LOCAL_RANK=0 TORCHELASTIC_RUN_ID=x", (2, 3, 0, "torchrun", False)),
    ],
)
def test_places(text, place):
    assert launchers.find_place(variables(text)) == place


@pytest.mark.parametrize(
    "text, message",
    [
        ("RANK=4 WORLD_SIZE=4", "rank 4 is outside the world"),
        ("RANK=1", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=one WORLD_SIZE=2", "RANK is 'one'"),
    ],
)
def test_bad_variables(text, message):
    with pytest.raises(DistError, match=message):
        launchers.find_place(variables(text))


def test_meeting_points():
    plain = variables("MASTER_ADDR=first MASTER_PORT=500")
    assert launchers.meeting_point(plain, None) == ("first", 500)
    assert launchers.meeting_point({**plain, "TORCHELASTIC_RUN_ID": "x"}, None) == ("first", 10500)
    for taken in 29500, 29501, 12355, 65535:
        under_torchrun = {**plain, "MASTER_PORT": str(taken), "TORCHELASTIC_RUN_ID": "x"}
        assert abs(launchers.meeting_point(under_torchrun, None)[1] - taken) >= 10000
    assert launchers.meeting_point(plain, 7) == ("first", 7)
    slurm = variables("SLURM_STEP_NODELIST=gpu[07-09,12],big1 SLURM_JOB_ID=2 SLURM_STEP_ID=1")
    assert launchers.meeting_point(slurm, None) == ("gpu07", 20033)


def meet(claims, timeout=30, port=None):
    address = "127.0.0.1", port or free_port()

    def one(claim):
        try:
            return rendezvous.meet(address, *claim, f"from rank {claim[0]}", timeout)
        except DistError as error:
            return str(error)

    with ThreadPoolExecutor(len(claims)) as pool:
        return list(pool.map(one, claims))


def test_every_rank_gets_the_id_of_rank_zero():
    assert meet([(2, 3), (1, 3), (0, 3)]) == ["from rank 0"] * 3


@pytest.mark.parametrize(
    "claims, timeout, message",
    [
        ([(0, 4), (1, 3), (2, 3), (3, 4)], 30, "different world sizes (ranks 0, 3: 4; ranks 1, 2: 3)"),
        ([(0, 3), (1, 3), (1, 3)], 30, "2 processes were each told that they are rank 1"),
        ([(0, 2), (0, 2)], 30, "2 processes were each told that they are rank 0"),
        ([(0, 4), (2, 4)], 2, "ranks 1, 3 of 4 never joined"),
        ([(1, 2)], 0.1, "rank 0 of 2 never joined"),
    ],
)
def test_inconsistent_ranks_are_named_on_every_rank(claims, timeout, message):
    assert all(message in answer for answer in meet(claims, timeout))


def test_a_stranger_at_the_meeting_is_ignored():
    port = free_port()
    with ThreadPoolExecutor() as pool, socket.socket() as stranger:
        first = pool.submit(meet, [(0, 2)], port=port)
        while stranger.connect_ex(("127.0.0.1", port)) and not first.done():
            time.sleep(0.01)
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert meet([(1, 2)], port=port) == first.result() == ["from rank 0"]


def test_ranks_that_agree_are_folded():
    assert by_rank(list("aaabaa")) == "ranks 0-2, 4, 5: a; rank 3: b"


def test_collectives_need_init():
    with pytest.raises(DistError, match=r"call hs.dist.init\(\) first"):
        hs.dist.all_reduce(hs.ones(1))


def test_pytorchs_way_to_start_cannot_contradict_the_launcher(tmp_path):
    source = """
        from hangsafe import distributed as dist
        dist.init_process_group("nccl", rank=0, world_size=1)
        print(dist.get_world_size())
        dist.init_process_group(rank=1, world_size=2)
    """
    job = jobs.run(tmp_path, source, timeout=100)
    assert job.stdout == "1\n" and "the launcher made this rank 0 of 1" in job.stderr


def test_under_torchrun_ranks_meet_and_cpu_collectives_raise(tmp_path):
    source = f"""
        import hangsafe as hs
        hs.dist.init(port={free_port()})
        try:
            hs.dist.all_reduce(hs.ones(1))
        except hs.dist.DistError as error:
            print(f"{{hs.dist.get_rank()}} of {{hs.dist.get_world_size()}}: {{error}}\\n", end="")
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    prefix = [*torchrun, f"--master-port={free_port()}", "--no-python"]
    job = jobs.run(tmp_path, source, prefix=prefix, stdin=subprocess.DEVNULL, timeout=100)
    assert job.returncode == 0, job.stderr
    for rank in range(2):
        assert f"{rank} of 2: all_reduce on the CPU needs MPI, but this process was started by torchrun" in job.stdout
