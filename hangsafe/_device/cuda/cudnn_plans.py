"""cuDNN's plans, built through its frontend. A convolution's are timed once, and the best is remembered on disk."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from hangsafe import _native
from hangsafe._base import settings
from hangsafe._device import dtypes, numerics
from hangsafe._device.cuda import control, disk_cache, libraries
from hangsafe._device.cuda.memory import OutOfMemoryError
from hangsafe._device.cuda.stream import Lane, Queue, Stream
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape, channels_last
from hangsafe._record import runtime

_CANDIDATES = 12
_TIMED_RUNS = 3
_LARGEST_WORKSPACE = 1 << 30
_LONGEST_COMPILED_STRIDE = 8  # at 16, a kernel that cuDNN 9.19 compiles for Hopper gives a wrong filter gradient
_IMAGE, _FILTER, _OUTPUT = 1, 2, 3  # the tensors' ids in a graph
_TYPES = {dtypes.float16: "HALF", dtypes.bfloat16: "BFLOAT16", dtypes.float32: "FLOAT", dtypes.int64: "INT64"}

Addresses = tuple[int, int, int]  # of the image, the filter and the output, or their gradients


class Problem(NamedTuple):
    result: Literal["output", "image", "filter"]
    image: Shape
    filter: Shape
    output: Shape
    conv: Convolution
    dtype: DType


class Runnable(Protocol):
    @property
    def workspace(self) -> int: ...

    def run(self, queue: Queue, addresses: Any) -> None: ...


Candidate = TypeVar("Candidate", bound=Runnable)


class Plan(NamedTuple):
    graph: Any
    position: int
    workspace: int

    def run(self, queue: Queue, addresses: Sequence[int], op: str = "conv2d") -> None:
        """`addresses` are those of the graph's tensors, in the order of their ids, which count from 1."""
        workspace = queue.allocate(self.workspace) if self.workspace else None
        buffers = dict(enumerate(addresses, 1))
        handle = queue.library(open_handle)
        with queue.library_call(op):
            self.graph.execute_plan_at_index(buffers, workspace.ptr if workspace else 0, self.position, handle)


def open_handle(queue: Queue, lane: Lane) -> int:
    with _native.work("loading cuDNN"):
        cudnn = libraries.cudnn()
        handle: int = cudnn.create_handle()
    cudnn.set_stream(handle, lane.handle)
    return handle


def data_type(dtype: DType) -> Any:
    return getattr(libraries.cudnn().data_type, _TYPES[dtype])


def convolve(queue: Queue, problem: Problem, addresses: Addresses) -> bool:
    """False if cuDNN has no plan for it."""
    plans, key = queue.backend.plans, (problem, numerics.allow_tf32, numerics.deterministic)
    if key not in plans:
        with _native.work("tuning a convolution"):
            plans[key] = _choose(queue, problem, addresses)
        if plans[key] is None:
            runtime.warn(f"cuDNN has no plan for {problem} on {queue.gpu.name}, so a slow kernel does it")
    plan = plans[key]
    if plan is not None:
        plan.run(queue, addresses)
    return plan is not None


def _build_graph(queue: Queue, problem: Problem) -> Any:
    cudnn = libraries.cudnn()
    stored = data_type(problem.dtype)
    compute = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=stored, compute_data_type=compute, handle=queue.library(open_handle))
    shapes = {_IMAGE: problem.image, _FILTER: problem.filter, _OUTPUT: problem.output}

    def given(uid: int) -> Any:
        return graph.tensor(list(shapes[uid]), list(channels_last(shapes[uid])), stored, uid=uid)

    conv = problem.conv
    options = {"padding": list(conv.padding), "stride": list(conv.stride), "dilation": list(conv.dilation)}
    if problem.result == "output":
        uid, result = _OUTPUT, graph.conv_fprop(image=given(_IMAGE), weight=given(_FILTER), **options)
    elif problem.result == "image":
        uid, result = _IMAGE, graph.conv_dgrad(loss=given(_OUTPUT), filter=given(_FILTER), **options)
    else:
        uid, result = _FILTER, graph.conv_wgrad(image=given(_IMAGE), loss=given(_OUTPUT), **options)
    result.set_output(True).set_dim(list(shapes[uid])).set_stride(list(channels_last(shapes[uid]))).set_uid(uid)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    notes = cudnn.numerical_note
    unwanted = [notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION, notes.FFT]
    if problem.dtype is dtypes.float32 and not numerics.may_use_tf32():
        unwanted.append(notes.TENSOR_CORE)
    if numerics.deterministic:
        unwanted.append(notes.NONDETERMINISTIC)
    graph.deselect_numeric_notes(unwanted)
    if max(conv.stride) > _LONGEST_COMPILED_STRIDE:
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    graph.deselect_workspace_greater_than(_LARGEST_WORKSPACE)
    return graph


def build_plans(graph: Any, positions: list[int], most: int) -> list[Plan]:
    plans: list[Plan] = []
    for position in positions:
        # The heuristics also list plans that turn out not to support the problem.
        with contextlib.suppress(RuntimeError, libraries.cudnn().cudnnGraphNotSupportedError):
            graph.build_plan_at_index(position)
            plans.append(Plan(graph, position, graph.get_workspace_size_plan_at_index(position)))
        if len(plans) == most:
            break
    return plans


def _choose(queue: Queue, problem: Problem, addresses: Addresses) -> Plan | None:
    cudnn, options = libraries.cudnn(), settings.current()
    try:
        graph = _build_graph(queue, problem)
    except cudnn.cudnnGraphNotSupportedError:
        return None
    positions = list(range(graph.get_execution_plan_count()))
    key = f"{queue.gpu.name} {cudnn.backend_version()} {cudnn.__version__} {numerics.may_use_tf32()} {problem}"
    key += " deterministic" * numerics.deterministic
    remembered = disk_cache.read("plans", key) if options.tuning else None
    if remembered:
        named = (at for at in positions if graph.get_plan_name_at_index(at).encode() == remembered)
        if plans := build_plans(graph, [next(named, 0)], 1):
            return plans[0]

    may_time = options.tuning and isinstance(queue, Stream)
    plans = build_plans(graph, positions, _CANDIDATES if may_time else 1)
    if len(plans) < 2:
        return plans[0] if plans else None
    best = fastest(queue.outside, plans, addresses)
    disk_cache.write("plans", key, graph.get_plan_name_at_index(best.position).encode())
    return best


def fastest(stream: Stream, plans: list[Candidate], addresses: Any) -> Candidate:
    """Runs the plans on the real arrays: each only overwrites the result."""
    gpu, handle, timed = stream.gpu, stream.lane.handle, []
    for plan in sorted(plans, key=lambda plan: -plan.workspace):  # so that one block of memory serves them all
        with contextlib.suppress(OutOfMemoryError):
            plan.run(stream, addresses)
            control.delay(stream)
            start = gpu.record(handle, timed=True)
            for _ in range(_TIMED_RUNS):
                plan.run(stream, addresses)
            timed.append((plan, start, gpu.record(handle, timed=True)))
    stream.synchronize()
    return min(timed, key=lambda run: gpu.milliseconds_between(*run[1:]))[0] if timed else plans[0]
