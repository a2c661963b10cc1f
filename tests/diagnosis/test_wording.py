"""What is said of the standard library's waits, and of hangs that span processes."""

import subprocess

import pytest

from hangsafe._base import marks
from hangsafe._diagnosis.describe import describe
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.report import Job as ReportedJob
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.text import brief
from hangsafe._record.agent import threads
from hangsafe_watchdog.evidence import stacks
from hangsafe_watchdog.evidence.procfs import Process
from tests.diagnosis.graphs import NOW_NS, PID, deadlock, lines, node, site, stall, waiting
from tests.jobs import Job, blamed_lines

CHILD = PID + 1
THREADING = "/usr/lib/python3.12/threading.py"


def guessed(number, kind, name, enders=(), **more):
    return node(number, kind, name, enders, detail=marks.mark(marks.OPEN), mode="any", provable=False, **more)


def told(nodes, roots, verdict="stalled", in_child=(), facts=None):
    """The first node is the waiter. `facts` is by id."""
    graph = Graph(NOW_NS)
    graph.add(PID, nodes)
    graph.add(CHILD, in_child)
    for number, each in (facts or {}).items():
        graph.nodes[number].facts.update(each)
    return describe(Hang(verdict, graph, graph.find([nodes[0]["id"]]), graph.find(roots), 30.0), ReportedJob())


def texts(report):
    return [link.text for link in report.chain]


def first_hang(folder, source):
    with Job(folder, source, watch=["--stall-after=1"]) as job:
        return job, job.until(lambda: job.hangs, "a hang")[0]


@pytest.mark.parametrize(("kind", "cause"), [("queue", "queue-cycle"), ("event", "wait-cycle")])
def test_whoever_waits_for_a_batch_is_not_blamed_on_a_guess(kind, cause):
    main = [waiting(1, "MainThread", [2], 30, "batch"), node(2, "torch-batch", "7", [3])]
    worker = [waiting(3, "MainThread", [4], 12, kind), guessed(4, kind, "rows", [1])]
    report = told(main, [1, 2, 3, 4], in_child=worker)
    assert (report.cause.kind, lines(report)) == (cause, [12])
    assert [link.at_fault for link in report.chain if link.site and link.site.line == 30] == [False]
    assert "who should end the wait at train.py:12" in report.cause.hint


def test_whoever_waits_for_a_batch_is_blamed_for_a_lock_that_it_holds():
    main = [waiting(1, "MainThread", [2], 30, "batch"), node(2, "torch-batch", "7", [3])]
    worker = [waiting(3, "MainThread", [4], 12, "lock"), node(4, "lock", "index", [1])]
    assert lines(told(main, [1, 2, 3, 4], in_child=worker)) == [30, 12]


def test_a_sleep_is_not_said_to_be_a_single_one():
    report = told([waiting(1, "MainThread", [], 7, "sleep", excuse="sleep")], [1], "slow")
    assert (report.cause.kind, report.summary) == ("long-sleep", "MainThread has been sleeping at train.py:7 for 31 s.")


@pytest.mark.parametrize(("consumers", "roots"), [([3], [1, 2, 3, 4]), ([], [2])])
def test_a_join_of_a_queue_gets_advice_on_task_done(consumers, roots):
    nodes = [waiting(1, "MainThread", [2], 20, "queue"), guessed(2, "queue-tasks", "", consumers)]
    report = told([*nodes, waiting(3, "eat", [4], 8, "queue"), guessed(4, "queue", "work", [1])], roots)
    assert "for task_done() on a queue at train.py:20" in report.summary
    assert "call `task_done()` once for every item" in report.cause.hint


@pytest.mark.parametrize(("file", "words"), [("/home/me/train.py", "at train.py:5"), (THREADING, "that ended feed")])
def test_the_error_to_fix_is_never_put_at_the_waiters_line(file, words):
    nodes = [waiting(1, "MainThread", [2], 20, "queue"), guessed(2, "queue", "work", [3]), node(3, "death", "feed")]
    graph = Graph(NOW_NS)
    graph.add(PID, nodes)
    dead = graph.nodes[3]
    dead.facts.update(label="feed", died="died of OSError")
    dead.seen_at = Site(*site(5, file))
    report = describe(Hang("stalled", graph, [graph.nodes[1]], [dead]), ReportedJob())
    assert report.cause.hint.startswith(f"fix the error {words}")
    assert report.summary.endswith('the wait for queue "work" probably depended on it.')


def test_locks_of_one_name_are_told_apart():
    locks = [node(3, "lock", "Row.lock", [2]), node(4, "lock", "Row.lock", [1])]
    report = deadlock([waiting(1, "left", [3], 9, "lock"), waiting(2, "right", [4], 9, "lock"), *locks])
    assert 'left waits for lock "Row.lock" #1 and right waits for lock "Row.lock" #2' in report.summary
    assert "different locks of one name" in report.cause.hint


def test_a_lock_that_is_taken_twice_is_named_once():
    report = deadlock([waiting(1, "MainThread", [2], 9, "lock"), node(2, "lock", "cache", [1])])
    assert texts(report) == ['MainThread waits for lock "cache", which it already holds']


@pytest.mark.parametrize("has_agent", [True, False])
def test_the_agent_is_only_recommended_where_it_is_off(has_agent):
    own = [node(2, "process", "", detail=marks.mark(marks.SELF))] * has_agent
    report = told([waiting(1, "MainThread", [], 9, "futex"), *own], [1], facts={1: {"outside": "thread-blocked"}})
    assert ("native code" in report.cause.hint, "With the agent on" in report.cause.hint) == (has_agent, not has_agent)


@pytest.mark.parametrize(("name", "label"), [("Packer", "process Packer"), ("", "MainThread")])
def test_a_childs_main_thread_is_not_taken_for_the_parents(name, label):
    main = [waiting(1, "MainThread", [2], 9, "process"), node(2, "process", "Packer", [3])]
    child = [node(3, "thread", "MainThread", line=4), node(4, "process", name, detail=marks.mark(marks.SELF, PID))]
    report = told(main, [3], in_child=child)
    assert f"The root blocker is {label} (pid {CHILD}) at train.py:4" in report.summary
    assert texts(report) == [f"MainThread (pid {PID}) waits for process Packer", f"{label} (pid {CHILD}) is not moving"]


def test_a_thread_that_a_fork_left_behind_is_the_parents():
    pool = node(2, "executor", "pool", [3], detail=marks.mark(marks.FORKED, "pool_0"))
    gone = node(3, "thread", "", mode="gone")
    report = told([waiting(1, "MainThread", [2], 9, "future"), pool], [3], "deadlock", in_child=[gone])
    assert texts(report)[-1] == "the parent's pool_0 was left behind by the fork"
    assert str(CHILD) not in brief(report)


def test_a_threads_end_has_no_line_of_its_own():
    joiner = waiting(1, "MainThread", [2], None, "join")
    joiner["wait"].update(name="save", site=site(84, threads.__file__))
    report = stall([joiner, node(2, "end", "save", [3]), node(3, "thread", "save", line=4)])
    assert [(link.depth, link.text) for link in report.chain] == [
        (0, "MainThread waits for save to end"),
        (1, "save is not moving"),
    ]
    assert "threads.py" not in brief(report)


def test_the_parties_of_two_joins_still_form_a_cycle():
    ends = [node(3, "end", "right", [2]), node(4, "end", "left", [1])]
    report = deadlock([waiting(1, "left", [3], 5, "join"), waiting(2, "right", [4], 9, "join"), *ends])
    assert [[party.name for party in link.parties] for link in report.chain] == [["left", "right"], ["right", "left"]]


@pytest.mark.parametrize(
    ("name", "facts", "start"),
    [("cpu-0", {}, "Thread cpu-0 "), ("thread-9", {}, "Thread-9 "), ("MainThread", {"label": "rank 2"}, "Rank 2 ")],
)
def test_a_summary_starts_with_a_capital(name, facts, start):
    report = told([waiting(1, name, [2], 9), node(2, "var", "x")], [2], facts={1: facts})
    assert report.summary.startswith(start)


def test_an_exit_that_hangs_names_the_error_that_began_it(tmp_path):
    source = """
        import threading
        stop = threading.Event()
        def idle():
            stop.wait()
        threading.Thread(target=idle).start()
        int("many")
        stop.set()
    """
    job, report = first_hang(tmp_path, source)
    assert report["cause"]["kind"] == "exit-blocked"
    assert "uncaught ValueError" in report["summary"] and "threads.py" not in report["summary"]
    assert blamed_lines(report) == {job.line("stop.wait()"), job.line("many")}


@pytest.mark.parametrize("call, at_exit", [("atexit.register(flush)", True), ("flush()", False)])
def test_a_wait_in_an_exit_handler_is_said_to_be_one(tmp_path, call, at_exit):
    source = f"""
        import atexit, threading
        def flush():
            threading.Event().wait()
        {call}
    """
    job, report = first_hang(tmp_path, source)
    assert report["summary"].endswith("The script has reached its end, and is running its exit handlers.") == at_exit
    assert blamed_lines(report) == {job.line(".wait()")}


@pytest.mark.parametrize(
    "start, kind",
    [("with lock: child(take).start()", "left-by-fork"), ("child(take_twice).start()", "lock-cycle")],
)
def test_a_lock_held_across_a_fork_is_told_from_one_taken_twice(tmp_path, start, kind):
    source = f"""
        import multiprocessing, threading
        lock = threading.Lock()
        def take():
            with lock: pass
        def take_twice():
            with lock: take()
        def child(target):
            return multiprocessing.get_context("fork").Process(target=target)
        with lock: print("used before")
        {start}
    """
    job, report = first_hang(tmp_path, source)
    taken = job.line(start if kind == "left-by-fork" else "with lock: take()")
    assert (report["cause"]["kind"], blamed_lines(report)) == (kind, {job.line("with lock: pass"), taken})
    assert ("through a fork, already locked" in report["summary"]) == (kind == "left-by-fork")


def test_an_error_that_was_caught_is_not_why_a_script_exits(tmp_path):
    source = """
        import code, threading
        code.InteractiveInterpreter().runsource("int('many')")
        threading.Thread(target=lambda: threading.Event().wait()).start()
    """
    assert "uncaught" not in first_hang(tmp_path, source)[1]["summary"]


def test_a_future_that_no_executor_made_is_a_future(tmp_path):
    source = """
        import atexit
        from concurrent.futures import Future
        reply = Future()
        atexit.register(reply.result)
    """
    assert 'for the result of "reply".' in first_hang(tmp_path, source)[1]["summary"]


def test_the_header_tells_the_job_from_the_child_at_fault(tmp_path):
    source = """
        import multiprocessing, threading
        child = multiprocessing.get_context("fork").Process(target=lambda: threading.Event().wait())
        child.start()
        print(child.pid)
        child.join()
    """
    with Job(tmp_path, source, watch=["--stall-after=1"]) as job:
        main, at_fault = job.wait_for(r"STALLED in job.py \(pid (\d+), held up in pid (\d+)\)").groups()
        assert main != at_fault == job.stdout.strip()


def test_a_program_that_is_not_python_gets_no_note_about_its_stacks():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program:
        process = Process.find(program.pid)
        assert stacks.collect([process], [], paused=[process]).notes == []
