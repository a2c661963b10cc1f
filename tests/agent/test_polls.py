"""Loops that sleep and try again, under `hangsafe run`: which are hangs, and who is to blame."""

import pytest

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
