"""Seeded concurrent programs that end by construction, and the same with a cycle planted.

A program is a few scenes. Each blocks in some way, and hands what ends the block to one of the ways of acting later.
"""

import random
import textwrap

from tests.jobs import Job, blamed_lines

STALL_AFTER = 0.8
WATCH = [f"--stall-after={STALL_AFTER}", f"--kill-after={STALL_AFTER}", "--on-hang=kill"]

PRELUDE = """
import contextlib, ctypes, os, queue, select, signal, subprocess, threading, time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

KEPT = []

def start(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    return thread
"""

# Each calls act() after `delay` seconds.
LATER = {
    "timer": "threading.Timer(delay, act).start()",
    "sleep": "start(lambda: (time.sleep(delay), act()))",
    "timed event": "start(lambda: threading.Event().wait(delay) or act())",
    "select": "start(lambda: (select.select([], [], [], delay), act()))",
    "child": "start(lambda: (subprocess.run(['sleep', str(delay)]), act()))",
    "callback": "ThreadPoolExecutor(1).submit(time.sleep, delay).add_done_callback(lambda _: act())",
    "counted naps": """
        def nap(left):
            while left > 0:
                time.sleep(0.1)
                left -= 0.1
            act()
        start(nap, delay)
    """,
    "clock": """
        def watch(end):
            while time.monotonic() < end:
                time.sleep(0.05)
            act()
        start(watch, time.monotonic() + delay)
    """,
    "work": """
        def work(end):
            while time.monotonic() < end:
                sum(range(100_000))
                time.sleep(0.01)
            act()
        start(work, time.monotonic() + delay)
    """,
    "big container": """
        box = {number: [number] for number in range(5000)}
        box[2500] = [[[[[[act]]]]]]
        threading.Timer(delay, lambda: box[2500][0][0][0][0][0][0]()).start()
    """,
    "event loop": """
        import asyncio
        async def main():
            await asyncio.sleep(delay)
            act()
        start(asyncio.run, main())
    """,
    "native thread": """
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        begin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: (libc.usleep(int(delay * 1e6)), act()) and None)
        KEPT.append(begin)
        libc.pthread_create(ctypes.byref(thread), None, begin, None)
    """,
    "kernel timer": """
        libc, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        KEPT.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: act()))
        on_a_new_thread = (ctypes.c_uint64 * 8)(0, 2 << 32, ctypes.cast(KEPT[-1], ctypes.c_void_p).value)
        assert libc.timer_create(time.CLOCK_MONOTONIC, on_a_new_thread, ctypes.byref(timer)) == 0
        libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, int(delay), int(delay % 1 * 1e9)), None)
    """,
}

SCENES = {
    "bare lock": """
        lock = threading.Lock()
        lock.acquire()
        later(lock.release)
        lock.acquire()
    """,
    "bare lock of a thread that ended": """
        lock = threading.Lock()
        start(lock.acquire).join()
        later(lock.release)
        with lock:
            pass
    """,
    "generator": """
        lock = threading.Lock()
        def stream():
            with lock:
                yield
        chunks = stream()
        next(chunks)
        later(chunks.close)
        with lock:
            pass
    """,
    "exit stack": """
        lock, stack = threading.Lock(), contextlib.ExitStack()
        stack.enter_context(lock)
        later(stack.close)
        with lock:
            pass
    """,
    "context manager left open": """
        lock = threading.Lock()
        @contextlib.contextmanager
        def held():
            with lock:
                yield
        lease = held()
        lease.__enter__()
        later(lambda: lease.__exit__(None, None, None))
        with lock:
            pass
    """,
    "cycle with a bare edge": """
        one, two, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def other():
            with two:
                both.wait()
                with one:
                    pass
        one.acquire()
        thread = start(other)
        both.wait()
        later(one.release)
        with two:
            thread.join()
    """,
    "cycle with a timeout": """
        one, two, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def other():
            with two:
                both.wait()
                one.acquire(timeout=delay)
        with one:
            start(other)
            both.wait()
            with two:
                pass
    """,
    "cancelled future": """
        lock = threading.Lock()
        def task():
            with lock:
                pass
        with ThreadPoolExecutor(1) as pool, lock, contextlib.suppress(CancelledError):
            pool.submit(task)
            queued = pool.submit(task)
            later(queued.cancel)
            queued.result()
    """,
    "pool shut down": """
        pool = ThreadPoolExecutor(1)
        def outer():
            inner = pool.submit(int)
            later(lambda: pool.shutdown(wait=False, cancel_futures=True))
            with contextlib.suppress(CancelledError):
                inner.result()
        pool.submit(outer).result()
    """,
    "event behind a join": """
        event = threading.Event()
        later(event.set)
        start(event.wait).join()
    """,
    "queue": """
        items = queue.Queue(1)
        items.put(0)
        later(items.get)
        items.put(1)
    """,
    "condition": """
        changed, items = threading.Condition(), []
        def add():
            with changed:
                items.append(1)
                changed.notify()
        later(add)
        with changed:
            changed.wait_for(lambda: items)
    """,
    "semaphore": """
        slots = threading.Semaphore(0)
        later(slots.release)
        slots.acquire()
    """,
    "broken barrier": """
        barrier = threading.Barrier(3)
        later(barrier.abort)
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait()
    """,
    "polled future": """
        future = Future()
        later(lambda: future.set_result(1))
        while not future.done():
            time.sleep(0.05)
    """,
    "polled lock": """
        lock = threading.Lock()
        lock.acquire()
        later(lock.release)
        while not lock.acquire(timeout=0.1):
            pass
    """,
    "pipe": """
        near, far = os.pipe()
        later(lambda: os.write(far, b"x"))
        os.read(near, 1)
    """,
    "cancelled task": """
        import asyncio
        async def main():
            loop, task = asyncio.get_running_loop(), asyncio.create_task(asyncio.Event().wait())
            later(lambda: loop.call_soon_threadsafe(task.cancel))
            await asyncio.wait([task])
        asyncio.run(main())
    """,
    "killed child": """
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        later(child.kill)
        child.wait()
    """,
}

# These fork or take signals, so they come first, while the main thread is the only one.
OPENINGS = {
    "alarm": """
        def give_up(*_):
            raise TimeoutError
        lock = threading.Lock()
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, delay)
        with lock, contextlib.suppress(TimeoutError):
            with lock:
                pass
    """,
    "handler releases": """
        lock = threading.Lock()
        lock.acquire()
        signal.signal(signal.SIGUSR1, lambda *_: lock.release())
        later(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
        lock.acquire()
    """,
    "terminated process": """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        lock = context.Lock()
        with lock:
            child = context.Process(target=lock.acquire)
            child.start()
            later(child.terminate)
            child.join()
    """,
    "lock released by another process": """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        lock = context.Lock()
        lock.acquire()
        context.Process(target=lambda: (time.sleep(delay), lock.release())).start()
        lock.acquire()
    """,
    "process pool": """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(time.sleep, [delay / 2] * 3)
    """,
}

CYCLES = {
    "with": """
        locks, everyone = [threading.Lock() for _ in range(parties)], threading.Barrier(parties)
        def take(number):
            with locks[number]:
                everyone.wait()
                with locks[number - 1]:  # planted
                    pass
        for number in range(1, parties):
            start(take, number)
        take(0)
    """,
    "bare": """
        locks, everyone = [threading.Lock() for _ in range(parties)], threading.Barrier(parties)
        def take(number):
            locks[number].acquire()
            everyone.wait()
            locks[number - 1].acquire()  # planted
        for number in range(1, parties):
            start(take, number)
        take(0)
    """,
    "join": """
        lock = threading.RLock()
        with lock:
            start(lambda: lock.acquire()).join()  # planted
    """,
    "pool": """
        pool = ThreadPoolExecutor(1)
        pool.submit(lambda: pool.submit(int).result()).result()  # planted
    """,
}


def program(seed, planted=False):
    rng = random.Random(seed)
    parts, calls = [PRELUDE], []

    def add(table, delay):
        body, later = (each[rng.choice(sorted(each))] for each in (table, LATER))
        parts.append(scene(f"scene{len(parts)}", body, later, delay, parties=rng.randint(2, 4)))
        return f"scene{len(parts) - 1}"

    # One delay outlasts the kill's threshold, and the others may end at any stage of a verdict.
    long, short = rng.uniform(2, 3) * STALL_AFTER, lambda: rng.uniform(0.1, 2) * STALL_AFTER
    if has_opening := rng.random() < 0.25:
        calls.append(f"{add(OPENINGS, long)}()")
    calls.append(f"threads = [{', '.join(f'start({add(SCENES, short())})' for _ in range(rng.randint(0, 3)))}]")
    last = add(CYCLES if planted else SCENES, short() if has_opening else long)
    calls.append(rng.choice([f"{last}()", f"start({last}).join()", f"ThreadPoolExecutor(1).submit({last}).result()"]))
    return "\n".join([*parts, *calls, "for thread in threads:\n    thread.join()\n"])


def scene(name, body, later, delay, parties=2):
    body = _function("later(act)", textwrap.dedent(later)) + textwrap.dedent(body)
    return _function(f"{name}(delay={delay:.2f}, parties={parties})", body)


def _function(head, body):
    return f"def {head}:\n{textwrap.indent(body, '    ')}\n"


def fault(folder, seed, planted=False):
    """What the watcher got wrong about that program, or nothing."""
    with Job(folder, program(seed, planted), watch=WATCH) as job:
        code = job.wait()
    if planted:
        is_named = any(job.line("# planted") in blamed_lines(report) for report in job.hangs)
        return "" if is_named and code == 124 else f"exit code {code}\n{job.stderr}"
    is_proven = any(report["verdict"] == "deadlock" for report in job.hangs)
    return f"exit code {code}\n{job.stderr}" if is_proven or code or "Traceback" in job.stderr else ""
