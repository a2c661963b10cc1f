"""Recording, and reading it back from inside and outside."""

import json
import os
import random
import threading
import time
from pathlib import Path

import pytest

from hangsafe import _native
from hangsafe._record import runtime
from tests.native.jobs import job, journal_of, until


def node_named(name):
    return next((node for node in _native.snapshot()["nodes"] if node["name"] == name), None)


def this_thread():
    return next(node for node in _native.snapshot()["nodes"] if node["id"] == _native.thread_id())


def test_the_users_line_is_outside_the_standard_library():
    sites = []
    json.dumps(object(), default=lambda _: sites.append(_native.user_site()))
    here = _native.user_site()
    assert sites == [(__file__, here[1] - 1, "<lambda>")]
    labels = [_native.label(name) for name in ("conv", "conv", "relu")]
    assert 0 < labels[0] == labels[1] != labels[2]
    assert _native.describe_label(labels[2]) == ("relu", __file__, here[1] + 2)


def test_a_node_is_in_the_journal_only_while_it_is_waited_for():
    lock = _native.Node("lock", "é" * 30 + "!")
    lock.hold()
    line = _native.user_site()[1] - 1
    assert node_named("é" * 24) is None
    with _native.Wait("lock", [lock], timeout=60):
        shown, thread = node_named("é" * 24), this_thread()
    assert shown["targets"] == [thread["id"]] and shown["target_sites"][0][:2] == (__file__, line)
    assert thread["targets"] == [shown["id"]] and thread["wait"]["kind"] == "lock" and not thread["provable"]
    assert node_named("é" * 24) is None and this_thread()["wait"] is None
    assert lock.release() and not lock.release()


def test_waits_nest_and_a_waker_clears_the_edge():
    parts = [_native.Node("event") for _ in range(23)]
    with _native.Wait("barrier", parts, any_of=True) as outer:
        with _native.Wait("queue"):
            assert this_thread()["wait"]["kind"] == "queue"
        thread = this_thread()
        assert (thread["mode"], len(set(thread["targets"])), thread["provable"]) == ("any", 23, True)
        outer.wake()
        assert this_thread()["wait"] is None and outer.block()


def test_a_holder_that_ended_is_gone_and_keeps_its_name():
    lock = _native.Node("lock")
    lock.publish()
    holder = threading.Thread(target=lock.hold, name="quitter")
    holder.start()
    holder.join()
    until(lambda: node_named("quitter")["mode"] == "gone")


def test_short_lived_threads_reuse_slots_but_not_ids():
    ids = []
    for _ in range(3500):
        thread = threading.Thread(target=lambda: ids.append(_native.thread_id()))
        thread.start()
        thread.join()
    snapshot = _native.snapshot()
    assert len(set(ids)) == 3500 and not snapshot["overflowed"] and len(snapshot["nodes"]) < 300


def test_counters_spans_and_events():
    before = _native.snapshot()["steps"]
    runtime.count_step()
    with _native.Wait("counted"):
        pass
    _native.note("thread-died", "KeyError")
    with runtime.expect_wait("download", seconds=900), _native.work("compiling"):
        thread = this_thread()
    snapshot = _native.snapshot()
    assert (thread["excuse"], thread["detail"]) == ("work", "compiling") and 800 < thread["expected_for"] <= 900
    assert this_thread()["expected_for"] == 0
    assert snapshot["steps"] == before + 1 and sum(snapshot["wait_durations"]["counted"]["counts"]) == 1
    assert any(event["text"] == "KeyError" for event in snapshot["events"])


def test_a_watcher_sees_a_wait_fails_it_and_sees_the_process_die(tmp_path):
    code = """
        try:
            with _native.Wait("collective", raisable=True) as wait:
                wait.block()
        except hs.DeadlockError as error:
            cause = error.report["cause"]
            print(error.report["summary"], cause["kind"], cause["sites"][0]["code"], sep="|", flush=True)
        with _native.Wait("last") as wait:
            wait.block()
    """
    with job(tmp_path, code) as process:
        reader = _native.Reader(journal_of(tmp_path))
        status = until(lambda: (status := reader.status())["oldest_waits"] and status)
        assert (status["pid"], status["alive"], list(status["oldest_waits"])) == (process.pid, True, ["collective"])
        [thread] = reader.snapshot()["nodes"]
        reader.fail_wait(thread["wait"]["serial"], "rank 1 is dead")
        assert process.stdout.readline().startswith('rank 1 is dead|cross-process|with _native.Wait("collective"')
        until(lambda: "last" in reader.status()["oldest_waits"])
    snapshot = reader.snapshot()
    assert not snapshot["alive"] and not snapshot["exited"] and snapshot["nodes"][0]["wait"]["kind"] == "last"


def test_files_that_are_not_journals_are_refused(tmp_path):
    good = Path(_native.journal_path()).read_bytes()
    path = tmp_path / "copy"
    for content, message in [
        (good[:-1], "truncated"),
        (b"x" * 9000, "not a"),
        (good[:8] + b"\2" + good[9:], "upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            _native.Reader(path)
    path.write_bytes(good)
    reader = _native.Reader(path)
    os.truncate(path, 10_000)
    with pytest.raises(ValueError, match="truncated"):
        reader.snapshot()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        _native.Reader(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(_native.journal_path())
    with pytest.raises(OSError, match="symbolic link"):
        _native.Reader(tmp_path / "link")


def test_seeded_corruption_is_an_error_or_a_graph(tmp_path):
    code = """
        stream, nodes = _native.Stream("main"), [_native.Node("lock") for _ in range(12)]
        engine.push(threading.Event().wait)
        _native.note("fork", "text")
        with _native.Wait("lock", [stream, *nodes]) as wait:
            wait.block()
    """
    with job(tmp_path, code):
        path = journal_of(tmp_path)
        until(lambda: _native.read_journal(path)["oldest_waits"])
    good = path.read_bytes()
    used = [offset for offset in range(0, len(good), 4) if any(good[offset : offset + 4])]
    rng, judge, read = random.Random(2), _native.Judge(1), 0
    with open(path, "r+b", buffering=0) as file:
        for _ in range(1500):
            offsets = rng.sample(used, 4)
            for offset in offsets:
                os.pwrite(file.fileno(), rng.choice([rng.randbytes(8), b"\xff" * 8, rng.randbytes(1)]), offset)
            try:
                nodes = _native.read_journal(path)["nodes"]
            except ValueError:
                pass
            else:
                judge.observe(nodes)
                read += 1
            for offset in offsets:
                os.pwrite(file.fileno(), good[offset : offset + 8], offset)
    assert 750 < read < 1500


def test_a_waits_start_follows_the_system_clock():
    for pause in (0, 0.0005, 0.003) * 20:
        time.sleep(pause)
        before = time.monotonic_ns()
        with _native.Wait("clock-test", provable=False):
            after = time.monotonic_ns()
            waits = [node["wait"] for node in _native.snapshot()["nodes"] if node["wait"]]
        (since,) = [wait["since_ns"] for wait in waits if wait["kind"] == "clock-test"]
        assert before - 10_000 <= since <= after + 10_000
