"""Watch a running process and its children for a few seconds, and say what they are stuck on, with their stacks."""

from __future__ import annotations

import argparse
import os

from hangsafe._diagnosis.text import full

from ..console import UserError, put
from ..evidence.owners import user_name
from ..evidence.trees import tree_job
from ..respond import report_files
from ..respond.sampling import diagnose
from .options import process_from, settings_from


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID", type=int)
    parser.add_argument("--json", action="store_true", help="print a report in its JSON form")
    parser.add_argument(
        "--stall-after", metavar="SECONDS", default="2", help="how long a lack of progress must last (default 2)"
    )


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    process = process_from(arguments.pid)
    job = tree_job(process, settings, owned=False)
    if os.geteuid() not in (0, job.uid):
        raise UserError(
            f"pid {process.pid} belongs to {user_name(job.uid)}; run this as that user or root", exit_code=1
        )
    report = diagnose(job)
    put(report_files.encoded(report).decode() if arguments.json else full(report))
    return 0
