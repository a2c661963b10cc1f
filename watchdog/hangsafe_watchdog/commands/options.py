"""Options that are also HANGSAFE_* variables. `hangsafe._base.settings` checks both."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from hangsafe._base import settings

from ..console import UserError
from ..evidence import procfs

_OPTIONS = {
    "stall_after": ("SECONDS", "report a wait that has made no progress for this long (default 30)"),
    "on_hang": (
        "report|raise|kill",
        "report only; also raise DeadlockError in a proven deadlock (the default); or end the job and exit 124",
    ),
    "kill_after": ("SECONDS", "with kill, end the job when a stall has lasted this long in all (default 600)"),
    "restarts": ("N", "with kill, start the job again up to N times (default 0)"),
    "report_dir": ("DIR", "where reports go (default ./hangsafe-reports)"),
    "listen": ("HOST:PORT", "serve Prometheus metrics at /metrics, and pages for people at /"),
    "on_report": ("COMMAND", "a shell command to run after each report, with the report's path as its last argument"),
    "journal_dir": ("DIR", "where jobs keep their journals (default /dev/shm/hangsafe-UID)"),
}


def add_options(parser: argparse.ArgumentParser, *fields: str) -> None:
    for field in fields:
        metavar, purpose = _OPTIONS[field]
        parser.add_argument(_flag(field), metavar=metavar, help=purpose)
    parser.epilog = "Each option is also an environment variable, such as HANGSAFE_STALL_AFTER. The option wins."


def settings_from(arguments: argparse.Namespace) -> settings.Settings:
    given = {field: text for field in _OPTIONS if (text := getattr(arguments, field, None)) is not None}
    try:
        for field, text in given.items():
            settings.parse(field, text, _flag(field))
        return settings.load({**os.environ, **as_variables(**given)})
    except ValueError as error:
        raise UserError(str(error)) from None


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="holds the token; else HANGSAFE_TOKEN does")


def token_from(arguments: argparse.Namespace, given: settings.Settings) -> str | None:
    if arguments.token_file is None:
        return given.token
    try:
        token = arguments.token_file.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not text")
        raise UserError(f"cannot read the token from {arguments.token_file}: {reason}") from None
    if len(token.splitlines()) != 1:
        raise UserError(f"{arguments.token_file} must hold the token, on one line")
    return token


def process_from(pid: int) -> procfs.Process:
    """A thread's id, as htop and reports show them, stands for its process: /proc answers to both."""
    leader = re.search(r"^Tgid:\s*(\d+)", procfs.read(pid, "status"), re.MULTILINE)
    found = procfs.Process.find(int(leader[1]) if leader else pid)
    if (process := found and found.now()) is None:
        raise UserError(f"there is no process with pid {pid}", exit_code=1)
    return process


def above_zero(kind: type[float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if 0 < (number := kind(text)) < math.inf:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a {'whole ' * (kind is int)}number above 0")

    return parse


def chosen(arguments: argparse.Namespace, *fields: str) -> dict[str, str]:
    """As variables, those of these options that this command was given, either way."""
    variables = {name: text for name in as_variables(**dict.fromkeys(fields)) if (text := os.environ.get(name))}
    return variables | as_variables(**{field: text for field in fields if (text := getattr(arguments, field, None))})


def as_variables(**values: object) -> dict[str, str]:
    return {settings.PREFIX + field.upper(): str(value) for field, value in values.items()}


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
