"""What only a real GPU can show: stalls, faults, fork, exit, and sharing memory with other libraries."""

import time

import pytest
import torch

import hangsafe as hs
from hangsafe._device import backends
from tests.jobs import Job, blamed_lines, run

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_dlpack_shares_memory_with_pytorch(dtype):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    ours = hs.arange(12, device="cuda").to(getattr(hs, dtype)).reshape(3, 4).t()
    theirs = torch.from_dlpack(ours)
    assert (theirs.dtype, theirs.tolist()) == (getattr(torch, dtype), ours.tolist())
    theirs += 1
    back = hs.from_dlpack(theirs[1:])
    assert (back.dtype, back.tolist()) == (ours.dtype, theirs[1:].tolist())
    assert ours[0, 0].item() == 1


def test_graphs_that_add_up_to_more_than_the_card_can_be_captured_in_turn():
    _, total = backends.get("cuda").gpu.memory_info()
    for _ in range(24):
        step = hs.capture(lambda: hs.empty(total // 20, dtype=hs.uint8, device="cuda")[:4].fill_(1))
        assert [step().tolist() for _ in range(2)] == [[1] * 4] * 2


SPIN = '''
import os, sys, time
import cupy, numpy
import hangsafe as hs

spin = cupy.RawKernel("""extern "C" __global__ void spin(double seconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < seconds * 1e9);
}""", "spin")

def occupy(seconds):
    with hs.cuda.op("spin"):
        spin((1,), (1,), (numpy.float64(seconds),))

x = hs.ones(4, device="cuda")
occupy(0)
(x * 2).sum().item()
'''


@pytest.mark.parametrize("wrap", ["", "hs.capture"])
def test_a_stalled_stream_gives_a_report_and_moves_the_metrics(tmp_path, wrap):
    source = f"""
def step(y):
    with hs.cuda.op("stuck kernel", reads=[y]):
        timed((1,), (1,), (y_seconds,))
    return y * 2
timed = cupy.RawKernel(spin.code.replace("double seconds", "double* s").replace("seconds", "*s"), "spin")
y_seconds = cupy.zeros(1)
step = {wrap}(step)
for seconds in (0, 0, 0, 6):
    y_seconds.fill(seconds)
    cupy.cuda.Stream.null.synchronize()
    step(x).sum().item()
print("finished")
input()
"""
    with Job(tmp_path, SPIN + source, watch=["--stall-after=2", "--listen=127.0.0.1:0"]) as job:
        report = job.wait_for_report("stalled")
        assert "stuck kernel" in report["summary"]
        assert job.line('"stuck kernel"') in blamed_lines(report)
        assert any(thread["frames"] for thread in report["threads"])
        job.until(lambda: job.metric("hangsafe_hung", verdict="stalled") == 1)
        assert job.metric("hangsafe_oldest_wait_seconds", kind="stream") > 1
        job.wait_for("finished")
        job.until(lambda: job.metric("hangsafe_wait_duration_seconds_sum", kind="stream") > 5)
        print(job.stderr)


def test_markers_work_with_a_journal_on_disk(tmp_path):
    job = run(tmp_path, SPIN + "print((x * 3).sum().item())", env={"HANGSAFE_JOURNAL_DIR": str(tmp_path / "journals")})
    assert (job.returncode, job.stdout) == (0, "12.0\n"), job.stderr


def test_a_fault_ends_the_wait_as_an_error(tmp_path):
    source = """
with hs.cuda.op("wild write"):
    cupy.RawKernel('extern "C" __global__ void wild() { *(volatile int*)16 = 1; }', "wild")((1,), (1,), ())
x.sum().item()
"""
    job = run(tmp_path, SPIN + source)
    assert job.returncode == 1
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in job.stderr
    assert f"wild write at {job.script}:{job.line('wild write')}" in job.stderr


def test_a_forked_child_is_told_not_to_use_cuda(tmp_path):
    source = """
if os.fork() == 0:
    try:
        x * 2
    except hs.cuda.CudaError as error:
        print(error)
    sys.exit(0)
print(os.wait()[1], (x * 2).sum().item())
"""
    job = run(tmp_path, SPIN + source)
    assert "forked child" in job.stdout and job.stdout.endswith("0 8.0\n"), job.stderr


def test_exit_does_not_wait_for_a_stuck_kernel(tmp_path):
    source = """
step = hs.capture(lambda: x * 2)
for _ in range(3):
    step()
occupy(25)
print(time.monotonic())
log = open("log", "w")
log.write("last words")
sys.exit(3)
"""
    job = run(tmp_path, SPIN + source)
    assert job.returncode == 3, job.stderr
    assert "The last op to start was spin" in job.stderr
    assert (tmp_path / "log").read_text() == "last words"
    assert time.monotonic() < float(job.stdout) + 24, "it ended only when the kernel did"
