"""With `pytest --hangsafe-explore`, each test is run under many schedules, and fails if one hangs it or fails it.

The test runs in another pytest, which collects it once and then forks for each schedule. pytest loads this module in
every run, so it imports nothing of hangsafe's until it is asked for.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Generator
from typing import Any, Literal

import pytest

_SKIPPED = 77  # The exit code by which the inner pytest says so.


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--hangsafe-explore", action="store_true", help="run each test under many thread schedules, to find rare hangs")
    add("--hangsafe-seconds", type=float, default=10.0, metavar="S", help="explore each test this long (default 10)")
    add("--hangsafe-seed", type=int, default=1, metavar="N", help="of the first schedule (default 1)")


def pytest_configure(config: pytest.Config) -> None:
    start = sys.modules.get("hangsafe._explore.start")
    if start and start.begins_at_test:
        config.pluginmanager.register(_Explored(start), "hangsafe-explored")
    elif config.getoption("hangsafe_explore"):
        if not config.getoption("hangsafe_seconds") > 0:
            raise pytest.UsageError("--hangsafe-seconds must be above 0")
        config.pluginmanager.register(_Explorer(), "hangsafe-explorer")


class _Explorer:
    def pytest_report_header(self) -> str:
        return "hangsafe: each test runs many times, and its side effects happen each time"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """The test's fixtures are not set up here, where they could be in the way of its runs."""
        phases: list[tuple[Literal["setup", "call", "teardown"], Callable[[], None]]]
        phases = [("setup", lambda: None), ("call", lambda: _explore(item)), ("teardown", lambda: None)]
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for when, action in phases:
            call = pytest.CallInfo.from_call(action, when, reraise=KeyboardInterrupt)
            item.ihook.pytest_runtest_logreport(report=pytest.TestReport.from_item_and_call(item, call))
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True


def _explore(item: pytest.Item) -> None:
    from pathlib import Path

    from hangsafe._base import settings

    from .console import UserError
    from .explore.plans import Program
    from .explore.search import Search
    from .explore.summary import failure_text, nothing_found, publish

    config = item.config
    program = Program(_command_for(item), str(config.invocation_params.dir), begins_at_test=True)
    jobs = 1 if hasattr(config, "workerinput") else None  # pytest-xdist has taken the cores.
    search = Search(program, config.getoption("hangsafe_seconds"), None, config.getoption("hangsafe_seed"), jobs)
    try:
        result = search.run()
    except UserError as error:
        problems = [f"hangsafe: {error}"]
    else:
        failures = list(result.failures.values())
        if failures and failures[0].seed is None and failures[0].what == f"exited with {_SKIPPED}":
            pytest.skip(failures[0].output.rpartition("\n")[2])
        again = f"pytest --hangsafe-explore --hangsafe-seed {{}} {shlex.quote(item.nodeid)}"
        problems = [publish(result.report, Path(settings.current().report_dir))] if result.report else []
        problems += [failure_text(failure, again) for failure in failures]
        if not result.finished and not problems:
            pytest.skip("no run came to its end within --hangsafe-seconds")
        item.add_report_section("call", "hangsafe", "" if result.report else "\n".join(nothing_found(result)))
    if problems:
        pytest.fail("\n\n".join(problems), pytrace=False)


def _command_for(item: pytest.Item) -> list[str]:
    config = item.config
    options = [word for word in map(str, config.invocation_params.args) if word not in config.args]
    options += ["-q", "--capture=no", "--tb=short", f"--rootdir={config.rootpath}"]
    options += ["-n0"] * hasattr(config.option, "numprocesses") + ["--timeout=0"] * hasattr(config.option, "timeout")
    test = "::".join([str(item.path), *item.nodeid.split("::", 1)[1:]])
    return [sys.executable, "-m", "pytest", test, *options]


class _Explored:
    """In the inner pytest: makes one test, with its fixtures, the whole of a run."""

    def __init__(self, start: Any) -> None:
        self._start = start
        self._exit_code = 0

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        self._start.begin()
        yield
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(self._exit_code)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._exit_code = 1
            print(f"\n{report.longreprtext}")
        elif report.skipped and not self._exit_code and not hasattr(report, "wasxfail"):
            self._exit_code = _SKIPPED
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
            print(f"\n{reason.removeprefix('Skipped: ')}", end="", file=sys.stderr)
