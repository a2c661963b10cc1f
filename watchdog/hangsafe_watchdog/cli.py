"""The command line. To add a command, give it a module in `commands/` and a place in COMMANDS."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from hangsafe._base.settings import nearest

from .console import UserError, say

# Each module has `configure(parser)` and `main(arguments) -> int`, and is imported only when its command is given.
COMMANDS = {
    "run": "run a command, and report its hangs",
    "watchdog": "watch every job on this host, and serve metrics and pages",
    "top": "show the jobs on this host and their waits, live",
    "dump": "diagnose one running process now",
    "show": "print a report, or make a web page of it",
    "doctor": "check the driver, libraries, permissions and settings",
    "explore": "run a program under many thread schedules, to find a rare hang",
    "replay": "hang again in the way that `explore` found",
    "repro": "list and replay known hangs",
}
_INTERNAL_COMMANDS = ["reporter"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")

    def parse_known(self, words: Sequence[str] | None) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            given = unknown[0].partition("=")[0]
            options = [option for option in self._option_string_actions if option.startswith("--")]
            self.error(f"unknown option {given}; did you mean {nearest(given, options)}?")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}")
        return arguments


def main(words: Sequence[str] | None = None) -> int:
    warnings.filterwarnings("ignore", "The global interpreter lock")  # a free-threaded watcher does as well with one
    try:
        return _dispatch(words)
    except UserError as error:
        say(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 130


def _dispatch(words: Sequence[str] | None) -> int:
    parser = _Parser(
        prog="hangsafe",
        usage="hangsafe [--version] COMMAND ...",
        description="Say who is stuck, on what, and which line to read.\n\ncommands:\n"
        + "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_known(words)
    if arguments.version:
        from .respond.environment import version_of

        print(f"hangsafe {version_of('hangsafe') or '(not installed)'}")
        return 0
    if not arguments.words:
        parser.print_help()
        return 2

    name, *rest = arguments.words
    if name not in (*COMMANDS, *_INTERNAL_COMMANDS):
        parser.error(f"unknown command {name!r}; did you mean {nearest(name, COMMANDS)!r}?")
    command = import_module(f"{__package__}.commands.{name}")
    parser = _Parser(prog=f"hangsafe {name}", description=command.__doc__, allow_abbrev=False)
    command.configure(parser)
    return command.main(parser.parse_known(rest))
