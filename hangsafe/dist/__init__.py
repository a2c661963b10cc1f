"""Collectives among the ranks of a job: NCCL for GPU tensors, and MPI for CPU tensors."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from hangsafe._base import missing
from hangsafe._device import compute
from hangsafe._tensor.mirrors import check_writable, pass_on
from hangsafe._device.array import Array
from hangsafe._base.checks import keywords, option, type_name
from hangsafe.dist import world
from hangsafe.dist.calls import ReduceOp
from hangsafe.dist.errors import DistError
from hangsafe._tensor.tensor import Tensor

if TYPE_CHECKING:
    from hangsafe.nn.parallel import DistributedDataParallel

__all__ = [
    "init",
    "init_process_group",
    "destroy_process_group",
    "is_available",
    "is_initialized",
    "get_rank",
    "get_local_rank",
    "get_world_size",
    "all_reduce",
    "broadcast",
    "all_gather",
    "barrier",
    "ReduceOp",
    "DistError",
    "DistributedDataParallel",
]


@keywords
def init(*, port: int | None = None, timeout: float = 1800.0) -> None:
    """Joins the other ranks that mpirun, srun or torchrun started. `port` and `timeout` apply where there is no MPI."""
    if port is not None and type(port) is not int:
        raise TypeError(f"init: got port={port!r}, expected an int")
    if not isinstance(timeout, (int, float)) or not 0 < timeout < 1e8:
        raise ValueError(f"init: got timeout={timeout!r}, expected a positive number of seconds")
    if world.joined is None:
        world.joined = world.World(port, timeout)


@keywords
def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: object = None,
) -> None:
    """`init`, as PyTorch spells it. A tensor's device picks the back end, and the launcher gives the ranks."""
    if init_method not in (None, "env://"):
        raise NotImplementedError(
            f"init_process_group: init_method={init_method!r} is not supported. Start with torchrun, mpirun or srun."
        )
    init() if timeout is None else init(timeout=timeout.total_seconds())
    if rank not in (-1, get_rank()) or world_size not in (-1, get_world_size()):
        raise DistError(
            f"init_process_group: got rank={rank} and world_size={world_size}, but the launcher made this rank "
            f"{get_rank()} of {get_world_size()}. Start the ranks with torchrun, mpirun or srun."
        )


def destroy_process_group() -> None:
    """Does nothing: a rank leaves the others as it exits."""


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return world.joined is not None


def get_rank() -> int:
    return world.get().rank


def get_local_rank() -> int:
    """This rank's number among those on its host."""
    return world.get().place.local_rank


def get_world_size() -> int:
    return world.get().size


@keywords
def all_reduce(tensor: Tensor, op: ReduceOp | str = ReduceOp.SUM) -> None:
    """Replaces `tensor` on every rank with the sum, or other reduction, of all of them."""
    array = _written("all_reduce", tensor)
    if not isinstance(op, ReduceOp):
        option("all_reduce", "op", op, [each.value for each in ReduceOp])
        op = ReduceOp(op)
    if op is ReduceOp.AVG and not array.dtype.is_floating_point:
        raise TypeError(f"all_reduce: got {array.dtype} to average, expected a floating-point type")
    world.get().all_reduce(array, op)
    pass_on(array)


@keywords
def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Replaces `tensor` on every rank with that of rank `src`."""
    array, size = _written("broadcast", tensor), get_world_size()
    if not hasattr(src, "__index__") or not 0 <= src < size:
        raise ValueError(f"broadcast: got src={src!r}, expected a rank from 0 to {size - 1}")
    world.get().broadcast(array, int(src))
    pass_on(array)


@keywords
def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor) -> None:
    """Fills `tensor_list` with every rank's `tensor`."""
    array, size = _read("all_gather", tensor), get_world_size()
    if not isinstance(tensor_list, (list, tuple)) or len(tensor_list) != size:
        got = f"{len(tensor_list)} tensors" if isinstance(tensor_list, (list, tuple)) else type_name(tensor_list)
        raise ValueError(f"all_gather: got {got}, expected a list with a tensor for each of the {size} ranks")
    targets = [_written("all_gather", each) for each in tensor_list]
    for each in tensor_list:
        if (each.shape, each.dtype, each.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise ValueError(f"all_gather: got {each._describe()} in the list, expected {tensor._describe()}")
    gathered = world.get().all_gather(array)
    for rank, target in enumerate(targets):
        compute.write(target, compute.reshape(compute.narrow(gathered, 0, rank, 1), array.shape))
        pass_on(target)


def barrier() -> None:
    """Waits until every rank has called it."""
    world.get().barrier()


def _read(op: str, tensor: Tensor) -> Array:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: got {type_name(tensor)}, expected a hangsafe Tensor")
    tensor._guard()
    return tensor._array


def _written(op: str, tensor: Tensor) -> Array:
    array = _read(op, tensor)
    if any(stride == 0 and size > 1 for size, stride in zip(array.shape, array.strides, strict=True)):
        raise ValueError(f"{op}: got an expanded tensor, whose elements share memory: pass a .clone() of it")
    check_writable(op, array)
    return array


def __getattr__(name: str) -> Any:
    if name == "DistributedDataParallel":  # nn needs this package, so it cannot be imported above
        from hangsafe.nn.parallel import DistributedDataParallel

        return DistributedDataParallel
    raise missing.error(__name__, name, __all__)
