"""A report with its schedule: making one, and turning one back into a run."""

from __future__ import annotations

import ast
import os
import tokenize
import zlib
from dataclasses import replace
from pathlib import Path

from hangsafe._diagnosis.masking import Mask
from hangsafe._diagnosis.report import Report
from hangsafe._diagnosis.rule import IF_EXPECTED
from hangsafe._diagnosis.schedule import VERSION, Schedule, Switch
from hangsafe._diagnosis.sites import Site

from ..console import UserError
from .plans import Plan, Program, Run, key_of
from .story import told

_MOMENTS = ("line", "sync", "wait", "native", "end")
_ENDLESS_HINT = "find out what the loop waits for, and why that does not come: under other schedules it ends at once."
_WHY = {
    "stuck": "under this schedule every thread waits, with no timeout.",
    "endless": "under this schedule the program repeats the same lines without end, though every thread gets its turn.",
}


def with_schedule(report: Report, program: Program, plan: Plan, run: Run, stall_after: float) -> Report:
    switches = told(run)
    files = {site.file for site in (*report.cause.sites, *(each.site for each in switches)) if site}
    schedule = Schedule(
        VERSION,
        Mask(os.environ).command(program.command),
        program.directory,
        plan.seed,
        program.hash_seed,
        switches,
        run.end,
        plan.repetition_limit,
        plan.patience,
        plan.time_limit,
        stall_after,
        program.begins_at_test,
        {file: checksum for file in sorted(files) if (checksum := _checksum(file)) is not None},
        plan.step_ns,
    )
    notes = [_WHY[run.end]] if run.end in _WHY and report.verdict != "deadlock" and not run.could_wake else []
    hint = report.cause.hint.removesuffix(IF_EXPECTED) if notes else report.cause.hint
    if run.end == "endless" and report.verdict not in ("deadlock", "stalled"):
        hint = _ENDLESS_HINT  # The watcher sees only a busy program. That other schedules finish is known here alone.
    return replace(report, cause=replace(report.cause, hint=hint), schedule=schedule, notes=[*notes, *report.notes])


def schedule_of(report: Report, path: Path) -> Schedule:
    schedule = report.schedule
    if schedule is None:
        raise UserError(f"{path} has no schedule to replay. Only the reports of `hangsafe explore` have one")
    if schedule.version != VERSION:
        raise UserError(f"the schedule in {path} has version {schedule.version}, and this hangsafe replays {VERSION}")
    numbers = [schedule.repetition_limit, schedule.patience, schedule.stall_after, schedule.step_ns]
    numbers += [number for each in schedule.switches for number in (each.visit, each.site.line + 1 if each.site else 1)]
    is_sound = all(0 < number < 2**31 for number in numbers[1:]) and 0 < numbers[0] < 2**63
    if not (is_sound and schedule.command and all(each.moment in _MOMENTS for each in schedule.switches)):
        raise UserError(f"the schedule in {path} is damaged: it has an empty command, or a value out of range")
    return schedule


def replay_of(schedule: Schedule, command: list[str]) -> tuple[Program, Plan, list[str]]:
    """With words on what has changed since. If the schedule's folder is gone, the current one stands for it."""
    directory = schedule.directory if os.path.isdir(schedule.directory) else os.getcwd()

    def here(text: str) -> str:
        inside = os.path.join(schedule.directory, "")
        return os.path.join(directory, text.removeprefix(inside)) if text.startswith(inside) else text

    changes = [] if directory == schedule.directory else [f"{schedule.directory} is gone, so it runs in {directory}"]
    changed = {file for file, checksum in schedule.checksums.items() if _checksum(here(file)) != checksum}
    changes += [f"{here(file)} has changed since the schedule was found" for file in sorted(changed)]
    switches = []
    for number, switch in enumerate(schedule.switches, 1):
        site = switch.site and replace(switch.site, file=here(switch.site.file))
        if site and switch.site and switch.site.file in changed:
            line = _line_now(site)
            if line is None:
                changes.append(f"switch {number} was at {site}, `{site.code}`, which is no longer there")
            elif line != site.line:
                changes.append(f"switch {number} moves from {site} to line {line}")
                site = replace(site, line=line)
        switches.append(replace(switch, site=site))
    program = Program(
        command or list(map(here, schedule.command)), directory, schedule.hash_seed, schedule.begins_at_test
    )
    limits = schedule.repetition_limit, schedule.patience, schedule.time_limit
    plan = Plan(schedule.seed, None, switches, [], *limits, schedule.step_ns)
    return program, plan, changes


def strayed(planned: list[Switch], run: Run) -> list[str]:
    made = {key_of(each): each for each in run.made()}
    words = []
    for number, switch in enumerate(planned, 1):
        actual = made.get(key_of(switch))
        if actual is None or (actual.to, actual.expired) != (switch.to, switch.expired):
            where = f"at {switch.site}" if switch.site else "as a thread began or ended"
            words.append(
                f"the program strayed from the schedule {where}: switch {number} did not happen ({switch.text})"
            )
    return words


def _checksum(file: str) -> int | None:
    try:
        return zlib.crc32(Path(file).read_bytes()) if os.path.isfile(file) else None
    except OSError:
        return None


def _line_now(site: Site) -> int | None:
    """The nearest line with the same text, in a function of the same name if there is one."""
    if not os.path.isfile(site.file):
        return None
    try:
        with tokenize.open(site.file) as file:
            source = file.read()
        tree = ast.parse(source)
    except (OSError, SyntaxError, ValueError):
        return None
    functions = [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]

    def distance(line: int) -> tuple[bool, int]:
        around = [each.name for each in functions if each.lineno <= line <= (each.end_lineno or 0)]
        return (around[-1] if around else "<module>") != site.function, abs(line - site.line)

    same = [number for number, text in enumerate(source.split("\n"), 1) if text.strip()[:200] == site.code]
    return min(same, key=distance, default=None)
