"""A pool's wait leads to its own workers, alive or dead, and to no other process."""

import textwrap

import pytest

START = """
import concurrent.futures, contextlib, multiprocessing, os, signal, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def stuck():
    threading.Event().wait()  # blamed

if __name__ == "__main__":
    multiprocessing.set_start_method({method!r})
"""
METHODS = ["fork", "spawn", "forkserver"]

STUCK = {
    "after a broken executor": """
        with contextlib.suppress(concurrent.futures.BrokenExecutor), ProcessPoolExecutor(2) as first:
            first.submit(die).result()
        ProcessPoolExecutor(2).submit(stuck).result()
    """,
    "after a pool that lost a worker": """
        with multiprocessing.Pool(1) as pool:
            pool.apply_async(die)
            pool.apply(int)
        del pool
        multiprocessing.Pool(2).apply(stuck)
    """,
    "beside a child that died": """
        with multiprocessing.Pool(2) as pool:
            child = multiprocessing.Process(target=divmod, args=(1, 0))
            child.start()
            child.join()
            pool.apply(stuck)
    """,
    "in an executor that was shut down": """
        executor = ProcessPoolExecutor(2)
        future = executor.submit(stuck)
        executor.shutdown(wait=False)
        future.result()
    """,
    "ahead in a thread executor that was dropped": """
        executor = ThreadPoolExecutor(1)
        futures = [executor.submit(stuck), executor.submit(int)]
        del executor
        futures[1].result()
    """,
}


def program(source, method):
    return START.format(method=method) + textwrap.indent(textwrap.dedent(source), "    ")


@pytest.mark.parametrize("name, method", [*((name, "fork") for name in STUCK), ("after a broken executor", "spawn")])
def test_a_stuck_task_is_blamed(judged, name, method):
    words = judged(program(STUCK[name], method)).assert_hung("stalled").words
    assert "SIGKILL" not in words and "ZeroDivisionError" not in words


@pytest.mark.parametrize("method", METHODS)
def test_its_own_workers_death_is_blamed_and_not_a_later_one(judged, method):
    source = """
        with multiprocessing.Pool(1) as pool:
            lost = pool.apply_async(die)
            pool.apply(int)
            child = multiprocessing.Process(target=divmod, args=(1, 0))
            child.start()
            child.join()
            lost.get()
    """
    (hang,) = judged(program(source, method)).hangs
    assert "PoolWorker-1" in hang.words and "SIGKILL" in hang.words
