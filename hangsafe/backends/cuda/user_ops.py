"""Users' own GPU work as recorded ops, so that a report can name it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hangsafe.backends.cuda import dlpack
from hangsafe.backends.cuda.array import CudaArray

if TYPE_CHECKING:
    from hangsafe.backends.cuda.backend import CudaBackend


@contextlib.contextmanager
def op(backend: CudaBackend, name: str, reads: Sequence[CudaArray], writes: Sequence[CudaArray]) -> Iterator[list[Any]]:
    """Makes this thread's stream CuPy's current one, between two markers, and gives the arrays as CuPy's."""
    queue = backend.queue()
    for array in reads:
        queue.read(array)
    for array in writes:
        queue.write(array)
    queue.mark(name)
    try:
        with queue.lane.cuda_stream, queue.user_calls(name):
            yield [dlpack.as_cupy(backend, array) for array in (*reads, *writes)]
    finally:
        queue.mark("")
