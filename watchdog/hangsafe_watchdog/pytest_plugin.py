"""With `pytest --hangsafe`, a test that pytest-timeout ends carries the diagnosis of its hang.

pytest loads this module in every run, so it imports nothing of hangsafe's until it is asked for.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator
from typing import Any

import pytest

pytest_plugins = ["hangsafe_watchdog.pytest_explore"]

_HELP = "when pytest-timeout ends a test, say who was stuck, on what, and at which line"
_LONGEST_WATCH_S = 2.0


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--hangsafe", action="store_true", help=_HELP)
    parser.addini("hangsafe", _HELP, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    if not (config.getoption("hangsafe") or config.getini("hangsafe")):
        return
    if not hasattr(config.hook, "pytest_timeout_set_timer"):
        raise pytest.UsageError("--hangsafe needs pytest-timeout 2.1 or later: pip install pytest-timeout")
    import hangsafe

    hangsafe.watch()
    config.pluginmanager.register(_Diagnoser(), "hangsafe-diagnoser")


class _Diagnoser:
    """Watches the last moments before the timeout, since the timeout itself unwinds the wait or ends the process."""

    def __init__(self) -> None:
        from .respond import sampling  # noqa: F401  # now, because the test may hang with an import lock held

        self._timer: threading.Timer | None = None
        self._diagnosis = ""

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> Generator[None, Any, None]:
        seconds = min(settings.timeout / 3, _LONGEST_WATCH_S)
        exits = settings.method == "thread" or threading.current_thread() is not threading.main_thread()
        self._diagnosis = ""
        self._timer = threading.Timer(settings.timeout - 2 * seconds, self._diagnose, (item.nodeid, seconds, exits))
        self._timer.name, self._timer.daemon = "hangsafe-diagnoser", True
        self._timer.start()
        yield

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, None]:
        if self._timer:
            self._timer.cancel()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        error = call.excinfo and call.excinfo.value
        if not (isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout")):
            return
        if self._timer and not self._diagnosis:
            self._timer.join(_LONGEST_WATCH_S)
        diagnosis = self._diagnosis or "No diagnosis was ready in time."
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("hangsafe", diagnosis)
        else:
            report.longrepr = f"{report.longrepr}\n\n{diagnosis}"

    def _diagnose(self, test: str, seconds: float, exits: bool) -> None:
        from hangsafe import _native

        # Inside a wait, so that this thread's work is not taken for the test's progress.
        with _native.Wait("diagnosis", provable=False, idle=True):
            diagnosis = _diagnosis(test, seconds, timed_by_alarm=not exits)
        timer = self._timer
        if timer is threading.current_thread():
            self._diagnosis = diagnosis
            if exits and timer and not timer.finished.is_set():
                print(f"\n{diagnosis}", file=sys.stderr, flush=True)  # pytest-timeout prints what was captured


def _diagnosis(test: str, seconds: float, timed_by_alarm: bool) -> str:
    from hangsafe._base import settings
    from hangsafe._diagnosis.text import brief

    from .evidence.procfs import Process, own_pid
    from .evidence.trees import tree_job
    from .respond.sampling import diagnose_own

    process = Process.find(own_pid())
    assert process is not None
    job = tree_job(process, settings.load({"HANGSAFE_STALL_AFTER": str(seconds / 3)}), owned=False)
    job.name = test
    return brief(diagnose_own(job, seconds, time_limit="alarm" if timed_by_alarm else "timer"))
