"""What the Python side of a step tells `hs.capture` about itself.

A replay runs none of the step's Python. So code that reads state which may change, or that has an effect on the host,
declares it here, and code that a graph cannot hold refuses. Outside a captured step every call is cheap and does
nothing beyond its plain meaning.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class CaptureError(RuntimeError):
    """A step under `hs.capture` did something that a CUDA graph cannot repeat."""


class CapturedStep:
    """The host's part in one run of a step."""

    def __init__(self, fuses: bool = False) -> None:
        self.fuses = fuses
        self.deferring: Any = None  # the GPU's record of the ops that it has put off, once there is one
        self.guards: dict[tuple[int, str], tuple[object, str, Any]] = {}
        self.assigned: dict[tuple[int, str], tuple[object, str, Any]] = {}  # with the value that was replaced
        self.actions: list[Callable[[], None]] = []
        self.gpu: Any = None  # the back end, once the step has used one
        self._refusal: CaptureError | None = None

    def refuse(self, what: str, advice: str) -> None:
        if self._refusal is not None:
            return
        from hangsafe import _native

        file, line, _ = _native.user_site()
        error = CaptureError(f"{what} at {file}:{line} cannot be captured in a CUDA graph: {advice}")
        if self.gpu is not None:
            raise error
        # A step on the CPU just runs, so the refusal only counts if a GPU op follows.
        self._refusal = error

    def launch_the_rest(self) -> None:
        if self.deferring is not None:
            self.deferring.finish()

    def note_gpu(self, backend: object) -> None:
        if self.gpu is not None:
            self.refuse("using a second GPU", "capture one step for each GPU")
        self.gpu = backend
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise refusal


class _Thread(threading.local):
    step: CapturedStep | None = None


thread = _Thread()


def depends_on(owner: object, *names: str) -> None:
    """The step's ops depend on these attributes: it is captured anew when one differs at the start of a call."""
    step = thread.step
    if step is not None:
        for name in names:
            key = (id(owner), name)
            if key not in step.assigned and key not in step.guards:
                step.guards[key] = (owner, name, getattr(owner, name))


def assign(owner: object, name: str, value: object) -> None:
    """Sets an attribute. Each replay leaves it as the captured step did."""
    step = thread.step
    if step is not None and (id(owner), name) not in step.assigned:
        step.assigned[id(owner), name] = (owner, name, getattr(owner, name, None))
    setattr(owner, name, value)


def repeat(action: Callable[[], None]) -> None:
    """Runs a host action now, and again for each replay: in the step's order, before the graph is launched."""
    step = thread.step
    if step is None:
        action()
        return
    step.actions.append(action)
    thread.step = None
    try:
        action()
    finally:
        thread.step = step


def refuse(what: str, advice: str = "move it out of the step") -> None:
    """Raises CaptureError, naming the user's line, inside a captured step that uses a GPU."""
    step = thread.step
    if step is not None:
        step.refuse(what, advice)
