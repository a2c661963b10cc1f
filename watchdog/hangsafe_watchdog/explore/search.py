"""Tries schedules until one hangs, then shrinks it and has the watcher confirm it."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from hangsafe._diagnosis.report import Report
from hangsafe._diagnosis.schedule import Switch

from .findings import with_schedule
from .plans import Plan, Program, Run, draw_strategy
from .runner import Runner, Stopped, Until
from .shrinking import shrink
from .watched import watch

# A run is endless once it has repeated itself this many times as long as any that finished, and at least so long.
_ENDLESS_FACTOR, _LEAST_REPETITION_LIMIT = 20, 400_000
_LEAST_TIME_LIMIT_S = 10.0
_FIRST_LEAP_LIMIT, _MOST_SEEKING_RUNS, _SEEK_FOR_S = 1000, 30, 4.0
_COLLECT_WITHIN_S = 600.0
_SHRINK_FOR_S = 6.0
_FEW_SWITCHES, _MOST_SIMPLER_SEEDS = 2, 200
_STALL_AFTER_S = 0.5  # For a hang of which the scheduler is certain.
_UNSURE_STALL_AFTER_S, _FIRST_RUN_STALL_AFTER_S = 2.0, 8.0
# Many programs guard a wait with a long timeout and raise. If they then hang, the exception is the thing to report.
_GUARD_TIMEOUT_MS = 2000
_MOST_FAILURES = 5
_PROGRESS_EVERY_S = 0.25


@dataclass
class Failure:
    what: str
    seed: int | None  # None for the default schedule.
    output: str
    runs: int = 1


@dataclass
class Result:
    report: Report | None = None
    runs: int = 0
    finished: int = 0
    unconfirmed: int = 0  # Runs that the scheduler gave up, and that the watcher did not find hung.
    seconds: float = 0.0  # Of searching, without shrinking and confirming the finding.
    jobs: int = 1
    one_at_a_time_because: str = ""
    has_choices: bool = True
    outsiders: set[str] = field(default_factory=set)
    failures: dict[str, Failure] = field(default_factory=dict)


class Search:
    def __init__(
        self,
        program: Program,
        seconds: float,
        runs: int | None = None,
        seed: int = 1,
        jobs: int | None = None,
        progress: Callable[[Result, str], None] = lambda result, doing: None,
    ) -> None:
        self.result = Result()
        self._program, self._jobs, self._progress = program, jobs, progress
        self._seconds = seconds
        self._began, self._until = time.monotonic(), Until(seconds)
        self._seeds: Iterator[int] = itertools.count(seed) if runs is None else iter(range(seed, seed + runs))
        self._plan = Plan()  # Of the default schedule, with the present limits.
        self._usual = Run()
        self._longest: Run | None = None  # The most repetition and time of the runs that finished unhurried.
        self._least_limit = _LEAST_REPETITION_LIMIT
        self._preload: list[str] = []
        self._runners: list[Runner] = []
        self._spare: Runner | None = None
        self._lock = threading.Lock()

    def run(self) -> Result:
        with contextlib.ExitStack() as self._stack, contextlib.suppress(Stopped):
            try:
                self._search()
            finally:
                if not self.result.report:
                    self.result.seconds = time.monotonic() - self._began
        return self.result

    def _search(self) -> None:
        self._runners = [first := self._runner()]
        if self._program.begins_at_test:  # Collecting is no part of a test's time.
            first.await_ready(Until(_COLLECT_WITHIN_S))
            self._began, self._until = time.monotonic(), Until(self._seconds)
        self._survey(first, _FIRST_LEAP_LIMIT)
        if self._usual.end == "endless":
            self._seek_a_run_that_ends(first)
            self._survey(first, 0)
        survey = first.survey() or {"modules": [], "shares": "did not finish its first run"}
        if self._is_suspect(self._plan, self._usual) and self._examine(self._plan, self._usual):
            return
        if self._usual.end in ("finished", "crashed") and len(self._usual.names) < 2 and not self._usual.outsiders:
            self.result.has_choices = False
            return
        self._plan = replace(self._plan, near_files=self._usual.sync_files)
        self.result.one_at_a_time_because = "" if self._jobs else survey["shares"]
        self.result.jobs = self._jobs or (1 if survey["shares"] else len(os.sched_getaffinity(0)))
        self._use_runners(survey["modules"])
        while suspect := self._next_suspect():
            if self._examine(*suspect):
                return

    def _survey(self, runner: Runner, leap_limit: int) -> None:
        self._usual = runner.run(replace(self._plan, surveys=True, leap_limit=leap_limit), self._until)
        self._plan = replace(self._plan, step_ns=self._usual.step_ns)

    def _seek_a_run_that_ends(self, runner: Runner) -> None:
        """The default schedule may hang, or just be long. Only a run that ends tells how long is too long."""
        deadline = time.monotonic() + max(_SEEK_FOR_S, self._usual.seconds)
        brief = replace(self._plan, repetition_limit=_LEAST_REPETITION_LIMIT, leap_limit=_FIRST_LEAP_LIMIT)
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, range(_MOST_SEEKING_RUNS)):
            run = runner.run(replace(brief, strategy=draw_strategy(seed, self._usual)), self._until)
            if run.end == "finished" and not run.failure and run.forced_ms < _GUARD_TIMEOUT_MS:
                self._learn_limits(run)
                return

    def _runner(self) -> Runner:
        return self._stack.enter_context(contextlib.closing(Runner(self._program)))

    def _alone(self, plan: Plan) -> Run:
        """A run with nothing imported ahead."""
        if self._preload and not self._spare:
            self._spare = self._runner()
        return (self._spare or self._runners[0]).run(plan, self._until)

    def _use_runners(self, preload: list[str]) -> None:
        """Imports ahead only if the default schedule's run comes to the same end with that as without."""
        while self._preload and self._runners:
            self._runners.pop().close()
        self._preload = preload
        self._runners += [self._runner() for _ in range(self.result.jobs - len(self._runners))]
        for runner in self._runners if preload else []:
            runner.import_ahead(preload)
        first = self._runners[0]
        usual = first.run(self._plan, self._until) if first.await_ready(self._until) else None
        if preload and (not usual or (usual.end, usual.failure) != (self._usual.end, self._usual.failure)):
            self._use_runners([])
        elif usual:
            self._usual = usual  # Now with the lines of the near files counted as near.

    def _next_suspect(self) -> tuple[Plan, Run] | None:
        """Runs schedules on every runner until one needs a closer look. None if the seeds have run out."""
        suspects: list[tuple[Plan, Run]] = []

        def work(runner: Runner) -> None:
            while not suspects and (seed := next(self._seeds, None)) is not None:
                plan = replace(self._plan, seed=seed, strategy=draw_strategy(seed, self._usual))
                run = runner.run(plan, self._until)
                if self._is_suspect(plan, run):
                    suspects.append((plan, run))

        with ThreadPoolExecutor(len(self._runners)) as pool:
            workers = [pool.submit(work, runner) for runner in self._runners]
            try:
                while wait(workers, _PROGRESS_EVERY_S).not_done:
                    self._show("")
            except BaseException:
                self._until.cancelled.set()
                raise
        if suspects:
            return min(suspects, key=lambda suspect: (not suspect[1].gave_up, suspect[0].seed))
        for worker in workers:
            worker.result()
        return None

    def _show(self, doing: str) -> None:
        self.result.seconds = time.monotonic() - self._began
        self._progress(self.result, doing)

    def _is_suspect(self, plan: Plan, run: Run) -> bool:
        """Counts the run, and says whether it hung or failed in a new way."""
        with self._lock:
            self.result.runs += 1
            self.result.finished += not run.gave_up
            self.result.outsiders.update(run.outsiders)
            if run.end == "finished" and not run.failure and not run.forced_ms:
                self._learn_limits(run)
            if _may_hang(run):
                return True
            if known := self.result.failures.get(run.failure):
                known.runs += 1
            return bool(run.failure) and not known and len(self.result.failures) < _MOST_FAILURES

    def _learn_limits(self, run: Run) -> None:
        longest = self._longest = self._longest or Run()
        longest.longest_repetition = max(longest.longest_repetition, run.longest_repetition)
        longest.seconds = max(longest.seconds, run.seconds)
        self._plan = replace(
            self._plan,
            repetition_limit=max(_ENDLESS_FACTOR * longest.longest_repetition, self._least_limit),
            time_limit=max(_ENDLESS_FACTOR * longest.seconds, _LEAST_TIME_LIMIT_S, 3 * self._plan.patience),
        )

    def _examine(self, plan: Plan, run: Run) -> bool:
        """With no other run under way. True if this gave a finding."""
        if not _may_hang(run):
            self._examine_failure(plan, run)
            return False
        self._show("shrinking a schedule that hangs")
        searched_for = self.result.seconds
        found = plan.following(run.made())
        fewest = self._simplest(found, run)
        if run.end == "endless" and self._longest:
            # Once with a higher limit, so that a run is not called endless for being long.
            patient = replace(fewest, repetition_limit=10 * plan.repetition_limit)
            if not (longer := self._runners[0].run(patient, Until(float("inf")))).gave_up:
                self._least_limit = 2 * longer.longest_repetition
                self._learn_limits(longer)
                return False
        self._show("confirming the hang")
        report, gave_up = self._confirmed(fewest, run)
        if not gave_up and fewest.switches != found.switches:
            report, gave_up = self._confirmed(found, run)
        if report:
            self.result.report, self.result.seconds = report, searched_for
            return True

        self.result.unconfirmed += 1
        if gave_up:  # Too soon.
            self._least_limit = 4 * plan.repetition_limit if run.end == "endless" else self._least_limit
            limit = max(self._least_limit, plan.repetition_limit)
            self._plan = replace(self._plan, repetition_limit=limit, patience=4 * plan.patience, time_limit=0)
        elif self._preload and not self._alone(found).gave_up:
            self._use_runners([])
        return False

    def _examine_failure(self, plan: Plan, run: Run) -> None:
        if plan.strategy and not self._alone(plan.following(run.made())).failure:
            # It may come from what the runs share, so from here on they share less.
            if self.result.jobs > 1 and not self._jobs:
                self.result.jobs, self.result.one_at_a_time_because = 1, "failed beside another run, but not alone"
                del self._runners[1:]
                return
            if self._preload and not run.outsiders:
                self._use_runners([])
                return
        self.result.failures[run.failure] = Failure(run.failure, plan.seed if plan.strategy else None, run.output)

    def _simplest(self, found: Plan, run: Run) -> Plan:
        """A hang in a loop's tenth turn needs the switches that led there, so other seeds get a short try too."""
        ten_runs = 10 * self._usual.seconds * (self._usual.end == "finished")
        until = Until(_SHRINK_FOR_S + min(ten_runs, self._seconds / 4))
        patience = min(found.patience, 0.2 + 2 * self._longest.seconds) if self._longest else found.patience

        def attempt(plan: Plan) -> list[Switch] | None:
            again = self._runners[0].run(replace(plan, patience=patience), until)
            return again.made() if _may_hang(again) and again.end == run.end else None

        def shrunk(plan: Plan, switches: list[Switch]) -> Plan:
            return plan.following(shrink(switches, lambda fewer: attempt(plan.following(fewer))))

        best = shrunk(found, found.switches)
        deadline = time.monotonic() + _SHRINK_FOR_S / 2
        with contextlib.suppress(Stopped):
            for seed in range(found.seed + 1, found.seed + _MOST_SIMPLER_SEEDS):
                if len(best.switches) <= _FEW_SWITCHES or time.monotonic() > deadline:
                    break
                other = replace(found, seed=seed, switches=[], strategy=draw_strategy(seed, self._usual))
                if (made := attempt(other)) is not None:
                    best = min(best, shrunk(other, made), key=lambda plan: len(plan.switches))
        return best

    def _confirmed(self, plan: Plan, run: Run) -> tuple[Report | None, bool]:
        """The report, if it hangs for real, and whether the scheduler gave up at all."""
        if run.is_certain or (run.end == "endless" and self._longest and not run.could_wake):
            stall_after = _STALL_AFTER_S
        elif self._longest:
            stall_after = max(_UNSURE_STALL_AFTER_S, 2 * self._usual.seconds * ("peers" in run.could_wake))
        else:
            stall_after = _FIRST_RUN_STALL_AFTER_S if run.could_wake else _UNSURE_STALL_AFTER_S
        plan = replace(plan, time_limit=plan.time_limit if run.end == "late" else 0)
        with watch(self._program, plan, stall_after) as watching:
            seen = watching.outcome()
        if not (seen.run and seen.run.gave_up):
            return None, False
        never_ends = seen.run.is_certain or (seen.run.end == "endless" and self._longest is not None)
        if seen.report and (seen.is_hung or never_ends):
            return with_schedule(seen.report, self._program, plan, seen.run, stall_after), True
        return None, True


def _may_hang(run: Run) -> bool:
    return run.gave_up and not (run.error and run.forced_ms >= _GUARD_TIMEOUT_MS)
