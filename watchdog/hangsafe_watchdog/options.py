"""Options that are also HANGSAFE_* variables. `hangsafe.settings` checks both."""

from __future__ import annotations

import argparse
import os

from hangsafe import settings

from .console import UserError

_OPTIONS = {
    "stall_after": ("SECONDS", "report a wait that has made no progress for this long (default 30)"),
    "on_hang": (
        "report|raise|kill",
        "report only; also raise DeadlockError in a proven deadlock (the default); or end the job and exit 124",
    ),
    "kill_after": ("SECONDS", "with kill, end the job when a stall has lasted this long in all (default 600)"),
    "restarts": ("N", "with kill, start the job again up to N times (default 0)"),
    "report_dir": ("DIR", "where reports go (default ./hangsafe-reports)"),
    "listen": ("HOST:PORT", "serve Prometheus metrics at /metrics"),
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


def as_variables(**values: object) -> dict[str, str]:
    return {settings.PREFIX + field.upper(): str(value) for field, value in values.items()}


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
