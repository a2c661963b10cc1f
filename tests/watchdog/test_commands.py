"""dump, show --html, doctor, --on-report, one `run` for each rank, and the pytest plugin."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from hangsafe_watchdog.cli import main
from hangsafe_watchdog.doctor import gpu, host
from hangsafe_watchdog.evidence.launchers import job_key, name_of
from hangsafe_watchdog.respond import gpu_health
from tests.jobs import HANGSAFE, Job, blamed_lines, dump, run
from tests.watchdog.programs import DEADLOCK, IDLE, STALL


def test_dump_diagnoses_and_changes_nothing(tmp_path):
    with Job(tmp_path, STALL, env={"HANGSAFE_STALL_AFTER": "600"}) as job:
        job.wait_for("ready")
        report = dump(job.process.pid)
        assert (report["verdict"], blamed_lines(report)) == ("stalled", {job.line("push_async")})
        thread = next(tid for tid in os.listdir(f"/proc/{job.process.pid}/task") if int(tid) != job.process.pid)
        assert dump(thread)["job"]["pid"] == job.process.pid
        job.send("\n\n")
        assert (job.wait(), job.stderr, job.reports) == (0, "", [])
    assert main(["dump", str(job.process.pid)]) == 1


def test_on_report_gets_the_path_and_show_draws_the_cycle(tmp_path):
    options = ["--on-hang=kill", "--report-dir=a $b; c", "--on-report=echo; cp -t .\n"]
    job = run(tmp_path, DEADLOCK.replace('"stats"', '"<script>"'), watch=options)
    assert job.returncode == 124 and job.stdout.count("\n") == 1
    (report,) = tmp_path.glob("*.json")
    assert main(["show", str(report), "--html", str(report)]) == 2
    assert main(["show", str(report), "--html", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert not re.search(r"0x[0-9a-f]+ (\[[^]]+\])</li>\s*<li[^>]*>0x[0-9a-f]+ \1", page)
    assert page.count('class="arrow fault"') == page.count("<rect") == 5
    assert "<script" not in page and "&lt;script&gt;" in page and "src=" not in page
    assert all(part in page for part in ("<code>batch.wait()</code>", "Timeline", "Stacks", "Environment"))


def test_ranks_with_a_run_each_get_one_report_and_only_the_hung_one_is_ended(tmp_path):
    def rank(number, source):
        env = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_ADDR": tmp_path.name, "MASTER_PORT": "1"}
        return Job(tmp_path / str(number), source, watch=["--on-hang=kill"], env=env)

    with rank(0, IDLE) as first:
        first.wait_for("ready")
        with rank(1, DEADLOCK) as second:
            second.send()
            assert (second.wait(), second.reports) == (124, [])
        first.send()
        assert (first.wait(), [report["verdict"] for report in first.reports]) == (0, ["deadlock"])


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"SLURM_JOB_NAME": "sweep", "TORCHELASTIC_RUN_ID": "x"}, "sweep"),
        ({"SLURM_JOB_NAME": "bash", "TORCHELASTIC_RUN_ID": "run-7"}, "run-7"),
        ({"KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "trainer-0"}, "trainer-0"),
        ({"TORCHELASTIC_RUN_ID": "none", "HOSTNAME": "laptop"}, "train.py"),
    ],
)
def test_jobs_are_named_by_their_launcher(variables, name):
    assert name_of(["python", "train.py"], variables) == name


def test_what_a_batch_script_starts_is_not_a_rank():
    batch = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    assert job_key(batch, 1) is None
    assert job_key({**batch, "SLURM_STEP_ID": "0"}, 1) not in (None, job_key({**batch, "SLURM_STEP_ID": "1"}, 1))


@pytest.mark.parametrize("options", [["--hangsafe"], ["--hangsafe", "--timeout-method=thread"], []], ids=str)
def test_the_pytest_plugin(tmp_path, options):
    source = """
    import threading
    def test_hangs():
        lock = threading.RLock()
        def take():
            with lock:
                pass
        with lock:
            (thread := threading.Thread(target=take, name="taker", daemon=True)).start()
            thread.join()
    """
    plugins = ["-p", "pytest_timeout", "-p", "hangsafe_watchdog.pytest_plugin"]
    command = [sys.executable, "-m", "pytest", *plugins, f"--timeout={3 if options else 0.2}", *options, "job.py"]
    job = run(tmp_path, source, command=command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert job.returncode == 1
    verdict = "DEADLOCK" if len(options) > 1 else "STALLED"  # an alarm is about to end the main thread's wait
    assert (f"hangsafe: {verdict}" in job.stdout and "taker" in job.stdout) == bool(options), job.stdout


def test_pytest_timeouts_own_alarm_does_not_excuse_a_wait(tmp_path):
    source = """
    import queue
    def test_hangs():
        queue.Queue().get()
    """
    plugins = ["-p", "pytest_timeout", "-p", "hangsafe_watchdog.pytest_plugin"]
    command = [sys.executable, "-m", "pytest", *plugins, "--timeout=6", "--hangsafe", "job.py"]
    job = run(tmp_path, source, command=command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert re.search(r"hangsafe: STALLED in \S*job.py::test_hangs", job.stdout), job.stdout


def test_top_does_not_call_an_overdue_wait_running(tmp_path):
    env = {"HANGSAFE_JOURNAL_DIR": str(tmp_path / "journals"), "HANGSAFE_STALL_AFTER": "600"}
    with Job(tmp_path, STALL, env=env) as job:
        job.wait_for("ready")

        def state(stall_after):
            command = [*HANGSAFE, "top", f"--journal-dir={tmp_path}/journals", f"--stall-after={stall_after}"]
            return re.search(r"job.py +(\w+)", subprocess.check_output(command, text=True, timeout=60))[1]

        assert state(600) == "running"
        job.until(lambda: state(6) in ("waiting", "stalled"), "the wait to be overdue")


def test_the_summary_does_not_wait_for_a_slow_py_spy(tmp_path):
    stuck = tmp_path / "py-spy"
    stuck.write_text("#!/bin/sh\nexec sleep 30\n")
    stuck.chmod(0o700)
    watcher = (
        "import sys; from hangsafe_watchdog import cli; from hangsafe_watchdog.evidence import stacks; "
        f"stacks.find_py_spy = lambda: {str(stuck)!r}; "
        "sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", watcher, "run", "--on-hang=report", "--", sys.executable, "job.py"]
    with Job(tmp_path, DEADLOCK, command=command) as job:
        job.send()
        job.until(lambda: 'MainThread is deadlocked waiting for var "batch"' in job.stderr, "the summary")
        assert "DEADLOCK in" not in job.stderr
        job.until(lambda: "DEADLOCK in" in job.stderr, "the report")


def test_doctor_finds_a_journal_directory_without_room(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    monkeypatch.setattr(host, "check_ptrace", lambda: None)
    findings = list(host.check({"HANGSAFE_JOURNAL_DIR": str(tmp_path / "not yet made")}))[1:]
    assert [each.level for each in findings if each.subject == "journals"] == ["problem"]


def test_doctor_gives_each_finding_its_fix(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("HANGSAFE_STALL_AFTER", "soon")
    assert main(["doctor"]) == 1
    lines = capfd.readouterr().out.splitlines()
    flagged = [number for number, line in enumerate(lines) if line.startswith(("warning", "problem"))]
    assert all("Fix: " in lines[number + 1] for number in flagged)
    assert any("CUDA_LAUNCH_BLOCKING=1" in lines[number] for number in flagged)


@pytest.mark.parametrize(
    ("packages", "loaded", "complaint"),
    [
        ({"cupy-cuda13x": "14.0.1"}, {}, "the driver runs at most CUDA 12"),
        ({"cupy-cuda12x": "14.0.1", "cupy": "14.0.1"}, {}, "overwrite each other"),
        ({"cupy-cuda12x": "14.0.1", "nvidia-nccl-cu11": "2.21.5"}, {}, "different CUDAs"),
        ({"nvidia-cudnn-cu12": "9.10.2.21"}, {"cuDNN": "9.1.0"}, "9.1.0 is what gets loaded"),
        ({}, {"cuDNN": "8.9.7"}, "too old"),
    ],
)
def test_doctor_finds_mismatches(packages, loaded, complaint):
    findings = gpu.check(gpu_health.Health(driver="570.1", driver_cuda=12080), packages, loaded)
    (found,) = [finding for finding in findings if complaint in finding.text]
    assert found.level != "ok" and found.fix


def test_doctor_says_when_shared_memory_is_missing(tmp_path):
    assert host.check_shared_memory(tmp_path / "missing").level == "problem"


def test_nvml_that_blocks_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("import time; time.sleep(30)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(gpu_health, "DEADLINE_S", 0.3)
    assert "did not answer" in gpu_health.collect().advice


FAULTY_NVML = """
NVMLError = OSError
def __getattr__(name):
    answers = {"nvmlSystemGetDriverVersion": "570.1", "nvmlDeviceGetCount": 1, "nvmlDeviceGetHandleByIndex": 0}
    answers |= {"nvmlDeviceGetTotalEccErrors": 2, "nvmlDeviceGetCurrentClocksThrottleReasons": 0x4}
    answers |= {"nvmlDeviceGetPowerUsage": 690_000, "nvmlDeviceGetEnforcedPowerLimit": 700_000}
    return lambda *arguments: answers.get(name)
"""


def test_a_stalled_streams_report_says_when_to_drain_the_node(tmp_path):
    (tmp_path / "pynvml.py").write_text(FAULTY_NVML)
    source = "from hangsafe import _native\nstream = _native.Stream('compute')\nstream.wait(stream.next(), None)"
    with Job(
        tmp_path, source, watch=["--stall-after=1"], env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    ) as job:
        report = job.wait_for_report("stalled")
    assert "690 of 700 W, throttled by power cap, 2 uncorrected ECC" in report["environment"]["gpus"]["GPU 0"]
    assert "the node may be at fault: GPU 0 has 2 uncorrected ECC errors. Drain it" in " ".join(report["notes"])


def test_only_recent_hardware_xids_say_to_drain_the_node():
    log = [
        "4,10,1000000,-;NVRM: Xid (PCI:0000:3b:00): 48, pid=1, an old one",
        "4,11,9000000000,-;NVRM: Xid (PCI:0000:3b:00): 31, pid=2, name=python, MMU Fault",
    ]
    health = gpu_health.Health(driver="570.1")
    gpu_health.add_xids(health, log, uptime=9010)
    assert "look at the code" in health.advice and "31 on PCI:0000:3b:00" in str(health.facts)
    gpu_health.add_xids(health, ["4,12,9000000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=2"], uptime=9010)
    assert "Xid 79" in health.advice and "Drain it" in health.advice


@pytest.mark.gpu
@pytest.mark.hardware
def test_nvml_describes_a_real_gpu():
    health = gpu_health.collect()
    assert health.driver_cuda >= 12000, health
    assert " W" in health.facts["GPU 0"] and "throttled" in health.facts["GPU 0"], health
