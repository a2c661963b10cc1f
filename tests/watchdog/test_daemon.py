"""`hangsafe watchdog` beside real jobs."""

import json
import os
import re
import signal
import socket
import subprocess
import urllib.request

import pytest

from tests.jobs import HANGSAFE, Daemon, Job, blamed_lines
from tests.watchdog.programs import DEADLOCK, IDLE, STALL

QUICK = "--stall-after=1"


@pytest.fixture
def journals(tmp_path):
    return tmp_path / "journals"


def test_a_job_that_began_earlier_outlives_one_daemon_and_is_found_by_the_next(tmp_path, journals):
    env = {"HANGSAFE_JOURNAL_DIR": str(journals), "SLURM_JOB_NAME": 'sweep "7"\n<b>'}
    with Job(tmp_path / "job", STALL, env=env) as job:
        job.wait_for("ready")
        with Daemon(tmp_path / "first", journals, QUICK) as first:
            report = first.wait_for_report("stalled")
            assert blamed_lines(report) == {job.line("push_async")}
            assert report["cause"]["sites"][0]["code"].startswith("hs.engine.push_async(fetch")
            assert 'MainThread began to wait for var "batch"' in [event["text"] for event in report["events"]]
            # It publishes the incident just after it has written the report.
            first.until(lambda: any(report["id"] in each.read_text() for each in journals.glob("*.state")))
        with Daemon(tmp_path / "second", journals, QUICK) as second:
            second.until(lambda: second.metric("hangsafe_hung", job_name=env["SLURM_JOB_NAME"]) == 1)
            assert second.wait_for_report("stalled")["id"] == report["id"]  # this one keeps its reports elsewhere
            index = second.until(lambda: 'id="incident-' in (page := second.get("/")[1]) and page)
            pages = [second.get(f"/job?id={report['job']['id']}")[1], second.get(f"/incident?id={report['id']}")[1]]
            assert "state is-running" not in pages[0] and "<code>done()</code>" in pages[1]
            head = urllib.request.Request(f"http://127.0.0.1:{second.port}/healthz", method="HEAD")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(head, timeout=60) as response:
                assert (response.status, response.read()) == (200, b"")
            for page in [index, *pages]:
                assert "&lt;b&gt;" in page and r"\n<b>" not in page and "var &#34;batch&#34;" in page

            job.send()
            second.until(lambda: second.metric("hangsafe_hung") == 0)
            job.send()
            assert (job.wait(), job.stderr, job.reports) == (0, "", [])
            second.until(lambda: second.metric("hangsafe_process_up") is second.metric("hangsafe_hung") is None)
            second.until(lambda: not os.listdir(journals), "the journal to be cleared away")
            assert second.metric("hangsafe_watcher_errors_total") == 0
            second.process.terminate()
            assert second.wait() == 0


def test_running_stopped_and_killed_are_told_apart(tmp_path, journals):
    with Daemon(tmp_path / "daemon", journals) as daemon, Job(tmp_path / "job", STALL, env=daemon.job_env) as job:
        pid = job.wait_for(r"ready (\d+)")[1]
        daemon.until(lambda: daemon.metric("hangsafe_oldest_wait_seconds", pid=pid, kind="var"))
        assert daemon.metric("hangsafe_process_stopped", pid=pid) == 0
        job.process.send_signal(signal.SIGSTOP)
        daemon.until(lambda: daemon.metric("hangsafe_process_stopped", pid=pid) == 1)
        top = subprocess.check_output([*HANGSAFE, "top", f"--journal-dir={journals}"], text=True, timeout=60)
        assert re.search(rf'{pid} .* job.py +stopped .* MainThread waits for var "batch"', top)

        job.process.kill()
        report = daemon.wait_for_report("killed")
        assert 'var "batch"' in report["summary"] and blamed_lines(report) == {job.line("batch.wait")}
        daemon.until(lambda: daemon.metric("hangsafe_process_up", pid=pid) == 0)
        assert daemon.metric("hangsafe_hung") is None


def test_the_daemon_only_counts_what_run_reports(tmp_path, journals):
    with Daemon(tmp_path / "daemon", journals, QUICK) as daemon:
        daemon.scrape()
        with Job(tmp_path / "stall", STALL, watch=[QUICK], env=daemon.job_env) as job:
            job.wait_for_report("stalled")
            daemon.until(lambda: daemon.metric("hangsafe_hung") == 1)
        # This one raises and ends at once.
        with Job(tmp_path / "deadlock", DEADLOCK, watch=[], env=daemon.job_env, stdin=subprocess.DEVNULL) as job:
            assert (job.wait(), len(job.reports)) == (1, 1)
        daemon.until(lambda: not list(journals.glob("*.notice")) and "lock-cycle" in daemon.scrape())
        counts = [daemon.metric("hangsafe_incidents_total", verdict=verdict) for verdict in ("stalled", "deadlock")]
        assert counts == [1, 1]
        assert [report["verdict"] for report in daemon.reports if report["verdict"] != "killed"] == []


def test_the_jobs_own_on_hang_and_the_daemons_on_report(tmp_path, journals):
    with Daemon(tmp_path / "daemon", journals, "--on-report=cp -t .", QUICK) as daemon:
        env = {**daemon.job_env, "HANGSAFE_ON_HANG": "kill", "HANGSAFE_ON_REPORT": f"touch {tmp_path}/theirs"}
        with Job(tmp_path / "job", DEADLOCK, env=env) as job:
            daemon.until(lambda: daemon.metric("hangsafe_process_up") == 1)
            job.send()
            assert job.wait() == -signal.SIGTERM
        daemon.until(lambda: daemon.metric("hangsafe_process_up") == 0)
        (copy,) = daemon.folder.glob("*.json")
        assert [json.loads(copy.read_text())] == daemon.reports
        assert not (tmp_path / "theirs").exists()


def test_match_watches_a_process_that_has_no_journal(tmp_path, journals):
    source = "import os\nreading, writing = os.pipe()\nos.read(reading, 1)"
    pattern = re.escape(str(tmp_path / "job/job.py"))
    with (
        Daemon(tmp_path / "daemon", journals, QUICK, "--match", pattern) as daemon,
        Job(tmp_path / "job", source) as job,
    ):
        report = daemon.wait_for_report("stalled")
        assert (report["job"]["pid"], blamed_lines(report)) == (job.process.pid, {3})


def test_a_job_in_another_pid_namespace_is_known_by_its_outer_pid(tmp_path, journals):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("making a PID namespace is not allowed here")
    with Daemon(tmp_path / "daemon", journals, QUICK) as daemon:
        with Job(tmp_path / "job", STALL, env=daemon.job_env, prefix=unshare) as job:
            job.wait_for("ready 1\n")
            report = daemon.wait_for_report("stalled")
            (outer,) = set(job.pids()) - {job.process.pid}
            assert report["job"].items() >= {"name": "job.py", "pid": outer, "main_pid": 0}.items()
            assert {thread["pid"] for stack in report["threads"] for thread in stack["threads"]} == {outer}
            assert report["chain"][0]["site"]["code"] == "batch.wait()"
            assert daemon.metric("hangsafe_process_up", pid="1") is None


def test_beyond_loopback_only_metrics_and_health_are_open(tmp_path, journals):
    (tmp_path / "token").write_text("s3cret-token\r\n")
    with Daemon(tmp_path, journals, "--listen=0.0.0.0:0", "--token-file=token") as daemon:
        assert [daemon.get(path)[0] for path in ("/metrics", "/healthz")] == [200, 200]
        for path in "/", "/job", "/incident", "/incident.json", "/api/v1/ranks", "/missing":
            assert daemon.get(path)[0] == daemon.get(path, Authorization="Bearer s3cret-toke")[0] == 401
        assert daemon.get("/", Authorization="Bearer s3cret-token")[0] == 200
        assert daemon.get("/", Authorization="Basic eDpzM2NyZXQtdG9rZW4=")[0] == 200
        assert "s3cret" not in daemon.stderr


def test_an_unwritable_report_folder_and_a_corrupt_journal_are_named(tmp_path, journals):
    journals.mkdir()
    (journals / "1-1-1.journal").write_text("nonsense")
    with Daemon(tmp_path, journals, "--report-dir=job.py/reports") as daemon:
        with Job(tmp_path / "job", IDLE, env=daemon.job_env):
            daemon.until(lambda: daemon.metric("hangsafe_process_up") == 1)
        assert daemon.metric("hangsafe_watcher_unreadable_journals") == 1
        assert f"{journals}/1-1-1.journal is truncated" in daemon.stderr
        assert "Not a directory. Reports will only be printed" in daemon.stderr
        assert (daemon.get("/")[0], daemon.get("/", Host="other.example")[0]) == (200, 401)


def test_a_taken_port_is_named(tmp_path, journals):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with Daemon(tmp_path, journals, f"--listen=127.0.0.1:{taken.getsockname()[1]}") as daemon:
            assert daemon.wait() == 2
    assert "Address already in use" in daemon.stderr
