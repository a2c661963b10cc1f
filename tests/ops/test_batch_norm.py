import pytest

from tests.reference import ALL_FLOATS, FLOATS, LAYOUTS, Input, cases, check, uniform

SHAPES = {
    "c1": (4, 1, 5, 3),
    "c3": (2, 3, 7, 5),
    "c5": (3, 5, 1, 9),
    "c8": (2, 8, 4, 4),
    "c16": (5, 16, 3, 7),
    "c19": (3, 19, 5, 5),
    "c24": (3, 24, 5, 3),
    "c64": (2, 64, 7, 7),
    "c130": (3, 130, 3, 2),
    "c2056": (3, 2056, 2, 2),
    "one-pixel": (9, 16, 1, 1),
    "tall-c3": (7, 3, 67, 61),
    "tall-c32": (9, 32, 29, 23),
}


def shifted(rng, shape):
    """Each channel has a mean and a spread of its own."""
    per_channel = (shape[1], *[1] * (len(shape) - 2))
    return rng.standard_normal(shape) * rng.uniform(0.5, 2, per_channel) + rng.uniform(-2, 2, per_channel)


def inputs(shape, layout="channels_last", dtype="float32"):
    """x, running mean, running variance, weight and bias."""
    channels = (shape[1],)
    vector = "contiguous" if layout == "channels_last" else layout
    return [
        Input(shape, shifted, layout=layout),
        Input(channels, dtype=dtype, layout=vector, grad=False),
        Input(channels, uniform(0.5, 2), dtype, vector, grad=False),
        Input(channels, dtype=dtype, layout=vector),
        Input(channels, dtype=dtype, layout=vector),
    ]


def norm(m, x, mean, var, weight, bias, training=True):
    return m.F.batch_norm(x, mean, var, weight, bias, training=training, momentum=0.3, eps=1e-3)


def check_fused(device, arguments, add, relu, training=True, dtypes=FLOATS):
    def before_relu(m, x, mean, var, weight, bias, skip, keep_statistics=False):
        if keep_statistics:
            mean, var = mean.clone(), var.clone()
        y = norm(m, x, mean, var, weight, bias, training)
        return y + skip if add else y

    def block(m, *tensors):
        return m.F.relu(before_relu(m, *tensors)) if relu else before_relu(m, *tensors)

    def kink(m, *tensors):
        return before_relu(m, *tensors, keep_statistics=True)

    skip = Input(arguments[0].shape, layout=arguments[0].layout)
    check(device, block, *arguments, skip, dtypes=dtypes, kink=kink if relu else None)


@cases(SHAPES)
def test_training(device, case):
    check(device, norm, *inputs(case))


@cases(SHAPES)
def test_add_and_relu(device, case):
    check_fused(device, inputs(case), add=True, relu=True)


@pytest.mark.parametrize("channels", [5, 16])
@pytest.mark.parametrize(("add", "relu"), [(False, True), (True, False)], ids=["relu", "add"])
def test_add_or_relu(device, channels, add, relu):
    check_fused(device, inputs((3, channels, 7, 5)), add, relu)


@pytest.mark.parametrize("channels", [3, 64])
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_running_statistics(device, channels, fused):
    check_fused(device, inputs((3, channels, 5, 3)), add=fused, relu=fused, training=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_parameters_in_the_input_type(device, layout):
    check_fused(device, inputs((3, 8, 5, 4), layout, dtype=None), add=True, relu=True, dtypes=ALL_FLOATS)


@pytest.mark.parametrize("shape", [(11, 5), (32, 64), (4, 8, 7)], ids=str)
def test_fewer_dimensions(device, shape):
    check(device, norm, *inputs(shape, "contiguous"))


def test_without_parameters_or_running_statistics(device):
    check(device, lambda m, x: m.F.batch_norm(x, None, None, training=True), Input((4, 19, 3, 3), shifted))


@pytest.mark.parametrize("channels", [3, 16])
def test_output_with_two_readers(device, channels):
    """As between residual blocks, where the gradient arrives in two terms."""

    def activated(m, x, weight, bias):
        return m.F.batch_norm(x, None, None, weight, bias, training=True)

    def block(m, *tensors):
        y = m.F.relu(activated(m, *tensors))
        return y * 0.5 + y

    x, _, _, weight, bias = inputs((4, channels, 5, 5))
    check(device, block, x, weight, bias, kink=activated)


def test_variance_of_values_far_from_zero(device):
    """The mean of squares less the squared mean would lose every digit here."""
    x = Input((8, 8, 16, 16), lambda rng, shape: 1000 + rng.standard_normal(shape), layout="channels_last")
    check(device, norm, x, *inputs(x.shape)[1:], dtypes=["float32"], slack=100)


def test_float16_sums_do_not_overflow(device):
    x = Input((8, 8, 16, 16), uniform(0, 2000), layout="channels_last")
    check(device, norm, x, *inputs(x.shape)[1:], dtypes=["float16"])


def test_constant_channels(device):
    check(device, norm, Input((4, 8, 4, 4), uniform(2, 2)), *inputs((4, 8))[1:], grad=False)


def test_nan_spoils_only_its_channel_and_passes_the_relu(device):
    def values(rng, shape):
        x = rng.standard_normal(shape)
        x[1, 2, 3, 0] = float("nan")
        return x

    shape = (2, 8, 4, 4)
    check(device, lambda m, *tensors: m.F.relu(norm(m, *tensors)), Input(shape, values), *inputs(shape)[1:], grad=False)
