"""Each adapter against its real library. `.ci/run` installs those and runs this file; `make test` does not."""

import subprocess

import pytest

from tests.adapters.programs import NOTEBOOK, ON_LOOPBACK, PROGRAMS
from tests.jobs import Job, blamed_lines, run

WATCH = ["--stall-after=2", "--kill-after=2", "--on-hang=kill"]

pytestmark = [
    pytest.mark.timeout(240),
    pytest.mark.skipif(subprocess.run([*ON_LOOPBACK, "/bin/true"]).returncode != 0, reason="needs network namespaces"),
]


def the_hang(job):
    assert job.wait() == 124, job.stderr
    assert "does not know" not in job.stderr and "could not record" not in job.stderr
    assert len(job.hangs) == 1, job.stderr
    return job.hangs[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_left_alone_until_it_hangs_and_then_the_line_is_named(tmp_path, name):
    source, cause, words = PROGRAMS[name]
    with Job(tmp_path, source, watch=WATCH, prefix=ON_LOOPBACK, timeout=200) as job:
        report = the_hang(job)
    assert "healthy" in job.stdout, job.stderr
    assert (report["cause"]["kind"], blamed_lines(report)) == (cause, {job.line("# blamed")}), report["summary"]
    assert words in report["summary"]


def test_a_cell_is_reported_with_its_number_and_source(tmp_path):
    with Job(tmp_path, NOTEBOOK, watch=WATCH, prefix=ON_LOOPBACK, timeout=200, env={"TMPDIR": str(tmp_path)}) as job:
        report = the_hang(job)
    assert report["summary"].startswith("Cell 2 has waited") and "at cell 2:2" in report["summary"]
    assert [site["code"] for site in report["cause"]["sites"]] == ["jobs.get()"]


def test_a_version_that_an_adapter_does_not_know_is_said_once(tmp_path):
    (tmp_path / "uvicorn").mkdir()
    (tmp_path / "uvicorn" / "__init__.py").touch()
    (tmp_path / "uvicorn" / "server.py").write_text("class Server: pass")
    job = run(tmp_path, "import uvicorn.server; print('ran')", watch=[])
    assert (job.returncode, job.stdout, job.stderr.count("does not know this version of uvicorn")) == (0, "ran\n", 1)
