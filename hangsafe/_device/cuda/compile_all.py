"""Compiles every kernel with the NVRTC at hand, which needs no GPU: `python -m hangsafe._device.cuda.compile_all`."""

from __future__ import annotations

import re
import sys

from hangsafe._device.cuda import compiler
from hangsafe._device.elementwise import ARITY

_ARCHITECTURES = (75, 90)  # the oldest that is supported, and one that has the tensor-core instructions
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_QUICK_OPS = re.findall(r"^OP\((quick_\w+)", compiler.source("ops.cuh"), re.MULTILINE)
_INTEGER_OPS = ("copy", "abs", "add", "floor_divide", "remainder", "pow", "maximum", "lt", "where", "bitwise_not")

# Template arguments for each kernel. {T} stands for each floating-point type.
_INSTANCES = {
    "elementwise": [
        *(f"op_{op}, float32, 4, 2, float16, float32, Constant, bfloat16" for op in ARITY),
        *(f"op_{op}, float32, 8, 1, bfloat16, bfloat16, Constant, bfloat16" for op in _QUICK_OPS),
        *(
            f"op_{op}, {t}, 1, 1, {t}, {t}, {t}, {t}"
            for op in _INTEGER_OPS
            for t in ("bool", "uint8", "int64", "float64")
        ),
    ],
    "reduce": [
        "reduce_sum, Working<{T}>, {T}, {T}",
        "reduce_min, bool, bool, bool",
        "reduce_argmax, float, {T}, int64",
    ],
    "direct_conv": ["{T}, result_output", "{T}, result_image", "{T}, result_filter"],
    "gather": ["{T}, 2", "bool, 1"],
    "scatter_add": ["{T}, Working<{T}>, 4", "int32, uint64, 1"],
    "last_mentions": ["int64"],
    "count_up": ["int64"],
    "sort_runs": ["{T}", "bool", "int64"],
    "dropout": ["{T}"],
    "draw_random": ["{T}, true", "{T}, false"],
    "set_words": ["64"],
    "delay": ["150"],
    "narrow_conv": ["float16, 16, 32, false", "float16, 32, 16, true", "bfloat16, 64, 7, false"],
    "narrow_conv_filter_gradient": ["float16, 16, 32", "bfloat16, 64, 7"],
    "depthwise_conv": [
        "float16, 3, 1, 1, 4, result_output",
        "bfloat16, 5, 2, 2, 4, result_image",
        "bfloat16, 3, 2, 0, 2, result_filter",
    ],
    "pointwise_conv": ["float16, 8, 128, 3, 64", "bfloat16, 2, 64, 3, 128"],
    "pointwise_norm_apply": ["float16, 32, 6, 64, 64, true, true", "bfloat16, 32, 6, 128, -1, false, false"],
    "pointwise_norm_sums": ["float16, 32, 4, 128, 128, 0, true", "bfloat16, 32, 2, 64, 0, -1, false"],
    "pointwise_norm_input_gradient": ["float16, 32, 6, 64, 0, false", "bfloat16, 32, 6, 0, 64, true"],
    "unfold": ["float16, 2, 21, 64", "bfloat16, 3, 3, 16"],
    "norm_statistics": ["{T}, 1, 32, 8", "float16, 8, 32, 8"],
    "norm_from_moments": ["float32"],
    "norm_running_statistics": ["float32", "float64"],
    "norm_apply": ["{T}, 1, 2, no_skip, false", "float16, 8, 2, normalized_skip, true"],
    "norm_sums": ["{T}, 1, 32, 4, false, false", "float16, 8, 32, 4, true, true"],
    "norm_input_gradient": ["{T}, 1, 2, false", "float16, 8, 2, true"],
    "max_pool": ["{T}, 1, int32, 0, 0, false", "float16, 8, uint8, 3, 2, true"],
    "max_pool_backward": ["{T}, 1, int32, 0, 0, false", "float16, 8, uint8, 3, 2, true"],
    "resample": ["{T}, Working<{T}>, 1", "float32, float16, 8"],
    "finish_sums": ["4"],
    "cross_entropy": ["{T}, 1", "float16, 32"],
    "count_labels": ["float32"],
    "long_cross_entropy": ["bfloat16, 8, 4", "float32, 1, 4"],
    "cross_entropy_backward": ["{T}, 1", "float16, 8"],
    "optimize": ["{T}, Sgd", "{T}, Adam"],
    "scale_all": ["{T}"],
    "partial_norms": ["{T}"],
}


def instances_in(file: str) -> list[str]:
    """A kernel that the table lacks is a KeyError, so none goes unchecked."""
    names = re.findall(r"(\w+)\(Mark mark\b", compiler.source(file))
    return sorted({f"{name}<{given.format(T=t)}>" for name in names for given in _INSTANCES[name] for t in _FLOATS})


def main() -> int:
    major, minor = compiler.version()
    for path in sorted(compiler.SOURCES.glob("*.cu")):
        instances = instances_in(path.name)
        for architecture in _ARCHITECTURES:
            compiler.compile_instances(path.name, instances, architecture)
        print(f"NVRTC {major}.{minor}: {path.name}: {len(instances)} instances, for sm_75 and sm_90")
    return 0


if __name__ == "__main__":
    sys.exit(main())
