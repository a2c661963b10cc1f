import numpy as np
import pytest

import hangsafe as hs
from hangsafe._device import backends
from hangsafe.nn import functional as F
from tests.reference import ALL_FLOATS, LAYOUTS, Input, cases, check

# input, weight, options
CONVOLUTIONS = {
    "1to1": ((1, 1, 5, 5), (1, 1, 3, 3), {}),
    "1to16": ((3, 1, 9, 7), (16, 1, 3, 3), {"padding": 1}),
    "3to64-stem": ((2, 3, 23, 19), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "5to19": ((3, 5, 7, 9), (19, 5, 3, 3), {"padding": 1}),
    "8to8": ((2, 8, 8, 8), (8, 8, 3, 3), {"padding": 1}),
    "16to3": ((2, 16, 7, 5), (3, 16, 3, 3), {}),
    "19to1": ((2, 19, 6, 5), (1, 19, 3, 3), {"padding": 1}),
    "64to64": ((2, 64, 7, 7), (64, 64, 3, 3), {"padding": 1}),
    "130to5": ((1, 130, 5, 4), (5, 130, 3, 3), {"padding": 1}),
    "pointwise": ((2, 64, 5, 7), (130, 64, 1, 1), {}),
    "pointwise-stride": ((2, 16, 8, 7), (32, 16, 1, 1), {"stride": 2}),
    "pointwise-padded": ((2, 5, 4, 3), (8, 5, 1, 1), {"padding": (2, 1)}),
    "one-pixel": ((3, 64, 1, 1), (19, 64, 1, 1), {}),
    "one-output": ((2, 8, 4, 5), (16, 8, 4, 5), {}),
    "stride-leaves-a-rest": ((2, 16, 10, 12), (8, 16, 3, 3), {"stride": 2}),
    "stride-over-kernel": ((2, 3, 11, 11), (5, 3, 2, 2), {"stride": 3}),
    "dilated": ((2, 16, 9, 9), (16, 16, 3, 3), {"padding": 4, "dilation": 4}),
    "unequal-sides": ((2, 5, 11, 13), (3, 5, 2, 3), {"stride": (2, 1), "padding": (0, 2), "dilation": (3, 2)}),
    "same": ((2, 3, 6, 7), (8, 3, 3, 5), {"padding": "same", "dilation": (2, 1)}),
    "valid": ((2, 3, 6, 7), (8, 3, 3, 3), {"padding": "valid"}),
    "groups": ((2, 16, 7, 7), (32, 8, 3, 3), {"padding": 1, "groups": 2}),
    "groups-odd": ((2, 15, 7, 6), (6, 5, 3, 2), {"stride": 2, "groups": 3}),
    "depthwise": ((2, 64, 7, 7), (64, 1, 3, 3), {"padding": 1, "groups": 64}),
    "depthwise-stride": ((2, 19, 9, 8), (19, 1, 5, 3), {"stride": 2, "padding": 2, "dilation": (1, 2), "groups": 19}),
    "depthwise-halving": ((3, 12, 11, 14), (12, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 12}),
    "depthwise-unpadded": ((2, 8, 10, 13), (8, 1, 3, 3), {"stride": 2, "groups": 8}),
    "depthwise-5x5": ((5, 100, 9, 14), (100, 1, 5, 5), {"padding": 2, "groups": 100}),
    "depthwise-5x5-halving": ((2, 48, 14, 9), (48, 1, 5, 5), {"stride": 2, "padding": 2, "groups": 48}),
    "patches": ((2, 3, 18, 24), (8, 3, 8, 8), {"stride": 8, "padding": (1, 0)}),
    "long-stride": ((4, 48, 72, 14), (64, 48, 16, 1), {"stride": (16, 1)}),
    "whole-patches": ((2, 3, 32, 24), (8, 3, 16, 8), {"stride": (16, 8)}),
    "depthwise-doubling": ((2, 5, 7, 7), (10, 1, 3, 3), {"groups": 5}),
    "one-output-per-group": ((2, 12, 5, 5), (4, 3, 3, 3), {"groups": 4}),
    "unbatched": ((3, 6, 5), (5, 3, 3, 3), {"padding": 1}),
    "empty-batch": ((0, 3, 6, 5), (5, 3, 3, 3), {"padding": 1}),
    "many-images": ((17, 16, 18, 18), (16, 16, 3, 3), {"padding": 1}),
    "16to16-tall": ((2, 16, 19, 32), (16, 16, 3, 3), {"padding": 1}),
    "32to32": ((3, 32, 11, 13), (32, 32, 3, 3), {"padding": 1}),
    "64to64-wide": ((1, 64, 3, 22), (64, 64, 3, 3), {"padding": 1}),
    "64to64-many-images": ((9, 64, 8, 8), (64, 64, 3, 3), {"padding": 1}),
    "4to8-tall-window": ((2, 4, 15, 9), (8, 4, 7, 4), {"stride": (3, 2), "padding": (2, 1)}),
    "3to8-stride-1": ((1, 3, 9, 40), (8, 3, 7, 7), {"padding": 3}),
    "large-image": ((1, 16, 135, 131), (8, 16, 3, 3), {"stride": 2, "padding": 1}),
}


@cases(CONVOLUTIONS)
def test_conv2d(device, case):
    shape, weight, options = case
    x = Input(shape, layout="channels_last")
    check(device, lambda m, x, w: m.F.conv2d(x, w, **options), x, weight, tf32=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [3, 16])
def test_conv2d_layouts_and_bias(device, layout, channels):
    inputs = [Input(shape, layout=layout) for shape in [(2, channels, 6, 5), (8, channels, 3, 3), (8,)]]
    check(device, lambda m, x, w, b: m.F.conv2d(x, w, b, padding=1), *inputs, dtypes=ALL_FLOATS, tf32=True)


@pytest.mark.parametrize("frozen", [0, 1])
def test_conv2d_with_one_gradient(device, frozen):
    inputs = [Input(shape, grad=number != frozen) for number, shape in enumerate([(2, 8, 5, 5), (8, 8, 3, 3)])]
    check(device, lambda m, x, w: m.F.conv2d(x, w), *inputs, tf32=True)


def test_conv2d_under_a_broadcast_gradient(device):
    check(device, lambda m, x, w: m.F.conv2d(x, w).sum((2, 3)), (3, 8, 5, 5), (16, 8, 3, 3), tf32=True)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("channels", [3, 16])
def test_conv2d_rounds_a_master_weight_under_autocast(device, half, channels):
    def mixed(m, x, w):
        with m.autocast(device, dtype=getattr(m, half)):
            return m.F.conv2d(x, w, padding=1)

    def plain(m, x, w):
        return m.F.conv2d(x, w.to(x.dtype), padding=1)

    weight = Input((19, channels, 3, 3), dtype="float32", layout="channels_last")
    check(device, mixed, (2, channels, 6, 7), weight, reference=plain, dtypes=[half])


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 16, 19, 15), 1), ((3, 32, 9, 16), 1), ((2, 64, 9, 7), 1), ((9, 76, 9, 7), 76)], ids=str
)
def test_batch_norm_after_a_narrow_convolution(device, shape, groups, changed):
    """On a GPU the convolution leaves the sums that the norm needs, which must not be used once its result changes."""

    def layer(m, x, w):
        y = m.F.conv2d(x, w, padding=1, groups=groups)
        if changed:
            y[0] = 7
        return m.F.batch_norm(y, None, None, training=True)

    check(device, layer, shape, (shape[1], shape[1] // groups, 3, 3), grad=False, tf32=True, slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [hs.float16, hs.bfloat16])
@pytest.mark.parametrize("depth, filters", [(64, 64), (64, 256), (64, 384), (128, 64), (128, 512)])
def test_a_large_pointwise_convolution_and_the_statistics_that_it_leaves(depth, filters, dtype):
    """Small whole numbers make every sum exact. The last tile is ragged, and blocks differ in their number of tiles."""
    width = 37 * backends.get("cuda").gpu.multiprocessors + 1
    random = np.random.default_rng(0)
    x = random.integers(-1, 3, (3, depth, 11, width)).astype(np.float32)
    weight = random.integers(-1, 2, (filters, depth)).astype(np.float32)
    expected = np.einsum("nchw,fc->nfhw", x, weight, optimize=True)

    y = F.conv2d(*(hs.tensor(each, device="cuda").to(dtype) for each in (x, weight[:, :, None, None])))
    assert y._array.storage.moments, "the project's own kernel was expected to run"
    mean, variance = hs.zeros(filters, device="cuda"), hs.zeros(filters, device="cuda")
    F.batch_norm(y, mean, variance, training=True, momentum=1.0)
    assert np.array_equal(y.float().numpy(), expected)
    np.testing.assert_allclose(mean.numpy(), expected.mean((0, 2, 3), np.float64), 1e-5, 1e-5)
    np.testing.assert_allclose(variance.numpy(), expected.var((0, 2, 3), np.float64, ddof=1), 1e-4)
