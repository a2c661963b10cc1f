"""Users' own GPU work and host callbacks as recorded ops, so that a report can name them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from hangsafe import _native
from hangsafe._base import capturing
from hangsafe._device.cuda import dlpack, driver
from hangsafe._device.cuda.array import CudaArray
from hangsafe._record import runtime

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend
    from hangsafe._device.cuda.stream import Queue

_EXIT_PATIENCE_S = 5.0


class _Thread(threading.local):
    calls: contextlib.AbstractContextManager[object] | None = None  # the recorded wait of the op that it is in


_thread = _Thread()


@contextlib.contextmanager
def op(backend: CudaBackend, name: str, reads: Sequence[CudaArray], writes: Sequence[CudaArray]) -> Iterator[list[Any]]:
    """Makes this thread's stream CuPy's current one, between two markers, and gives the arrays as CuPy's."""
    _record_compiles()
    queue = backend.queue()
    for array in reads:
        queue.read(array)
    for array in writes:
        queue.write(array)
    queue.mark(name)
    # Counted as work that follows the marker, so that a sync inside the block leads to the stream as well.
    calls, outer = queue.library_call(name), _thread.calls
    try:
        with queue.lane.cuda_stream, calls:
            _thread.calls = calls
            yield [dlpack.as_cupy(backend, array) for array in (*reads, *writes)]
    finally:
        _thread.calls = outer
        queue.mark("")


@functools.cache
def _record_compiles() -> None:
    """Inside an op, CPU use is taken for the driver's spinning. CuPy compiles there too, and that is work."""
    program: Any = getattr(sys.modules.get("cupy.cuda.compiler"), "_NVRTCProgram", None)
    if not hasattr(program, "compile"):
        return
    compile_program = program.compile

    @functools.wraps(compile_program)
    def compile_as_work(*args: Any, **kwargs: Any) -> Any:
        calls = _thread.calls
        if calls is None:
            return compile_program(*args, **kwargs)
        calls.__exit__(None, None, None)
        try:
            with _native.work("compiling a CuPy kernel"):
                return compile_program(*args, **kwargs)
        finally:
            calls.__enter__()

    program.compile = compile_as_work


def callback(backend: CudaBackend, name: str, fn: Callable[[], object], reads: Sequence[CudaArray]) -> None:
    stream = backend.queue().outside
    capturing.refuse("hs.cuda.callback", "call it after the step")
    for array in reads:
        stream.read(array)
    pending = _Callback(backend, name, fn)
    key = next(_keys)
    _pending[key] = pending
    try:
        stream.node.depend(stream.mark(name), pending.node)
        with stream.user_calls("kernel launch"):
            driver.call("cuLaunchHostFunc", ctypes.c_void_p(stream.lane.handle), _trampoline, ctypes.c_void_p(key))
    except driver.CudaError:
        _pending.pop(key).node.clear()
        raise
    finally:
        stream.mark("")


class _Callback:
    """Its node leads to the GIL until it starts, then to the driver's thread, and nowhere once it has ended."""

    def __init__(self, backend: CudaBackend, name: str, fn: Callable[[], object]) -> None:
        self.site = _native.label(name)
        self.node = _native.Node("callback", name)
        self.node.hold(_native.gil(), self.site)
        self._backend, self._fn = backend, fn

    def run(self) -> None:
        threading.current_thread().name = "cuda-callbacks"
        self.node.clear()
        self.node.hold(None, self.site)
        try:
            with self._backend.redirected(cast("Queue", _NoQueue())):
                self._fn()
        except BaseException:
            # The driver cannot take an exception, and the stream must go on.
            _native.note("op-failed", f"{self.node.name}: host callback", self.site)
            runtime.warn(f"{self} failed:\n{traceback.format_exc().rstrip()}")
        finally:
            self.node.clear()

    def __str__(self) -> str:
        name, file, line = _native.describe_label(self.site)
        return f'host callback "{name}", launched at {file}:{line},'


class _NoQueue:
    """CUDA forbids its own calls in a callback, and may answer one with a deadlock."""

    def __getattr__(self, name: str) -> NoReturn:
        raise driver.CudaError("a host callback cannot use the GPU or its tensors: hand that work to another thread")


def _run(key: int) -> None:
    if pending := _pending.get(key):
        try:
            pending.run()
        finally:
            _pending.pop(key, None)


def _finish_at_exit() -> None:
    """A callback needs the interpreter, so it gets to run first for as long as others keep finishing."""
    left, deadline = 0, 0.0
    while pending := list(_pending.values()):
        if len(pending) != left:
            left, deadline = len(pending), time.monotonic() + _EXIT_PATIENCE_S
        if time.monotonic() > deadline:
            runtime.warn(f"exiting although {pending[0]} has not finished")
            break
        time.sleep(0.005)
    _pending.clear()


_keys = itertools.count(1)
_pending: dict[int, _Callback] = {}
_trampoline = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_run)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_trampoline))  # the driver keeps its address past this module's end
runtime.at_exit(_finish_at_exit)
os.register_at_fork(after_in_child=_pending.clear)
