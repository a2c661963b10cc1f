"""A captured step's large 16-bit matrix products, through cuBLASLt.

It can add a bias, give float32, and offers several kernels, which are timed once and remembered on disk. All of that is
set up for each shape, so it is only for steps, whose shapes repeat.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from hangsafe import _native
from hangsafe._base import settings
from hangsafe._device import dtypes
from hangsafe._device.cuda import cudnn_plans, disk_cache, libraries
from hangsafe._device.cuda.driver import CudaError
from hangsafe._device.cuda.stream import Queue, Stream
from hangsafe._device.dtypes import DType

DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
COMPUTE_32F = 68
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8  # cublasLtMatmulDescAttributes_t
_ADD_BIAS = 4  # cublasLtEpilogue_t
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENT_OF_A = 1, 3, 5  # cublasLtMatmulPreferenceAttributes_t; B, C and D follow A
_IN_COMPUTE_TYPE = 2  # cublasLtReductionScheme_t: the parts of a split sum are not rounded
_WORKSPACE = 32 << 20
_CANDIDATES = 16
_ALIGNMENT = 16


class Problem(NamedTuple):
    """Column-major, as cuBLAS has it. Every address is a multiple of 16."""

    sizes: tuple[int, int, int]  # m, n and k
    transposed: tuple[bool, bool]
    pitches: tuple[int, int, int]
    dtype: DType
    result_type: DType
    has_bias: bool


class _Heuristic(ctypes.Structure):  # cublasLtMatmulHeuristicResult_t
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(libraries.load("cublasLt"), name)(*arguments):
        raise CudaError(f"{name} failed with cublasStatus_t {status}")


def _create(name: str, *arguments: Any) -> c_void_p:
    made = c_void_p()
    _call(name, byref(made), *arguments)
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"cublasLt{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _describe(problem: Problem, bias: int) -> c_void_p:
    operation = _create("cublasLtMatmulDescCreate", COMPUTE_32F, DATA_TYPES[dtypes.float32])
    for attribute, transposed in zip((_TRANSPOSE_A, _TRANSPOSE_B), problem.transposed, strict=True):
        _set("MatmulDesc", operation, attribute, c_int(transposed))
    if problem.has_bias:
        _set("MatmulDesc", operation, _EPILOGUE, c_int(_ADD_BIAS))
        _set("MatmulDesc", operation, _BIAS_POINTER, c_void_p(bias))
    return operation


class _Plan(NamedTuple):
    problem: Problem
    handle: c_void_p
    layouts: list[c_void_p]
    heuristic: _Heuristic

    @property
    def workspace(self) -> int:
        return self.heuristic.workspace

    def run(self, queue: Queue, addresses: tuple[int, ...]) -> None:
        """`addresses` are those of a, b, the result and the bias."""
        a, b, out = zip(map(c_void_p, addresses), self.layouts, strict=False)
        memory = queue.allocate(max(self.workspace, 1))
        arrays = byref(c_float(1)), *a, *b, byref(c_float(0)), *out, *out
        means = byref(self.heuristic), c_void_p(memory.ptr), c_size_t(self.workspace), c_void_p(queue.lane.handle)
        operation = _describe(self.problem, addresses[3])  # its own, since threads share the plan
        try:
            with queue.library_call("matmul"):
                _call("cublasLtMatmul", self.handle, operation, *arrays, *means)
        finally:
            _call("cublasLtMatmulDescDestroy", operation)


def multiply(queue: Queue, problem: Problem, addresses: tuple[int, ...]) -> bool:
    """False if cuBLASLt has no kernel for it."""
    plans = queue.backend.plans
    if problem not in plans:
        with _native.work("tuning a matrix product"):
            plans[problem] = _choose(queue, problem, addresses)
    if plans[problem] is not None:
        plans[problem].run(queue, addresses)
    return plans[problem] is not None


def _candidates(queue: Queue, problem: Problem, bias: int) -> list[_Plan]:
    plans, (m, n, k) = queue.backend.plans, problem.sizes
    if "cublasLt" not in plans:
        plans["cublasLt"] = _create("cublasLtCreate")
    handle = plans["cublasLt"]
    shapes = (k, m) if problem.transposed[0] else (m, k), (n, k) if problem.transposed[1] else (k, n), (m, n)
    types = problem.dtype, problem.dtype, problem.result_type
    layouts = [
        _create("cublasLtMatrixLayoutCreate", DATA_TYPES[dtype], *map(c_uint64, shape), c_int64(pitch))
        for dtype, shape, pitch in zip(types, shapes, problem.pitches, strict=True)
    ]
    preference, operation = _create("cublasLtMatmulPreferenceCreate"), _describe(problem, bias)
    _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE))
    _set("MatmulPreference", preference, _REDUCTIONS, c_int(_IN_COMPUTE_TYPE))
    for matrix in range(4):
        _set("MatmulPreference", preference, _ALIGNMENT_OF_A + matrix, c_int(_ALIGNMENT))
    found, count = (_Heuristic * _CANDIDATES)(), c_int()
    status = libraries.load("cublasLt").cublasLtMatmulAlgoGetHeuristic(
        handle, operation, *layouts, layouts[2], preference, _CANDIDATES, found, byref(count)
    )
    _call("cublasLtMatmulPreferenceDestroy", preference)
    _call("cublasLtMatmulDescDestroy", operation)
    return [] if status else [_Plan(problem, handle, layouts, each) for each in found[: count.value]]


def _choose(queue: Queue, problem: Problem, addresses: tuple[int, ...]) -> _Plan | None:
    plans = _candidates(queue, problem, addresses[3])
    if len(plans) < 2 or not settings.current().tuning:
        return plans[0] if plans else None
    key = f"{queue.gpu.name} {libraries.load('cublasLt').cublasLtGetVersion()} {problem}"
    remembered = disk_cache.read("plans", key)
    if remembered or not isinstance(queue, Stream):
        return next((plan for plan in plans if bytes(plan.heuristic.algorithm) == remembered), plans[0])
    best = cudnn_plans.fastest(queue, plans, addresses)
    disk_cache.write("plans", key, bytes(best.heuristic.algorithm))
    return best
