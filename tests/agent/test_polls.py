"""Loops that sleep and try again, under `hangsafe run`: which are hangs, and who is to blame."""

import subprocess

import pytest

from hangsafe_watchdog.evidence.outside.patience import _handles_alarm
from hangsafe_watchdog.evidence.outside.processes import Observed
from hangsafe_watchdog.evidence.procfs import Process
from tests.jobs import Job, blamed_lines, run

WATCH = ["--stall-after=2"]

ENDS_BY_ITSELF = {
    "deadline": """
        import os, time
        end = time.monotonic() + 5
        while time.monotonic() < end and not os.path.exists("stop"):
            time.sleep(0.1)
    """,
    "timed gets": """
        import contextlib, queue, time
        items, end = queue.Queue(), time.monotonic() + 5
        while time.monotonic() < end:
            with contextlib.suppress(queue.Empty):
                items.get(timeout=0.2)
    """,
    "timed selects": """
        import select, socket, time
        (near, far), end = socket.socketpair(), time.monotonic() + 5
        while time.monotonic() < end:
            select.select([near], [], [], 0.2)
    """,
    "a library's timeout": """
        import contextlib, subprocess
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child, contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(timeout=5)
    """,
    "scheduler": """
        import sched
        timers = sched.scheduler()
        for number in range(25):
            timers.enter(number / 5, 1, int)
        timers.run()
    """,
    "periodic lead": """
        import contextlib, time
        turns = iter(range(25))
        with contextlib.suppress(StopIteration):
            while True:
                next(turns)
                time.sleep(0.2)
    """,
    "periodic helper": """
        import threading, time
        done, turns = threading.Event(), iter(range(25))

        def work():
            while True:
                time.sleep(0.2)
                if next(turns, None) is None:
                    done.set()

        threading.Thread(target=work, daemon=True).start()
        done.wait()
    """,
    "counted timeouts": """
        import queue
        items, misses = queue.Queue(), 0
        while misses < 10:
            try:
                items.get(timeout=0.5)
            except queue.Empty:
                misses += 1
    """,
    "alarm": """
        import signal, socket, sys
        near, far = socket.socketpair()
        signal.signal(signal.SIGALRM, lambda *_: sys.exit())
        signal.alarm(5)
        near.recv(1)
    """,
    "a timer that kills the other end": """
        import subprocess, threading
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            threading.Timer(5, child.kill).start()
            child.stdout.read()
    """,
    "a retry library's policy": """
        import pathlib, runpy
        library = pathlib.Path("site-packages/retrying.py").absolute()
        library.parent.mkdir()
        library.write_text("import time\\ndef call(stop):\\n while not stop():\\n  time.sleep(0.2)")
        answers = iter([False] * 25 + [True])
        runpy.run_path(str(library))["call"](answers.__next__)
    """,
    "a trickle from a paced thread": """
        import os, threading, time
        stop, file = threading.Event(), open("log", "wb", 0)

        def record():
            while not stop.wait(0.2):
                file.write(b"x")

        threading.Thread(target=record).start()
        while os.path.getsize("log") < 25:
            time.sleep(0.1)
        stop.set()
    """,
    "asyncio timer": """
        import asyncio

        async def main(box):
            asyncio.get_running_loop().call_later(5, box.append, 1)
            while not box:
                await asyncio.sleep(0.1)

        asyncio.run(main([]))
    """,
}


@pytest.mark.parametrize("name", ENDS_BY_ITSELF)
def test_a_loop_that_is_about_to_end_is_left_alone(tmp_path, name):
    job = run(tmp_path, ENDS_BY_ITSELF[name], watch=WATCH)
    assert (job.returncode, job.hangs) == (0, [])


def test_work_between_timed_waits_counts_for_longer_than_any_patience(tmp_path):
    source = """
        import os, threading, time
        stop, file = threading.Event(), open("log", "wb", 0)

        def record():
            while not stop.wait(0.2):
                file.write(bytes(1 << 16))

        threading.Thread(target=record).start()
        while os.path.getsize("log") < 30 << 16:
            time.sleep(0.1)
        stop.set()
    """
    job = run(tmp_path, source, watch=["--stall-after=1"])
    assert (job.returncode, job.hangs) == (0, [])


def test_a_tool_that_catches_every_signal_is_given_no_time_for_an_alarm():
    command = ["sh", "-c", "trap : ALRM; echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tool:
        tool.stdout.readline()
        assert not _handles_alarm(Observed(Process.find(tool.pid), stall_after=1))


def test_a_far_deadline_only_delays_the_report(tmp_path):
    source = """
        import os, time
        end = time.monotonic() + 3600
        while time.monotonic() < end and not os.path.exists("ready"):
            time.sleep(0.1)
    """
    with Job(tmp_path, source, watch=["--stall-after=1"]) as job:
        assert job.line("while") in blamed_lines(job.wait_for_report("stalled"))


def test_a_ticking_task_is_not_who_sets_an_event(tmp_path):
    source = """
        import asyncio

        class Client:
            async def ping(self):
                while True:
                    await asyncio.sleep(0.2)

            async def run(self):
                self.connected, self.pinger = asyncio.Event(), asyncio.create_task(self.ping())
                await self.connected.wait()

        asyncio.run(Client().run())
    """
    with Job(tmp_path, source, watch=WATCH) as job:
        assert list(blamed_lines(job.wait_for_report("stalled"))) == [job.line("connected.wait")]


def test_a_polling_task_is_explained_by_one_that_failed_unread(tmp_path):
    source = """
        import asyncio

        async def connect(state):
            raise ConnectionError("refused")

        async def main(state):
            task = asyncio.create_task(connect(state))
            while not state:
                await asyncio.sleep(0.1)

        asyncio.run(main({}))
    """
    with Job(tmp_path, source, watch=WATCH) as job:
        assert job.line("raise") in blamed_lines(job.wait_for_report("stalled"))
