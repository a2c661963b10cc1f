"""Tests of verdicts judge saved facts, with no process and no sleep.

`pytest tests/verdicts --record` runs their programs under a watcher first, and saves the facts in facts/. Do that for a
new or changed program, and after changing what a source records.
"""

import json
import lzma
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

import hangsafe
from hangsafe._diagnosis.causes import explain
from hangsafe._diagnosis.decoding import decode
from hangsafe._diagnosis.facts import Look
from hangsafe._diagnosis.hang import Hang
from hangsafe_watchdog.judge.saved import judge_again
from tests.jobs import Job

HERE = Path(__file__).parent
PACKAGE = str(Path(hangsafe.__file__).parent)


@dataclass
class Incident:
    verdict: str
    cause: str
    lines: set
    words: str
    at: float  # seconds after the first look


@dataclass
class Outcome:
    source: str
    incidents: list
    is_killed: bool
    seconds: float  # for which it was watched

    @property
    def hangs(self):
        return [each for each in self.incidents if each.verdict != "slow"]

    def marked(self):
        return {number for number, line in enumerate(self.source.splitlines(), 1) if line.endswith("# blamed")}

    def assert_left_alone(self):
        assert (self.hangs, self.is_killed) == ([], False)

    def assert_hung(self, verdict, cause=None, is_killed=True):
        """Returns the one hang, which names just the lines that end in `# blamed`."""
        assert [each.verdict for each in self.hangs] == [verdict], self.incidents
        (hang,) = self.hangs
        assert (hang.cause, hang.lines, self.is_killed) == (cause or hang.cause, self.marked(), is_killed), hang.words
        return hang


def _record(folder, source, stall_after):
    options = [f"--stall-after={stall_after}", f"--kill-after={stall_after}", "--on-hang=kill"]
    watcher = [sys.executable, str(HERE / "recorder.py"), "looks", "run", *options, "--"]
    with Job(folder, source, command=[*watcher, sys.executable, "job.py"], stdin=subprocess.DEVNULL) as job:
        assert job.wait() in (0, 124), job.stderr
    text = (folder / "looks").read_text()
    for path, plain in (PACKAGE, "@package"), (str(folder), "/job"), (sys.prefix, "/venv"), (sys.base_prefix, "/usr"):
        text = text.replace(path, plain)
    return json.loads(re.sub(r'"/[^"]*/site-packages/', '"/venv/site-packages/', text))


@pytest.fixture
def judged(request, tmp_path):
    """Gives the outcome of a program under `--on-hang kill`. `edit` changes the saved looks first."""
    path = HERE / "facts" / (re.sub(r"\W+", "_", request.node.name.removeprefix("test_")).strip("_") + ".json.xz")

    def judge(source, stall_after=2, edit=lambda looks: None):
        source = textwrap.dedent(source)
        if request.config.getoption("--record"):
            saved = {"source": source, "looks": _record(tmp_path, source, stall_after)}
            path.write_bytes(lzma.compress(json.dumps(saved).encode()))
        saved = json.loads(lzma.decompress(path.read_bytes()).decode().replace("@package", PACKAGE))
        assert saved["source"] == source, "the program has changed, so run this test with --record"
        edit(saved["looks"])
        incidents, is_killed, looks = {}, False, decode(list[Look], saved["looks"], "looks")
        for look, judgement in zip(looks, judge_again(looks, stall_after, stall_after), strict=True):
            is_killed |= judgement.fatal is not None
            for finding in (each for each in judgement.findings if each["key"] not in incidents):
                summary, cause = explain(Hang.found(finding, judgement.graph))
                lines = {site.line for site in cause.sites}
                words = f"{summary} {cause.hint}"
                incidents[finding["key"]] = Incident(finding["verdict"], cause.kind, lines, words, look.clock)
        return Outcome(source, list(incidents.values()), is_killed, looks[-1].clock)

    return judge
