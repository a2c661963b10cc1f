"""What the first run shows of the program: what it imports, and what two runs of it at once might both use."""

from __future__ import annotations

import marshal
import os
import sys

from hangsafe._explore.owners import USER, Owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHANGES_FILES = {"os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate", "sqlite3.connect"}
_STARTS_PROGRAMS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"}

_survey: _Survey | None = None


def begin(path: str, owners: Owners) -> None:
    global _survey
    _survey = _Survey(path, owners)
    sys.addaudithook(_survey.audit)


def end() -> None:
    if _survey:
        _survey.write()


class _Survey:
    def __init__(self, path: str, owners: Owners) -> None:
        self._path, self._owners = path, owners
        self._loaded_before = set(sys.modules)
        self._private = ("/dev/", os.path.dirname(path))
        self._listens = False
        self._shares = ""

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._shares:
            return
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._private += (os.fsdecode(arguments[0]),)  # type: ignore[assignment]
        elif event in _STARTS_PROGRAMS:
            self._shares = "starts processes"
        elif event == "socket.bind":
            self._listens = True
            self._note_address(arguments[1], is_own=isinstance(arguments[1], tuple) and arguments[1][1:2] == (0,))
        elif event in ("socket.connect", "socket.sendto"):
            self._note_address(arguments[1], is_own=self._listens)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_EXCL:
            self._note_file(arguments[0])
        elif event in _CHANGES_FILES and (event in ("sqlite3.connect", "os.truncate") or arguments[-1] in (-1, None)):
            self._note_file(arguments[0])  # With a folder's descriptor, it is rmtree, whose root comes here too.

    def _note_address(self, address: object, is_own: bool) -> None:
        if isinstance(address, (str, bytes)):
            self._note_file(address)
        elif not is_own:
            self._shares = f"uses the address {address}"

    def _note_file(self, file: Any) -> None:
        if isinstance(file, int) or file == ":memory:" or sys._getframe(2).f_globals.get("__name__") == "tempfile":
            return
        path = os.fsdecode(file)
        if not path.startswith(self._private) and "__pycache__" not in path:
            self._shares = f"writes to {path}"

    def write(self) -> None:
        modules = [name for name, module in list(sys.modules.items()) if self._may_preload(name, module)]
        found = {"modules": modules, "shares": self._shares}
        with open(self._path, "wb") as file:
            marshal.dump(found, file)

    def _may_preload(self, name: str, module: object) -> bool:
        """The user's own modules are part of the program, and run each time."""
        spec = object.__getattribute__(module, "__dict__").get("__spec__") if isinstance(module, type(sys)) else None
        if spec is None or name in self._loaded_before or spec.name != name or not spec.origin:
            return False
        return not spec.has_location or self._owners.of(spec.origin) != USER
