import json
import socket
import subprocess
import sys

import pytest

from hangsafe_watchdog.cli import main
from tests.jobs import HANGSAFE, run


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run --stal-after 3 -- true", "unknown option --stal-after; did you mean --stall-after?"),
        ("run --report_dir=x -- true", "unknown option --report_dir; did you mean --report-dir?"),
        ("run --on-hang kil -- true", "did you mean 'kill'?"),
        ("run --stall-after nan -- true", "--stall-after is 'nan', but must be a number of seconds"),
        ("run --listen 9787 -- true", "HOST:PORT"),
        ("run --restarts 2 -- true", "needs --on-hang kill"),
        ("run --", "no command to run"),
        ("rnu -- true", "unknown command 'rnu'; did you mean 'run'?"),
        ("--verison", "did you mean --version?"),
        ("show", "REPORT"),
        ("show a.json b.json", "unexpected argument 'b.json'"),
    ],
)
def test_bad_usage_is_named(words, complaint, capfd):
    assert main(words.split()) == 2
    assert complaint in capfd.readouterr().err


def test_option_wins_over_variable_and_reaches_the_job(tmp_path):
    source = "from hangsafe import settings; print(settings.current().stall_after, settings.current().kill_after)"
    env = {"HANGSAFE_STALL_AFTER": "5", "HANGSAFE_KILL_AFTER": "9"}
    assert run(tmp_path, source, watch=["--stall-after", "7"], env=env).stdout == "7.0 9.0\n"


@pytest.mark.parametrize("separator", [["--"], []])
def test_the_commands_own_options_are_left_alone(separator):
    arguments = ["--listen", "--", "-h", "a b", ""]
    command = [*HANGSAFE, "run", *separator, "printf", "%s|", *arguments]
    assert subprocess.check_output(command, text=True, timeout=60) == "--listen|--|-h|a b||"


@pytest.mark.parametrize(("name", "exit_code"), [("missing", 127), ("plain.py", 126)])
def test_a_command_that_cannot_run_exits_as_in_a_shell(tmp_path, name, exit_code):
    (tmp_path / "plain.py").touch()
    result = subprocess.run([*HANGSAFE, "run", "--", tmp_path / name], capture_output=True, text=True, timeout=60)
    assert result.returncode == exit_code
    assert "cannot run" in result.stderr


def test_a_taken_port_is_refused_before_the_job_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = run(tmp_path, "print('started')", watch=[f"--listen=127.0.0.1:{taken.getsockname()[1]}"])
    assert (job.returncode, job.stdout) == (2, "")
    assert "Address already in use" in job.stderr


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        ("{", "not a report"),
        ("[" * 100_000, "not a report"),
        (json.dumps({"version": 2}), "its version is 2"),
        (json.dumps({"version": 1, "verdict": "slow", "summary": 3}), "report.summary should be a str"),
    ],
    ids=["missing", "truncated", "nested", "newer", "mistyped"],
)
def test_show_says_why_it_cannot(tmp_path, capfd, content, complaint):
    if content is not None:
        (tmp_path / "report.json").write_text(content)
    assert main(["show", str(tmp_path / "report.json")]) == 1
    assert complaint in capfd.readouterr().err


def test_the_watcher_loads_no_array_library():
    source = (
        "import importlib, pkgutil, sys, hangsafe_watchdog as package\n"
        "for module in pkgutil.walk_packages(package.__path__, 'hangsafe_watchdog.'):\n"
        "    if not module.name.endswith('__main__'): importlib.import_module(module.name)\n"
        "print(sorted({'numpy', 'cupy', 'hangsafe._diagnosis.text'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "['hangsafe._diagnosis.text']\n"


@pytest.mark.parametrize(("redirection", "reason"), [(">/dev/full", "No space left on device"), (">&-", "closed")])
def test_output_that_cannot_be_written_is_one_line(tmp_path, redirection, reason):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *HANGSAFE, "top", f"--journal-dir={tmp_path}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and reason in result.stderr


def test_a_file_that_is_not_json_is_called_that(capfd):
    assert main(["show", __file__]) == 1
    assert "it is not JSON" in capfd.readouterr().err


def test_kill_after_without_kill_is_pointed_out(tmp_path):
    job = run(tmp_path, "pass", watch=["--kill-after=5"])
    assert job.returncode == 0 and "--on-hang kill" in job.stderr
