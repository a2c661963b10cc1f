"""The elementwise ops that every back end has, by their number of operands."""

from __future__ import annotations

UNARY = (
    *("copy", "neg", "abs", "sign", "reciprocal", "sqrt", "rsqrt", "exp", "log", "log1p", "sin", "cos"),
    *("expm1", "log2", "log10", "erf", "erfc", "erfinv"),
    *("floor", "ceil", "round", "bitwise_not", "isnan", "isinf", "isfinite"),
    *("relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "mish", "hardsigmoid", "hardswish"),
)
BINARY = (
    *("add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "atan2", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("leaky_relu", "elu"),  # (x, slope or alpha)
    *("relu_backward", "sigmoid_backward", "tanh_backward"),  # (grad, output)
    *("gelu_backward", "gelu_tanh_backward", "silu_backward", "mish_backward"),  # (grad, input)
    *("hardsigmoid_backward", "hardswish_backward"),  # (grad, input)
)
TERNARY = (
    "where",  # (condition, if true, if false)
    "clamp",  # (x, low, high)
    "softplus",  # (x, beta, threshold)
    *("leaky_relu_backward", "elu_backward"),  # (grad, input, slope or alpha)
)
ARITY = {name: count for count, names in enumerate((UNARY, BINARY, TERNARY), 1) for name in names}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite"})
