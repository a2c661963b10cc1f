"""The HANGSAFE_* environment variables, read once and checked.

Every watched interpreter loads this module, so it imports nothing that is not already loaded.
"""

from __future__ import annotations

import os

from hangsafe._base.notices import say_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

PREFIX = "HANGSAFE_"
# "PID NAMESPACE" of `hangsafe run`. Without the prefix, since the first release refuses a name that it does not know.
TRACER = "_HANGSAFE_TRACER"


class Settings:
    """An immutable view of the environment. `docs/reference/settings.md` describes each field."""

    engine: str
    workers: int
    fusion: bool
    capture: bool
    tuning: bool
    markers: bool
    tf32: bool
    warnings: bool
    watch: bool
    record_cuda: bool
    record_nccl: bool
    cache_dir: str
    journal_dir: str
    stall_after: float
    on_hang: str
    kill_after: float
    restarts: int
    report_dir: str
    listen: str | None
    on_report: str | None
    watcher: str | None
    token: str | None

    def __init__(self, values: Mapping[str, object]) -> None:
        self.__dict__.update(values)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"settings are read-only; set {PREFIX}{name.upper()} instead")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("settings are read-only")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__dict__.items() if name != "token")
        return f"Settings({fields})"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that is most like `word`, or None if there are no choices."""
    import difflib

    def likeness(choice: str) -> float:
        return difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio()

    return max(choices, key=likeness, default=None)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            listed = ", ".join(choices)
            raise ValueError(f"one of {listed}; did you mean {nearest(text, choices)!r}?")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    word = _one_of("1", "0", "on", "off", "true", "false", "yes", "no")(text)
    return word in ("1", "on", "true", "yes")


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not 0 < seconds < float("inf"):
        raise ValueError("a number of seconds above 0")
    return seconds


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _address(text: str) -> str:
    _, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise ValueError("HOST:PORT, such as 127.0.0.1:9787")
    return text


_PARSERS: dict[str, Callable[[str], object]] = {
    "engine": _one_of("threaded", "naive"),
    "workers": _whole_number(1, 256),
    "fusion": _switch,
    "capture": _switch,
    "tuning": _switch,
    "markers": _switch,
    "tf32": _switch,
    "warnings": _switch,
    "watch": _switch,
    "record_cuda": _switch,
    "record_nccl": _switch,
    "cache_dir": _path,
    "journal_dir": _path,
    "stall_after": _seconds,
    "on_hang": _one_of("report", "raise", "kill"),
    "kill_after": _seconds,
    "restarts": _whole_number(0, 1_000_000),
    "report_dir": _path,
    "listen": _address,
    "on_report": str,
    "watcher": _path,
    "token": str,
}


def _defaults(environ: Mapping[str, str]) -> dict[str, object]:
    cache_home = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    try:
        report_dir = os.path.abspath("hangsafe-reports")
    except OSError:  # The working directory was removed.
        report_dir = "hangsafe-reports"
    return {
        "engine": "threaded",
        "workers": min(max(len(os.sched_getaffinity(0)), 4), 16),
        "fusion": True,
        "capture": True,
        "tuning": True,
        "markers": True,
        "tf32": True,
        "warnings": True,
        "watch": False,
        "record_cuda": True,
        "record_nccl": True,
        "cache_dir": os.path.join(cache_home, "hangsafe"),
        "journal_dir": f"/dev/shm/hangsafe-{os.geteuid()}",
        "stall_after": 30.0,
        "on_hang": "raise",
        "kill_after": 600.0,
        "restarts": 0,
        "report_dir": report_dir,
        "listen": None,
        "on_report": None,
        "watcher": None,
        "token": None,
    }


def parse(field: str, text: str, source: str) -> object:
    """Check and convert one field's text. `source` names the variable or option in the error."""
    try:
        return _PARSERS[field](text.strip())
    except ValueError as error:
        raise ValueError(f"{source} is {text!r}, but must be {error}") from None


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """A warning for each. Kubernetes sets some for a Service that is called hangsafe, and those get none."""
    known = [PREFIX + field.upper() for field in (*_PARSERS, "peers")]  # the watcher reads that one
    services = [name.removesuffix("SERVICE_HOST") for name in environ if name.endswith("_SERVICE_HOST")]
    injected = tuple(f"{service}{word}" for service in services for word in ("SERVICE_", "PORT"))
    unknown = [
        name for name in environ if name.startswith(PREFIX) and name not in known and not name.startswith(injected)
    ]
    return [f"the variable {name} is unknown, and is ignored; did you mean {nearest(name, known)}?" for name in unknown]


def load(environ: Mapping[str, str]) -> Settings:
    """Read settings from `environ`, where an empty value means the default."""
    fields = {PREFIX + field.upper(): field for field in _PARSERS}
    values = _defaults(environ)
    for variable, field in fields.items():
        if environ.get(variable, "").strip():
            values[field] = parse(field, environ[variable], variable)
    for warning in () if values["watcher"] else unknown_variables(environ):  # else `hangsafe run` has said it
        say_once(warning)
    return Settings(values)


_current: Settings | None = None


def current() -> Settings:
    """Return this process's settings, read from the environment at the first call."""
    global _current
    if _current is None:
        _current = load(os.environ)
    return _current
