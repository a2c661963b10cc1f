"""Runs a small program as a real job, plainly or under `hangsafe run`, and leaves no process behind.

with Job(tmp_path, "print('ready'); ...", watch=["--stall-after=1"]) as job:
    job.wait_for("ready")
    report = job.wait_for_report("stalled")
job = run(tmp_path, "raise SystemExit(3)")  # to its end: .returncode, .stdout, .stderr, .reports
"""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

from hangsafe_watchdog.repro import segments

TIMEOUT_S = 60
HANGSAFE = [sys.executable, "-m", "hangsafe_watchdog"]
_TAG = "TEST_JOB_TAG"
_LAUNCHERS = re.compile("SLURM_|KUBERNETES_")  # which would give every job the name of the test run


class Job:
    """`source` runs as `job.py` in `folder`.

    `watch` is the options for `hangsafe run`, or None for no watcher. `prefix` goes before the whole command line,
    `command` replaces `python job.py`, and `popen` goes to `subprocess.Popen`.
    """

    def __init__(self, folder, source, *, watch=None, env=None, prefix=(), command=None, timeout=TIMEOUT_S, **popen):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.script = self.folder / "job.py"
        self.script.write_text(textwrap.dedent(source))
        self.report_dir = self.folder / "reports"
        self._deadline = time.monotonic() + timeout
        self._tag = uuid.uuid4().hex
        env = {
            **{name: value for name, value in os.environ.items() if not _LAUNCHERS.match(name)},
            "HANGSAFE_REPORT_DIR": str(self.report_dir),
            "PYTHONUNBUFFERED": "1",
            _TAG: self._tag,
            **(env or {}),
        }
        wrapper = [] if watch is None else [*HANGSAFE, "run", *watch, "--"]
        for name in ("stdout", "stderr"):
            (self.folder / name).write_bytes(b"")
        # Appended to, so that the job does not write over what one of its processes adds by the file's name.
        with open(self.folder / "stdout", "ab") as stdout, open(self.folder / "stderr", "ab") as stderr:
            popen = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr, "start_new_session": True, **popen}
            command = [*prefix, *wrapper, *(command or [sys.executable, str(self.script)])]
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, **popen)
        self._is_mpi, self._segments = any(str(word).endswith("mpiexec") for word in command), set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        deadline = time.monotonic() + 10
        while (pids := self.pids()) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        segments.remove(self._segments)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def returncode(self):
        return self.process.poll()

    @property
    def report_paths(self):
        return sorted(self.report_dir.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)

    @property
    def reports(self):
        return [json.loads(path.read_text()) for path in self.report_paths]

    @property
    def hangs(self):
        """The reports of deadlocks and stalls. On a busy machine a stall can be `slow` first, while the job settles."""
        return [report for report in self.reports if report["verdict"] in ("deadlock", "stalled")]

    def pids(self):
        """The living processes that this job started, wherever they have moved: they inherit its tag."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"{_TAG}={self._tag}".encode() in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found

    def line(self, text):
        """The number of the one line of the source that holds `text`."""
        (number,) = [number for number, line in enumerate(self.script.read_text().splitlines(), 1) if text in line]
        return number

    def send(self, text="\n"):
        self.process.stdin.write(text.encode())
        self.process.stdin.flush()

    def until(self, condition, what="the condition"):
        """Polls until `condition()` is true, and returns its value."""
        while not (value := condition()):
            if time.monotonic() > self._deadline or (self.returncode is not None and not self.pids()):
                if value := condition():
                    break
                raise AssertionError(
                    f"gave up waiting for {what}; exit code {self.returncode}\n"
                    f"stdout:\n{self.stdout}\nstderr:\n{self.stderr}"
                )
            if self._is_mpi and not self._segments:
                self._segments = segments.mapped_by(self.pids())
            time.sleep(0.02)
        return value

    def wait(self):
        """Waits for the job to end, and returns its exit code."""
        self.until(lambda: self.returncode is not None, "the job to end")
        return self.returncode

    def wait_for(self, pattern):
        """Waits for a regular expression to match in stdout or stderr, and returns the match."""
        return self.until(lambda: re.search(pattern, self.stdout + self.stderr), repr(pattern))

    def wait_for_report(self, verdict):
        found = self.until(lambda: [each for each in self.reports if each["verdict"] == verdict], f"a {verdict} report")
        return found[0]

    def scrape(self):
        """The text of /metrics, for a job watched with `--listen=127.0.0.1:0`."""
        status, text = self.get("/metrics")
        assert status == 200, text
        return text

    @property
    def port(self):
        return int(self.wait_for(r"metrics at \S+:(\d+)/metrics\n")[1])

    def get(self, path, **headers):
        """The status and the text of the watcher's answer."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels, or None if there are none."""
        from prometheus_client.parser import text_string_to_metric_families

        samples = [sample for family in text_string_to_metric_families(self.scrape()) for sample in family.samples]
        values = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
        return sum(values) if values else None


class Daemon(Job):
    """`hangsafe watchdog`, for the jobs that are given `env=daemon.job_env`."""

    def __init__(self, folder, journal_dir, *options, env=None, **popen):
        self.job_env = {"HANGSAFE_JOURNAL_DIR": str(journal_dir)}
        command = [*HANGSAFE, "watchdog", "--listen=127.0.0.1:0", *options]
        super().__init__(folder, "", command=command, env={**self.job_env, **(env or {})}, **popen)


def run(folder, source, **options):
    """Runs a `Job` to its end, with nothing on its stdin, and returns it."""
    with Job(folder, source, **{"stdin": subprocess.DEVNULL, **options}) as job:
        job.wait()
    return job


def dump(pid):
    return json.loads(subprocess.check_output([*HANGSAFE, "dump", str(pid), "--json", "--stall-after=1"], timeout=60))


def top(env):
    """The table for the journal directory in `env`. The low threshold only makes it look more often."""
    command = [*HANGSAFE, "top", "--stall-after=0.5"]
    return subprocess.check_output(command, env=os.environ | env, text=True, timeout=60)


def holding_back_the_reporter(gate):
    """The variables of a job whose reporter says "held back", and goes on once something is written to `gate`."""
    os.mkfifo(gate)
    source = f"print('held back', file=sys.stderr); open({str(gate)!r}).read()"
    gate.with_name("sitecustomize.py").write_text(f"import sys\nif 'reporter' in sys.orig_argv: {source}")
    return {"PYTHONPATH": str(gate.parent)}


def blamed_lines(report):
    return {site["line"] for site in report["cause"]["sites"]}
