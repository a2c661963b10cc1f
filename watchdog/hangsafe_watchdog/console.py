"""Messages to stderr, which the watcher shares with the job."""

from __future__ import annotations

import contextlib
import os
import sys
import threading

from hangsafe._diagnosis.text import printable

WRITE_DEADLINE_S = 1.0


class UserError(Exception):
    """Something that the user can mend. `cli.main` prints it without a traceback."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def show(text: str) -> None:
    """A stderr that is closed, or a pipe that nobody reads, must not keep the watcher from ending a hung job."""
    writer = threading.Thread(target=_write, args=(text,), daemon=True)
    writer.start()
    writer.join(WRITE_DEADLINE_S)


def say(message: str) -> None:
    show(f"hangsafe: {printable(message)}")


def put(text: str) -> None:
    """A command's own output."""
    if sys.stdout is None:
        raise UserError("cannot write the output: stdout is closed", exit_code=1)
    try:
        sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "replace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        if not isinstance(error, BrokenPipeError):  # `| head` has had enough
            raise UserError(f"cannot write the output: {error.strerror}", exit_code=1) from None


def _write(text: str) -> None:
    # In one call, so that the job's output cannot cut into it.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            os.write(sys.stderr.fileno(), f"{text}\n".encode(sys.stderr.encoding, "replace"))
