"""Real waits, judged with /proc's evidence as a watcher would."""

import time

import pytest

from hangsafe import _native
from tests.native.jobs import job, journal_of, until

HELPERS = """
import socket, subprocess
var, kept = engine.Var(), []

def forever(step):
    while True:
        step()

def beside(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread

def connection(sender):
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    kept.append(peer := server.accept()[0])
    beside(forever, lambda: (time.sleep(0.1), sender and peer.send(b"x")))
    return client

def retry():
    try:
        var.wait(0.2)
    except TimeoutError:
        pass

def wait_for(fn):
    engine.push(fn, writes=[var])
    var.wait()

BUSY_CHILD = [sys.executable, "-c", "import os\\nup = os.getppid()\\nwhile os.getppid() == up: sum(range(9999))"]
"""

CASES = {
    "computing": ("slow", "wait_for(lambda: forever(int))"),
    "joining a computing thread": ("slow", "wait_for(beside(forever, int).join)"),
    "waiting for a computing child": ("slow", "wait_for(lambda: subprocess.run(BUSY_CHILD))"),
    "one long sleep": ("slow", "wait_for(lambda: time.sleep(999))"),
    "a slow socket": ("slow", "client = connection(True); wait_for(lambda: forever(lambda: client.recv(1)))"),
    "a chain": ("slow", "[engine.push(lambda: time.sleep(0.05), writes=[var]) for _ in range(900)]; var.wait()"),
    "a silent socket": (
        "stalled",
        "client = connection(False); beside(forever, int); wait_for(lambda: client.recv(1))",
    ),
    "polling": ("stalled", "wait_for(lambda: forever(lambda: time.sleep(0.02)))"),
    "a heartbeat": (
        "stalled",
        "beside(forever, lambda: (engine.push(print), time.sleep(0.1))); wait_for(threading.Event().wait)",
    ),
    "a retried timeout": ("stalled", "engine.push_async(kept.append, writes=[var]); forever(retry)"),
    "a stuck stream": ("stalled", "beside(forever, int); _native.Stream('main').wait(1, None)"),
}


def first_verdicts(tmp_path, code):
    with job(tmp_path, HELPERS + code) as process:
        reader, judge = _native.Reader(journal_of(tmp_path)), _native.Judge(1.5)

        def observe():
            time.sleep(0.2)
            return judge.observe(reader.snapshot(process.pid)["nodes"])

        return [finding["verdict"] for finding in until(observe)]


@pytest.mark.parametrize("case", CASES)
def test_verdict(tmp_path, case):
    expected, code = CASES[case]
    assert first_verdicts(tmp_path, code) == [expected]


def test_the_watchdog_threads_own_work_is_not_the_jobs(tmp_path):
    # The real one is busy only with a large graph, so a thread of the same name stands in for it.
    code = """
def busy():
    with open("/proc/thread-self/comm", "w") as name:
        name.write("hangsafe-watch")
    forever(int)

engine.push_async(kept.append, writes=[var])
beside(busy)
var.wait()
"""
    assert first_verdicts(tmp_path, code) == ["stalled"]
