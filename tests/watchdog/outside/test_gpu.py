"""Jobs that use CUDA without hangsafe: on a real GPU, and against a stand-in for the driver that spins and counts."""

import shutil
import subprocess
import time

import pytest

from hangsafe_watchdog.evidence.outside import driver_memory, spins
from hangsafe_watchdog.evidence.outside.files import OpenFiles
from hangsafe_watchdog.evidence.outside.processes import Observed
from hangsafe_watchdog.evidence.procfs import Mapping, Process
from tests.jobs import Job, blamed_lines, run

KILL = ["--stall-after=3", "--kill-after=3", "--on-hang=kill"]
UNRECORDED = {"HANGSAFE_RECORD_CUDA": "0"}

DRIVER = """
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int *semaphore, *warps;

static void spin(int milliseconds) {
  struct timespec start, now;
  clock_gettime(CLOCK, &start);
  do clock_gettime(CLOCK, &now), ++*warps;  // as when another process shares the GPU
  while ((now.tv_sec - start.tv_sec) * 1000 + (now.tv_nsec - start.tv_nsec) / 1000000 < milliseconds);
}

static int* share(int offset, int size) {
  int file = open("nvidiactl", O_RDWR | O_CREAT, 0600);
  return ftruncate(file, 16 << 20) ? 0 : mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
}

int cuStreamSynchronize(int milliseconds) {
  if (!semaphore) semaphore = share(0, 4096), warps = share(4 << 20, 6205440);
  spin(milliseconds);
  ++*semaphore;
  return 0;
}
"""

STUCK_CUPY = '''
    import threading, time
    import cupy

    SOURCE = """extern "C" __global__ void wait_for_flag(volatile int* flag) {
      unsigned long long start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      while (!*flag && now - start < 25000000000ull);
    }"""

    def heartbeat():
        while True:
            print({"alive": True})
            time.sleep(0.3)

    if HEARTBEAT:
        threading.Thread(target=heartbeat, daemon=True).start()
    flag = cupy.zeros(1, "int32")
    cupy.RawKernel(SOURCE, "wait_for_flag")((1,), (1,), (flag,))
    WAIT  # waits
'''


def build(path, clock):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = ["cc", "-g", "-shared", "-fPIC", f"-DCLOCK={clock}", "-xc", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return {"DRIVER": str(path), **UNRECORDED}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build(tmp_path_factory.mktemp("driver") / "libcuda.so.1", "CLOCK_MONOTONIC")


def hangs(job):
    return [report["summary"] for report in job.reports if report["verdict"] != "slow"]


def test_a_thread_that_spins_in_one_sync_is_stalled_beside_a_heartbeat(tmp_path, driver):
    source = """
        import ctypes, os, threading, time
        def beat():
            while True:
                print({"alive": True})
                time.sleep(0.3)
        threading.Thread(target=beat, daemon=True).start()
        def train():
            ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize(29_000)
        worker = threading.Thread(target=train)
        worker.start()
        worker.join()
    """
    with Job(tmp_path, source, watch=["--stall-after=1"], env=driver) as job:
        report = job.wait_for_report("stalled")
    assert report["cause"]["kind"] == "gpu-stalled"
    assert "cuStreamSynchronize" in report["summary"]
    assert blamed_lines(report) == {job.line("cuStreamSynchronize")}


@pytest.mark.parametrize("library, expected", [("libcuda.so.1", "a sync"), ("libother.so", None)])
def test_a_sync_that_is_only_ever_caught_reading_the_clock(tmp_path, monkeypatch, library, expected):
    """This clock takes a system call, as any does on some hosts. The rare sample from outside the vDSO is dropped."""
    monkeypatch.setattr(spins, "_is_sound", lambda frames: False)
    monkeypatch.setattr(spins, "_is_in_vdso", lambda frames: True)
    source = """
        import ctypes, os
        synchronize = ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize
        print("pid", os.getpid(), flush=True)
        synchronize(25_000)
    """
    with Job(tmp_path, source, env=build(tmp_path / library, "CLOCK_THREAD_CPUTIME_ID")) as job:
        pid = int(job.until(lambda: job.stdout.split()[1:])[0])
        process = Observed(Process.find(pid), stall_after=1)
        assert spins.Spin(process, process.thread(pid), 0.0)._cuda_call() == expected


def test_a_backward_pass_whose_thread_spins_is_a_wait_for_the_gpu(tmp_path, driver):
    engine = tmp_path / "site-packages/torch/autograd/graph.py"
    engine.parent.mkdir(parents=True)
    engine.write_text(
        "import _thread, ctypes\n"
        "def backward(synchronize):\n"
        "    _thread.start_new_thread(synchronize, (29_000,))\n"
        "    ctypes.CDLL(None).sem_wait(ctypes.create_string_buffer(32))\n"
    )
    source = f"""
        import ctypes, os, runpy
        backward = runpy.run_path({str(engine)!r})["backward"]
        backward(ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize)
    """
    with Job(tmp_path, source, watch=["--stall-after=1"], env=driver) as job:
        report = job.wait_for_report("stalled")
    assert report["cause"]["kind"] == "gpu-stalled"
    assert blamed_lines(report) == {job.line("cuStreamSynchronize")}


def test_a_job_is_not_paused_for_a_busy_thread_that_py_spy_cannot_show(tmp_path, driver, monkeypatch):
    source = """
        import ctypes, os, sys
        synchronize = ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize
        synchronize(0)
        ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, synchronize, 29_000)
        print("pid", os.getpid(), flush=True)
        sys.stdin.read()
    """
    asked = []
    monkeypatch.setattr(spins.Spin, "_cuda_call", lambda spin: asked.append(spin._thread.tid))
    with Job(tmp_path, source, env=driver) as job:
        pid = int(job.until(lambda: job.stdout.split()[1:])[0])
        process = Observed(Process.find(pid), stall_after=1)
        process.read(1.0, OpenFiles())
        assert len(process.threads) == 2
        for thread in process.threads.values():
            spin = spins.Spin(process, thread, 1.0)
            spin.check(2.0)
            spin.check(3.0)
    assert set(asked) == {pid}


def test_the_driver_memory_of_an_h200(monkeypatch):
    block = 2 << 20
    commands, semaphores, odd_but_low = (0x200800000, 28 * block), (0x204600000, block), (0x204800000, block // 2)
    page, pool, warps = (0x7F7362DDF000, 4096), (0x7F7360600000, block), (0x7F7361A00000, 6205440)
    spans = commands, semaphores, odd_but_low, page, pool, warps
    mappings = [Mapping(*span, "rw-s", 1, "/dev/nvidiactl") for span in spans]
    mappings.append(Mapping(0x7F75E1603000, 4096, "r--s", 1, "/dev/nvidiactl"))  # clocks and temperatures
    monkeypatch.setattr(driver_memory, "_cuda_mappings", lambda pid: mappings)
    monkeypatch.setattr("hangsafe_watchdog.evidence.outside.memory.read", lambda *args: b"0")
    assert [each[:2] for each in driver_memory.shared_with_gpu(1)] == [commands, semaphores, odd_but_low, page, pool]


def test_a_loop_that_is_always_in_some_sync_is_working(tmp_path, driver):
    source = """
        import ctypes, os
        def train(synchronize):
            for step in range(20):
                synchronize(200)
        train(ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize)
    """
    job = run(tmp_path, source, watch=["--stall-after=2"], env=driver)
    assert (job.returncode, hangs(job)) == (0, [])


@pytest.mark.parametrize("completions, expected", [(20, []), (0, ["poll-loop"])])
def test_a_poll_is_left_alone_while_the_gpu_works(tmp_path, driver, completions, expected):
    """The completions come from outside the job, as a GPU's do."""
    source = """
        import ctypes, os, time
        ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize(0)
        print("ready")
        while not os.path.exists("done"):
            time.sleep(0.01)
    """
    with Job(tmp_path, source, watch=["--stall-after=1.5"], env=driver) as job:
        job.wait_for("ready")
        for number in range(completions):
            with open(tmp_path / "nvidiactl", "r+b") as semaphore:
                semaphore.write(bytes([number + 2]))
            time.sleep(0.2)
        if expected:
            job.wait_for_report("stalled")
        (tmp_path / "done").touch()
        assert job.wait() == 0
    assert [report["cause"]["kind"] for report in job.reports if report["verdict"] != "slow"] == expected


@pytest.mark.parametrize("wait", ["open('fifo')", "queue.Queue().get()"])
def test_the_spinning_of_nccl_is_not_work(tmp_path, driver, wait):
    source = f"""
        import ctypes, os, queue
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, ctypes.CDLL(os.environ["DRIVER"]).cuStreamSynchronize, 29_000)
        libc.getenv.restype = ctypes.c_char_p
        if libc.getenv(b"NCCL_SET_THREAD_NAME") == b"1":
            libc.pthread_setname_np(thread, b"NCCL Progress 0")
        os.mkfifo("fifo")
        {wait}  # waits
    """
    with Job(tmp_path, source, watch=["--stall-after=1"], env=driver, timeout=25) as job:
        assert blamed_lines(job.wait_for_report("stalled")) == {job.line("# waits")}


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize(
    ("wait", "heartbeat"),
    [("cupy.cuda.Stream.null.synchronize()", False), ("flag.get()", False), ("cupy.cuda.Device().synchronize()", True)],
)
def test_a_stuck_cupy_kernel_is_diagnosed(tmp_path, wait, heartbeat):
    source = STUCK_CUPY.replace("WAIT", wait).replace("HEARTBEAT", str(heartbeat))
    with Job(tmp_path, source, watch=["--stall-after=3"], env=UNRECORDED) as job:
        report = job.wait_for_report("stalled")
    assert report["cause"]["kind"] == "gpu-stalled", job.stderr
    assert blamed_lines(report) == {job.line("# waits")}, job.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_another_job_on_the_same_gpu_does_not_hide_a_stuck_one(tmp_path):
    busy = """
        import cupy
        x = cupy.ones(1 << 26)
        x.sum().item()
        print("ready")
        while True:
            x.sum().item()
    """
    stuck = STUCK_CUPY.replace("WAIT", "flag.get()").replace("HEARTBEAT", "False")
    with Job(tmp_path / "busy", busy) as neighbour:
        neighbour.wait_for("ready")
        with Job(tmp_path / "stuck", stuck, watch=["--stall-after=3"], env=UNRECORDED) as job:
            report = job.wait_for_report("stalled")
    assert (report["cause"]["kind"], blamed_lines(report)) == ("gpu-stalled", {job.line("# waits")}), job.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_stuck_kernel_under_a_backward_pass_is_diagnosed(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        def chain():
            x = torch.ones(8, device="cuda", requires_grad=True)
            for _ in range(5000):  # more launches than the driver queues
                x = x * 1.0
            return x.sum()
        chain().backward()
        loss = chain()
        torch.cuda._sleep(25 * 10**9)  # cycles
        loss.backward()
    """
    with Job(tmp_path, source, watch=["--stall-after=3"], env=UNRECORDED) as job:
        report = job.wait_for_report("stalled")
    assert (report["cause"]["kind"], blamed_lines(report)) == ("gpu-stalled", {job.line("loss.backward")}), job.stderr


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize(
    "step",
    [
        "for _ in range(45): work(x)",
        "for _ in range(45): x = Slow.apply(x)",
        "[work(x) for _ in range(45)]; done = torch.cuda.Event(blocking=True); done.record(); done.synchronize()",
    ],
    ids=["spinning", "backward", "blocking"],
)
def test_one_long_wait_for_many_kernels_is_left_alone(tmp_path, step):
    pytest.importorskip("torch")
    source = f"""
        import torch
        def work(x):
            torch.cuda._sleep(3 * 10**8)  # cycles
        class Slow(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, x: (work(x), torch.cuda.synchronize(), x)[-1])
        x = torch.ones(8, device="cuda", requires_grad=True)
        {step}
        x.sum().backward()
        torch.cuda.synchronize()
    """
    job = run(tmp_path, source, watch=KILL, timeout=120)
    assert (job.returncode, hangs(job)) == (0, []), job.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_the_kernel_is_named_and_the_job_killed(tmp_path):
    job = run(tmp_path, STUCK_CUPY.replace("WAIT", "flag.get()").replace("HEARTBEAT", "False"), watch=KILL)
    assert job.returncode == 124, job.stderr
    assert 'kernel "wait_for_flag"' in job.hangs[0]["summary"], job.stderr
    assert blamed_lines(job.hangs[0]) == {job.line("RawKernel")}


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("step", ["work().sum().item()", "graph.replay(); stream.synchronize()"])
def test_a_gpu_bound_pytorch_job_is_left_alone(tmp_path, step):
    pytest.importorskip("torch")
    source = f"""
        import time, torch
        x = torch.randn(8192, 8192, device="cuda")
        def work():
            return x @ x @ x @ x @ x
        work()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with torch.cuda.graph(graph):
            work()
        def train():
            end = time.monotonic() + 9
            while time.monotonic() < end:
                {step}
        train()
    """
    job = run(tmp_path, source, watch=KILL, timeout=120)
    assert (job.returncode, hangs(job)) == (0, []), job.stderr


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_cold_torch_compile_is_left_alone(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.LayerNorm(256)).cuda()
        torch.compile(model)(torch.randn(64, 256, device="cuda")).square().mean().backward()
        torch.cuda.synchronize()
    """
    caches = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    job = run(tmp_path, source, watch=KILL, env=caches, timeout=180)
    assert (job.returncode, hangs(job)) == (0, []), job.stderr
