"""Elementwise ops: conversion, broadcasting and layout around the formulas."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from hangsafe._device import dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import CpuArray, CpuStorage, Values, allocate, convert, quiet, read, write
from hangsafe._device.cpu.formulas import FORMULAS
from hangsafe._device.dtypes import DType
from hangsafe._device.elementwise import COMPARISONS
from hangsafe._device.interface import Backend, Scalar
from hangsafe._device.layout import Shape


class _QuietCalls:
    """Stands in for a context under NumPy 1, which keeps its error handling per thread."""

    def run(self, ufunc: np.ufunc, *operands: Any) -> Any:
        with np.errstate(all="ignore"):
            return ufunc(*operands)


def _quiet_context_maker() -> Any:
    """`numpy.errstate` costs more than a tiny op. Copying a context that is already quiet costs almost nothing."""
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        return _QuietCalls
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    return context.copy


_quiet_context = _quiet_context_maker()
_ARITHMETIC = {op: FORMULAS[op] for op in ("add", "sub", "mul", "div")}
_HALVES = frozenset({dtypes.float16, dtypes.bfloat16})
_WIDE = frozenset({dtypes.float32, dtypes.float64})


def map(
    backend: Backend, op: str, operands: Sequence[Any], shape: Shape, dtype: DType, out: Array | None = None
) -> Array:
    # The short way, for arithmetic where NumPy's own result already has the right type and layout.
    if out is None and op in _ARITHMETIC and shape and dtype not in _HALVES:
        first, second = operands
        if type(first) is CpuArray and first.dtype is dtype and first.shape == shape and first.data.flags.c_contiguous:
            if type(second) is CpuArray and second.dtype is dtype:
                first.storage.before_read()
                second.storage.before_read()
                data = _quiet_context().run(_ARITHMETIC[op], first.data, second.data)
                return CpuArray(backend, data, dtype, CpuStorage())
            if type(second) in (float, int) and dtype.is_floating_point and abs(second) < 1e38:
                first.storage.before_read()
                data = _quiet_context().run(_ARITHMETIC[op], first.data, float(second))
                return CpuArray(backend, data, dtype, CpuStorage())
    elif out is not None and op in _ARITHMETIC and out is operands[0] and out.dtype is dtype and dtype in _WIDE:
        second = operands[1]
        if type(second) in (float, int) and abs(second) < 1e38:
            data = write(out)
            _quiet_context().run(_ARITHMETIC[op], data, float(second), data)
            return out
    if op == "copy":
        return _copy(backend, operands[0], shape, dtype, out)
    return _apply(backend, op, operands, shape, dtype, out)


def _values(operand: Array | Scalar, dtype: DType) -> Values:
    if type(operand) is CpuArray:
        return read(operand).astype(dtype.host, copy=False)
    return np.array(operand).astype(dtype.host, copy=False)  # in two steps, so that integers wrap


def _result_strides(operands: Sequence[Array | Scalar], shape: Shape) -> Shape:
    for operand in operands:
        if type(operand) is CpuArray and operand.shape == shape:
            return layout.dense_like(shape, operand.strides)
    return layout.row_major(shape)


@quiet
def _copy(backend: Backend, source: Array | Scalar, shape: Shape, dtype: DType, out: Array | None) -> Array:
    if type(source) is CpuArray and source.dtype is dtype:
        values = read(source)
    else:
        values = convert(_values(source, dtypes.working(dtype)), dtype)
    if out is None:
        out = backend.empty(shape, dtype, _result_strides([source], shape))
    elif out.dtype is not dtype:
        values = convert(values, out.dtype)
    target = write(out)
    # NumPy 1 misses an overlap of vectors whose strides differ.
    np.copyto(target, values.copy("K") if np.may_share_memory(target, values) else values)
    return out


@quiet
def _apply(
    backend: Backend, op: str, operands: Sequence[Array | Scalar], shape: Shape, dtype: DType, out: Array | None
) -> Array:
    working = dtypes.working(dtype)
    types = (dtypes.bool_, working, working) if op == "where" else (working,) * len(operands)
    inputs = [_values(operand, wanted) for operand, wanted in zip(operands, types, strict=True)]
    formula = FORMULAS[op]
    if op in COMPARISONS:
        dtype = dtypes.bool_

    if out is not None and out.dtype is dtype and dtype not in _HALVES and op in _ARITHMETIC:
        formula(*inputs, out=write(out))  # a ufunc copes with overlap itself
        return out
    values = convert(formula(*inputs), dtype)
    if out is not None:
        np.copyto(write(out), values if out.dtype is dtype else convert(values, out.dtype))
        return out

    strides = _result_strides(operands, shape)
    result = CpuArray(backend, values, dtype, CpuStorage())
    if result.shape != shape or not layout.same_layout(shape, result.strides, strides):
        data = allocate(shape, dtype.host, strides)
        np.copyto(data, values)
        result = CpuArray(backend, data, dtype, CpuStorage())
    return result
