"""One thread's progress, from scripted samples."""

import os

import pytest

from hangsafe_watchdog.evidence.outside import threads
from hangsafe_watchdog.evidence.outside.calls import Call

WAITING, RUNNABLE = Call("futex", number=64), Call("running")


def moves(monkeypatch, *samples, first=WAITING):
    """Each sample is (time, call, turns on a CPU so far), of a thread that began to wait at time 0."""
    now, call, turns = 0, first, 0
    monkeypatch.setattr(threads, "call_of", lambda *_: call)
    monkeypatch.setattr(threads.Thread, "_read_usage", lambda _: threads.Usage(turns * 20e-6, turns))
    monkeypatch.setattr(threads.Thread, "_read_bytes", lambda _: 0)
    thread = threads.Thread(os.getpid(), os.getpid(), now, stall_after=10)
    for now, call, turns in samples:  # noqa: B007
        thread.sample(now, None)
    return thread.moves


@pytest.mark.parametrize(
    "samples",
    [
        [(11, WAITING, 2)],
        [(11, RUNNABLE, 1), (11.1, WAITING, 2)],
        [(11, RUNNABLE, 1), (12.75, WAITING, 2)],
        [(11, Call("stopped"), 1), (12.75, WAITING, 2)],
    ],
    ids=["over", "not yet back in its call", "sampled seldom", "under way"],
)
def test_a_stack_dump_is_no_progress(monkeypatch, samples):
    assert moves(monkeypatch, *samples) == 0


@pytest.mark.parametrize(
    "samples",
    [
        [(5, WAITING, 1)],
        [(11, RUNNABLE, 1), (11.1, Call("futex", number=128), 2)],
        [(11, WAITING, 1), (13, WAITING, 2)],
    ],
    ids=["in time", "went on to another wait", "twice"],
)
def test_an_answer_is_progress(monkeypatch, samples):
    assert moves(monkeypatch, *samples) == 1


@pytest.mark.parametrize("after", [WAITING, Call("futex", number=64, timeout=0.005)], ids=["untimed", "timed"])
def test_going_on_from_one_long_sleep_is_progress(monkeypatch, after):
    assert moves(monkeypatch, (20.1, after, 1), first=Call("sleep", deadline=20)) == 1


def test_taking_turns_between_a_sleep_and_a_timed_wait_is_progress_only_once(monkeypatch):
    calls = [Call("sleep", deadline=at + 0.5) if at % 2 else Call("futex", deadline=at + 0.5) for at in range(2, 12)]
    samples = [(at, call, at) for at, call in enumerate(calls, 2)]
    assert moves(monkeypatch, *samples, first=Call("sleep", deadline=1.5)) == 1
