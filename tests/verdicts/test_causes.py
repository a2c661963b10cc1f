"""Hangs whose cause is told from facts other than the waits, and polls that never sleep."""

import pytest

# Each has its cause, words that the report must have, and its program.
HANGS = {
    "a bare spin": (
        "poll-loop",
        "same state",
        """
        flags = [False]
        while not flags[0]: pass  # blamed
        """,
    ),
    "a spin that yields": (
        "poll-loop",
        "same state",
        """
        import os
        while not os.path.exists("ready"): os.sched_yield()  # blamed
        """,
    ),
    "a poll that warns now and then, after a death": (
        "poll-loop",
        "SIGKILL",
        """
        import multiprocessing, os, time
        done, began = multiprocessing.RawValue("b"), time.monotonic()
        multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), 9)).start()
        while not done.value:  # blamed
            time.sleep(0.01)  # blamed
            if time.monotonic() - began > 600:
                print("still waiting")
        """,
    ),
    "a port where nobody listens": (
        "nobody-listens",
        "127.0.0.1:",
        """
        import socket, time
        closed = socket.socket()
        closed.bind(("127.0.0.1", 0))
        while True:
            try:
                socket.create_connection(closed.getsockname())
            except OSError:
                time.sleep(0.2)  # blamed
        """,
    ),
    "a native lock in a forked child": (
        "left-by-fork",
        "spawn",
        """
        import ctypes, multiprocessing, threading
        libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        hold = lambda: libc.pthread_rwlock_wrlock(lock) or threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        while not libc.pthread_rwlock_tryrdlock(lock):
            libc.pthread_rwlock_unlock(lock)
        child = multiprocessing.get_context("fork").Process(target=lambda: libc.pthread_rwlock_rdlock(lock))  # blamed
        child.start()
        child.join()
        """,
    ),
    "a full pipe whose reader needs the lock of its writer": (
        "pipe-cycle",
        "which its reader needs",
        """
        import os, threading
        (near, far), lock = os.pipe(), threading.Lock()

        def drain():
            with lock:  # blamed
                os.read(near, 1 << 20)

        with lock:
            threading.Thread(target=drain, daemon=True).start()
            os.write(far, bytes(1 << 20))  # blamed
        """,
    ),
    "two readers": (
        "pipe-silent",
        "should have written",
        """
        import multiprocessing
        near, far = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=lambda: far.recv()).start()  # blamed
        near.recv()  # blamed
        """,
    ),
    "an op that waits for a child whose pipe is full": (
        "pipe-cycle",
        "communicate",
        """
        import subprocess
        from hangsafe import engine
        var = engine.Var("out")

        def run():
            subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()  # blamed

        engine.push(run, writes=[var])  # blamed
        var.wait()
        """,
    ),
    "a thread that raised before it set a shared event": (
        "owner-gone",
        "KeyError",
        """
        import multiprocessing, threading
        ready = multiprocessing.Event()

        def load():
            {}["weights"]  # blamed
            ready.set()

        threading.Thread(target=load).start()
        ready.wait()
        """,
    ),
    "a script that raised with a queue still full": (
        "exit-blocked",
        "cancel_join_thread",
        """
        import multiprocessing
        batches = multiprocessing.Queue()
        batches.put(bytes(1 << 20))
        raise ValueError("shapes do not match")  # blamed
        """,
    ),
    "a thread that a fork did not copy": (
        "never-signalled",
        "did not copy Thread-1 (batcher)",
        """
        import os, queue, threading
        jobs = queue.Queue()
        def batcher():
            jobs.get().put("done")
        threading.Thread(target=batcher, daemon=True).start()
        if os.fork() == 0:
            jobs.put(answer := queue.Queue())
            answer.get()  # blamed
        os.wait()
        """,
    ),
    "a task whose sender has died": (
        "never-signalled",
        "SIGKILL",
        """
        import asyncio, multiprocessing, os
        async def main():
            await asyncio.Future()  # blamed
        multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), 9)).start()
        asyncio.run(main())
        """,
    ),
    "a poll for the file of a program that is stuck": (
        "fifo-unopened",
        "rollouts",
        """
        import os, sys, time
        if sys.argv[1:] == ["packer"]:
            os.mkfifo("rollouts")
            open("rollouts")  # blamed
        elif sys.argv[1:] == ["trainer"]:
            while not os.path.exists("batch"):
                time.sleep(0.1)
        else:
            os.execvp("sh", ["sh", "-c", f"{sys.executable} job.py packer & {sys.executable} job.py trainer; wait"])
        """,
    ),
    "a child that another thread does not terminate": (
        "lock-cycle",
        "release",
        """
        import multiprocessing
        lock = multiprocessing.Lock()
        with lock:
            child = multiprocessing.get_context("fork").Process(target=lambda: lock.acquire())  # blamed
            child.start()
            child.join()  # blamed
        """,
    ),
}

BUSY = {
    "a count": "turns = 0\nwhile turns < 10**12 and not done: turns += 1",
    "a deadline": "end = time.monotonic() + 6\nwhile time.monotonic() < end: pass",
    "a spin that a thread will end": "while not done: pass",
    "a schedule": "due = time.monotonic() + 600\nwhile not done:\n    if time.monotonic() > due: due += 600",
}


@pytest.mark.parametrize("name", HANGS)
def test_told(judged, name):
    cause, words, source = HANGS[name]
    outcome = judged(source)
    assert words in outcome.assert_hung(outcome.hangs[0].verdict, cause).words


@pytest.mark.parametrize("name", BUSY)
def test_busy(judged, name):
    source = "import threading, time\ndone = []\nthreading.Timer(6, done.append, [1]).start()\n"
    judged(source + BUSY[name]).assert_left_alone()


def test_an_event_loop_that_reads_a_terminal_is_left_alone(judged):
    source = """
        import asyncio, os
        keyboard, terminal = os.openpty()
        os.dup2(keyboard, 9)
        os.system("(sleep 6; echo >&9) &")
        async def main():
            reader, loop = asyncio.StreamReader(), asyncio.get_running_loop()
            await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), open(terminal))
            await reader.readline()
        asyncio.run(main())
    """
    assert judged(source).incidents == []
