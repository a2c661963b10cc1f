"""Run a report's command again under its schedule. Exits with 124 if it hangs, and with 0 if it finishes."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import time
from pathlib import Path

from hangsafe._diagnosis.masking import MASK
from hangsafe._diagnosis.text import brief

from ..console import UserError, say, show
from ..evidence.procfs import Process
from ..explore.findings import replay_of, schedule_of, strayed, with_schedule
from ..explore.replaying import outcome_of
from ..explore.watched import watch
from .explore import HANG_EXIT_CODE, interrupt_on_signals
from .show import load, newest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hangsafe replay [--hold] REPORT [-- COMMAND...]"
    parser.add_argument("--hold", action="store_true", help="leave the program hung until Ctrl-C, for a debugger")
    parser.add_argument("report", metavar="REPORT", type=Path, help="a report of `explore`, or a folder for its newest")
    parser.add_argument("command", nargs="*", metavar="COMMAND", help="run this in place of the report's command")


def main(arguments: argparse.Namespace) -> int:
    try:
        path = newest(arguments.report)
        schedule = schedule_of(load(path), path)
    except UserError as error:
        raise UserError(str(error)) from None  # A wrong call, whatever `show` makes of it.
    if not arguments.command and any(MASK in word for word in schedule.command):
        raise UserError(f"a secret in the command was masked, so give it again: -- {shlex.join(schedule.command)}")
    program, plan, changes = replay_of(schedule, arguments.command)
    say(f"replaying {shlex.join(schedule.command)}" if not arguments.command else "replaying with the command given")
    for change in changes:
        say(change)
    interrupt_on_signals()

    with watch(program, plan, schedule.stall_after, shows_output=True) as watching:
        seen = outcome_of(watching, schedule)
        if not seen.pid:
            last_line = seen.output.rpartition("\n")[2].removeprefix("hangsafe: ")
            raise UserError(f"the command ended without coming under the scheduler. {last_line}".strip())
        for line in strayed(plan.switches, seen.run) if seen.run else []:
            say(line)
        if not (seen.report and seen.run):
            ending = f"ended with exit code {seen.exit_code}" if seen.exit_code else "finished"
            say(f"the program {ending}, and did not hang. Other schedules may: `hangsafe explore` tries them")
            return 0
        show(brief(with_schedule(seen.report, program, plan, seen.run, schedule.stall_after)))
        if arguments.hold and (process := Process.find(seen.pid)):
            say(f"pid {seen.pid} stays hung until Ctrl-C. Try `py-spy dump --locals --pid {seen.pid}`, or gdb")
            with contextlib.suppress(KeyboardInterrupt):
                while process.now():
                    time.sleep(0.2)
    return HANG_EXIT_CODE
