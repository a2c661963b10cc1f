import signal

import pytest

from hangsafe_watchdog.evidence import stacks
from hangsafe_watchdog.evidence.procfs import Process
from tests.jobs import Job

PARKED = """
    import threading
    def park():
        lock = threading.Lock()
        with lock:
            lock.acquire()
    for _ in range(3):
        threading.Thread(target=park).start()
    print("ready")
    input()
"""


@pytest.fixture
def parked(tmp_path):
    with Job(tmp_path, PARKED) as job:
        job.wait_for("ready")
        yield job, Process.find(job.process.pid)


def test_identical_stacks_are_folded(parked):
    job, process = parked

    def sizes():
        folded = stacks.folded(stacks.collect([process], [], paused=[]).stacks)
        return sorted(len(stack.threads) for stack in folded)

    assert job.until(lambda: sizes() == [1, 3], "three threads with one stack")


def test_a_stopped_process_gives_python_stacks_and_stays_stopped(parked):
    job, process = parked
    process.signal(signal.SIGSTOP)
    job.until(lambda: process.now().state == "T")
    dumps = stacks.collect([process], [], paused=[process])
    assert len(dumps.stacks) == 4
    assert "no native stacks" in dumps.notes[0]
    assert process.now().state == "T"


def test_a_py_spy_that_blocks_is_given_up_and_its_target_resumed(parked, tmp_path, monkeypatch):
    _, process = parked
    stuck = tmp_path / "py-spy"
    stuck.write_text('#!/bin/sh\n[ "$3" = --native ] && kill -STOP "$5"\nexec sleep 30\n')
    stuck.chmod(0o700)
    monkeypatch.setattr(stacks, "find_py_spy", lambda: str(stuck))
    monkeypatch.setattr(stacks, "DEADLINE_S", 0.5)
    dumps = stacks.collect([process], [], paused=[process])
    assert dumps.notes == [f"no stacks for pid {process.pid}: py-spy did not answer in time."]
    assert process.now().state != "T"
