"""What MPI and NCCL are asked to do."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hangsafe._base import settings

if TYPE_CHECKING:
    from hangsafe._device.array import Array
    from hangsafe.collectives import Group, Op, Site
    from hangsafe._device.dtypes import DType
    from hangsafe._device.layout import Shape


class ReduceOp(enum.Enum):
    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"


class Call(NamedTuple):
    """One collective, as all ranks must agree on it."""

    kind: str  # "all_reduce", "broadcast", "all_gather", "barrier" or "exit"
    shape: Shape | None = None
    dtype: DType | None = None
    op: ReduceOp = ReduceOp.SUM
    root: int | None = None

    @property
    def name(self) -> str:
        return self.kind if self.op is ReduceOp.SUM else f"{self.kind}_{self.op.value}"

    def enqueue(self, group: Group, site: Site | None = None) -> Op:
        return group.enqueue(self.name, self.shape, self.dtype, peer=self.root, site=site)

    def __str__(self) -> str:
        source = "" if self.root is None else f" from rank {self.root}"
        return self.name + source + (f" of {self.dtype.name} {self.shape}" if self.dtype else "")


Finish = Callable[[], None]  # after it, ops on the calling thread see the collective's result


class Transport(Protocol):
    def start(self, call: Call, source: Array, target: Array, overlaps: bool) -> Finish:
        """Both arrays are row-major, and are the same one except in an all-gather. Leave them alone until the finish.

        With `overlaps`, the caller has other work to do before it.
        """


def grace_seconds() -> float:
    """How long a rank that has seen a failure leaves things as they are, so that a watcher can name the cause."""
    return 10.0 if settings.current().watcher else 2.0
