"""One watcher judges a job. The daemon, its pages and `top` show that, and the daemon keeps it."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from hangsafe._diagnosis.published import About, Incident, Published
from hangsafe._diagnosis.report import Cause, Report
from hangsafe._diagnosis.report import Job as ReportedJob
from hangsafe_watchdog.evidence.outside.calls import call_of
from hangsafe_watchdog.evidence.procfs import PAUSED, Process
from hangsafe_watchdog.evidence.stacks import find_py_spy
from hangsafe_watchdog.evidence.state_files import StateFiles
from hangsafe_watchdog.respond import incidents, report_files
from tests.jobs import Daemon, Job, holding_back_the_reporter, top
from tests.watchdog.programs import STALL

QUICK = "--stall-after=1"
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "train-0", "POD_NAMESPACE": "ml", "CONTAINER_NAME": "main"}


@pytest.fixture
def journals(tmp_path):
    return tmp_path / "journals"


def cards(daemon, path="/"):
    """Each incident's state, by its id."""
    return {name: state for state, name in re.findall(r'class="card (\w+)" id="incident-(\w+)"', daemon.get(path)[1])}


def test_a_job_that_is_not_python_shows_everywhere_as_its_watcher_has_judged_it(tmp_path, journals):
    env = {"HANGSAFE_JOURNAL_DIR": str(journals), "SLURM_JOB_ID": "41", **KUBERNETES}
    command = ["sh", "-c", "mkfifo pipe; cat pipe; read line", "--api-key=hunter2hunter2"]
    with Job(tmp_path / "job", "", watch=[QUICK], env=env, command=command) as job:
        report = job.wait_for_report("stalled")
        with Daemon(tmp_path / "daemon", journals) as daemon:  # which begins after the hang, and would wait 30 s
            daemon.until(lambda: cards(daemon) == {report["id"]: "open"})
            assert daemon.metric("hangsafe_hung", verdict="stalled", cause=report["cause"]["kind"]) == 1
            labels = {"slurm_job_id": "41", "pod": "train-0", "namespace": "ml", "container": "main"}
            assert daemon.metric("hangsafe_job_info", job_id=report["job"]["id"], **labels) == 1
            assert re.search(rf"train-0 +stalled +1 .* {report['cause']['kind']}", top(daemon.job_env))
            page = daemon.get(f"/job?id={report['job']['id']}")[1]
            assert "mkfifo pipe" in page and str(job.folder) in page and "hunter2" not in page

            (job.folder / "pipe").write_text("")
            daemon.until(lambda: cards(daemon)[report["id"]] != "open")
            job.send()
            job.wait()
            daemon.until(lambda: daemon.metric("hangsafe_watcher_jobs") == 0)
            assert daemon.metric("hangsafe_incidents_total", cause=report["cause"]["kind"]) == 1
            assert os.listdir(journals) == []


def test_incidents_belong_to_their_own_job_and_outlast_it_and_the_daemon(tmp_path, journals):
    with contextlib.ExitStack() as stack:
        with Daemon(tmp_path / "daemon", journals) as daemon:
            options = {"watch": [QUICK], "env": daemon.job_env, "command": ["sh", "-c", f"{sys.executable} job.py; :"]}
            a, b = (stack.enter_context(Job(tmp_path / name, STALL, **options)) for name in "ab")
            reports = [job.wait_for_report("stalled") for job in (a, b)]
            for report in reports:
                path = f"/job?id={report['job']['id']}"
                daemon.until(lambda report=report, path=path: cards(daemon, path) == {report["id"]: "open"})
            first, second = (report["id"] for report in reports)
            a.send()
            daemon.until(lambda: cards(daemon) == {first: "cleared", second: "open"})
        with Daemon(tmp_path / "daemon", journals) as daemon:
            assert cards(daemon) == {first: "cleared", second: "open"}
            os.killpg(b.process.pid, signal.SIGKILL)  # as a scheduler does, the watcher with the job
            daemon.until(lambda: list(journals.glob("*/*.journal.lock")), "the daemon to take the dead job over")
            daemon.until(lambda: cards(daemon) == {first: "cleared", second: "ended"})
            assert daemon.metric("hangsafe_incidents_total") == 2 and not daemon.metric("hangsafe_hung")
            assert json.loads(daemon.get(f"/incident.json?id={second}")[1]) == reports[1]


def test_a_hang_is_reported_once_while_watchers_come_and_go(tmp_path, journals):
    env = {"HANGSAFE_JOURNAL_DIR": str(journals), "HANGSAFE_STALL_AFTER": "1"}
    with Job(tmp_path / "job", STALL, env=env) as job:
        report = job.wait_for_report("stalled")  # by the job's own reporter
        for _ in range(2):
            with Daemon(tmp_path / "daemon", journals) as daemon:
                daemon.until(lambda: cards(daemon) == {report["id"]: "open"})
                daemon.until(lambda: job.pids() == [job.process.pid], "the reporter to make way")
                assert re.search("job.py +stalled", top(env))
                assert daemon.metric("hangsafe_hung") == daemon.metric("hangsafe_incidents_total") == 1
        with Daemon(tmp_path / "daemon", journals) as daemon:
            daemon.until(lambda: daemon.metric("hangsafe_hung") == 1)
            job.send()
            daemon.until(lambda: cards(daemon) == {report["id"]: "cleared"})
        assert (len(job.reports), daemon.reports) == (1, [])


def test_the_end_of_a_reporter_that_came_too_late_is_no_progress(tmp_path, journals):
    env = {"HANGSAFE_JOURNAL_DIR": str(journals), "HANGSAFE_STALL_AFTER": "1"}
    with Job(tmp_path / "job", STALL, env=env | holding_back_the_reporter(gate := tmp_path / "gate")) as job:
        job.wait_for("held back")
        with Daemon(tmp_path / "daemon", journals) as daemon:
            report = daemon.wait_for_report("stalled")
            gate.write_text("")
            job.until(lambda: job.pids() == [job.process.pid], "the reporter to make way")
            seconds = daemon.metric("hangsafe_oldest_wait_seconds")
            daemon.until(lambda: daemon.metric("hangsafe_oldest_wait_seconds") > seconds + 3, "some more looks")
            assert daemon.hangs == [report] and "cleared" not in daemon.stderr


def test_an_incident_is_open_while_its_on_report_command_runs(tmp_path, journals):
    os.mkfifo(gate := tmp_path / "gate")
    with Daemon(tmp_path / "daemon", journals, QUICK, f"--on-report=cat {gate}") as daemon:
        with Job(tmp_path / "job", STALL, env=daemon.job_env), gate.open("w"):
            assert list(cards(daemon).values()) == ["open"]


def test_top_shows_what_the_daemon_says_of_a_process_with_no_journal(tmp_path, journals):
    with Job(tmp_path / "job", "import os\nos.read(os.pipe()[0], 1)") as job:
        with Daemon(tmp_path / "daemon", journals, QUICK, f"--pid={job.process.pid}") as daemon:
            daemon.until(lambda: daemon.metric("hangsafe_hung") == 1)
            assert re.search(rf"{job.process.pid} .* job.py +stalled .* job.py:2", top(daemon.job_env))
            assert daemon.metric("hangsafe_watcher_jobs") == 1


def test_slow_clients_do_not_keep_others_waiting(tmp_path, journals):
    with Daemon(tmp_path, journals) as daemon, contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port))).sendall(b"GET / HT")
        with socket.create_connection(("127.0.0.1", daemon.port)) as last_slow_one:
            assert [daemon.get(path)[0] for path in ("/healthz", "/metrics")] == [200, 200]
            last_slow_one.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")  # so they did not wait for it to time out
            assert last_slow_one.recv(12) == b"HTTP/1.0 200"


def test_a_pause_by_py_spy_is_no_stop(tmp_path):
    with Job(tmp_path, "print('ready'); input()") as job:
        job.wait_for("ready")
        pid = job.process.pid
        command = [find_py_spy(), "record", "--idle", "--native", "--rate=1000", f"--pid={pid}", "--output=/dev/null"]
        with Job(tmp_path / "spy", "", command=command) as spy:

            def has_it_paused():
                spy.process.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, spy.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                return ") t " in Path(f"/proc/{pid}/stat").read_text() or spy.process.send_signal(signal.SIGCONT)

            spy.until(has_it_paused)
            assert (Process.find(pid).state, call_of(pid, pid)) == (PAUSED, None)


def test_run_keeps_to_its_own_processes_in_a_pid_namespace_that_has_the_outer_proc(tmp_path):
    outer = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*outer, "true"], capture_output=True).returncode:
        pytest.skip("making a PID namespace is not allowed here")
    # To /proc, the bystander is a child of process 1, which the watcher is too by its own count.
    prefix = [*outer, "sh", "-c", 'sleep 100 & unshare --pid --fork "$@"; echo "code $?"; kill $! && echo spared', "sh"]
    with Job(tmp_path, STALL, watch=[QUICK, "--on-hang=kill", "--kill-after=1"], prefix=prefix) as job:
        job.wait()
        assert job.stdout.endswith("code 124\nspared\n") and "outlived" not in job.stderr
        (report,) = job.hangs
        assert job.line("batch.wait") in {frame["line"] for stack in report["threads"] for frame in stack["frames"]}


def saved(folder, number):
    report = Report(
        "deadlock", "x" * 1000, Cause("lock-cycle"), "", job=ReportedJob("train.py", number), id=f"n{number}"
    )
    return report, report_files.save(report, folder)


def test_the_oldest_reports_make_room_and_a_damaged_index_loses_none(tmp_path, monkeypatch):
    monkeypatch.setattr(report_files, "MAX_FOLDER_BYTES", 5000)
    log = incidents.IncidentLog(tmp_path)
    for number in range(10):
        report, path = saved(tmp_path, number)
        log.add(report, os.geteuid(), path)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("*.json")) <= 5000
    kept = [record.incident.id for record in log.records()]
    assert kept == ["n9", "n8", "n7"]
    (tmp_path / ".index").write_text("[[")
    again = incidents.IncidentLog(tmp_path)
    assert sorted(again.report_of(record).id for record in again.records()) == sorted(kept)


def test_a_state_file_is_current_only_while_its_writer_holds_it(tmp_path):
    path, state = tmp_path / "watcher.state", Published(About("a1", "job"), 30.0, [Incident("b2", "<b>", "cause")])
    writer, reader = StateFiles(os.geteuid()), StateFiles(os.geteuid())
    writer.publish(state, [path])
    assert reader.read([path]) == [(state, True)] and state.incidents[0].verdict == "unknown"
    assert StateFiles(os.geteuid() + 1).read([path]) == []
    writer.release()
    assert reader.read([path]) == [(state, False)]
    for damaged in "", "[]", '{"job": 1}', path.read_text().replace('"version": 1', '"version": 2'):
        path.write_text(damaged)
        assert reader.read([path]) == []
