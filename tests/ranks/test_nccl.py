"""Unmodified PyTorch jobs with two real NCCL ranks on one card."""

import textwrap

import pytest

from tests.jobs import Job, blamed_lines
from tests.ranks.launch import under_torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

START = """
import queue, signal, time
rank = int(os.environ["RANK"])
os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # as if on two hosts
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import torch
import torch.distributed as dist

torch.cuda.set_device(0)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
batch = torch.ones(8, 64, device="cuda")
for _ in range(3):
    model(batch).sum().backward()
values = torch.ones(4, device="cuda")
dist.all_reduce(values, async_op=True).wait()
dist.barrier()
assert values.sum().item() == 8
signal.alarm(25)  # ends the process, and with it any kernel that is stuck
print("ready", flush=True)
"""


def watched(folder, source, stall_after=3):
    pytest.importorskip("torch")
    program = under_torchrun(START + textwrap.dedent(source))
    return Job(folder, program, watch=[f"--stall-after={stall_after}", "--on-hang=report"], timeout=120)


def first_hang(job):
    job.wait_for("ready")
    hangs = job.until(lambda: [each for each in job.reports if each["verdict"] != "slow"], "a report")
    print(job.stderr)
    return hangs[0]


def test_a_skipped_all_reduce_is_tied_to_the_later_sync(tmp_path):
    source = """
        if rank == 0:
            dist.all_reduce(values)
            values.cpu()
        else:
            queue.Queue().get()
    """
    # Finding rank 0's sync takes native dumps of PyTorch. If they come too late, rank 1's stall is reported by itself.
    with watched(tmp_path, source, stall_after=6) as job:
        report = first_hang(job)
        assert (report["verdict"], report["cause"]["kind"]) == ("stalled", "rank-stuck"), job.stderr
        assert "all_reduce" in report["summary"] and "Rank 1 has not got there" in report["summary"]
        assert f"(blocked at job.py:{job.line('values.cpu()')})" in report["summary"]
        assert blamed_lines(report) == {job.line("queue.Queue().get()")}


def test_a_wait_inside_a_backward_pass_is_tied_to_its_collective(tmp_path):
    source = """
        if rank == 0:
            x = batch.clone().requires_grad_()
            x.register_hook(lambda gradient: gradient.cpu().cuda())
            loss = (x * 2).sum()
            dist.all_reduce(values)
            loss.backward()
        else:
            queue.Queue().get()
    """
    with watched(tmp_path, source, stall_after=6) as job:
        report = first_hang(job)
        assert (report["verdict"], report["cause"]["kind"]) == ("stalled", "rank-stuck"), job.stderr
        assert "all_reduce" in report["summary"] and "Rank 1 has not got there" in report["summary"]
        assert blamed_lines(report) == {job.line("queue.Queue().get()")}


def test_a_stuck_loader_is_named_while_the_other_rank_spins(tmp_path):
    source = """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 64
            def __getitem__(self, index):
                if rank == 1 and index == 40:
                    os.mkfifo("fifo")
                    open("fifo")
                return torch.ones(64)
        for batch in torch.utils.data.DataLoader(Data(), 8, num_workers=2, pin_memory=True):
            loss = model(batch.cuda(non_blocking=True)).sum()
            loss.backward()
            loss.item()
    """
    with watched(tmp_path, source, stall_after=6) as job:
        report = first_hang(job)
        assert (report["verdict"], blamed_lines(report)) == ("stalled", {job.line('open("fifo")')}), job.stderr


def test_a_rank_whose_gpu_has_a_backlog_is_left_alone(tmp_path):
    """It has called the barrier, and takes longer to get there than ranks are given to connect."""
    source = """
        signal.alarm(29)
        if rank == 1:
            import cupy
            source = '''extern "C" __global__ void take() {
              unsigned long long start, now;
              asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
              do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 200000000);
            }'''
            take = cupy.RawKernel(source, "take")
            for _ in range(100):
                take((1,), (1,), ())
        dist.barrier()
        dist.destroy_process_group()
    """
    with watched(tmp_path, source) as job:
        assert job.wait() == 0, job.stderr
        assert {report["verdict"] for report in job.reports} <= {"slow"}, job.stderr


def test_a_rank_that_skips_a_backward_pass_is_a_proven_deadlock(tmp_path):
    source = """
        epoch_end = dist.new_group(backend="gloo")
        if rank == 0:
            model(batch).mean().backward()
            torch.cuda.synchronize()
        dist.barrier(epoch_end)
    """
    with watched(tmp_path, source) as job:
        report = first_hang(job)
        assert report["verdict"] == "deadlock", job.stderr
        assert "all_reduce" in report["summary"] and "rank 1 waits in barrier" in report["summary"]
        assert blamed_lines(report) == {job.line("mean().backward()"), job.line("dist.barrier(epoch_end)")}


def test_a_rank_that_is_only_late_is_left_alone(tmp_path):
    source = """
        end = time.monotonic() + 6
        while rank == 1 and time.monotonic() < end:
            sum(range(100_000))
        dist.all_reduce(values)
        assert values.sum().item() == 16
        dist.destroy_process_group()
    """
    with watched(tmp_path, source) as job:
        assert job.wait() == 0, job.stderr
        print(job.stderr)
        assert {report["verdict"] for report in job.reports} <= {"slow"}, job.stderr
