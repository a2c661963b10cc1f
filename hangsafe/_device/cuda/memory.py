"""All of one device's memory pools: their totals, and giving their cached blocks back."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hangsafe._base import capturing

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_LARGE, _HUGE = 1 << 20, 16 << 20


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor. Nothing else is harmed, so the job can go on."""


class Pool:
    """With `keeps_blocks`, nothing goes back to the driver until `retire`: a graph's kernels hold addresses."""

    def __init__(self, memory: Memory, keeps_blocks: bool) -> None:
        blocks: list[Any] = []

        def on_growth(block: Any) -> None:
            if keeps_blocks:
                blocks.append(block)
            memory.peak = max(memory.peak, memory.reserved())

        self.keeps_blocks = keeps_blocks
        self.is_retired = False
        self._blocks = blocks
        self._high_water = 0
        self._is_lasting = False
        # Weights and optimizer state live long. Cut out of an activation's block, each would keep all of that.
        # A graph keeps all of its blocks anyway, so there gradients may as well fill what activations have left.
        self.parts = [memory.backend.gpu.new_pool(on_growth) for _ in range(2 if keeps_blocks else 3)]

    def malloc(self, size: int) -> Any:
        if size < _LARGE or self._is_lasting:
            return self.parts[0].malloc(size)
        memory = self.parts[1 if size < _HUGE else -1].malloc(size)
        if capturing.thread.step is not None:
            self._high_water = max(self._high_water, self.parts[1].used_bytes() + self.parts[-1].used_bytes())
        return memory

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """What is allocated inside will live long, whatever its size."""
        before, self._is_lasting = self._is_lasting, True
        try:
            yield
        finally:
            self._is_lasting = before

    def retire(self) -> None:
        """Its blocks become cache, for the next release. CuPy never frees those of a pool that is merely dropped."""
        self.keeps_blocks, self.is_retired = False, True
        self._blocks.clear()

    def take_swing(self, without: Iterable[int] = ()) -> int:
        """How far a step's large arrays have been above the present, less these sizes, since the last call."""
        used = self.parts[1].used_bytes() + self.parts[-1].used_bytes()
        swing, self._high_water = self._high_water - used, used
        return max(swing, 0) + sum(size for size in without if size >= _LARGE)


class Memory:
    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self.peak = 0
        self._pools: list[Pool] = []

    def new_pool(self, keeps_blocks: bool = False) -> Pool:
        pool = Pool(self, keeps_blocks)
        self._pools.append(pool)
        return pool

    def _parts(self, releasable: bool = False) -> list[Any]:
        return [part for pool in list(self._pools) if not (releasable and pool.keeps_blocks) for part in pool.parts]

    def reserved(self) -> int:
        with self.backend.gpu.as_current():
            return sum(part.total_bytes() for part in self._parts())

    def allocated(self) -> int:
        with self.backend.gpu.as_current():
            return sum(part.used_bytes() for part in self._parts())

    def cached(self) -> int:
        """What `release` may be able to give back."""
        with self.backend.gpu.as_current():
            return sum(part.free_bytes() for part in self._parts(releasable=True))

    def release(self) -> None:
        for stream in list(self.backend.streams):
            stream.release_finished()
        with self.backend.gpu.as_current():
            for part in self._parts(releasable=True):
                part.free_all_blocks()
            for pool in list(self._pools):
                if pool.is_retired and not any(part.total_bytes() for part in pool.parts):
                    with contextlib.suppress(ValueError):  # another thread got there first
                        self._pools.remove(pool)

    def allocate_after_release(self, pool: Pool, size: int) -> Any:
        gc.collect()
        self.release()
        try:
            return pool.malloc(size)
        except self.backend.gpu.out_of_memory:
            raise self.exhausted(size) from None

    def exhausted(self, size: int) -> OutOfMemoryError:
        free, total = self.backend.gpu.memory_info()
        asked, free_now, capacity, used, held = (
            f"{amount / 2**30:.2f} GiB" for amount in (size, free, total, self.allocated(), self.reserved())
        )
        return OutOfMemoryError(
            f"{self.backend} is out of memory: asked for {asked}, with {free_now} of {capacity} free. Tensors use "
            f"{used} of the {held} that this process holds. Try a smaller batch, or mixed precision"
        )
