"""Pools, resizing and padding."""

import numpy as np
import pytest

from tests.reference import ALL_FLOATS, LAYOUTS, Input, cases, check, integers, uniform

WINDOWS = {
    "2x2-c8": ((2, 8, 8, 8), {"kernel_size": 2}),
    "2x2-rest-c1": ((3, 1, 7, 9), {"kernel_size": 2}),
    "overlapping-c64": ((2, 64, 9, 8), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "stride1-c19": ((1, 19, 6, 7), {"kernel_size": 5, "stride": 1, "padding": 2}),
    "gaps-c130": ((1, 130, 8, 7), {"kernel_size": 2, "stride": 3}),
    "unequal-c5": ((2, 5, 9, 11), {"kernel_size": (3, 2), "stride": (1, 2), "padding": (1, 0)}),
    "ceil-c3": ((2, 3, 8, 6), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    "ceil-drops-a-window": ((1, 16, 5, 5), {"kernel_size": 2, "stride": 2, "padding": 1, "ceil_mode": True}),
    "over-256-taps": ((2, 8, 19, 36), {"kernel_size": 18}),
    "unbatched": ((3, 6, 6), {"kernel_size": 2}),
    "empty-batch": ((0, 3, 6, 6), {"kernel_size": 2}),
    "large": ((5, 16, 45, 47), {"kernel_size": 3, "stride": 2, "padding": 1}),
}
ADAPTIVE = {
    "global-c64": ((3, 64, 7, 7), 1),
    "global-large-c5": ((2, 5, 61, 67), 1),
    "even-c16": ((2, 16, 12, 12), 6),
    "uneven-c19": ((2, 19, 11, 13), (3, 6)),
    "enlarging-c3": ((2, 3, 3, 2), (7, 5)),
    "one-side": ((2, 8, 5, 7), (None, 2)),
}
RESIZES = {
    "double-c8": ((2, 8, 5, 4), {"scale_factor": 2}),
    "enlarge-c19": ((2, 19, 5, 7), {"size": (17, 12)}),
    "shrink-c3": ((2, 3, 17, 13), {"size": (5, 6)}),
    "mixed-c130": ((1, 130, 4, 9), {"size": (7, 4)}),
    "fraction-c1": ((2, 1, 7, 9), {"scale_factor": (1.7, 0.6)}),
    "from-one-pixel-c64": ((2, 64, 1, 1), {"size": (6, 5)}),
    "to-one-pixel-c5": ((2, 5, 6, 5), {"size": 1}),
    "same-size-c16": ((1, 16, 4, 5), {"size": (4, 5)}),
    "large": ((2, 19, 8, 8), {"size": (57, 57)}),
}
MODES = {
    "nearest": {"mode": "nearest"},
    "bilinear": {"mode": "bilinear"},
    "aligned": {"mode": "bilinear", "align_corners": True},
}


def image(shape, values=None):
    return Input(shape, values, layout="channels_last")


@cases(WINDOWS)
@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
def test_pool(device, pool, case):
    shape, options = case
    check(device, lambda m, x: getattr(m.F, pool)(x, **options), image(shape))


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_average_without_the_padding(device, ceil_mode):
    check(device, lambda m, x: m.F.avg_pool2d(x, 3, 2, 1, ceil_mode, count_include_pad=False), image((2, 5, 8, 7)))


def test_dilated_max(device):
    check(device, lambda m, x: m.F.max_pool2d(x, 3, 2, 1, dilation=(2, 3)), image((2, 8, 11, 12)))


def test_max_ignores_the_padding(device):
    check(device, lambda m, x: m.F.max_pool2d(x, 3, 2, 1), image((2, 8, 5, 5), uniform(-9, -1)))


def test_first_of_equal_maxima_gets_the_gradient(device):
    check(device, lambda m, x: m.F.max_pool2d(x, 3, 2, 1), image((2, 8, 7, 7), integers(0, 2)))


@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
def test_nan_and_inf_stay_in_their_windows(device, pool):
    def values(rng, shape):
        x = rng.standard_normal(shape)
        x[0, 0, 1, 1], x[0, 1, 2, 3], x[0, 2, :2, :2] = np.nan, np.inf, -np.inf
        return x

    check(device, lambda m, x: getattr(m.F, pool)(x, 2), image((1, 8, 6, 6), values))


@cases(ADAPTIVE)
@pytest.mark.parametrize("pool", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_adaptive_pool(device, pool, case):
    shape, size = case
    check(device, lambda m, x: getattr(m.F, pool)(x, size), image(shape))


@cases(RESIZES)
@pytest.mark.parametrize("mode", MODES)
def test_interpolate(device, mode, case):
    shape, options = case
    check(device, lambda m, x: m.F.interpolate(x, **options, **MODES[mode]), image(shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@cases(
    {
        "max": lambda m, x: m.F.max_pool2d(x, 3, 2, 1),
        "average": lambda m, x: m.F.avg_pool2d(x, 3, 2, 1),
        "bilinear": lambda m, x: m.F.interpolate(x, scale_factor=2, mode="bilinear"),
    }
)
def test_layouts(device, case, layout):
    check(device, case, Input((2, 8, 5, 6), layout=layout), dtypes=ALL_FLOATS)


@cases(
    {
        "last": lambda m, x: m.F.pad(x, (1, 2)),
        "value": lambda m, x: m.F.pad(x, (0, 3, 2, 1), value=-1.5),
        "channels": lambda m, x: m.F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 4, 4)),
        "crop": lambda m, x: m.F.pad(x, (-1, 2, 1, -2)),
    }
)
def test_pad(device, case):
    check(device, case, image((2, 3, 5, 6)))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_some_channels_into_a_concatenation(device, mode):
    def join(m, x, skip):
        return m.cat([skip, m.F.interpolate(x[:, 8:], scale_factor=2.0, mode=mode)], 1)

    check(device, join, Input((2, 24, 5, 3), layout="channels_last"), Input((2, 8, 10, 6), layout="channels_last"))
