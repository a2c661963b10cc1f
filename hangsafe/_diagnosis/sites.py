"""Lines of source code, and which of them are the user's."""

from __future__ import annotations

import os
import re
import tokenize
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import islice

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# By the path's shape, since the job may run under another Python than its watcher.
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|^<frozen |^<string>$")
_MACHINERY = re.compile(rf"^{re.escape(_PACKAGE)}_record/agent/|/lib(64)?/python3\.\d+t?/threading\.py$")
_BRANCH = re.compile(r"(if(?! __name__)|elif|else|except)\b")
_MOST_LINES_ABOVE = 60
_MAX_SOURCE_BYTES = 4 << 20
_MAX_CODE_CHARACTERS = 200

# Takes a file and a line number. A watcher that runs as root sets this, to read source with the job owner's rights.
line_reader: ContextVar[Callable[[str, int], str] | None] = ContextVar("line_reader", default=None)


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    function: str
    code: str = ""

    def __str__(self) -> str:
        name = os.path.basename(self.file)
        return f"{name}:{self.line}" if self.line else name

    @property
    def is_users(self) -> bool:
        return self.line > 0 and not self.file.startswith(_PACKAGE) and not _LIBRARY.search(self.file)

    @property
    def is_hangsafes(self) -> bool:
        return self.file.startswith(_PACKAGE)

    @property
    def is_standard(self) -> bool:
        return bool(_LIBRARY.search(self.file)) and ("-packages/" not in self.file or "/multiprocess/" in self.file)

    @property
    def is_machinery(self) -> bool:
        """Inside the code that does or records the waiting, which is the same line for any wait."""
        return bool(_MACHINERY.search(self.file))

    def quoted(self) -> Site:
        """This site with its line of code, so that a report still reads well on another machine."""
        return replace(self, code=_read(self.file, self.line).strip()[:_MAX_CODE_CHARACTERS] or self.code)

    def branches(self) -> set[tuple[str, int]]:
        """The lines of the `if`, `else` and `except` that it is under, by its indentation."""
        found, indent = set(), _MAX_CODE_CHARACTERS
        for number in range(self.line, max(self.line - _MOST_LINES_ABOVE, 0), -1):
            text = _read(self.file, number).rstrip()
            if (code := text.lstrip()) and not code.startswith("#") and len(text) - len(code) < indent:
                indent = len(text) - len(code)
                if _BRANCH.match(code):
                    found.add((self.file, number))
        return found


def _read(file: str, line: int) -> str:
    if read := line_reader.get():
        return read(file, line)
    try:
        # Opening a FIFO or a device could block.
        if line < 1 or not os.path.isfile(file) or os.path.getsize(file) > _MAX_SOURCE_BYTES:
            return ""
        with tokenize.open(file) as source:
            return next(islice(source, line - 1, None), "")
    except (OSError, SyntaxError, ValueError):
        return ""
