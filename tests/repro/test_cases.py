"""Every case in repro/, once, through the command."""

import subprocess
import sys

import pytest

from hangsafe_watchdog.repro import catalog, needs

CASES = catalog.all_cases()
ON_GPU = [case.name for case in CASES if "gpu" in case.needs]
FAMILIES = sorted({case.family for case in CASES if "gpu" not in case.needs})


def assert_all_pass(folder, names):
    command = [sys.executable, "-m", "hangsafe_watchdog", "repro", "run", *names, "--jobs=4"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and f": {len(names)} passed" in done.stdout


@pytest.mark.timeout(400)
@pytest.mark.parametrize("family", FAMILIES)
def test_cases_on_the_host(tmp_path, family):
    cases = [case for case in CASES if case.family == family and "gpu" not in case.needs]
    if runnable := [case.name for case in cases if not needs.missing(case)]:
        assert_all_pass(tmp_path, runnable)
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
