"""Journals and reports are untrusted input, to a daemon that may be root."""

import os
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hangsafe._base import settings
from hangsafe._diagnosis.report import Cause, Frame, Report, Stack, Thread
from hangsafe._diagnosis.report import Job as ReportedJob
from hangsafe._diagnosis.sites import Site
from hangsafe_watchdog.evidence.journals import Journal
from hangsafe_watchdog.evidence.owners import identify, may_inspect, quoting_as
from hangsafe_watchdog.evidence.procfs import Process, own_pid_namespace
from hangsafe_watchdog.respond import report_files
from hangsafe_watchdog.respond.discovery import Discovery
from tests.jobs import Daemon, Job
from tests.watchdog import corruption
from tests.watchdog.programs import IDLE, STALL

USER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root watches other users' jobs")


def discover(journal_dir):
    return Discovery(settings.load({"HANGSAFE_JOURNAL_DIR": str(journal_dir)}), {}).jobs()


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """A living job, and its journal."""
    folder = tmp_path_factory.mktemp("idle")
    with Job(folder, IDLE, env={"HANGSAFE_JOURNAL_DIR": str(folder / "journals")}) as job:
        job.wait_for("ready")
        yield job, next((folder / "journals").glob("*.journal"))


def test_links_and_special_files_are_not_followed(idle, tmp_path):
    _, path = idle
    (tmp_path / path.name).symlink_to(path)
    (tmp_path / "run-1-link").symlink_to(path.parent)
    os.mkfifo(tmp_path / "2-2-2.journal")
    os.mkfifo(tmp_path / "a.notice")
    assert discover(tmp_path) == []
    assert os.listdir(path.parent) == [path.name]


def test_a_journal_names_no_process_but_the_one_that_has_it_mapped(idle, tmp_path):
    job, path = idle
    journal = Journal(path, trusted=False)
    assert journal.pid == job.process.pid
    assert identify(journal.status, inode=path.stat().st_ino + 1) is None
    assert identify({**journal.status, "pid_namespace": own_pid_namespace() + 1}, None) is None
    assert identify({**journal.status, "start_ticks": 1}, None) is None  # its pid has been used again
    assert identify({**journal.status, "uid": USER}, None) is None

    (tmp_path / path.name).write_bytes(path.read_bytes())
    (copied,) = discover(tmp_path)
    assert (copied.process.pid, copied.processes(), copied.owned) == (0, [], False)


def test_a_newer_journal_is_named_and_left(idle, tmp_path, capfd):
    _, path = idle
    (tmp_path / path.name).write_bytes(path.read_bytes()[:8] + struct.pack("I", 99) + path.read_bytes()[12:])
    assert discover(tmp_path) == []
    assert "has journal format 99" in capfd.readouterr().err
    assert (tmp_path / path.name).exists()


def test_old_journals_and_folders_are_cleared_away(idle, tmp_path, monkeypatch):
    monkeypatch.setattr("hangsafe_watchdog.respond.discovery.KEEP_DEAD_S", 0)
    (tmp_path / "1-1-1.journal").write_text("nonsense")
    (tmp_path / "2-2-2.journal").write_bytes(idle[1].read_bytes())
    (tmp_path / "run-3-x").mkdir()
    (tmp_path / "run-3-x/watcher.lock").touch()
    os.utime(tmp_path / "run-3-x", (0, 0))
    (tmp_path / "notes.txt").touch()
    discover(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


@as_root
def test_source_is_quoted_only_if_the_owner_could_read_it():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name, mode in ("public.py", 0o644), ("private.py", 0o640):
            Path(folder, name).write_text("one\ntwo\n")
            Path(folder, name).chmod(mode)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=USER, group=USER, extra_groups=[]) as child:
            process = Process.find(child.pid)
            assert may_inspect(USER, process)
            assert not may_inspect(USER, Process.find(os.getpid()))
            with quoting_as(USER, process, contained=False):
                quoted = [Site(f"{folder}/{name}.py", 2, "f").quoted().code for name in ("public", "private")]
    assert quoted == ["two", ""]


@as_root
def test_root_watches_other_users_and_keeps_their_reports_theirs(tmp_path):
    # The job imports all that it needs first, since this Python may be out of the user's reach.
    become = f"""
    import ctypes, os, signal, sys, threading, time, hangsafe.engine, hangsafe._record.runtime, hangsafe._diagnosis
    os.setgroups([]), os.setgid({USER}), os.setuid({USER})
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as for any process that the user starts
    """
    ask = """
import os, socket, sys
"".encode("idna")
os.setuid(int(sys.argv[1]))
with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as connection:
    connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    print(connection.makefile().read())
"""
    shared = Path(os.environ["HANGSAFE_JOURNAL_DIR"]).parent / "shm"  # which the job reaches as its own directory
    shared.mkdir(mode=0o1777)
    shared.chmod(0o1777)
    env = {"HANGSAFE_JOURNAL_DIR": f"{shared}/hangsafe-{USER}", "HANGSAFE_STALL_AFTER": "600"}
    shared.parent.chmod(0o711)
    with Daemon(tmp_path / "daemon", shared / "hangsafe-0", "--stall-after=1") as daemon:
        with Job(tmp_path / "job", become + STALL, env=env):
            report = daemon.wait_for_report("stalled")
            assert report["threads"] and report["cause"]["sites"][0]["code"] == ""  # pytest's folders are root's alone
            status = daemon.report_paths[0].stat()
            assert (status.st_uid, status.st_mode & 0o777) == (USER, 0o600)
            for uid in USER, USER + 1:
                page = subprocess.check_output([sys.executable, "-c", ask, str(uid), str(daemon.port)], text=True)
                assert "200 OK" in page and ("job.py" in page) == (uid == USER)


def test_reports_are_bounded_in_number_and_size(tmp_path, monkeypatch):
    monkeypatch.setattr(report_files, "MAX_REPORTS", 3)
    (tmp_path / "results.json").touch()
    paths = [report_files.save(Report("slow", "", Cause("x"), job=ReportedJob("a", pid)), tmp_path) for pid in range(5)]
    assert set(tmp_path.iterdir()) == {tmp_path / "results.json", *paths[2:]}

    stacks = [Stack([Thread(1, tid, "t")], [Frame("f" * 500, "a.py")] * 100) for tid in range(40)]
    path = report_files.save(Report("stalled", "It hangs.", Cause("x"), threads=stacks), tmp_path)
    report, _ = report_files.read_untrusted(path)
    assert path.stat().st_size <= report_files.MAX_BYTES
    assert report.summary == "It hangs." and report.threads and "cut short" in report.notes[-1]


def test_seeded_corruption(tmp_path):
    """benchmarks/corruption.py does 10,000 of each."""
    journal, report = corruption.samples(tmp_path)
    for outcomes in (
        corruption.corrupt_journals(journal, tmp_path, 80, random.Random(1)),
        corruption.corrupt_reports(report, 400, random.Random(1)),
        corruption.odd_headers(journal, tmp_path),
        corruption.odd_reports(report),
    ):
        assert outcomes["read"] > 8
