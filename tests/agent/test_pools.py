"""A pool's wait leads to its own workers, alive or dead, and to no other process."""

import textwrap

import pytest

from tests.jobs import Job, blamed_lines

START = """
import concurrent.futures, contextlib, multiprocessing, os, signal, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def stuck():
    threading.Event().wait()  # stuck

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


def watched(folder, source, method):
    program = START.format(method=method) + textwrap.indent(textwrap.dedent(source), "    ")
    return Job(folder, program, watch=["--stall-after=1.5"])


@pytest.mark.parametrize("name, method", [*((name, "fork") for name in STUCK), ("after a broken executor", "spawn")])
def test_a_stuck_task_is_blamed(tmp_path, name, method):
    with watched(tmp_path, STUCK[name], method) as job:
        report = job.wait_for_report("stalled")
    assert blamed_lines(report) == {job.line("# stuck")}, report["summary"]
    assert "SIGKILL" not in report["summary"] and "ZeroDivisionError" not in report["summary"]


@pytest.mark.parametrize("method", METHODS)
def test_the_death_of_its_own_worker_is_blamed_although_another_child_died_later(tmp_path, method):
    source = """
        with multiprocessing.Pool(1) as pool:
            lost = pool.apply_async(die)
            pool.apply(int)
            child = multiprocessing.Process(target=divmod, args=(1, 0))
            child.start()
            child.join()
            lost.get()
    """
    with watched(tmp_path, source, method) as job:
        report = job.wait_for_report("stalled")
    assert "PoolWorker-1" in report["summary"] and "SIGKILL" in report["summary"]
