"""Real jobs in which a loader might hang."""

import os
import signal

import pytest

from tests import jobs

STUCK_WORKERS = """
    import os, signal, sys, time
    import hangsafe as hs

    class Samples:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            if index > 1:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                print("stuck", flush=True)
                time.sleep(1000)
            return index

    batches = iter(hs.data.DataLoader(Samples(), num_workers=2))
    next(batches), next(batches)
"""


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("del batches", 0), ("1 / 0", 1), ("os._exit(5)", 5)])
def test_leaving_in_the_middle_ends_stuck_workers(tmp_path, ending, code):
    with jobs.Job(tmp_path, f"{STUCK_WORKERS}\n    input()\n    {ending}") as job:
        job.until(lambda: job.stdout.count("stuck") == 2)
        job.send()
        assert job.wait() == code
        job.until(lambda: not job.pids(), "the workers to end")
        assert job.stderr.count("Traceback") == (code == 1), job.stderr


def test_ctrl_c_gives_one_traceback(tmp_path):
    with jobs.Job(tmp_path, f"{STUCK_WORKERS}\n    print('waiting'); next(batches)") as job:
        job.until(lambda: job.stdout.count("stuck") == 2 and "waiting" in job.stdout)
        os.killpg(job.process.pid, signal.SIGINT)
        job.wait()
        job.until(lambda: not job.pids(), "the workers to end")
        assert job.stderr.count("KeyboardInterrupt") == 1, job.stderr


@pytest.mark.parametrize("watch", [None, ["--listen=127.0.0.1:0"]], ids=["plain", "under hangsafe run"])
def test_a_stuck_worker_is_reported_with_its_file_and_steps_are_counted(tmp_path, watch):
    source = """
        import os, threading
        from PIL import Image
        import hangsafe as hs

        os.makedirs("images/cats")
        for width in range(1, 6):
            Image.new("L", (width, 1)).save(f"images/cats/{width} é.png")

        def transform(image):
            if image.width == 4:
                threading.Event().wait()
            return image

        optimizer = hs.optim.SGD([hs.zeros(1, requires_grad=True)], lr=0.1)
        for batch in hs.data.DataLoader(hs.data.ImageFolder("images", transform), num_workers=2):
            optimizer.step()
    """
    with jobs.Job(tmp_path, source, watch=watch, env={"HANGSAFE_STALL_AFTER": "3"}) as job:
        report = job.wait_for_report("stalled")
        assert report["cause"]["kind"] == "loader-worker-stuck", job.stderr
        assert "loader worker 1" in report["summary"]
        assert "sample 3 (images/cats/4 é.png)" in report["summary"]
        assert job.line("Event().wait()") in jobs.blamed_lines(report)
        assert watch is None or job.metric("hangsafe_steps_total") == 3


BESIDE_A_BUSY_THREAD = """
    import multiprocessing, os, threading, time
    import hangsafe as hs

    built, (reader, writer) = multiprocessing.Event(), os.pipe()

    def build_cache():
        ends = time.monotonic() + {seconds}
        while time.monotonic() < ends:
            sum(range(10000))
        open("cache", "w").close()
        built.set()
        os.write(writer, b".")

    class Samples:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            {wait}
            return index

    batches = iter(hs.data.DataLoader(Samples(), num_workers=1))
    threading.Thread(target=build_cache, daemon=True).start()
    next(batches)
"""


def test_work_in_the_parent_does_not_hide_a_stuck_worker(tmp_path):
    source = BESIDE_A_BUSY_THREAD.format(seconds=1000, wait="threading.Event().wait()")
    with jobs.Job(tmp_path, source, watch=["--stall-after=1"]) as job:
        assert job.wait_for_report("stalled")["cause"]["kind"] == "loader-worker-stuck"


@pytest.mark.parametrize("watch", [None, []], ids=["plain", "under hangsafe run"])
@pytest.mark.parametrize(
    "wait", ['while not os.path.exists("cache"): time.sleep(0.1)', "built.wait()", "os.read(reader, 1)"]
)
def test_a_worker_may_wait_for_work_in_the_parent(tmp_path, watch, wait):
    source = BESIDE_A_BUSY_THREAD.format(seconds=5, wait=wait)
    job = jobs.run(tmp_path, source, watch=watch, env={"HANGSAFE_STALL_AFTER": "1"})
    assert (job.returncode, job.hangs) == (0, [])
