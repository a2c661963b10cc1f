"""Every case in repro/, once. Those that need no GPU run beside a daemon, which must tell the same story."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hangsafe._diagnosis.report import Report
from hangsafe_watchdog.repro import catalog, needs, trial
from tests.jobs import Daemon, top

CASES = catalog.all_cases()
ON_GPU = [case.name for case in CASES if "gpu" in case.needs]
FAMILIES = sorted({case.family for case in CASES if "gpu" not in case.needs})


def assert_all_pass(folder, names):
    command = [sys.executable, "-m", "hangsafe_watchdog", "repro", "run", *names, "--jobs=4"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and f": {len(names)} passed" in done.stdout


def disagreement(daemon, report):
    """Where the daemon or `top` does not yet say what the report does, if anywhere."""
    verdict, cause = report.verdict, report.cause.kind
    labels = {"job_name": report.job.name, "verdict": verdict, "cause": cause}
    page = daemon.get(f"/job?id={report.job.id}")[1]
    card = re.search(rf'card (\w+)" id="incident-{report.id}">\s*<p>\s*<span class="state is-{verdict}', page)
    if not (card and daemon.metric("hangsafe_incidents_total", **labels)):
        return page
    if '<h1><span class="state past">ended' in page:  # a job that hangs at its exit gives up by itself
        return "" if card[1] == "ended" and not os.path.exists(f"/proc/{report.job.pid}") else page
    if card[1] != "open" or f'<h1><span class="state is-{verdict}">' not in page:
        return page
    if daemon.metric("hangsafe_hung", **labels) != 1:
        return daemon.scrape()
    table = top(daemon.job_env)
    return "" if re.search(rf" {re.escape(report.job.name[:20])}\S* +{verdict} .* {cause}\b", table) else table


def run_beside(daemon, case):
    """Returns the report, if the case is one that hangs."""
    with trial.hanging(case, threading.Event(), daemon.job_env["HANGSAFE_JOURNAL_DIR"]) as outcome:
        deadline = time.monotonic() + 20
        while outcome.report and (shown := disagreement(daemon, outcome.report)):
            assert time.monotonic() < deadline, f"{case.name}: {shown.rpartition('</style>')[2]}"
            time.sleep(0.2)
    assert not outcome.fault(case), f"{case.name}: {outcome.fault(case)}\n{outcome.output}"
    return outcome.report


@pytest.mark.timeout(400)
@pytest.mark.parametrize("family", FAMILIES)
def test_cases_on_the_host(tmp_path, family):
    cases = [case for case in CASES if case.family == family and "gpu" not in case.needs]
    runnable = [case for case in cases if not needs.missing(case)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
        with Daemon(tmp_path, journals, timeout=380) as daemon, ThreadPoolExecutor(4) as pool:
            daemon.scrape()
            reports = list(filter(None, pool.map(lambda case: run_beside(daemon, case), runnable)))
            assert daemon.metric("hangsafe_watcher_errors_total") == 0
            assert daemon.reports == []  # each job's own watcher has written the one report
        with Daemon(tmp_path, journals) as daemon:
            index = daemon.get("/")[1]
            for report in reports:
                assert f'id="incident-{report.id}"' in index
                assert Report.from_json(json.loads(daemon.get(f"/incident.json?id={report.id}")[1])) == report
    if lacking := sorted({need for case in cases for need in needs.missing(case)}):
        pytest.skip(f"{len(runnable)} of {len(cases)} ran and passed; the rest need {', '.join(lacking)}")


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("name", ON_GPU)
def test_cases_on_a_gpu(tmp_path, name):
    if lacking := needs.missing(catalog.find(name)[0]):
        pytest.skip(f"needs {', '.join(lacking)}")
    assert_all_pass(tmp_path, [name])


def test_every_case_has_a_verdict_a_title_and_a_name_of_its_own():
    assert len(CASES) == len(list(catalog.folder().glob("*/[!_]*.py")))
    assert not {case.name for case in CASES} & {case.family for case in CASES}
    for case in CASES:
        assert case.verdict and case.title, case.path
        assert not (case.modelled_on and "reproduc" in case.path.read_text().lower()), case.path
