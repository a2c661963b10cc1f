"""Counts the calls that reach a back end."""

import contextlib
from unittest import mock

from hangsafe._device import backends
from hangsafe._device.interface import Backend

_METHODS = [name for name, value in vars(Backend).items() if callable(value) and not name.startswith("_")]


@contextlib.contextmanager
def backend_calls(device):
    """Yields a list of method names, such as "conv2d" and "map:add". A back end's calls to itself are left out."""
    backend, calls, inside = backends.get(device), [], []

    def spy(name, method):
        def call(*args, **kwargs):
            if not inside:
                calls.append(f"map:{args[0]}" if name == "map" else name)
            inside.append(name)
            try:
                return method(*args, **kwargs)
            finally:
                inside.pop()

        return staticmethod(call)

    with contextlib.ExitStack() as stack:
        for name in _METHODS:
            stack.enter_context(mock.patch.object(type(backend), name, spy(name, getattr(backend, name))))
        yield calls
