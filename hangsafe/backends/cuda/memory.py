"""All of one device's memory pools: their totals, and giving their cached blocks back."""

from __future__ import annotations

import gc
import weakref
from typing import TYPE_CHECKING, Any

from hangsafe import _native

if TYPE_CHECKING:
    from hangsafe.backends.cuda.backend import CudaBackend


class OutOfMemoryError(RuntimeError):
    """The GPU has no room for a tensor. Nothing else is harmed, so the job can go on."""


class Pool:
    """With `keeps_blocks`, nothing goes back to the driver while the pool lives: a graph's kernels hold addresses."""

    def __init__(self, memory: Memory, keeps_blocks: bool) -> None:
        blocks: list[Any] = []

        def on_growth(block: Any) -> None:
            if keeps_blocks:
                blocks.append(block)
            memory.peak = max(memory.peak, memory.reserved())

        self.keeps_blocks = keeps_blocks
        self.cupy_pool = memory.backend.gpu.new_pool(on_growth)
        self.malloc = self.cupy_pool.malloc


class Memory:
    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self.peak = 0
        self._pools: list[weakref.ref[Pool]] = []

    def new_pool(self, keeps_blocks: bool = False) -> Pool:
        pool = Pool(self, keeps_blocks)
        self._pools.append(weakref.ref(pool, self._pools.remove))
        return pool

    def pools(self) -> list[Pool]:
        return [pool for reference in list(self._pools) if (pool := reference()) is not None]

    def reserved(self) -> int:
        return sum(pool.cupy_pool.total_bytes() for pool in self.pools())

    def allocated(self) -> int:
        return sum(pool.cupy_pool.used_bytes() for pool in self.pools())

    def cached(self) -> int:
        """What `release` may be able to give back."""
        return sum(pool.cupy_pool.free_bytes() for pool in self.pools() if not pool.keeps_blocks)

    def release(self) -> None:
        for stream in list(self.backend.streams):
            stream.release_finished()
        with _native.driver_wait("cudaFree"):
            for pool in self.pools():
                if not pool.keeps_blocks:
                    pool.cupy_pool.free_all_blocks()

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
