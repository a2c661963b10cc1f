"""Real jobs that hang, or only look as if they do."""

import json
import os
import shutil
import signal
import stat
import subprocess

import pytest

from tests.jobs import HANGSAFE, Job, blamed_lines, dump, holding_back_the_reporter, run

QUICK = "--stall-after=1"
LISTEN = "--listen=127.0.0.1:0"
KILL = [QUICK, "--on-hang=kill", "--kill-after=1"]

PRELUDE = """
    import ctypes, json, os, signal, subprocess, sys, threading, time
    import hangsafe as hs
    from hangsafe import _native
    batch = hs.engine.Var("batch")
"""
STALLED_VAR = """
    downloaded = (ctypes.c_long * 8)()  # a sem_t, which no watcher can see into
    ctypes.CDLL(None).sem_init(downloaded, 0, 0)
    threading.Thread(target=lambda: (sys.stdin.readline(), ctypes.CDLL(None).sem_post(downloaded))).start()
    def decode():
        ctypes.CDLL(None).sem_wait(downloaded)
    hs.engine.push(decode, writes=[batch], name="decode")
    batch.wait()
    print("went on")
    sys.stdin.readline()
"""
DEADLOCK = """
    stats, stats_node = threading.Lock(), _native.Node("lock", "stats")
    def decode():
        with _native.Wait("lock", [stats_node]), stats:
            pass
    with stats:
        stats_node.hold()
        hs.engine.push(decode, writes=[batch], name="decode")
        try:
            batch.wait()
        except hs.DeadlockError as error:
            print(json.dumps({"report": error.report, "message": str(error)}))
        stats_node.release()
"""


def frames_of(report):
    return [frame for stack in report["threads"] for frame in stack["frames"]]


def test_a_stalled_var_wait_is_reported_counted_and_cleared(tmp_path):
    env = {"HF_TOKEN": "hunter2-a", "UNRELATED": "hunter2-b", "NCCL_DEBUG": "INFO"}
    with Job(tmp_path, PRELUDE + STALLED_VAR, watch=[QUICK, LISTEN], env=env) as job:
        report = job.wait_for_report("stalled")
        assert report["cause"]["kind"] == "op-stalled"
        assert 'op "decode"' in report["summary"] and 'var "batch"' in report["summary"]
        assert blamed_lines(report) == {job.line("def decode") + 1, job.line("hs.engine.push")}
        assert {site["file"] for site in report["cause"]["sites"]} == {str(job.script)}
        assert report["chain"][0]["site"]["code"] == "batch.wait()"
        assert any(frame["native"] for frame in frames_of(report))
        assert any(frame["function"] == "decode" for frame in frames_of(report))
        assert report["environment"]["variables"]["NCCL_DEBUG"] == "INFO"
        assert "hunter2" not in json.dumps(report)
        assert stat.S_IMODE(job.report_paths[0].stat().st_mode) == 0o600

        job.until(lambda: job.metric("hangsafe_hung", verdict="stalled", cause="op-stalled", job_name="job.py") == 1)
        assert job.metric("hangsafe_oldest_wait_seconds", kind="var") > 0.5
        assert job.metric("hangsafe_pending_ops") == job.metric("hangsafe_process_up") == 1
        assert job.metric("hangsafe_steps_total") == job.metric("hangsafe_wait_duration_seconds_count", kind="var") == 0

        path = job.wait_for(r"STALLED in job\.py(?s:.*)hangsafe show (\S+)")[1]
        shown = subprocess.check_output([*HANGSAFE, "show", path], cwd=tmp_path, text=True)
        assert f"decode ({job.script}:" in shown and "NCCL_DEBUG=INFO" in shown

        job.send()
        job.wait_for("the stall in job.py cleared")
        job.until(lambda: job.metric("hangsafe_hung") == job.metric("hangsafe_oldest_wait_seconds") == 0)
        assert job.metric("hangsafe_incidents_total", verdict="stalled") == 1
        assert job.metric("hangsafe_wait_duration_seconds_bucket", kind="var", le="+Inf") == 1
        assert job.metric("hangsafe_wait_duration_seconds_sum", kind="var") >= 1
        job.send()
        assert (job.wait(), len(job.hangs)) == (0, 1)


@pytest.mark.parametrize("watch", [[QUICK], None], ids=["under run", "reporting for itself"])
def test_being_watched_is_not_progress(tmp_path, watch):
    idle_threads = """
    for _ in range(100):
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
    """
    with Job(tmp_path, PRELUDE + idle_threads + STALLED_VAR, watch=watch, env={"HANGSAFE_STALL_AFTER": "1"}) as job:
        assert job.wait_for_report("stalled")["cause"]["kind"] == "op-stalled"
        assert dump(job.process.pid)["verdict"] == "stalled"


def test_a_reporter_that_came_halfway_is_not_misled_by_its_own_stack_dump(tmp_path):
    env = {"HANGSAFE_STALL_AFTER": "2", "HANGSAFE_ON_HANG": "kill", "HANGSAFE_KILL_AFTER": "4"}
    with Job(tmp_path, PRELUDE + STALLED_VAR, env=env) as job:
        assert job.wait() < 0
        assert len(job.hangs) == 1 and "cleared" not in job.stderr


@pytest.mark.parametrize("marked", [True, False])
def test_a_stalled_stream_sync(tmp_path, marked):
    source = f"""
    stream = _native.Stream("compute")
    kernel = _native.label("spin")
    sequence = stream.next()
    if {marked}:
        ctypes.c_uint64.from_address(stream.marker_address).value = kernel << 32 | sequence
    stream.wait(stream.next(), None)
    """
    with Job(tmp_path, PRELUDE + source, watch=[QUICK, LISTEN]) as job:
        report = job.wait_for_report("stalled")
        assert report["cause"]["kind"] == "stream-stalled"
        assert 'stream "compute"' in report["summary"]
        assert ('"spin"' in report["summary"]) == marked
        assert blamed_lines(report) == {job.line("_native.label" if marked else "stream.wait")}
        job.until(lambda: job.metric("hangsafe_hung", verdict="stalled", cause="stream-stalled") == 1)
        assert job.metric("hangsafe_oldest_wait_seconds", kind="stream") > 0.5
        assert job.metric("hangsafe_incidents_total", verdict="stalled") == 1


@pytest.mark.parametrize("watch", [[], None], ids=["watched", "alone"])
def test_a_deadlock_raises_and_is_reported_once(tmp_path, watch):
    with Job(tmp_path, PRELUDE + DEADLOCK, watch=watch) as job:
        assert job.wait() == 0
        job.until(lambda: not job.pids(), "the reporter to end")
    (written,), caught = job.reports, json.loads(job.stdout)
    for report in written, caught["report"]:
        assert (report["version"], report["verdict"], report["cause"]["kind"]) == (1, "deadlock", "lock-cycle")
        assert blamed_lines(report) == {job.line("batch.wait"), job.line("hs.engine.push"), job.line("_native.Wait")}
    assert written["chain"] == caught["report"]["chain"]
    assert 'MainThread holds lock "stats" and waits for var "batch"' in caught["message"]
    assert job.stderr.count("DEADLOCK in job.py") == 1


def test_a_reporter_that_starts_after_the_job_has_ended_knows_its_name(tmp_path):
    with Job(tmp_path, PRELUDE + DEADLOCK, env=holding_back_the_reporter(gate := tmp_path / "gate")) as job:
        assert job.wait() == 0
        gate.write_text("")
        assert job.wait_for_report("deadlock")["job"]["name"] == "job.py"


def test_on_hang_report_leaves_a_deadlock_as_it_is(tmp_path):
    with Job(tmp_path, PRELUDE + DEADLOCK, watch=["--on-hang=report", LISTEN]) as job:
        job.until(lambda: job.metric("hangsafe_hung", verdict="deadlock", cause="lock-cycle") == 1)
        assert job.metric("hangsafe_incidents_total") == len(job.reports) == 1
        assert any(frame["function"] == "decode" for frame in frames_of(job.reports[0]))
        assert (job.stdout, job.returncode) == ("", None)


def test_a_job_with_no_watcher_reports_its_own_stall(tmp_path):
    with Job(tmp_path, PRELUDE + STALLED_VAR, env={"HANGSAFE_STALL_AFTER": "1"}) as job:
        report = job.wait_for_report("stalled")
        assert blamed_lines(report) == {job.line("def decode") + 1, job.line("hs.engine.push")}
        assert any(frame["native"] for frame in frames_of(report))
        job.wait_for("STALLED in job.py")
        job.send()
        job.wait_for("cleared")
        job.until(lambda: job.pids() == [job.process.pid], "the reporter to leave a healthy job")
        job.send()
        assert (job.wait(), len(job.hangs)) == (0, 1)


def test_a_job_with_no_watcher_can_be_killed_by_its_reporter(tmp_path):
    with Job(tmp_path, PRELUDE + DEADLOCK, env={"HANGSAFE_ON_HANG": "kill"}) as job:
        assert job.wait() < 0
        assert [report["verdict"] for report in job.reports] == ["deadlock"]


def test_kill_ends_orphaned_stopped_and_stubborn_processes(tmp_path):
    source = """
    subprocess.run(["sh", "-c", "sleep 100 &"], start_new_session=True)
    subprocess.Popen(["sleep", "100"], start_new_session=True).send_signal(signal.SIGSTOP)
    subprocess.Popen(["sh", "-c", "trap '' TERM; echo; exec sleep 100"], stdout=subprocess.PIPE).stdout.readline()
    signal.signal(signal.SIGTERM, lambda *_: (print("asked first"), os._exit(0)))
    """
    with Job(tmp_path, PRELUDE + source + STALLED_VAR, watch=KILL) as job:
        assert job.wait() == 124
        assert (job.pids(), job.stdout) == ([], "asked first\n")
        assert [report["verdict"] for report in job.hangs] == ["stalled"]


def test_a_stall_is_not_killed_before_kill_after(tmp_path):
    with Job(tmp_path, PRELUDE + STALLED_VAR, watch=[QUICK, "--on-hang=kill"]) as job:
        job.wait_for_report("stalled")
        job.send("\n\n")
        job.process.stdin.close()
        assert (job.wait(), job.stdout) == (0, "went on\n")


@pytest.mark.parametrize(("hangs", "exit_code"), [(1, 0), (2, 124)])
def test_restarts(tmp_path, hangs, exit_code):
    source = f"""
    print("started")
    if open("stdout").read().count("started") > {hangs}:
        sys.exit()
    """
    job = run(tmp_path, PRELUDE + source + DEADLOCK, watch=["--on-hang=kill", "--restarts=1"])
    assert (job.returncode, job.stdout, len(job.reports)) == (exit_code, "started\n" * 2, hangs)


@pytest.mark.parametrize(
    "stall",
    ["hs.engine.push_async(kept.append, writes=[batch]); batch.wait()", "threading.Event().wait()"],
    ids=["engine", "agent"],
)
def test_a_stall_does_not_outlive_a_restart(tmp_path, stall):
    source = f"""
    print("started")
    kept = []
    if open("stdout").read().count("started") == 1:
        {stall}
    time.sleep(1.5)  # for the watcher to look many times
    """
    job = run(tmp_path, PRELUDE + source, watch=[*KILL, "--restarts=2"])
    assert (job.returncode, job.stdout, len(job.hangs)) == (0, "started\n" * 2, 1)
    assert "cleared" not in job.stderr


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ("while True: sum(range(1000))", "long-work"),
        ("time.sleep(100)", "long-sleep"),
        ("subprocess.run(['sha256sum', '/dev/zero'])", "long-work"),
        (
            "for _ in subprocess.Popen('while sleep 0.1; do echo; done', shell=True, stdout=-1).stdout: pass",
            "long-work",
        ),
    ],
    ids=["computing", "sleeping", "child", "reading"],
)
def test_a_working_op_is_at_most_slow(tmp_path, work, cause):
    source = f"""
    def prepare():
        {work}
    hs.engine.push(prepare, writes=[batch], name="prepare")
    batch.wait()
    """
    with Job(tmp_path, PRELUDE + source, watch=[*KILL, LISTEN]) as job:
        job.wait_for_report("slow")
        reported_at = job.metric("hangsafe_oldest_wait_seconds")
        job.until(lambda: job.metric("hangsafe_oldest_wait_seconds") > reported_at + 1.5)
        (report,) = job.reports
        assert report["cause"]["kind"] == cause
        assert blamed_lines(report) & {job.line("hs.engine.push"), job.line(work)}
        assert job.metric("hangsafe_hung") is None


def test_refused_ptrace_softens_the_verdict_and_says_how_to_allow_it(tmp_path):
    # Only a holder of CAP_SYS_PTRACE may trace a process that is not dumpable, so root has to give that up.
    prefix = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("as root, this needs util-linux's setpriv")
    source = "\n    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE"
    with Job(tmp_path, PRELUDE + source + STALLED_VAR, watch=[QUICK], prefix=prefix) as job:
        report = job.wait_for_report("slow")
        assert blamed_lines(report) == {job.line("def decode") + 1, job.line("hs.engine.push")}
        assert not any(frame["native"] for frame in frames_of(report))
        assert "SYS_PTRACE" in " ".join(report["notes"])
        job.wait_for("ptrace was refused")


def test_an_unwritable_report_folder_still_gives_the_text(tmp_path):
    job = run(tmp_path, PRELUDE + DEADLOCK, watch=[f"--report-dir={tmp_path}/job.py/reports"])
    assert job.returncode == 0
    assert "DEADLOCK in job.py" in job.stderr and "cannot write the report" in job.stderr


def test_a_corrupt_journal_does_not_hide_the_others(tmp_path):
    source = """
    with open(os.path.join(os.environ["HANGSAFE_JOURNAL_DIR"], "1-1-1.journal"), "w") as file:
        file.write("nonsense")
    """
    with Job(tmp_path, PRELUDE + source + STALLED_VAR, watch=KILL) as job:
        assert job.wait() == 124
        assert job.stderr.count("journal cannot be read") == 1


def test_a_full_stderr_does_not_keep_a_hung_job_alive(tmp_path):
    source = """
    threading.Thread(target=os.write, args=(2, bytes(10_000_000))).start()
    hs.engine.push(threading.Event().wait, writes=[batch])
    batch.wait()
    """
    with Job(tmp_path, PRELUDE + source, watch=KILL, stderr=subprocess.PIPE) as job, job.process.stderr:
        assert (job.wait(), len(job.hangs)) == (124, 1)


def test_a_job_whose_watcher_is_killed_reports_for_itself(tmp_path):
    source = """
    hs.engine.push(lambda: print("ready"))
    sys.stdin.readline()
    """
    with Job(tmp_path, PRELUDE + source + STALLED_VAR, watch=[QUICK]) as job:
        job.wait_for("ready")
        job.process.kill()
        job.wait()
        job.send()
        assert job.wait_for_report("stalled")["cause"]["kind"] == "op-stalled"


def test_an_op_that_holds_up_the_exit_is_reported_once(tmp_path):
    job = run(tmp_path, PRELUDE + "\n    hs.engine.push(threading.Event().wait)", watch=[QUICK])
    (report,) = job.reports
    assert "interpreter exit" in report["summary"]
    assert blamed_lines(report) == {job.line("hs.engine.push")}


def test_a_stall_in_a_child_process_and_then_its_death(tmp_path):
    source = """
    import multiprocessing
    def load():
        hs.engine.push(threading.Event().wait, writes=[batch], name="decode")
        batch.wait()
    child = multiprocessing.get_context("fork").Process(target=load)
    child.start()
    print(child.pid)
    sys.stdin.readline()
    """
    with Job(tmp_path, PRELUDE + source, watch=[QUICK, LISTEN]) as job:
        report, child = job.wait_for_report("stalled"), int(job.stdout)
        assert (report["job"]["pid"], blamed_lines(report)) == (child, {job.line("hs.engine.push")})
        assert len({thread["pid"] for stack in report["threads"] for thread in stack["threads"]}) == 2
        os.kill(child, signal.SIGKILL)
        job.until(lambda: job.metric("hangsafe_process_up", pid=str(child)) == job.metric("hangsafe_hung") == 0)
        assert len(job.hangs) == 1
