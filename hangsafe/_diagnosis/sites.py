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
    def is_machinery(self) -> bool:
        """Inside the code that does or records the waiting, which is the same line for any wait."""
        return bool(_MACHINERY.search(self.file))

    def quoted(self) -> Site:
        """This site with its line of code, so that a report still reads well on another machine."""
        if read := line_reader.get():
            return replace(self, code=read(self.file, self.line).strip()[:_MAX_CODE_CHARACTERS])
        try:
            # Opening a FIFO or a device could block.
            if self.line < 1 or not os.path.isfile(self.file) or os.path.getsize(self.file) > _MAX_SOURCE_BYTES:
                return self
            with tokenize.open(self.file) as source:
                code = next(islice(source, self.line - 1, None), "")
        except (OSError, SyntaxError, ValueError):
            return self
        return replace(self, code=code.strip()[:_MAX_CODE_CHARACTERS])
