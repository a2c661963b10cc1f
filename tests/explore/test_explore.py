import json
import os
import re
import shutil
import signal
import sys

import pytest

from hangsafe._diagnosis.schedule import Switch
from hangsafe_watchdog.explore.shrinking import shrink
from tests import jobs
from tests.explore.programs import HUNG, LOCK_ORDERS, RACES, explore, hangsafe, replay, said

TIMER = "import threading; threading.Timer(1, int).start()"


def test_from_a_finding_to_a_checked_fix(tmp_path):
    found = explore(tmp_path, LOCK_ORDERS)
    (report,) = found.reports
    assert (found.returncode, report["verdict"], report["cause"]["kind"]) == (HUNG, "deadlock", "lock-cycle")
    assert jobs.blamed_lines(report) == {found.line("rotation waits"), found.line("main waits")}
    assert len(report["schedule"]["switches"]) <= 2
    assert re.search(r"was paused at job.py:\d+, holding (sink|stats)", said(found))
    assert "side effects" in found.stderr

    moved = replay(tmp_path, "\n\n" + LOCK_ORDERS)
    assert moved.returncode == HUNG
    assert "job.py has changed" in moved.stderr and "moves from job.py" in moved.stderr

    as_case = hangsafe(tmp_path, LOCK_ORDERS, "repro", "run", str(found.report_paths[0]))
    assert as_case.returncode == 1 and "deadlock lock-cycle" in said(as_case)

    fixed = replay(
        tmp_path, LOCK_ORDERS.replace("with sink:  # main waits", "if True:").replace("with stats:  #", "if 1: #")
    )
    assert (fixed.returncode, fixed.stdout) == (0, "the end\n")

    report["schedule"]["version"] += 1
    found.report_paths[0].write_text(json.dumps(report))
    newer = replay(tmp_path, LOCK_ORDERS)
    assert newer.returncode == 2 and "has version" in newer.stderr


def test_a_timeout_may_end_while_others_could_run(tmp_path):
    found = explore(tmp_path, (RACES / "idle_worker_retires.py").read_text())
    assert found.returncode == HUNG
    assert f"worker's timeout expired at job.py:{found.line('timeout=10')}" in said(found)


def test_sleeps_cost_nothing_and_polling_is_no_hang(tmp_path):
    source = """
    import threading, time

    done = []
    def work():
        began = time.monotonic()
        time.sleep(3600)
        assert time.monotonic() - began >= 3600
        done.append(True)

    threading.Thread(target=work).start()
    while not done:
        time.sleep(60)
    flag = []
    threading.Thread(target=flag.append, args=(1,)).start()
    while not flag:
        pass
    """
    job = explore(tmp_path, source, runs=30)
    assert (job.returncode, job.reports) == (0, [])
    assert re.search(r"no hang found in 31 schedules .* proves nothing", job.stderr)
    assert "raised" not in said(job) and "seemed" not in said(job)


def test_children_and_native_waits_run_for_real(tmp_path):
    source = """
    import os, subprocess, threading

    reader, writer = os.pipe()
    thread = threading.Thread(target=open(reader).read)
    thread.start()
    subprocess.run(["sleep", "0.05"], stdout=writer, check=True)
    os.close(writer)
    thread.join()
    """
    job = explore(tmp_path, source, runs=5)
    assert (job.returncode, job.reports) == (0, [])
    assert "outside the scheduler's control: child processes" in job.stderr
    assert "one at a time, because the program starts processes" in job.stderr


def test_sets_of_objects_have_the_same_order_in_every_run(tmp_path):
    source = """
    import os, threading

    class Item:
        def __init__(self, number):
            self.number = number
    class Other(Item):
        def __eq__(self, other):
            raise AssertionError("two objects have one hash")
        __hash__ = object.__hash__

    made = [[kind(number) for _ in range(1 + os.urandom(1)[0])] for number in range(9) for kind in (Item, Other)]
    with open("orders", "a") as file:
        print([item.number for item in {items[-1] for items in made}], file=file)
    threading.Thread().start()
    """
    assert "raised" not in said(explore(tmp_path, source, runs=3))
    first, *others = (tmp_path / "orders").read_text().splitlines()
    assert set(others) == {first}


def test_a_loop_that_is_endless_under_the_default_schedule_is_found(tmp_path):
    source = """
    import threading, time

    def work():
        global running
        time.sleep(0.001)
        running = True
        while running:
            time.sleep(0.05)

    thread = threading.Thread(target=work)
    thread.start()
    running = False
    thread.join()
    """
    found = explore(tmp_path, source)
    assert found.returncode == HUNG and "repeats the same lines without end" in said(found)


def test_a_sleep_ends_beside_a_thread_whose_lines_are_slow(tmp_path):
    source = """
    import threading, time

    stop = False
    def work():
        while not stop:
            sum(range(100_000))

    threading.Thread(target=work).start()
    time.sleep(0.05)
    stop = True
    """
    assert "no hang found in 2 schedules" in explore(tmp_path, source, runs=1).stderr


def test_a_runs_globals_are_finalized(tmp_path):
    source = """
    def work():
        log.write("ran\\n")

    log = open("log", "a")
    work()
    """
    assert "starts no threads" in explore(tmp_path, source).stderr
    assert (tmp_path / "log").read_text() == "ran\n"


def test_a_failure_is_told_with_a_seed_that_repeats_it(tmp_path):
    source = """
    import threading

    items = [1]
    def take():
        if items:
            items.pop()

    thread = threading.Thread(target=take)
    thread.start()
    take()
    thread.join()
    """
    job = explore(tmp_path, source, runs=100)
    assert (job.returncode, job.reports) == (0, [])
    seed = re.search(r"raised IndexError at job.py:7, first with seed (\d+)", said(job))[1]
    assert f"1 run raised IndexError at job.py:7, first with seed {seed}" in said(
        explore(tmp_path, source, f"--seed={seed}", runs=1)
    )


def test_pytest_fails_only_the_test_that_can_hang(tmp_path):
    (tmp_path / "racy.py").write_text(LOCK_ORDERS)
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "def test_racy():\n    import racy\n"
        "def test_plain(tmp_path):\n    assert tmp_path.is_dir()\n"
        "def test_skipped():\n    pytest.skip('not here')\n"
    )
    options = ["-p", "hangsafe_watchdog.pytest_plugin", "--hangsafe-explore", "--hangsafe-seconds=60", "-rs"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    job = jobs.run(tmp_path, "", command=[sys.executable, "-m", "pytest", *options], env=env, timeout=100)
    assert "1 failed, 1 passed, 1 skipped" in job.stdout, said(job)
    assert "DEADLOCK" in job.stdout and "not here" in job.stdout
    assert jobs.run(tmp_path, "", command=[*jobs.HANGSAFE, "replay", "reports"], env=env).returncode == HUNG


def test_a_signal_ends_the_search_and_the_program(tmp_path):
    source = """
    import subprocess
    open("began", "w").close()
    subprocess.run(["sleep", "1000"])
    """
    with jobs.Job(tmp_path, source, command=[*jobs.HANGSAFE, "explore", "--", sys.executable, "job.py"]) as job:
        job.until((tmp_path / "began").exists)
        os.kill(job.process.pid, signal.SIGTERM)
        assert job.wait() == 130
        job.until(lambda: not job.pids())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["explore"], "no command"),
        (["explore", "--", "job.py"], "did you mean `python job.py`"),
        (["explore", "--", shutil.which("true")], "without coming under the scheduler"),
        (["explore", "--", sys.executable, "absent.py"], "failed before it started a thread"),
        (["explore", "--", "sh", "-c", '"$0" -c "$1" & "$0" -c "$1"; wait', sys.executable, TIMER], "several Pythons"),
        (["replay", "absent.json"], "absent.json"),
    ],
)
def test_a_wrong_call(tmp_path, words, message):
    job = hangsafe(tmp_path, "", *words)
    assert job.returncode == 2 and message in said(job)


def test_run_loads_none_of_it(tmp_path):
    source = "import sys, hangsafe.engine; print([name for name in sys.modules if '_explore' in name])"
    assert jobs.run(tmp_path, source, watch=[]).stdout == "[]\n"


def test_shrinking_keeps_only_what_the_hang_needs():
    switches = [Switch("0", None, "line", visit, "0.1", expired="0.2") for visit in range(1, 60)]

    def attempt(kept):
        by_visit = {each.visit: each for each in kept}
        return kept if {7, 41} <= by_visit.keys() and by_visit[41].expired else None

    assert [(each.visit, each.expired) for each in shrink(switches, attempt)] == [(7, ""), (41, "0.2")]
