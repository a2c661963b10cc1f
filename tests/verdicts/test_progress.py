"""Loops that sleep and try again: which are hangs, and who is to blame."""

import pytest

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
    "a paced loop over a list": """
        import time
        entries = list(range(25))
        while entries:
            entries.pop()
            time.sleep(0.2)
    """,
    "a for loop with no variable": """
        import itertools, time
        for _ in itertools.repeat(None, 25):
            time.sleep(0.2)
    """,
    "a poll of futures that keep finishing": """
        import time
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        last = [pool.submit(time.sleep, 0.2) for _ in range(25)][-1]
        while not last.done():
            time.sleep(0.1)
    """,
    "a poll for a child's file": """
        import os, subprocess, time
        subprocess.Popen(["sh", "-c", "sleep 5; touch ready"])
        while not os.path.exists("ready"):
            time.sleep(0.1)
    """,
}

NEVER_ENDS = {
    "a file that nobody makes": """
        import os, time
        while not os.path.exists("ready"):  # blamed
            print("waiting")
            time.sleep(0.1)  # blamed
    """,
    "an event beside a ticking task": """
        import asyncio

        class Client:
            async def ping(self):
                while True:
                    await asyncio.sleep(0.2)

            async def run(self):
                self.connected, self.pinger = asyncio.Event(), asyncio.create_task(self.ping())
                await self.connected.wait()  # blamed

        asyncio.run(Client().run())
    """,
    "a task that polls for one that failed unread": """
        import asyncio

        async def connect(state):
            raise ConnectionError("refused")  # blamed

        async def main(state):
            task = asyncio.create_task(connect(state))
            while not state:
                await asyncio.sleep(0.1)

        asyncio.run(main({}))
    """,
    "many tasks": """
        import asyncio

        async def handle(ready):
            await ready.wait()  # blamed

        async def main(ready):
            await asyncio.gather(*(handle(ready) for _ in range(1000)))

        asyncio.run(main(asyncio.Event()))
    """,
    "an alarm with no handler": """
        import queue, signal
        signal.alarm(15)
        queue.Queue().get()  # blamed
    """,
}


@pytest.mark.parametrize("name", ENDS_BY_ITSELF)
def test_ends(judged, name):
    judged(ENDS_BY_ITSELF[name]).assert_left_alone()


@pytest.mark.parametrize("name", NEVER_ENDS)
def test_never_ends(judged, name):
    judged(NEVER_ENDS[name]).assert_hung("stalled")


def catch_event_loops_awake(looks):
    for look in looks[-4::-4]:
        for node in (node for each in look["recordings"] for node in each["nodes"]):
            if node.get("wait") and node["wait"]["kind"] == "task":
                node.update(wait=None, targets=[])


def test_a_look_between_two_slices_of_a_wait_does_not_restart_its_clock(judged):
    source = """
        import asyncio

        async def main():
            await asyncio.Event().wait()  # blamed

        asyncio.run(main())
    """
    judged(source, edit=catch_event_loops_awake).assert_hung("stalled")


def test_a_look_between_two_slices_of_a_wait_does_not_lose_its_excuse(judged):
    source = """
        import asyncio, threading
        from concurrent.futures import ThreadPoolExecutor

        async def main():
            done, loop = asyncio.Event(), asyncio.get_running_loop()
            threading.Timer(6, loop.call_soon_threadsafe, [done.set]).start()
            await done.wait()

        ThreadPoolExecutor(1).submit(asyncio.run, main()).result()
    """
    judged(source, edit=catch_event_loops_awake).assert_left_alone()


EXCUSED = {"sleep": "time.sleep(5)", "select": "select.select([], [], [], 5)", "child": "os.system('sleep 5')"}
ENDLESS = {"wait": "multiprocessing.Event().wait()", "poll": "while not items: time.sleep(0.05)"}


def hide_reading(looks):
    """The first trace of a loop imports modules, which is progress too."""
    for thread in (thread for look in looks for process in look["processes"] for thread in process["threads"]):
        thread.update(file_bytes=0, traffic=0)


@pytest.mark.parametrize("endless", ENDLESS)
@pytest.mark.parametrize("excused", EXCUSED)
def test_excused_time_does_not_count_against_the_next_wait(judged, excused, endless):
    source = f"""
        import multiprocessing.synchronize, os, select, threading, time

        def work(items):
            {EXCUSED[excused]}
            {ENDLESS[endless]}  # blamed

        worker = threading.Thread(target=work, args=[[]])
        worker.start()
        worker.join()
    """
    assert judged(source, edit=hide_reading).assert_hung("stalled").at >= 5 + 2


def test_a_tasks_sleep_does_not_count_against_its_next_wait(judged):
    source = """
        import asyncio, socket
        import hangsafe as hs

        async def main(near, far):
            reader, _ = await asyncio.open_connection(sock=near)
            with hs.work("request"):
                await asyncio.sleep(5)
                await reader.readline()  # blamed

        asyncio.run(main(*socket.socketpair()))
    """
    assert judged(source).assert_hung("stalled").at >= 5 + 2
