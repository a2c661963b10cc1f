"""`hs.serialization`. Nothing is unpickled, so there are no classes to allow."""

import contextlib
from typing import Any

from hangsafe._saving import load, save  # noqa: F401

DEFAULT_PROTOCOL = 2


def add_safe_globals(safe_globals: Any) -> None:
    pass


def safe_globals(safe_globals: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
