"""What an ordinary job must still be able to do under `hangsafe run`."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.jobs import Job, blamed_lines, run

SELF_DEADLOCK = """
    import sys, threading
    print("ready")
    sys.stdin.readline()
    lock = threading.Lock()
    with lock:
        with lock:  # again
            pass
"""


def test_pytest_may_take_warnings_for_errors(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "job.py"]
    job = run(tmp_path, "def test_one():\n    assert 1", watch=[], command=command)
    assert job.returncode == 0 and "1 passed" in job.stdout, job.stdout + job.stderr


def test_a_process_subclass_can_pickle_itself(tmp_path):
    source = """
        import multiprocessing

        class Worker(multiprocessing.get_context("spawn").Process):
            def run(self):
                print(sorted(name for name, value in vars(self).items() if callable(value)))

        if __name__ == "__main__":
            Worker().start()
    """
    job = run(tmp_path, source, watch=[])
    assert (job.stdout, job.stderr) == ("[]\n", "")


def test_journals_leave_a_small_shared_memory_to_the_job(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = """
        import multiprocessing, shutil
        context = multiprocessing.get_context("fork")
        everyone = context.Barrier(61)
        helpers = [context.Process(target=lambda: (everyone.wait(), everyone.wait())) for _ in range(60)]
        for helper in helpers:
            helper.start()
        everyone.wait()
        print(shutil.disk_usage("/dev/shm").used)
        everyone.wait()
    """
    small = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=6m tmpfs /dev/shm && exec "$@"', "sh"]
    job = run(tmp_path, source, watch=[], prefix=small, env={"HANGSAFE_JOURNAL_DIR": "/dev/shm/journals"})
    assert job.returncode == 0 and 0 < int(job.stdout) <= (6 << 20) / 4, job.stderr


def test_the_journals_of_dead_workers_go_while_the_job_runs(tmp_path):
    source = """
        import multiprocessing, sys
        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.map(abs, range(8))
        print("ready")
        sys.stdin.readline()
    """
    with Job(tmp_path, source, watch=[], env={"HANGSAFE_JOURNAL_DIR": str(tmp_path / "journals")}) as job:
        job.wait_for("ready")
        assert job.until(lambda: len(list(tmp_path.glob("journals/*/*.journal"))) == 1, "one journal to be left")


def test_the_job_names_its_watcher_as_its_tracer(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    spy = """
        #include <stdio.h>
        int prctl(int option, long pid) { return option == 0x59616d61 && printf("tracer %ld\\n", pid) < 0; }
    """
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "spy.so"], input=spy, text=True, check=True)
    job = run(tmp_path, "", watch=[], command=["env", f"LD_PRELOAD={tmp_path}/spy.so", sys.executable, "-c", ""])
    assert job.stdout == f"tracer {job.process.pid}\n"


def test_a_plain_job_reports_for_itself_once_its_watcher_is_killed(tmp_path):
    with Job(tmp_path, SELF_DEADLOCK, watch=["--stall-after=1"]) as job:
        job.wait_for("ready")
        job.process.kill()
        job.process.wait()
        job.send()
        assert job.line("# again") in blamed_lines(job.wait_for_report("deadlock"))


def test_an_ignored_hangup_does_not_cancel_restarts(tmp_path):
    with Job(tmp_path, SELF_DEADLOCK, watch=["--on-hang=kill", "--restarts=1"], prefix=["nohup"]) as job:
        job.wait_for("ready")
        os.kill(job.process.pid, signal.SIGHUP)
        job.send()
        assert job.wait_for("restart 1 of 1")


def test_an_unknown_variable_is_only_a_warning(tmp_path):
    job = run(tmp_path, "print('ran')", watch=[], env={"HANGSAFE_STAL_AFTER": "5"})
    assert (job.returncode, job.stdout, job.stderr.count("did you mean HANGSAFE_STALL_AFTER")) == (0, "ran\n", 1)


def test_a_kubernetes_service_of_our_name_gets_no_warning(tmp_path):
    injected = {"HANGSAFE_PORT": "tcp://10.0.0.1:9477", "HANGSAFE_SERVICE_HOST": "10.0.0.1"}
    job = run(tmp_path, "print('ran')", watch=[], env=injected)
    assert (job.returncode, job.stdout, job.stderr) == (0, "ran\n", "")
