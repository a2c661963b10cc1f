"""Print a report in full: the cause, the chain, the stacks and the environment."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from hangsafe._diagnosis.report import Report
from hangsafe._diagnosis.text import full

from ..console import UserError, put, say
from ..respond.report_files import decoded

_MAX_BYTES = 32 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT", type=Path, help="a report file, or a folder for its newest report")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write one self-contained web page instead")


def main(arguments: argparse.Namespace) -> int:
    path = newest(arguments.report)
    report = load(path)
    if arguments.html is None:
        put(full(report))
        return 0

    from ..serve.pages import report_page

    page = report_page(report)
    try:
        if arguments.html.exists() and arguments.html.samefile(path):
            raise UserError(f"--html would overwrite the report itself; try --html {path.with_suffix('.html').name}")
        with open(os.open(arguments.html, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise UserError(f"cannot write {arguments.html}: {error.strerror}", exit_code=1) from None
    say(f"wrote {arguments.html}")
    return 0


def load(path: Path) -> Report:
    try:
        with open(path, "rb") as file:
            return decoded(file.read(_MAX_BYTES))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", exit_code=1) from None
    except ValueError as error:
        raise UserError(f"{path} is not a report that can be shown: {error}", exit_code=1) from None


def newest(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    readable = [each for each in path.glob("*.json") if os.access(each, os.R_OK)]
    if not readable:
        raise UserError(f"there are no reports in {path}", exit_code=1)
    return max(readable, key=os.path.getmtime)
