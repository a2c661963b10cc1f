"""What hangsafe has to say for itself, once for a whole job. Any Python may run this file, Python 2 too."""

import os
import sys

_said = set()  # type: set[str]


def say_once(message):
    # type: (str) -> None
    if message in _said:
        return
    _said.add(message)
    if _is_first_in_job(message) and sys.stderr is not None:
        sys.stderr.write("hangsafe: " + message + "\n")
        sys.stderr.flush()


def _is_first_in_job(message):
    # type: (str) -> bool
    """Under `hangsafe run`, the job's processes list what they have said in the watcher's lock file."""
    line = (repr(message) + "\n").encode("utf-8")
    try:
        with os.fdopen(os.open(os.environ["HANGSAFE_WATCHER"], os.O_RDWR | os.O_APPEND), "r+b", 0) as said:
            said.write(line)
            end = said.tell()
            said.seek(0)
            return said.read(end).count(line) == 1
    except (KeyError, OSError):
        return True
