"""What the hooks need to know of PyTorch's collective operators."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function")


class Signature(NamedTuple):
    kind: str
    agreed: str | None = None  # the argument whose size and dtype must be the same on all ranks
    peer: str | None = None  # the argument that holds the root or the other end
    uneven_on_device: bool = False  # NCCL lets the sizes differ


# By operator of the c10d namespace.
OPS = {
    "allreduce_": Signature("all_reduce", "tensors"),
    "allreduce_coalesced_": Signature("all_reduce"),
    "broadcast_": Signature("broadcast", "tensors", "root_rank"),
    "reduce_": Signature("reduce", "tensors", "root_rank"),
    "allgather_": Signature("all_gather", "input_tensors", uneven_on_device=True),
    "_allgather_base_": Signature("all_gather", "input_tensor"),
    "allgather_coalesced_": Signature("all_gather"),
    "allgather_into_tensor_coalesced_": Signature("all_gather"),
    "gather_": Signature("gather", "input_tensors", "root_rank"),
    "gather_into_tensor_": Signature("gather", "input_tensor", "root_rank"),
    "scatter_": Signature("scatter", "output_tensors", "root_rank"),
    "reduce_scatter_": Signature("reduce_scatter"),
    "_reduce_scatter_base_": Signature("reduce_scatter", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": Signature("reduce_scatter"),
    "alltoall_": Signature("all_to_all"),
    "alltoall_base_": Signature("all_to_all"),
    "barrier": Signature("barrier"),
    "monitored_barrier_": Signature("monitored_barrier"),
    "send": Signature("send", "tensors", "dst"),
    "recv_": Signature("recv", "tensors", "src"),
    "recv_any_source_": Signature("recv", "tensors"),
}

# The methods of ProcessGroup that give a Work, in any version.
METHODS = (
    "_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single allgather "
    "allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base barrier "
    "broadcast gather gather_into_tensor gather_single recv recv_anysource reduce reduce_scatter reduce_scatter_single "
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced scatter send"
).split()


def collective_ops(torch: Any) -> dict[str, Any]:
    """By name, this version's operators that take a process group, whether `OPS` has them or not."""
    found = {}
    for name in (each[6:] for each in torch._C._dispatch_get_all_op_names() if each.startswith("c10d::")):
        packet, _, variant = name.partition(".")
        overload = getattr(getattr(torch.ops.c10d, packet), variant or "default")
        if any(argument.name == "process_group" for argument in overload._schema.arguments):
            found[name] = overload
    return found


def first_tensor(value: Any) -> Any:
    """Of a tensor or nested lists of them. None if there is none."""
    while isinstance(value, list):
        value = value[0] if value else None
    return value


def keep_from_dynamo(function: _Function, callees: bool = True) -> _Function:
    """After a graph break, torch.compile would take a hook's frame for more of the user's code to compile."""
    with contextlib.suppress(AttributeError, TypeError):  # another version of these private calls
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)  # type: ignore[attr-defined]
    return function
