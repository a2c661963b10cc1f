"""hs.watch(), and what the journal may and may not prove."""

from tests.jobs import Job, blamed_lines, run

SETUP = """
import sys, threading, time
import hangsafe as hs
from hangsafe import _native

def once_waiting(kind):
    while not any((node["wait"] or {}).get("kind") == kind for node in _native.snapshot()["nodes"]):
        time.sleep(0.01)
    return _native.snapshot()["nodes"]
"""


def test_a_users_lock_joins_the_engines_graph(tmp_path):
    source = """
        import threading
        import hangsafe as hs

        stats = threading.Lock()  # made before the agent starts
        hs.watch()
        var = hs.engine.Var("batch")

        def count():
            with stats:  # in the op
                pass

        try:
            with stats:
                hs.engine.push(count, writes=[var])
                var.wait()
        except hs.DeadlockError as error:
            print(error.report["cause"]["kind"], *sorted(site["line"] for site in error.report["cause"]["sites"]))
    """
    job = run(tmp_path, source)
    kind, *lines = job.stdout.split()
    assert kind == "lock-cycle"
    assert {job.line("in the op"), job.line("var.wait()")} <= set(map(int, lines))


def test_a_helper_that_comes_back_for_work_is_still_recorded(tmp_path):
    source = """
import queue
hs.watch()
work, done = queue.Queue(), queue.SimpleQueue()
def helper():
    while True:
        done.put(work.get())
threading.Thread(target=helper, daemon=True).start()
for item in range(3):
    once_waiting("queue")
    work.put(item)
    print(done.get())
"""
    assert run(tmp_path, SETUP + source).stdout.split() == ["0", "1", "2"]


def test_a_lock_that_another_thread_may_release_proves_nothing(tmp_path):
    source = """
hs.watch()
signal = threading.Lock()
signal.acquire()

def release():
    print(_native.solve(once_waiting("lock"))["deadlocked"])
    signal.release()

threading.Thread(target=release).start()
signal.acquire()
"""
    job = run(tmp_path, SETUP + source)
    assert (job.returncode, job.stdout, job.reports) == (0, "[]\n", [])


def test_an_rlock_is_held_until_its_last_release_and_not_during_a_conditions_wait(tmp_path):
    source = """
hs.watch()
lock = threading.RLock()
condition = threading.Condition(lock)

def holds():
    return _native.agent.facts_of_lock(lock)[0] == main

def notify():
    once_waiting("condition")
    print(holds())
    with condition:
        condition.notify()

main = _native.thread_id()
with lock:
    with lock:
        threading.Thread(target=notify).start()
        condition.wait()
    print(holds())
print(holds())
"""
    assert run(tmp_path, SETUP + source).stdout.split() == ["False", "True", "False"]


def test_a_spawned_child_is_watched_too(tmp_path):
    source = """
        import multiprocessing, threading

        def work():
            lock = threading.Lock()
            with lock:
                with lock:  # again
                    pass

        if __name__ == "__main__":
            import hangsafe as hs

            hs.watch()
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    with Job(tmp_path, source) as job:
        assert job.line("again") in blamed_lines(job.wait_for_report("deadlock"))


def test_idle_engine_workers_are_not_who_an_op_waits_for(tmp_path):
    source = """
        import threading
        import hangsafe as hs

        var = hs.engine.Var()
        hs.engine.push(threading.Event().wait, writes=[var])
        var.wait()
    """
    with Job(tmp_path, source, watch=["--stall-after=1"]) as job:
        report = job.wait_for_report("stalled")
    assert report["cause"]["kind"] == "never-signalled", report["summary"]


def test_threads_are_searched_again_sooner_once_there_is_a_new_wait(tmp_path):
    source = """
        import threading
        import hangsafe as hs
        from hangsafe._record.agent import enders

        def hold(things):
            over.wait()

        def search_after(seconds):
            enders._reached_at -= seconds
            enders._search_threads(), enders._search_threads()  # one may run out of time
            print(len(enders.threads_reaching(id(things[0]))) if things else "")

        hs.watch()
        things, over = [], threading.Event()
        threading.Thread(target=hold, args=[things]).start()
        search_after(5000)
        things.append(threading.Event())
        search_after(600)
        enders.awaited(things[0], "event", str)
        search_after(0)
        over.set()
    """
    before, after = map(int, run(tmp_path, source, env={"HANGSAFE_STALL_AFTER": "1000"}).stdout.split())
    assert before == 0 < after
