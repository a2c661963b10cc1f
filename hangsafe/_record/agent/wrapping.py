"""Wrappers that a program does not notice, and a guard that keeps the agent's faults from it."""

from __future__ import annotations

import os

from hangsafe._base.notices import say_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType, TracebackType
    from typing import Any

AGENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep  # With the adapters.
PACKAGE = os.path.dirname(os.path.dirname(AGENT)) + os.sep
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# All the Python code that the agent calls, and what that raises when it meets the unexpected.
_CALLED = (
    PACKAGE,
    STANDARD_LIBRARY + "asyncio" + os.sep,
    STANDARD_LIBRARY + "_weakrefset.py",
    STANDARD_LIBRARY + "weakref.py",
)
_FAULTS = {AttributeError, IndexError, KeyError, MemoryError, RecursionError, RuntimeError, StopIteration, TypeError}
_FAULTS |= {AssertionError, ImportError, NameError, OSError, OverflowError, ReferenceError, SystemError, ValueError}


def is_standard(code: CodeType) -> bool:
    file = code.co_filename
    is_bundled = file.startswith((STANDARD_LIBRARY, PACKAGE, "<frozen ")) and "-packages/" not in file.removeprefix(
        PACKAGE
    )
    return is_bundled or "-packages/multiprocess/" in file


def standard_name(module: object) -> str:
    """`multiprocess` is a copy of `multiprocessing` that pickles more."""
    return str(module).replace("multiprocess.", "multiprocessing.", 1)


def place_of(frame: FrameType) -> tuple[str, str]:
    """Its module and its function."""
    return standard_name(frame.f_globals.get("__name__", "")), frame.f_code.co_name


def is_users(code: CodeType) -> bool:
    return not is_standard(code) and "-packages/" not in code.co_filename


def without_agent(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(AGENT):
        traceback = traceback.tb_next
    return traceback


def unseen(function: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """The function, leaving no trace of itself in tracebacks."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*first, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_agent(error.__traceback__)
            raise
        finally:
            del args, kwargs  # A traceback's frames keep their callers, and so these, alive.

    return wrapper


def around(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `replacement(the real one, ...)`, unseen."""
    real = getattr(owner, name)
    setattr(owner, name, look_alike(unseen(replacement, real), real))


def look_alike(wrapper: Callable[..., Any], real: object) -> Callable[..., Any]:
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        if hasattr(real, attribute):
            setattr(wrapper, attribute, getattr(real, attribute))
    wrapper.__wrapped__ = real  # type: ignore[attr-defined]
    return wrapper


def guarded(function: Callable[..., Any], *args: object) -> Any:
    """Call the agent's own code. Its faults give None; what a signal handler raises meanwhile is the program's."""
    try:
        return function(*args)
    except BaseException as error:
        foreign = error.__traceback__
        while foreign and foreign.tb_frame.f_code.co_filename.startswith(_CALLED):
            foreign = foreign.tb_next
        if foreign or type(error) not in _FAULTS:
            raise
        if not isinstance(error, (RecursionError, MemoryError)):
            say_once(f"the agent could not record something ({error!r}); the job runs on.")
        return None
