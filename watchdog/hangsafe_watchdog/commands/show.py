"""Print a report in full: the cause, the chain, the stacks and the environment."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from pathlib import Path

from hangsafe.diagnosis.report import Report
from hangsafe.diagnosis.text import full

from ..console import UserError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", metavar="REPORT", type=Path, help="a report file, or a folder for its newest report")


def main(arguments: argparse.Namespace) -> int:
    text = full(load(arguments.report))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "replace"))
    return 0


def load(path: Path) -> Report:
    try:
        if path.is_dir():
            newest = max(path.glob("*.json"), key=lambda each: each.stat().st_mtime, default=None)
            if newest is None:
                raise UserError(f"there are no reports in {path}", exit_code=1)
            path = newest
        return Report.from_json(json.loads(path.read_bytes()))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", exit_code=1) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a report that can be shown: {error}", exit_code=1) from None
