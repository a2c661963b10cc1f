"""One thread's progress, from scripted samples of /proc."""

import pytest

from hangsafe._diagnosis.facts import Call, Look, ProcessSample, ThreadSample
from hangsafe_watchdog.judge.saved import judge_again

WAITING, RUNNABLE = Call("futex", number=64), Call("running")
STALL_AFTER = 10


def verdicts(*changes, first=WAITING):
    """Of a thread that is sampled every half second for 19 s. Each change is its time and the call that follows."""
    looks, call, turns = [], first, 0
    for now in (100 + step / 2 for step in range(39)):
        if now - 100 in dict(changes):
            call, turns = dict(changes)[now - 100], turns + 1
        thread = ThreadSample(1, "job", call, turns * 20e-6, turns, turns, ends=())
        looks.append(Look(int(now * 1e9), now, now, (1,), (ProcessSample(1, 0, "job", (thread,)),)))
    *_, last = judge_again(looks, STALL_AFTER, STALL_AFTER)
    return [finding["verdict"] for finding in last.findings]


@pytest.mark.parametrize(
    "changes",
    [[], [(14, WAITING)], [(14, RUNNABLE), (14.5, WAITING)], [(14, Call("stopped")), (14.5, WAITING)]],
    ids=["none", "over", "not yet back in its call", "under way"],
)
def test_a_stack_dump_is_no_progress(changes):
    assert verdicts(*changes) == ["stalled"]


@pytest.mark.parametrize(
    "changes",
    [
        [(5, WAITING), (10, WAITING)],
        [(14, RUNNABLE), (14.5, Call("futex", number=8))],
        [(14, WAITING), (16, WAITING)],
    ],
    ids=["in time", "went on to another wait", "twice"],
)
def test_an_answer_is_progress(changes):
    assert "stalled" not in verdicts(*changes)


def test_the_time_in_a_sleep_does_not_count_against_the_next_wait():
    assert "stalled" not in verdicts((15, WAITING), first=Call("sleep", deadline=115))


def test_a_call_that_cannot_be_seen_is_never_stalled():
    assert verdicts(first=Call("unknown")) == ["slow"]
