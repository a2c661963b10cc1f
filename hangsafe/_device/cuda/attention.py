"""Attention through cuDNN, which never stores the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from hangsafe import _native
from hangsafe._device import compute, dtypes, layout
from hangsafe._device.cuda import cudnn_plans, elementwise, libraries
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Attention
from hangsafe._device.layout import Shape
from hangsafe._record import runtime

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

# Each new shape compiles a kernel, and generating text has a new one for each token. Training repeats its shapes.
_FEWEST_SCORES_WITHOUT_GRADIENT = 1 << 24
_LOWEST_BIAS = -3e4  # as good as -inf, which the running maximum of a row cannot start from
_GRADIENTS = {"dQ": "q", "dK": "k", "dV": "v"}  # arrays go by cuDNN's names
_warn_once = functools.cache(runtime.warn)

Description = tuple[Shape, Shape, DType]  # shape, strides and type
Plan = Callable[[Queue, Mapping[str, int]], None]  # takes each array's address


class Problem(NamedTuple):
    arrays: tuple[tuple[str, Description], ...]  # those of the backward include the gradients
    how: Attention


def attention(
    backend: CudaBackend, inputs: Sequence[Any], bias: Any, how: Attention, need_gradient: bool
) -> tuple[CudaArray, Callable[[Any], Sequence[CudaArray]]] | None:
    queue = backend.queue()
    if not _suits(inputs, how, need_gradient) or queue.gpu.architecture < 80:
        return None
    arrays = {name: _readable(queue, x) for name, x in zip("qkv", inputs, strict=True)}
    q = arrays["q"]
    if bias is not None:
        arrays["bias"] = _bias(queue, bias, (q.shape[2], arrays["k"].shape[2]), q.dtype)
    if how.dropout:  # a seed that the device draws is new in each replay of a captured step
        bits = compute.map("mul", backend.random("uniform", (1, 1, 1, 1), dtypes.float64), 2**53)
        arrays["seed"] = elementwise.copy(queue, cast(CudaArray, bits), queue.empty(bits.shape, dtypes.int64))
        arrays["offset"] = elementwise.copy(queue, 0, queue.empty(bits.shape, dtypes.int64))
    shape = (*q.shape[:3], arrays["v"].shape[3])
    results = {"o": queue.empty(shape, q.dtype, _dense(shape, q.strides))}
    if need_gradient:
        results["stats"] = queue.empty((*shape[:3], 1), dtypes.float32)
    described = {name: (x.shape, x.strides, x.dtype) for name, x in (arrays | results).items()}
    of_gradients = {name: (arrays[of].shape, _dense(*described[of][:2]), q.dtype) for name, of in _GRADIENTS.items()}
    if apart := _packing(*(arrays[name] for name in "qkv")):
        of_gradients = dict.fromkeys(_GRADIENTS, described["q"])
    forward = _plan(queue, described, how)
    backward = forward and need_gradient and _plan(queue, described | {"dO": described["o"]} | of_gradients, how)
    if forward is None or backward is None:
        return None
    _run(queue, forward, arrays, results)

    def gradients(grad: CudaArray) -> Sequence[CudaArray]:
        assert backward
        queue = backend.queue()
        if apart:
            joint = queue.empty((3, *q.shape), q.dtype, (apart, *q.strides))
            out = {name: joint.view(q.shape, q.strides, at * apart) for at, name in enumerate(_GRADIENTS)}
        else:
            out = {name: queue.empty(shape, dtype, strides) for name, (shape, strides, dtype) in of_gradients.items()}
        _run(queue, backward, arrays | results | {"dO": elementwise.arranged(queue, grad, results["o"].strides)}, out)
        return list(out.values())

    return results["o"], gradients


def _suits(inputs: Sequence[CudaArray], how: Attention, need_gradient: bool) -> bool:
    q, k, v = inputs
    return (
        q.dtype in (dtypes.float16, dtypes.bfloat16)
        and all(len(x.shape) == 4 and 0 not in x.shape and x.shape[3] % 8 == 0 for x in inputs)
        and q.shape[0] == k.shape[0] == v.shape[0]
        and q.shape[1] >= k.shape[1] == v.shape[1]
        and min(q.shape[2], k.shape[2]) > 1
        and how.dropout < 1
        and how.scale > 0
        and (need_gradient or math.prod(q.shape[:3]) * k.shape[2] >= _FEWEST_SCORES_WITHOUT_GRADIENT)
    )


def _dense(shape: Shape, like: Shape) -> Shape:
    """Heads lie inside positions if they do in `like`, so that joining them again needs no copy."""
    return layout.strides_in_order(shape, (0, 2, 1, 3) if like[2] > like[1] else range(4))


def _packing(q: CudaArray, k: CudaArray, v: CudaArray) -> int:
    """How far apart they are, if they are the thirds of one projection. Their gradients then lie the same way."""
    apart = k.offset - q.offset
    is_alike = all((x.storage, x.shape, x.strides) == (q.storage, q.shape, q.strides) for x in (k, v))
    is_packed = is_alike and v.offset - k.offset == apart > 0 and layout.is_dense((3, *q.shape), (apart, *q.strides))
    return apart if is_packed else 0


def _readable(queue: Queue, x: CudaArray) -> CudaArray:
    """`x` itself if each of its rows is dense and aligned, as those of a split projection are."""
    *outer, inner = x.strides
    if inner == 1 and not x.pointer % elementwise.ALIGNMENT and all(step and step % 8 == 0 for step in outer):
        return x
    return elementwise.arranged(queue, x, layout.row_major(x.shape))


def _bias(queue: Queue, bias: CudaArray, size: Shape, dtype: DType) -> CudaArray:
    """Lifts rows that are low throughout, which softmax does not notice, so that no sum loses all its digits."""
    shape = (*(1, 1, 1, 1, *bias.shape)[-4:-2], *size)
    top = queue.backend.reduce("max", bias, (len(bias.shape) - 1,), bias.dtype) if bias.shape else bias
    lifted = compute.map("sub", bias, compute.where(compute.map("lt", top, _LOWEST_BIAS / 4), top, 0, bias.dtype))
    out = queue.empty(shape, dtype)
    return elementwise.apply(queue, "maximum", (cast(CudaArray, lifted), _LOWEST_BIAS), dtypes.float32, out)


def _run(queue: Queue, plan: Plan, reads: Mapping[str, CudaArray], writes: Mapping[str, CudaArray]) -> None:
    plan(
        queue, {name: queue.read(x) for name, x in reads.items()} | {name: queue.write(x) for name, x in writes.items()}
    )


def _plan(queue: Queue, arrays: Mapping[str, Description], how: Attention) -> Plan | None:
    problem, plans = Problem(tuple(arrays.items()), how), queue.backend.plans
    if problem not in plans:
        with _native.work("compiling an attention kernel"):
            plans[problem] = build(queue, problem)
    return plans[problem]


def build(queue: Queue, problem: Problem) -> Plan | None:
    """None if cuDNN has no plan for it."""
    cudnn, arrays, how = libraries.cudnn(), dict(problem.arrays), problem.how
    is_backward, wide = "dO" in arrays, cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=cudnn_plans.data_type(arrays["q"][2]),
        intermediate_data_type=wide,
        compute_data_type=wide,
        handle=queue.library(cudnn_plans.open_handle),
    )
    ids = {name: number for number, name in enumerate(arrays, 1)}
    made = list(_GRADIENTS) if is_backward else ["o", "stats"]
    given = {
        name: graph.tensor(list(shape), list(strides), cudnn_plans.data_type(dtype), uid=ids[name])
        for name, (shape, strides, dtype) in arrays.items()
        if name not in made
    }
    if how.dropout:
        given["dropout"] = how.dropout, given.pop("seed"), given.pop("offset")
    given |= {"attn_scale": how.scale, "use_causal_mask": how.causal}
    results = graph.sdpa_backward(**given) if is_backward else graph.sdpa(**given, generate_stats="stats" in arrays)
    for name, tensor in zip(made, results, strict=True):
        if name in arrays:
            shape, strides, dtype = arrays[name]
            tensor.set_output(True).set_dim(list(shape)).set_stride(list(strides))
            tensor.set_data_type(cudnn_plans.data_type(dtype)).set_uid(ids[name])
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        plans = cudnn_plans.build_plans(graph, list(range(graph.get_execution_plan_count())), 1)
    except cudnn.cudnnGraphNotSupportedError:
        return None
    except RuntimeError as error:  # such as any backward, with the frontend 1.26 and a cuDNN before 9.22
        _warn_once(
            f"cuDNN's frontend {cudnn.__version__} failed to plan attention, so a slower way does it. "
            f"It needs nvidia-cudnn-frontend 1.27 or 1.28. The frontend said: {error}"
        )
        return None
    op = "attention backward" if is_backward else "attention"
    return (lambda queue, addresses: plans[0].run(queue, [addresses[name] for name in arrays], op)) if plans else None
