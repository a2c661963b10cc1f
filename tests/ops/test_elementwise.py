import operator

import numpy as np
import pytest

from tests.reference import ALL_FLOATS, ALL_TYPES, INTEGERS, LAYOUTS, Input, cases, check, given, integers, uniform

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 3.0, -3.0]
POSITIVE = uniform(0.25, 4)
WIDE = uniform(-5, 5)

FUNCTIONS = {
    **dict.fromkeys(["neg", "abs", "sign", "exp", "sin", "cos", "floor", "ceil", "round", "square"], WIDE),
    **dict.fromkeys(["sigmoid", "tanh"], WIDE),
    **dict.fromkeys(["reciprocal", "sqrt", "rsqrt", "log", "log1p"], POSITIVE),
}
ACTIVATIONS = {
    "relu": lambda m, x: m.F.relu(x),
    "relu6": lambda m, x: m.F.relu6(x * 2),
    "leaky_relu": lambda m, x: m.F.leaky_relu(x, 0.2),
    "elu": lambda m, x: m.F.elu(x, 0.7),
    "gelu": lambda m, x: m.F.gelu(x),
    "gelu_tanh": lambda m, x: m.F.gelu(x, approximate="tanh"),
    "silu": lambda m, x: m.F.silu(x),
    "mish": lambda m, x: m.F.mish(x),
    "hardswish": lambda m, x: m.F.hardswish(x),
    "hardtanh": lambda m, x: m.F.hardtanh(x, -2.0, 1.5),
    "relu-in-place": lambda m, x: m.F.relu(x * 2, inplace=True),
    "silu-in-place": lambda m, x: m.F.silu(x * 2, inplace=True),
    "softplus": lambda m, x: m.F.softplus(x, 2.0, 4.0),
}
ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
BROADCASTS = {
    "row": ((7, 19), (19,)),
    "outer": ((5, 1, 3), (4, 1)),
    "channel": (Input((3, 16, 5, 4), layout="channels_last"), (16, 1, 1)),
    "smaller-first": ((1, 5, 1, 1), Input((2, 5, 3, 4), layout="channels_last")),
    "two-layouts": (Input((2, 8, 3, 5), layout="channels_last"), (2, 8, 3, 5)),
    "0d": ((), ()),
    "0d-and-matrix": ((), (3, 4)),
    "empty": ((0, 3), (1, 3)),
    "six-axes": ((2, 1, 3, 1, 2, 3), (3, 1, 2, 1, 3)),
    "large": ((300007,), (300007,)),
    "large-strided": (Input((523, 301), layout="transposed"), (523, 1)),
}


def nonzero(rng, shape):
    return rng.integers(1, 9, shape) * rng.choice([-1, 1], shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(device, name):
    def function(m, x):
        return getattr(m, name)(x)

    slack = 6 if name in ("sigmoid", "tanh") else 1  # their slopes come from the rounded output, as in PyTorch
    check(device, function, Input((7, 37), FUNCTIONS[name]), dtypes=ALL_FLOATS, slack=slack)
    check(device, function, given(SPECIAL), grad=False)


@cases(ACTIVATIONS)
def test_activation(device, case):
    check(device, case, Input((7, 37), WIDE), dtypes=ALL_FLOATS)
    check(device, case, given([-200.0, -30.0, 0.0, 30.0, 200.0]))
    check(device, case, given([np.nan, 1.0]), grad=False)


def test_hardsigmoid(device):
    # PyTorch's slope is a float32 sixth, even in float64.
    check(device, lambda m, x: m.F.hardsigmoid(x), Input((7, 37), WIDE))


def test_relu_stops_an_infinite_gradient(device):
    check(device, lambda m, x, y: m.F.relu(x) * y, given([-1.0, 2.0]), given([np.inf, 1.0], grad=False))


def test_classifying_floats(device):
    check(device, lambda m, x: (m.isnan(x), m.isinf(x), m.isfinite(x)), given(SPECIAL), dtypes=ALL_FLOATS)


def test_functions_of_integers(device):
    def functions(m, x):
        return -x, abs(x), m.sign(x), m.floor(x), m.F.relu(x), ~x, m.isnan(x), m.isfinite(x), m.sin(x), m.sigmoid(x)

    check(device, functions, (37,), dtypes=["uint8", "int32", "int64"])


@cases(ARITHMETIC)
def test_arithmetic(device, case):
    check(device, lambda m, x, y: case(x, y), (5, 13), Input((5, 13), POSITIVE), dtypes=ALL_FLOATS)
    check(device, lambda m, x, y: case(x, y), (67,), Input((67,), nonzero), dtypes=["int8", "int32", "int64"])
    pairs = given([SPECIAL]), given([[value] for value in SPECIAL])
    check(device, lambda m, x, y: case(x, y), *pairs, grad=False)


@cases(ARITHMETIC)
def test_arithmetic_with_numbers(device, case):
    check(device, lambda m, x: case(x, 0.3), (5, 13), dtypes=(*ALL_FLOATS, "int32"))
    check(device, lambda m, x: case(3, x), Input((5, 13), uniform(1, 4)), dtypes=(*ALL_FLOATS, "uint8", "int64"))


def test_a_number_is_not_rounded_to_float16_first(device):
    check(device, lambda m, x: x * 131072.0, Input((19,), uniform(0.01, 0.4)), dtypes=["float16"], grad=False)


def test_large_integers_stay_exact(device):
    def function(m, x):
        return x + (2**53 + 1), x * 3, x == 2**60 + 1, x // 3, x.sum(), x.max()

    check(device, function, given([2**60 + 1, 2**60, -(2**55) - 1]), dtypes=["int64"])


@cases(BROADCASTS)
def test_broadcasting(device, case):
    check(device, lambda m, x, y: x * y, *case)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    x = Input((3, 8, 5, 4), layout=layout)
    check(device, lambda m, x, y: m.F.relu(x - y), x, x.shape, dtypes=ALL_FLOATS)


@pytest.mark.parametrize(
    "pair",
    ["float16 float32", "float16 bfloat16", "float64 float32", "int64 float16", "uint8 int8", "bool float32"],
)
def test_mixed_types(device, pair):
    first, second = pair.split()
    inputs = Input((4, 9), dtype=first), Input((9,), dtype=second)
    check(device, lambda m, x, y: (x * y, x < y), *inputs, dtypes=[second])


def test_a_0d_tensor_does_not_widen_the_result(device):
    check(device, lambda m, x, y: x * y, (4, 9), given(1.5, dtype="float64", grad=False))


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod], ids=["floor_divide", "remainder"])
def test_division_rounds_down(device, divide):
    def function(m, x, y):
        return divide(x, y), divide(x, 3), divide(x, -2)

    x = Input((9, 11), integers(-40, 40))
    check(device, function, x, Input((11,), nonzero), dtypes=(*ALL_FLOATS, "int8", "int32", "int64"), grad=False)


def test_remainder_gradient(device):
    check(device, lambda m, x, y: x % y, Input((33,), WIDE), Input((33,), POSITIVE))


@cases(
    {
        "tensors": (lambda m, x, y: x**y, Input((5, 7), POSITIVE), (7,)),
        "square": (lambda m, x: x**2, (5, 7)),
        "cube": (lambda m, x: x**3, (5, 7)),
        "zeroth": (lambda m, x: x**0, given([0.0, 2.0, -1.0])),
        "inverse-root": (lambda m, x: x**-0.5, Input((5, 7), POSITIVE)),
        "of-a-number": (lambda m, x: 2**x, (5, 7)),
    }
)
def test_pow(device, case):
    check(device, *case, dtypes=ALL_FLOATS)


def test_integer_pow(device):
    check(device, lambda m, x, y: (x**y, x**3), (9, 1), given([-3, -2, 0, 1, 2, 7]), dtypes=["int32", "int64"])


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extreme_of_two(device, name):
    def function(m, x, y):
        return getattr(m, name)(x, y)

    with_ties = Input((7, 9), integers(0, 4))
    check(device, function, with_ties, with_ties, dtypes=(*ALL_FLOATS, "int64"))
    check(device, function, given([SPECIAL]), given([[value] for value in SPECIAL]), grad=False)


def test_comparisons(device):
    def function(m, x, y):
        return [compare(x, other) for compare in COMPARISONS for other in (y, 1.5)]

    check(device, function, given([SPECIAL]), given([[value] for value in SPECIAL]), dtypes=ALL_FLOATS)
    check(device, function, (7, 9), (9,), dtypes=["uint8", "int64", "bool"])


def test_bitwise(device):
    check(device, lambda m, x, y: (x & y, x | y, x ^ y, ~x, x + y, x * y), (7, 9), (9,), dtypes=(*INTEGERS, "bool"))


def test_where(device):
    condition = Input((5, 1, 7), dtype="bool")
    check(device, lambda m, x, y, c: m.where(c, x, y), (5, 3, 7), (3, 1), condition, dtypes=(*ALL_FLOATS, "int64"))
    check(device, lambda m, x: m.where(m.isfinite(x), x, -2.0), given(SPECIAL))


def test_masked_fill(device):
    check(device, lambda m, x, mask: x.masked_fill(mask, -np.inf), (5, 7), Input((7,), dtype="bool"))


@cases(
    {
        "both": (lambda m, x: x.clamp(-2, 3), Input((41,), WIDE)),
        "low": (lambda m, x: x.clamp(min=1), Input((41,), WIDE)),
        "high": (lambda m, x: x.clamp(max=1), Input((41,), WIDE)),
        "crossed": (lambda m, x: x.clamp(3, -2), Input((41,), WIDE)),
    }
)
def test_clamp(device, case):
    check(device, *case, dtypes=(*ALL_FLOATS, "int32"))


def test_clamp_keeps_nan(device):
    check(device, lambda m, x: x.clamp(-1, 2), given(SPECIAL), grad=False)


@pytest.mark.parametrize("target", ALL_TYPES)
def test_cast(device, target):
    def cast(m, x):
        return x.to(getattr(m, target))

    x = Input((3, 23), lambda rng, shape: rng.uniform(0, 100, shape) * rng.integers(0, 2, shape), layout="transposed")
    check(device, cast, x, dtypes=["float32", "bfloat16", "int64", "bool"])


def test_casts_round_as_pytorch_does(device):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.0, 65520.0, 3.4e38, 1e-7, 1e-40]

    def casts(m, x):
        return x.half(), x.bfloat16(), x.bool()

    check(device, casts, given([*ties, *SPECIAL]), dtypes=["float32"], grad=False, slack=0)
    check(device, lambda m, x: (x.long(), x.int()), given([-2.75, -0.5, 0.5, 2.75]))


@cases(
    {
        "add": lambda x, y: x.add_(y, alpha=-0.5),
        "sub": operator.isub,
        "mul": operator.imul,
        "div": operator.itruediv,
        "copy": lambda x, y: x.copy_(y),
        "fill": lambda x, y: x.fill_(2.5),
        "pow": lambda x, y: x.pow_(2),
        "masked_fill": lambda x, y: x.masked_fill_(y > 2, 3.0),
        "zero": lambda x, y: x.zero_(),
        "clamp": lambda x, y: x.clamp_(-0.5, 0.25),
    }
)
def test_in_place(device, case):
    y = Input((7,), POSITIVE)
    check(device, lambda m, x, y: case(x, y), Input((5, 7), layout="strided"), y, grad=False)
    check(device, lambda m, x, y: case(x * 2, y), (5, 7), y)


def test_in_place_keeps_the_type(device):
    check(device, lambda m, x, y: x.add_(y), (5, 7), Input((7,), dtype="float64"), grad=False)


@cases(
    {
        "shifted": (lambda m, x: x[1:].add_(x[:-1]), lambda m, x: x[1:].add_(x[:-1].clone())),
        "transposed": (lambda m, x: x.copy_(x.T), lambda m, x: x.copy_(x.T.clone())),
        "own-row": (lambda m, x: x.mul_(x[0]), lambda m, x: x.mul_(x[0].clone())),
        "two-steps": (lambda m, x: x[0, 1:6].copy_(x[0, :10:2]), lambda m, x: x[0, 1:6].copy_(x[0, :10:2].clone())),
    }
)
def test_in_place_with_overlap(device, case):
    function, reference = case
    check(device, function, (257, 257), reference=reference, dtypes=["float32", "float16"], grad=False)


def test_integer_ops_in_place(device):
    def function(m, x, y):
        updates = operator.ifloordiv, operator.imod, operator.iand, operator.ior, operator.ixor
        return [update(x.clone(), y) for update in updates]

    check(device, function, (5, 7), Input((7,), nonzero), dtypes=["int32", "int64"])


def test_div_with_rounding(device):
    inputs = Input((9, 11), integers(-40, 40)), Input((11,), nonzero)
    check(device, lambda m, x, y: m.div(x, y, rounding_mode="floor"), *inputs, dtypes=["float32", "int64"], grad=False)


def test_clamp_between_tensors(device):
    check(device, lambda m, x, low, high: m.clamp(x, low, high), (5, 7), (7,), Input((5, 1), uniform(0.5, 2)))


def test_closeness(device):
    def function(m, x, y):
        wholes = m.equal(x, x), m.equal(x, y), m.allclose(x, x), m.allclose(x, x, equal_nan=True)
        return m.isclose(x, y.T, rtol=0.3, atol=0.1), m.tensor(wholes, device=m.device)

    check(device, function, given([SPECIAL]), given([SPECIAL[::-1]]), grad=False)
