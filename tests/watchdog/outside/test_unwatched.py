"""Jobs that were started with no hangsafe at all. The cases in repro/process cover more kinds of wait."""

import json
import subprocess

import pytest

from tests.jobs import HANGSAFE, Job, blamed_lines, run

LOCK_BEHIND_FIFO = """
    import fcntl, os
    os.mkfifo("data.fifo")
    locked, tell = os.pipe()
    if os.fork() == 0:
        fcntl.lockf(held := open("cache.lock", "w"), fcntl.LOCK_EX)
        os.write(tell, b"x")
        open("data.fifo")  # stuck
    os.read(locked, 1)
    print("ready")
    fcntl.lockf(open("cache.lock", "w"), fcntl.LOCK_EX)
"""


def dump(job):
    job.wait_for("ready")
    command = [*HANGSAFE, "dump", str(job.process.pid), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def stall_in(job):
    """On a busy machine, one dump may be over before it has seen enough."""
    return job.until(lambda: (report := dump(job))["verdict"] == "stalled" and report, "a stall")


def test_dump_follows_a_file_lock_to_its_holder(tmp_path):
    with Job(tmp_path, LOCK_BEHIND_FIFO) as job:
        report = stall_in(job)
    assert report["cause"]["kind"] == "file-lock-held"
    assert "cache.lock" in report["summary"] and "data.fifo" in report["summary"]
    assert blamed_lines(report) == {job.line("# stuck")}


def test_dump_looks_past_a_shell_that_only_launched_the_job(tmp_path):
    source = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        print("ready", server.getsockname()[1])
        socket.create_connection(server.getsockname()).recv(1)
    """
    with Job(tmp_path, source, prefix=["sh", "-c", '"$@"; true', "sh"]) as job:
        report = stall_in(job)
    assert report["summary"].startswith("MainThread has waited")
    assert f"127.0.0.1:{job.stdout.split()[1]}" in report["summary"]
    assert blamed_lines(report) == {job.line("recv")}


def test_dump_says_what_it_cannot_know_and_lists_the_threads_that_sat_still(tmp_path):
    source = """
        import queue, threading
        threading.Thread(target=lambda: queue.Queue().get(), name="handler").start()
        print("ready")
        while True: pass
    """
    with Job(tmp_path, source) as job:
        report = dump(job)
    assert report["verdict"] == "running" and "was not started under `hangsafe run`" in report["summary"]
    lines = {link["text"].split()[0]: link["site"]["line"] for link in report["chain"]}
    assert lines["handler"] == job.line("Queue()")


@pytest.mark.parametrize(
    ("wait", "cause"),
    [("time.sleep(600)", "long-sleep"), ("os.read(os.openpty()[1], 1)", "terminal-input")],
)
def test_a_sleep_or_a_prompt_is_only_slow(tmp_path, wait, cause):
    with Job(tmp_path, f"import os, time\n{wait}", watch=["--stall-after=1"]) as job:
        report = job.wait_for_report("slow")
    assert [each["cause"]["kind"] for each in job.reports] == [cause]
    assert blamed_lines(report) == {2}


def test_taking_stacks_does_not_clear_a_stall(tmp_path):
    source = "import os\nos.read(os.pipe()[0], 1)"
    job = run(tmp_path, source, watch=["--stall-after=1", "--kill-after=4", "--on-hang=kill"])
    assert job.returncode == 124
    assert [report["cause"]["kind"] for report in job.reports] == ["pipe-silent"]
    assert "cleared" not in job.stderr
