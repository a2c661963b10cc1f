"""Checks an op's shapes, types, values and gradients against PyTorch.

    check(device, lambda m, x, y: m.F.relu(x + y), (3, 5), Input((5,), layout="strided"))

The function is written once: `m` is either library, and `m.F` its `nn.functional`. hangsafe runs on `device`. PyTorch
runs on the CPU from the same rounded inputs: as they are for the result's type, and in float64 for its values.
"""

import dataclasses
import functools
import importlib
import math
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch

import hangsafe as hs

FLOATS = ("float32", "float16", "bfloat16")
ALL_FLOATS = (*FLOATS, "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
ALL_TYPES = (*ALL_FLOATS, *INTEGERS, "bool")
LAYOUTS = ("contiguous", "channels_last", "transposed", "offset", "strided")

# An error is measured against the expected value plus the typical size of the result, which allows for cancellation.
TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
TF32_TOLERANCE = 4e-3
KINK_WIDTH = 0.05


def normal(rng, shape):
    return rng.standard_normal(shape)


def uniform(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def integers(low, high):
    """From `low` up to, but without, `high`."""
    return lambda rng, shape: rng.integers(low, high, shape)


@dataclasses.dataclass(frozen=True)
class Input:
    """One argument. `values` is a function of a generator and the shape, or the values themselves."""

    shape: tuple[int, ...]
    values: Callable | list | np.ndarray | None = None
    dtype: str | None = None  # by default, each type under test in turn
    layout: str = "contiguous"
    grad: bool = True


def given(values, **options):
    return Input(np.shape(values), values, **options)


class Library:
    def __init__(self, module, device):
        self.module = module
        self.device = device
        self.F = importlib.import_module(f"{module.__name__}.nn.functional")

    def __getattr__(self, name):
        return getattr(self.module, name)


def name_of(dtype):
    return str(dtype).rpartition(".")[2]


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.dtype.is_floating_point else tensor).numpy()


def _rounded(values, dtype):
    return to_numpy(torch.tensor(np.asarray(values)).to(getattr(torch, dtype)))


def _draw(rng, argument, dtype):
    values = argument.values
    if values is None:
        values = {"bool": integers(0, 2), "uint8": integers(0, 19)}.get(dtype, integers(-9, 10))
        values = normal if dtype in ALL_FLOATS else values
    return _rounded(values(rng, argument.shape) if callable(values) else values, dtype)


def _place(m, values, dtype, layout):
    """A tensor of `values` that lies in memory as `layout` says. Gaps hold a value that spoils a result."""
    upload = functools.partial(m.tensor, dtype=getattr(m, dtype), device=m.device)
    gap = np.nan if dtype in ALL_FLOATS else 99
    if layout == "contiguous" or values.ndim == 0 or values.size == 0:
        return upload(values.copy())
    if layout == "offset":  # dense, but not aligned for vector loads
        return upload(np.insert(values.ravel(), 0, gap))[1:].view(values.shape)
    if layout == "strided":
        wide = np.full((*values.shape[:-1], 2 * values.shape[-1] + 1), gap, values.dtype)
        wide[..., 1::2] = values
        return upload(wide)[..., 1::2]
    axes = list(range(values.ndim))
    order = {"transposed": axes[::-1], "channels_last": axes[:1] + axes[2:] + axes[1:2]}[layout]
    return upload(values.transpose(order).copy()).permute(np.argsort(order).tolist())


def _as_inputs(inputs):
    return [argument if isinstance(argument, Input) else Input(tuple(argument)) for argument in inputs]


def tensors_for(device, inputs, seed):
    """hangsafe's tensors for the `inputs` of `check`, in float32 unless they have a type of their own."""
    rng, tensors = np.random.default_rng(seed), []
    for argument in _as_inputs(inputs):
        dtype = argument.dtype or "float32"
        tensor = _place(Library(hs, device), _draw(rng, argument, dtype), dtype, argument.layout)
        tensors.append(tensor.detach().requires_grad_(argument.grad and dtype in ALL_FLOATS))
    return tensors


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _widened(dtype):
    return "float64" if dtype in ALL_FLOATS else dtype


def difference(tensor, expected, dtype, tolerance):
    """How `tensor` differs from the values `expected` of type `dtype`, or None."""
    if (tuple(tensor.shape), name_of(tensor.dtype)) != (expected.shape, dtype):
        return f"is {name_of(tensor.dtype)}{list(tensor.shape)}, expected {dtype}{list(expected.shape)}"
    actual = to_numpy(tensor)
    if dtype in ALL_FLOATS:
        rounded = _rounded(expected, dtype)
        finite = np.isfinite(rounded)
        typical = math.sqrt(np.mean(np.square(expected[finite]))) if finite.any() else 0
        limits = torch.finfo(getattr(torch, dtype))
        with np.errstate(all="ignore"):
            allowed = tolerance * (np.abs(expected) + typical) + limits.smallest_normal * limits.eps
            excess = np.nan_to_num(np.abs(actual - expected) / allowed, nan=np.inf, posinf=np.inf)
        same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
        excess = np.where(same, 0, np.where(finite, excess, np.inf))
    else:
        excess = np.where(actual == expected, 0, np.inf)
    wrong = excess > 1
    if not wrong.any():
        return None
    worst = tuple(int(position) for position in np.unravel_index(excess.argmax(), excess.shape))
    region = ",".join(f"{axis.min()}:{axis.max() + 1}" for axis in np.nonzero(np.atleast_1d(wrong)))
    bad = actual[wrong].astype(np.float64)
    return (
        f"{list(expected.shape)} has {wrong.sum()}/{wrong.size} wrong within [{region}] "
        f"({np.isnan(bad).sum()} NaN, {(bad == 0).sum()} zero), worst at {list(worst)}: "
        f"{actual[worst]:.7g} for {expected[worst]:.7g}, {excess.max():.3g}x the tolerance"
    )


def _faults(device, function, reference, arguments, dtype, grad, slack, tf32, kink):
    """Yields what is wrong when the inputs without a type of their own have `dtype`."""
    rng = np.random.default_rng(0)
    ours, theirs = Library(hs, device), Library(torch, "cpu")
    types = [argument.dtype or dtype for argument in arguments]
    values = [_draw(rng, argument, name) for argument, name in zip(arguments, types, strict=True)]

    def inputs(m, names):
        tensors = []
        for argument, array, name in zip(arguments, values, names, strict=True):
            tensor = _place(m, array, name, argument.layout if m is ours else "contiguous")
            tensors.append(
                tensor.detach().requires_grad_() if grad and argument.grad and name in ALL_FLOATS else tensor
            )
        return tensors

    def tolerance(name):
        floor = TF32_TOLERANCE if tf32 and device != "cpu" and dtype == "float32" else 0
        return slack * max(TOLERANCE.get(name, 0), TOLERANCE.get(dtype, 0), floor)

    with torch.no_grad():
        result_types = [name_of(result.dtype) for result in _as_list(reference(theirs, *inputs(theirs, types)))]
    exact_inputs, our_inputs = inputs(theirs, map(_widened, types)), inputs(ours, types)
    expected, results = _as_list(reference(theirs, *exact_inputs)), _as_list(function(ours, *our_inputs))
    if len(results) != len(expected):
        yield f"{len(results)} outputs, expected {len(expected)}"
        return

    # The backward comes before any reading, which would launch deferred ops one by one.
    our_roots, their_roots = [], []
    for number, (result, exact, name) in enumerate(zip(results, expected, result_types, strict=True)):
        if result.requires_grad != exact.requires_grad:
            yield f"output {number} has requires_grad={result.requires_grad}"
        elif exact.requires_grad and (tuple(result.shape), name_of(result.dtype)) == (exact.shape, name):
            upstream = _rounded(rng.standard_normal(exact.shape), name)
            if kink is not None and number == 0:
                upstream = upstream * (np.abs(to_numpy(kink(theirs, *exact_inputs))) > KINK_WIDTH)
            our_roots.append((result, _place(ours, upstream, name, arguments[0].layout)))
            their_roots.append((exact, torch.tensor(upstream, dtype=exact.dtype)))
    for pairs in (our_roots, their_roots):
        for number, (result, upstream) in enumerate(pairs, 1):
            result.backward(upstream, retain_graph=number < len(pairs))

    for number, (result, exact, name) in enumerate(zip(results, expected, result_types, strict=True)):
        if str(result.device).partition(":")[0] != device:
            yield f"output {number} is on {result.device}"
        if fault := difference(result, to_numpy(exact), name, tolerance(name)):
            yield f"output {number} {fault}"
    for number, (tensor, exact, name) in enumerate(zip(our_inputs, exact_inputs, types, strict=True)):
        # An input that PyTorch leaves alone must not change by a bit.
        changed = not np.array_equal(to_numpy(exact), values[number], equal_nan=True)
        if fault := difference(tensor, to_numpy(exact), name, tolerance(name) if changed else 0):
            yield f"input {number} afterwards {fault}"
        if exact.grad is None:
            continue
        if tensor.grad is None:
            yield f"gradient {number} is missing"
        elif fault := difference(tensor.grad, to_numpy(exact.grad), name, tolerance(name)):
            yield f"gradient {number} {fault}"


def check(device, function, *inputs, reference=None, dtypes=FLOATS, grad=True, slack=1.0, tf32=False, kink=None):
    """Fails, in one line, with all that differs for each of `dtypes`.

    function:  takes a library and the input tensors, and gives a tensor or several.
    inputs:    an `Input`, or just a shape, for each tensor.
    reference: PyTorch's function, where it differs.
    slack:     multiplies the tolerance. With 0, results must be PyTorch's, correctly rounded.
    tf32:      float32 on a GPU may be multiplied with a 10-bit mantissa.
    kink:      a function like `function` that is zero where the first output's slope jumps. Rounding decides which
               side a value near there falls on, so no gradient is sent to it.
    """
    __tracebackhide__ = True
    arguments = _as_inputs(inputs)
    faults, passed = [], []
    for dtype in dtypes:
        found = []
        try:
            found.extend(_faults(device, function, reference or function, arguments, dtype, grad, slack, tf32, kink))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
            found.append(f"{type(error).__name__}: {' '.join(str(error).split())[:500]} (at {where})")
        if found:
            faults.append(f"{dtype}: {'; '.join(found)}")
        else:
            passed.append(dtype)
    if faults:
        shapes = " ".join(f"{list(argument.shape)}/{argument.layout}" for argument in arguments)
        pytest.fail(f"{' | '.join(faults)} | passed: {', '.join(passed) or 'none'} | inputs: {shapes}", pytrace=False)


def cases(table):
    """Runs a test for each entry of a dict, named by its key, with the value as `case`."""
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())
