import numpy as np
import pytest

from tests.reference import ALL_FLOATS, LAYOUTS, Input, cases, check, given, integers, uniform

AXES = {
    "all": ((7, 19), (0, 1)),
    "rows": ((33, 130), (1,)),
    "columns": ((130, 33), (0,)),
    "middle": ((3, 64, 5), (1,)),
    "apart": ((4, 5, 6, 7), (0, -2)),
    "channels": (Input((5, 19, 7, 3), layout="channels_last"), (0, 2, 3)),
    "pixels": (Input((3, 64, 7, 7), layout="channels_last"), (2, 3)),
    "length-one": ((5, 1, 3), (1,)),
    "no-results": ((0, 5), (1,)),
    "long": ((400009,), (0,)),
    "few-long-rows": ((3, 40009), (1,)),
    "few-long-columns": ((40009, 3), (0,)),
    "many-short-rows": ((40009, 3), (1,)),
}
LINES = {
    "rows": ((9, 130), 1),
    "columns": ((130, 9), 0),
    "channels": (Input((2, 19, 5, 7), layout="channels_last"), 1),
    "long": ((2, 70001), -1),
}


@cases(AXES)
def test_sum(device, case):
    x, axes = case
    check(device, lambda m, x: x.sum(axes), x, dtypes=ALL_FLOATS)


@cases(AXES)
def test_amax(device, case):
    x, axes = case
    check(device, lambda m, x: x.amax(axes, keepdim=True), x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    def reductions(m, x):
        return x.mean((0, 2), keepdim=True), x.argmax(1), x.argmin(), x.detach().amin((1, 3))

    check(device, reductions, Input((3, 8, 5, 4), layout=layout), dtypes=ALL_FLOATS)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
def test_whole_tensor(device, name):
    for shape in [(), (5, 67)]:
        check(device, lambda m, x: getattr(m, name)(x), shape, dtypes=ALL_FLOATS)


@cases(LINES)
@pytest.mark.parametrize("name", ["max", "min"])
def test_extreme_and_its_position(device, name, case):
    x, dim = case
    check(device, lambda m, x: getattr(x, name)(dim), x)


def test_first_of_equals_wins(device):
    def positions(m, x):
        return x.argmax(0), x.argmin(1), x.argmax(), x.argmin()

    check(device, positions, Input((300, 301), integers(0, 40)), dtypes=["float32", "float16", "uint8", "int64"])


def test_equal_maxima_share_the_gradient(device):
    check(device, lambda m, x: (x.amax(1), x.min()), Input((5, 9), integers(0, 3)), slack=2)


def test_nan_and_inf(device):
    def reductions(m, x):
        return x.sum(1), x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), x.max(), x.argmax()

    rows = [[1, np.nan, 3, np.nan], [-np.inf] * 4, [np.inf] * 4, [1, np.inf, -np.inf, 0], [-4, -2, -3, -2]]
    check(device, reductions, given(rows), dtypes=ALL_FLOATS, grad=False)


def test_nothing_to_add(device):
    check(device, lambda m, x: (x.sum(0), x.sum(), x.mean(0)), (0, 3))


def test_integers(device):
    def reductions(m, x):
        return x.sum(), x.sum(0), x.amax(1), x.min(), x.any(), x.all(1)

    check(device, reductions, (67, 5), dtypes=["bool", "int16", "int32", "int64"])
    check(device, lambda m, x: (x.sum(), x.max()), Input((999,), integers(-128, -100)), dtypes=["int8"])


def test_sum_in_a_wider_type(device):
    check(device, lambda m, x: x.sum(0, dtype=m.float32), Input((999, 3), uniform(0, 999)), dtypes=["float16"])


def test_long_sums_neither_drift_nor_overflow(device):
    check(device, lambda m, x: x.mean(0), Input((200003, 2), uniform(100, 101)), grad=False)


@pytest.mark.parametrize("name", ["var", "std"])
@cases({"all": {}, "rows": {"dim": 1}, "biased": {"dim": (0, 2), "correction": 0, "keepdim": True}})
def test_spread(device, name, case):
    check(device, lambda m, x: getattr(x, name)(**case), Input((5, 19, 3), uniform(2, 6)), dtypes=ALL_FLOATS, slack=2)


@cases({"all": {}, "rows": {"dim": 1}, "one": {"p": 1}, "three": {"p": 3, "dim": 0}, "inf": {"p": np.inf, "dim": -1}})
def test_norm(device, case):
    check(device, lambda m, x: m.norm(x, **case), (5, 19), dtypes=ALL_FLOATS, slack=2)


@pytest.mark.parametrize(("dim", "largest"), [(1, True), (0, False)])
def test_topk(device, dim, largest):
    distinct = Input((7, 19), lambda rng, shape: rng.permutation(7 * 19).reshape(shape) - 60)
    check(device, lambda m, x: x.topk(5, dim, largest), distinct, dtypes=["float32", "float16", "int64"])
