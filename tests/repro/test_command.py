"""`hangsafe repro` on scripts and cases that a user writes."""

import os
import signal
import subprocess
import sys
import time

import pytest

from hangsafe_watchdog.console import UserError
from hangsafe_watchdog.evidence.procfs import Process
from hangsafe_watchdog.repro import catalog

REPRO = [sys.executable, "-m", "hangsafe_watchdog", "repro"]
DEADLOCK = """
import hangsafe as hs
lock = hs.engine.Lock("mine")
with lock:
    lock.acquire()"""


def repro(folder, *words):
    variables = {name: value for name, value in os.environ.items() if name != "HANGSAFE_REPORT_DIR"}
    return subprocess.run([*REPRO, *words], cwd=folder, env=variables, capture_output=True, text=True, timeout=100)


def test_list_shows_every_case_and_what_it_is_modelled_on(tmp_path):
    listing = repro(tmp_path, "list").stdout
    assert all(case.name in listing for case in catalog.all_cases())
    assert "Modelled on davisking/dlib 1513" in listing


def test_a_users_script_is_counted_by_cause(tmp_path):
    source = """import pathlib, sys
tally = pathlib.Path(sys.argv[2])
tally.write_text(tally.read_text() + "x")
if len(tally.read_text()) > 2:
    sys.exit(len(tally.read_text()) == 4 and "out of data")"""
    (tmp_path / "my train.py").write_text(source + DEADLOCK)
    (tmp_path / "tally").touch()
    done = repro(tmp_path, "run", "my train.py", "--repeat", "4", "--", "--file", "tally")
    assert done.returncode == 1 and "my train.py hung in 2 of 4 runs" in done.stdout, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[-3:]]
    assert rows == [
        ["2", "deadlock", "lock-cycle", "my", "train.py:9"],
        ["1", "finished"],
        ["1", "exited", "with", "1"],
    ]
    assert "out of data" in done.stdout and len(list((tmp_path / "hangsafe-reports").iterdir())) == 1


def test_a_case_fails_on_any_difference_and_a_missing_need_is_a_skip(tmp_path):
    cases = {
        "right": ("# repro expect: deadlock lock-cycle" + DEADLOCK + "  # blamed", "ok"),
        "cause": ("# repro expect: deadlock owner-gone" + DEADLOCK + "  # blamed", "FAILED: deadlock lock-cycle"),
        "line": ("# repro expect: deadlock lock-cycle" + DEADLOCK + "\npass  # blamed", "line 6 is not blamed"),
        "words": ("# repro expect: deadlock lock-cycle\n# repro says: yours" + DEADLOCK + "  # blamed", "'yours'"),
        "hung": ("# repro expect: healthy" + DEADLOCK, "FAILED: deadlock lock-cycle"),
        "ended": ("# repro expect: stalled no-progress\npass  # blamed", "FAILED: finished"),
        "late": ("# repro expect: healthy\n# repro timeout: 0.1\nimport time; time.sleep(60)", "FAILED: timed out"),
        "absent": ("# repro expect: healthy\n# repro needs: no_such_module", "skipped: needs no_such_module"),
    }
    for name, (source, _) in cases.items():
        (tmp_path / f"{name}.py").write_text(source)
    done = repro(tmp_path, "run", *(f"{name}.py" for name in cases))
    *rows, _, total = done.stdout.splitlines()[-len(cases) - 2 :]
    for row, (name, (_, result)) in zip(rows, cases.items(), strict=True):
        assert row.startswith(name) and row.endswith(result), done.stdout
    assert (done.returncode, total) == (1, "8 cases: 1 passed, 6 failed, 1 skipped")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_process_behind(tmp_path, number):
    source = """import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.symlink(str(os.getpid()), "pid")
time.sleep(90)"""
    (tmp_path / "job.py").write_text(source)
    command = [*REPRO, "run", "job.py", "--repeat=3"]
    reset = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=reset) as running:
        while not (tmp_path / "pid").is_symlink() and running.poll() is None:
            time.sleep(0.02)
        child = Process.find(int(os.readlink(tmp_path / "pid")))
        running.send_signal(number)
        assert "interrupted after 0 runs" in running.stderr.read()
    assert running.returncode == 128 + number and not child.now()


def test_a_case_in_site_packages_is_still_blamed(tmp_path):
    installed = tmp_path / "lib" / "site-packages" / "cases"
    installed.mkdir(parents=True)
    (installed / "case.py").write_bytes(catalog.paths()["lock-held-across-wait"].read_bytes())
    assert repro(tmp_path, "run", str(installed / "case.py")).returncode == 0


@pytest.mark.parametrize(
    "words, message",
    [
        (["run"], "name the cases or scripts"),
        (["run", "starved-pol"], "did you mean 'starved-pool'"),
        (["run", "gone.py"], "No such file"),
        (["run", "--all", "--repeat=0"], "expected a whole number above 0"),
        (["run", "--all", "--stall-after=soon"], "--stall-after"),
        (["run", "--all", "--repaet=2"], "did you mean --repeat"),
    ],
)
def test_a_wrong_command_line_is_explained(tmp_path, words, message):
    done = repro(tmp_path, *words)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "source, message",
    [
        ("# repro expects: healthy", "case.py:1: unknown key `expects`; did you mean `expect`"),
        ("# repro expect: deadlock", "expected `deadlock CAUSE`"),
        ("# repro expect: stalled no-progress", "# blamed"),
        ("# repro ranks: srun 2", "`mpiexec N` or `torchrun N`"),
        ("# repro timeout: 0", "seconds above 0"),
        ("#!/bin/sh\necho hello there", "not a Python script"),
    ],
)
def test_a_wrong_case_is_explained(tmp_path, source, message):
    (tmp_path / "case.py").write_text(source)
    with pytest.raises(UserError, match=message):
        catalog.load(tmp_path / "case.py")


def test_a_case_saved_on_windows_is_read(tmp_path):
    path = tmp_path / "case.py"
    path.write_bytes('\ufeff"""Titré."""\r\n# repro expect: stalled a|b\r\npass  # blamed\r\n'.encode())
    case = catalog.load(path)
    assert (case.title, case.causes, case.blamed) == ("Titré.", ["a", "b"], [3])


def test_a_killed_mpi_case_leaves_no_shared_memory(tmp_path):
    source = f"""# repro expect: deadlock collective-order
# repro ranks: mpiexec 2
import shutil
from mpi4py import MPI
shutil.copyfile("/proc/self/maps", {str(tmp_path / "maps")!r} + str(MPI.COMM_WORLD.rank))
MPI.COMM_WORLD.recv(source=1 - MPI.COMM_WORLD.rank)  # blamed
"""
    (tmp_path / "case.py").write_text(source)
    done = repro(tmp_path, "run", "case.py")
    assert "1 passed" in done.stdout, done.stdout + done.stderr
    mapped = [word for word in (tmp_path / "maps0").read_text().split() if word.startswith("/dev/shm/mpich")]
    if not mapped:
        pytest.skip("this MPI is not MPICH")
    assert not any(map(os.path.exists, mapped))
