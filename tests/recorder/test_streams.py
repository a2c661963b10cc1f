"""Hangs of unmodified jobs over the stand-in driver, and jobs that only look like them."""

import pytest

from tests.jobs import Job, blamed_lines
from tests.recorder.conftest import compile_once


def stalled(job):
    report = job.wait_for_report("stalled")
    print(report["summary"], report["cause"]["hint"])
    return report["cause"]["kind"], blamed_lines(report), report["summary"]


@pytest.mark.parametrize(
    "wait",
    [
        "sync()",
        "call('cuEventSynchronize', event(None))",
        "call('cuMemcpyDtoHAsync', None, None, 4, None)",
        "library.cuCtxSynchronize()",  # linked directly
    ],
)
def test_the_launch_is_named_and_not_the_sync(watched, wait):
    source = f"""
        add, spin = Kernel("add"), Kernel("_ZN3lib4spinINS_5inner4TileEEEvPT_")
        add()
        spin(until=never)
        add()
        {wait}  # waits
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("stream-stalled", {job.line("until=never")})
    assert 'kernel "lib::spin<Tile>"' in summary and f"job.py:{job.line('# waits')}" in summary


def test_a_stream_behind_a_stream_while_a_third_is_busy(watched):
    source = """
        add, spin, first, second, third = Kernel("add"), Kernel("spin"), stream(), stream(), stream()
        def keep_busy():
            while True:
                add(third, seconds=0.01), sync(third)
        threading.Thread(target=keep_busy, daemon=True).start()
        spin(first, until=never)
        call("cuStreamWaitEvent", second, event(first), 0)
        add(second)
        call("cuStreamWaitEvent", first, event(second), 0)
        sync(second)
    """
    with watched(source) as job:
        assert stalled(job)[:2] == ("stream-stalled", {job.line("until=never")})


def test_the_default_stream_waits_for_a_threads_own(watched):
    source = """
        add, spin = Kernel("add"), Kernel("spin")
        spin(until=never, launch=function("cuLaunchKernel", flags=PER_THREAD))
        add()
        sync()
    """
    with watched(source) as job:
        assert stalled(job)[:2] == ("stream-stalled", {job.line("until=never")})


@pytest.mark.parametrize("between", [0, 900], ids=["short lines", "long lines"])
def test_sparse_markers_give_the_few_launches_that_it_may_be(watched, between):
    source = f"""
        others, spin = [Kernel(f"add{{number}}") for number in range(12 if {between} else 1)], Kernel("spin")
        done, started, count = ctypes.c_int(1), time.monotonic(), 0
        while done:
            count += {between} + 2
            if count > 20_000 and time.monotonic() > started + 0.6:
                done = never
                print("share", library.markers_written() / count)
            for turn in range({between} + 1): others[turn % len(others)]()  # before
            spin(until=done)
        others[0]()  # after
        sync()
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert kind == "stream-stalled" and job.line("until=done") in lines and 'kernel "spin"' in summary
    assert lines - {job.line("until=done")} <= (set() if between else {job.line("# before")})


@pytest.mark.parametrize(
    ("blocked", "reason"),
    [
        ("call('cuMemFree', None)", "Freeing GPU memory"),
        ("late(stream())", "first launch"),
        ("call('cuFuncSetAttribute', late.handle, 8, 0)", "loads its module"),
        ("[add() for _ in range(2000)]", "queue is full"),
    ],
)
def test_a_call_behind_a_waiting_kernel(watched, blocked, reason):
    source = f"""
        add, spin, late = Kernel("add"), Kernel("spin"), Kernel("late", loaded=False)
        spin(until=never)
        {blocked}  # blocked
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("driver-blocked", {job.line("until=never"), job.line("# blocked")})
    assert reason in summary


def test_a_blocking_launch_is_said_to_be_one(watched):
    with watched('Kernel("poll", loaded=False)(until=never)', env={"CUDA_LAUNCH_BLOCKING": "1"}) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("launch-blocking", {job.line("until=never")})
    assert "CUDA_LAUNCH_BLOCKING=1 is set" in summary


def test_a_kernel_in_a_graph_is_named_with_its_capture(watched):
    source = """
        spin = Kernel("spin")
        with Graph(stream()) as graph:
            spin(graph.stream, until=never)
            time.sleep(0.15)  # the driver would end the job for a marker or a query now
        graph.replay()
        sync(graph.stream)
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("stream-stalled", {job.line("until=never"), job.line("replay")})
    assert 'holds kernel "spin"' in summary


def test_a_host_function_against_the_gil(watched):
    source = """
        Kernel("slow")(seconds=0.3)
        host_function(None, print)
        function("cuStreamSynchronize", kind=ctypes.PYFUNCTYPE)(None)
    """
    with watched(source) as job:
        assert stalled(job)[:2] == ("callback-needs-gil", {job.line("host_function"), job.line("PYFUNCTYPE")})


def test_a_host_function_against_a_lock_is_proven(watched):
    source = """
        lock = threading.Lock()
        def take():
            with lock:  # takes
                pass
        with lock:
            host_function(None, take)
            sync()
    """
    with watched(source) as job:
        report = job.wait_for_report("deadlock")
    assert report["cause"]["kind"] == "callback-cycle"
    assert {job.line("# takes"), job.line("sync()")} <= blamed_lines(report)


@pytest.mark.parametrize(
    "work",
    [
        "for _ in range(25): add(seconds=0.1)",
        "add(); call('cuModuleLoadData', None, b'3')",  # it compiles, and the stream has finished unseen
        "add(); end = time.time() + 2\nwhile time.time() < end: sum(range(10**5))",
    ],
    ids=["chain", "compile", "compute"],
)
def test_long_work_is_left_alone(watched, work):
    with watched(f'add = Kernel("add")\n{work}\nsync()') as job:
        assert job.wait() == 0, job.stderr
        assert job.hangs == []


@pytest.mark.parametrize("pause", ["pass", "time.sleep(0.01)", "threading.Event().wait(0.01)"])
def test_a_poll_of_a_stuck_stream(watched, pause):
    source = f"""
        spin, on = Kernel("spin"), stream()
        spin(on, until=never)
        done = event(on)
        while call("cuEventQuery", done): {pause}
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("stream-stalled", {job.line("until=never")}) and "which it polls" in summary


BLOCK = """
        libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(32)
        call("cuLaunchHostFunc", on, libc.sem_post, semaphore)
        libc.sem_wait(semaphore)  # blocks
"""


@pytest.mark.parametrize("wait", ["done.wait()", "while not done.is_set(): time.sleep(0.05)"])
def test_a_wait_for_a_host_function_behind_a_stuck_kernel(watched, wait):
    source = f"""
        done = threading.Event()
        Kernel("spin")(until=never)
        host_function(None, done.set)
        {wait}  # waits
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("callback-behind-kernel", {job.line("until=never"), job.line("# waits")})
    assert f"queued at job.py:{job.line('host_function')}" in summary and 'kernel "spin"' in summary


def test_a_thread_that_sleeps_until_a_host_function_wakes_it(watched):
    with watched(f'\n        on = stream()\n        Kernel("spin")(on, until=never){BLOCK}') as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("stream-stalled", {job.line("until=never")})
    assert f"job.py:{job.line('# blocks')}" in summary


@pytest.mark.parametrize(
    "wait", [BLOCK, "\n        while call('cuStreamQuery', on): time.sleep(0.01)"], ids=["sleep", "poll"]
)
def test_a_wait_outside_cuda_for_many_kernels_is_left_alone(watched, wait):
    source = f"""
        add, on = Kernel("add"), stream()
        for _ in range(25): add(on, seconds=0.1){wait}
    """
    with watched(source) as job:
        assert job.wait() == 0, job.stderr
        assert job.hangs == []


def test_a_wait_for_an_event_from_elsewhere_does_not_hide_the_kernel_before_it(watched):
    source = """
        spin, foreign = Kernel("spin"), ctypes.c_void_p()
        call("cuEventCreate", ctypes.byref(foreign), 0)
        spin(until=never)
        call("cuStreamWaitEvent", None, foreign, 0)
        sync()
    """
    with watched(source) as job:
        assert stalled(job)[:2] == ("stream-stalled", {job.line("until=never")})


def test_a_kernel_may_wait_for_another_process_that_is_at_work(watched):
    source = """
        meet = Kernel("meet")
        counter = Communicator(7, 0, 1)._counters
        end = time.time() + 2.5 * rank
        while time.time() < end: sum(range(10**5))
        meet(until=ctypes.c_int.from_buffer(counter), add=1, wanted=2), sync()
    """
    with watched(source, ranks=2) as job:
        assert job.wait() == 0, job.stderr
        assert job.hangs == []


def test_a_stream_of_the_back_end_keeps_its_own_record(watched):
    source = """
        from hangsafe import _native
        spin, on, own = Kernel("spin"), stream(), _native.Stream("cuda:0 stream 0")
        _native.leave_stream(on.value)
        ctypes.c_uint64.from_address(own.marker_address).value = _native.label("nms") << 32 | own.next()
        own.next()
        spin(on, until=never)
        library.cuCtxSynchronize()
    """
    with watched(source) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("stream-stalled", {job.line("nms")}) and "spin" not in summary


NATIVE = """
extern "C" int cuModuleGetFunction(void**, void*, const char*), cuStreamSynchronize(void*);
extern "C" int cuLaunchKernel(void*, int, int, int, int, int, int, int, void*, void**, void**);
int main() {
  int never = 0;
  struct { int* counter; int add, wanted, microseconds; } parameter{&never, 0, 1, 0};
  void *kernel, *parameters[] = {&parameter};
  cuModuleGetFunction(&kernel, nullptr, "_Z4spinPi");
  cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, parameters, nullptr);
  cuStreamSynchronize(nullptr);
}
"""


def test_a_program_without_python(tmp_path, standin):
    (tmp_path / "main.cpp").write_text(NATIVE)
    driver = f"{standin['LD_LIBRARY_PATH']}/libcuda.so.1"
    program = compile_once(tmp_path / "main", "-g", tmp_path / "main.cpp", driver)
    options = ["--stall-after=1", "--kill-after=1", "--on-hang=kill"]
    with Job(tmp_path, "", command=[program], watch=options, env=standin) as job:
        kind, lines, summary = stalled(job)
        assert job.wait() == 124
    assert (kind, lines) == ("stream-stalled", {9})
    assert 'kernel "spin", launched at main.cpp:9' in summary and "cudaStreamSynchronize at main.cpp:10" in summary
