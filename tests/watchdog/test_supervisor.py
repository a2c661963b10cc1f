"""`hangsafe run` is transparent."""

import fcntl
import os
import signal
import termios

import pytest

from tests.jobs import HANGSAFE, Job, run

# Blocked signals are taken one at a time, so that two in a row cannot merge as they would in a handler.
SIGNAL_LOG = """
    import signal
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGWINCH}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print("ready")
    while (number := signal.sigwait(numbers)) != signal.SIGWINCH:
        print(signal.Signals(number).name)
"""


def test_streams_and_exit_code_pass_through(tmp_path):
    source = "import sys; print(input().upper()); print('warning', file=sys.stderr); sys.exit(7)"
    with Job(tmp_path, source, watch=[]) as job:
        job.send("hello\n")
        assert (job.wait(), job.stdout, job.stderr) == (7, "HELLO\n", "warning\n")
        assert job.pids() == []
        assert not job.report_dir.exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_death_by_a_signal_passes_through(tmp_path, number):
    job = run(tmp_path, f"import os; os.execvp('sh', ['sh', '-c', 'kill -{int(number)} $$'])", watch=[])
    assert (job.returncode, job.stderr) == (-number, "")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(tmp_path, send):
    names = ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"]
    with Job(tmp_path, SIGNAL_LOG, watch=[]) as job:
        job.wait_for("ready")
        for name in names:
            send(job.process.pid, getattr(signal, name))
            job.wait_for(name)
        # Pending signals are taken lowest first, so any copy of the others is passed on before this one.
        os.kill(job.process.pid, signal.SIGWINCH)
        assert job.wait() == 0
        assert job.stdout.split() == ["ready", *names]


def test_the_job_has_the_terminal_and_one_ctrl_c(tmp_path):
    source = "import os; print(input(), os.tcgetpgrp(0) == os.getpgrp())\n" + SIGNAL_LOG.replace("\n    ", "\n")
    keyboard, terminal = os.openpty()
    with Job(
        tmp_path, source, watch=[], stdin=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    ) as job:
        os.write(keyboard, b"typed\n")
        job.wait_for("ready")
        os.write(keyboard, b"\x03")
        job.wait_for("SIGINT")
        os.kill(job.process.pid, signal.SIGWINCH)
        assert job.wait() == 0
        assert job.stdout.split() == ["typed", "True", "ready", "SIGINT"]
    os.close(keyboard)
    os.close(terminal)


def test_the_job_inherits_the_callers_files_and_no_others(tmp_path):
    source = "import os, signal; print(sorted(os.listdir('/proc/self/fd')), signal.pthread_sigmask(0, []))"
    with open(os.devnull) as extra:
        plain, watched = (run(tmp_path, source, watch=watch, pass_fds=[extra.fileno()]).stdout for watch in (None, []))
        assert f"'{extra.fileno()}'" in plain
    assert watched == plain


def test_a_process_left_in_the_background_is_neither_awaited_nor_ended(tmp_path):
    with Job(tmp_path, "import subprocess; print(subprocess.Popen(['sleep', '100']).pid)", watch=[]) as job:
        assert job.wait() == 0
        assert job.pids() == [int(job.stdout)]


def test_no_journal_is_left(tmp_path):
    source = "import hangsafe as hs, os; hs.engine.push(print); hs.engine.wait_all(); os._exit(0)"
    job = run(tmp_path, source, watch=[], env={"HANGSAFE_JOURNAL_DIR": str(tmp_path / "journals")})
    assert job.returncode == 0
    assert list((tmp_path / "journals").iterdir()) == []


@pytest.mark.parametrize(
    ("name", "text", "exit_code"), [("a", 'exit "$1"', 7), ("a.py", "import os", 126), ("a", "\0", 126)]
)
def test_a_script_with_no_interpreter_line_goes_to_sh(tmp_path, name, text, exit_code):
    (script := tmp_path / name).write_text(text)
    script.chmod(0o700)
    assert run(tmp_path, "", command=[*HANGSAFE, "run", "--", str(script), "7"]).returncode == exit_code
