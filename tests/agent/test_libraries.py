"""Waits that lead through a manager, a pool, joblib, a server or a `gather` to the line at fault."""

import pytest

from tests.jobs import Job, blamed_lines, run

WATCH = ["--stall-after=1.5"]

HANGS = {
    "a manager's locks in both orders": """
        import multiprocessing
        multiprocessing.set_start_method("fork")

        def take(first, second, both_taken):
            with first:
                both_taken.wait()
                with second:  # blamed
                    pass

        with multiprocessing.Manager() as manager:
            one, two, barrier = manager.Lock(), manager.RLock(), manager.Barrier(2)
            orders = (one, two, barrier), (two, one, barrier)
            children = [multiprocessing.Process(target=take, args=each) for each in orders]
            for child in children:
                child.start()
            children[0].join()
    """,
    "a manager's queue whose producer died": """
        import multiprocessing
        multiprocessing.set_start_method("fork")

        def produce(results):
            results.put(1 / 0)  # blamed

        with multiprocessing.Manager() as manager:
            results = manager.Queue()
            multiprocessing.Process(target=produce, args=(results,)).start()
            results.get()
    """,
    "a pool whose initializer always fails": """
        import multiprocessing
        multiprocessing.set_start_method("fork")

        def load():
            open("missing")  # blamed

        multiprocessing.Pool(2, initializer=load).map(abs, range(4))
    """,
    "a joblib task": """
        import threading, joblib

        def work(number):
            if number == 2:
                threading.Event().wait()  # blamed

        joblib.Parallel(2)(joblib.delayed(work)(number) for number in range(4))
    """,
    "a joblib thread": """
        import threading, joblib

        def work(number):
            if number == 2:
                threading.Event().wait()  # blamed

        joblib.Parallel(2, prefer="threads")(joblib.delayed(work)(number) for number in range(4))
    """,
    "a server that calls itself": """
        import socket, socketserver, threading

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                socket.create_connection(server.server_address).recv(1)  # blamed

        server = socketserver.TCPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        socket.create_connection(server.server_address).recv(1)
    """,
    "a client of a silent server on the same loop": """
        import asyncio

        async def main():
            writers = []
            server = await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0)
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            await reader.readline()  # blamed

        asyncio.run(main())
    """,
    "a task that outlives its cancellation": """
        import asyncio, contextlib

        async def stubborn():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(99)
            await asyncio.Event().wait()  # blamed

        async def main():
            task = asyncio.create_task(stubborn())
            await asyncio.sleep(0)

        asyncio.run(main())
    """,
}

HEALTHY = {
    "a manager's queue that a child feeds slowly": """
        import multiprocessing, time
        multiprocessing.set_start_method("fork")

        def produce(results):
            end = time.monotonic() + 3
            while time.monotonic() < end:
                sum(range(10_000))
            results.put(1)

        with multiprocessing.Manager() as manager:
            results = manager.Queue()
            multiprocessing.Process(target=produce, args=(results,)).start()
            assert results.get() == 1
    """,
    "a manager's calls that give up": """
        import multiprocessing, queue
        multiprocessing.set_start_method("fork")

        with multiprocessing.Manager() as manager:
            lock = manager.Lock()
            assert lock.acquire() and not lock.acquire(False) and not lock.acquire(timeout=0.01)
            assert not manager.Event().wait(3)
            try:
                manager.Queue().get(timeout=0.01)
                raise SystemExit("it had an item")
            except queue.Empty:
                lock.release()
    """,
    "a pool with one worker that starts": """
        import multiprocessing, os, time
        multiprocessing.set_start_method("fork")

        def load():
            os.mkdir("the only device")

        def work():
            end = time.monotonic() + 4
            while time.monotonic() < end:
                sum(range(10_000))

        with multiprocessing.Pool(2, initializer=load) as pool:
            pool.apply(work)
    """,
    "a server whose main task waits to be stopped": """
        import asyncio, subprocess, sys

        async def main():
            stop = asyncio.Event()
            server = await asyncio.start_server(lambda *_: stop.set(), "127.0.0.1", 0)
            late = f"import socket, time; time.sleep(7); socket.create_connection({server.sockets[0].getsockname()})"
            with subprocess.Popen([sys.executable, "-c", late]):
                await stop.wait()

        asyncio.run(main())
    """,
    "paced joblib tasks": """
        import time, joblib

        def work():
            for _ in range(35):
                time.sleep(0.2)

        joblib.Parallel(2)(joblib.delayed(work)() for _ in range(2))
    """,
}


@pytest.mark.parametrize("name", HANGS)
def test_the_line_at_fault_is_named(tmp_path, name):
    with Job(tmp_path, HANGS[name], watch=WATCH) as job:
        report = job.wait_for_report("stalled")
    assert {site["file"] for site in report["cause"]["sites"]} == {str(job.script)}
    assert blamed_lines(report) == {job.line("# blamed")}, report["summary"]


@pytest.mark.parametrize("name", HEALTHY)
def test_its_healthy_twin_is_left_alone(tmp_path, name):
    job = run(tmp_path, HEALTHY[name], watch=WATCH)
    assert (job.returncode, job.hangs) == (0, []), job.stderr[-2000:]
