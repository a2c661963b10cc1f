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


@pytest.mark.parametrize("by", ["SIGSTOP", "a debugger"])
def test_the_time_in_a_stop_does_not_count_against_the_wait_that_goes_on(by):
    assert "stalled" not in verdicts((3, Call("stopped", name=by)), (15, WAITING))


@pytest.mark.parametrize(("at", "is_stalled"), [(3, True), (15, False)])
def test_a_stop_is_timed_from_when_it_began(at, is_stalled):
    stop = Call("stopped", name="SIGSTOP")
    assert ("stalled" in verdicts((at, stop), first=Call("sleep", deadline=150))) == is_stalled


def test_a_thread_on_its_way_back_from_a_stack_dump_has_had_no_answer():
    assert verdicts((14, Call("stopped")), (14.5, RUNNABLE), (15, WAITING)) == ["stalled"]


def test_short_stops_do_not_hide_a_stall():
    stop = Call("stopped", name="SIGSTOP")
    assert verdicts(*((at, stop if at % 2 else WAITING) for at in range(1, 20))) == ["stalled"]


def test_a_sleep_is_not_overdue_until_a_sample_shows_that():
    """Under a long --stall-after there are many looks to a sample."""
    calls = {1: WAITING, 2: Call("sleep", deadline=120.5)}
    threads = tuple(ThreadSample(tid, "job", call, 0.0, 0, 0, ends=()) for tid, call in calls.items())
    processes = (ProcessSample(1, 0, "job", threads, is_python=True),)
    looks = [Look(int(now * 1e9), now, now - now % 4, (1,), processes) for now in range(100, 125)]
    found = [[each["verdict"] for each in judged.findings] for judged in judge_again(looks, STALL_AFTER, STALL_AFTER)]
    assert found[-4:] == [["slow"], ["slow"], ["slow"], ["stalled"]]


def test_a_call_that_cannot_be_seen_is_never_stalled():
    assert verdicts(first=Call("unknown")) == ["slow"]


def verdicts_beside(timeout, kind="futex", spacing=1.0):
    """Each verdict that a waiting thread gets, beside a library's thread that makes one timed call after another."""
    looks = []
    for now in (100 + step * spacing for step in range(45)):
        turns = int((now - 100) / timeout)
        library = ThreadSample(2, "job", Call(kind, timeout=timeout), turns * 20e-6, turns, turns, ends=())
        threads = ThreadSample(1, "job", WAITING, 0.0, 0, 0, ends=()), library
        looks.append(Look(int(now * 1e9), now, now, (1,), (ProcessSample(1, 0, "job", threads, is_python=True),)))
    return [each["verdict"] for judged in judge_again(looks, STALL_AFTER, STALL_AFTER) for each in judged.findings]


@pytest.mark.parametrize("spacing", [0.9, 1.0, 1.1])
def test_a_timeout_that_expires_is_no_answer(spacing):
    assert set(verdicts_beside(3.25, spacing=spacing)) == {"stalled"}


@pytest.mark.parametrize(("seconds", "verdict"), [(48, "slow"), (90, "stalled")])
def test_only_a_short_sleep_of_a_librarys_thread_is_waited_out(seconds, verdict):
    assert set(verdicts_beside(seconds, "sleep")) == {verdict}


def test_a_thread_that_may_end_a_child_counts_while_only_the_sample_has_it(judged):
    def edit(looks):
        """As when it ends between a look's sample and the reading of the journal."""
        for recording in (each for look in looks if look["clock"] > 3 for each in look["recordings"]):
            recording["nodes"] = [node for node in recording["nodes"] if node["name"] != "ender"]

    source = """
        import multiprocessing, subprocess, threading
        context = multiprocessing.get_context("fork")
        with (lock := context.Lock()):
            child = context.Process(target=lock.acquire)
            child.start()
            threading.Thread(target=lambda: (subprocess.run(["sleep", "4"]), child.terminate()), name="ender").start()
            child.join()
    """
    judged(source, edit=edit).assert_left_alone()
