"""What may be proven, and what ends a job."""

import textwrap

import pytest

from tests.agent import generator

CUT_BY_SOMEONE = [
    ("bare lock", "native thread"),
    ("bare lock", "big container"),
    ("bare lock", "kernel timer"),
    ("generator", "sleep"),
    ("exit stack", "timer"),
    ("context manager left open", "event loop"),
    ("cycle with a bare edge", "child"),
    ("cancelled future", "timer"),
    ("pool shut down", "counted naps"),
    ("alarm", "timer"),
    ("handler releases", "sleep"),
    ("terminated process", "timer"),
    ("terminated process", "child"),
]

CYCLE = """
import threading, time
one, two, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

def take(first, second):
    with first:
        both.wait()
        with second:  # blamed
            pass

threading.Thread(target=take, args=(one, two), daemon=True).start()
"""
WORK = """
end = time.monotonic() + 5
while time.monotonic() < end:
    sum(range(100_000))
"""


@pytest.mark.parametrize("scene, later", CUT_BY_SOMEONE)
def test_cut(judged, scene, later):
    source = generator.scene("scene", (generator.SCENES | generator.OPENINGS)[scene], generator.LATER[later], delay=5)
    judged(f"{generator.PRELUDE}{source}scene()").assert_left_alone()


def test_a_cycle_of_with_blocks_is_proven_beside_a_thread_that_works(judged):
    source = f"{CYCLE}def work():{textwrap.indent(WORK, '    ')}threading.Thread(target=work).start()\ntake(two, one)"
    judged(source, stall_after=30).assert_hung("deadlock", "lock-cycle")


def test_a_bare_lock_is_proven_when_nobody_is_left(judged):
    source = """
        import threading
        lock = threading.Lock()
        lock.acquire()  # blamed
        lock.acquire()  # blamed
    """
    judged(source, stall_after=30).assert_hung("deadlock")


def test_a_bare_lock_is_only_stalled_while_a_thread_could_be_woken(judged):
    source = """
        import os, threading
        lock, (near, far) = threading.Lock(), os.pipe()
        threading.Thread(target=os.read, args=(near, 1)).start()
        lock.acquire()  # blamed
        lock.acquire()  # blamed
    """
    judged(source).assert_hung("stalled")


def test_a_native_timer_that_never_goes_off_excuses_a_wait_only_for_a_time(judged):
    source = """
        import ctypes, queue, time
        ctypes.CDLL("librt.so.1").timer_create(time.CLOCK_MONOTONIC, None, ctypes.byref(ctypes.c_void_p()))
        queue.Queue().get()  # blamed
    """
    outcome = judged(source, stall_after=1)
    outcome.assert_hung("stalled")
    assert outcome.seconds > 10


def test_a_child_that_works_does_not_excuse_a_lone_threads_join_of_another(judged):
    source = """
        import multiprocessing, queue
        fork = multiprocessing.get_context("fork")

        def work():
            while True:
                sum(range(100_000))

        fork.Process(target=work, daemon=True).start()
        child = fork.Process(target=lambda: queue.Queue().get())  # blamed
        child.start()
        child.join()
    """
    assert [each.verdict for each in judged(source).hangs] == ["stalled"]


def test_deadlocked_helpers_do_not_end_a_job_that_works(judged):
    source = f"{CYCLE}threading.Thread(target=take, args=(two, one), daemon=True).start(){WORK}"
    judged(source).assert_hung("deadlock", is_killed=False)


def test_a_deadlocked_child_ends_a_job_only_once_it_is_waited_for(judged):
    source = f"""import multiprocessing, time
def child():{textwrap.indent(CYCLE, "    ")}    take(two, one)
process = multiprocessing.get_context("fork").Process(target=child)
process.start(){WORK}process.join()
"""
    outcome = judged(source)
    outcome.assert_hung("deadlock")
    assert outcome.seconds > 5
