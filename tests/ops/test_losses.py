import numpy as np
import pytest

import hangsafe as hs
from hangsafe.nn import functional as F
from tests.reference import ALL_FLOATS, LAYOUTS, Input, cases, check, given, integers, uniform

LOGITS = {
    "c2": (7, 2),
    "c10": (64, 10),
    "c130": (5, 130),
    "c1000": (9, 1000),
    "c5003": (3, 5003),
    "one-sample": (1, 5),
    "many-samples": (20011, 3),
    "sequence": (3, 8, 7),
    "pixels-c19": (2, 19, 33, 31),
}
REDUCTIONS = ["none", "sum", "mean"]


def classes(shape, ignored=None, layout="contiguous"):
    def values(rng, target_shape):
        target = rng.integers(0, shape[1], target_shape)
        return target if ignored is None else np.where(rng.random(target_shape) < 0.3, ignored, target)

    return Input((shape[0], *shape[2:]), values, "int64", layout)


def weights(shape):
    return Input((shape[1],), uniform(0.2, 2), grad=False)


def check_loss(device, loss, *inputs, **options):
    """A loss of 16-bit floats may be kept in float32."""
    check(device, lambda m, x, *rest: loss(m, x, *rest).to(x.dtype), *inputs, **options)


@cases(LOGITS)
def test_cross_entropy(device, case):
    check_loss(device, lambda m, x, t: m.F.cross_entropy(x, t), Input(case, layout="channels_last"), classes(case))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("shape", [(33, 130), (2, 5, 7, 3)], ids=["rows", "pixels"])
def test_cross_entropy_options(device, shape, smoothing, reduction):
    def loss(m, x, target, weight):
        return m.F.cross_entropy(x, target, weight, ignore_index=255, reduction=reduction, label_smoothing=smoothing)

    check_loss(device, loss, shape, classes(shape, ignored=255), weights(shape))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cross_entropy_layouts(device, layout):
    def loss(m, x, target):
        return m.F.cross_entropy(x, target, reduction="none", label_smoothing=0.1)

    shape = (3, 8, 4, 5)
    check_loss(device, loss, Input(shape, layout=layout), classes(shape, -100, layout), dtypes=ALL_FLOATS)


@cases(
    {
        "large-logits": (Input((6, 5), uniform(-3000, 3000)), classes((6, 5))),
        "masked-classes": (given([[0.5, -np.inf, 1.0], [-np.inf, 2.0, 1.0]]), given([2, 1], dtype="int64")),
        "nan": (given([[0.5, np.nan, 1.0], [0.0, 2.0, 1.0]]), given([2, 1], dtype="int64")),
        "all-ignored": ((4, 3), given([-100] * 4, dtype="int64")),
        "empty-batch": ((0, 3), classes((0, 3))),
        "unbatched": ((5,), given(3, dtype="int64")),
    }
)
def test_cross_entropy_edges(device, case):
    check_loss(device, lambda m, x, t: m.F.cross_entropy(x, t), *case)


def test_ignoring_a_real_class(device):
    check_loss(device, lambda m, x, t: m.F.cross_entropy(x, t, ignore_index=1), (20, 3), classes((20, 3)))


@pytest.mark.parametrize("wrong", [3, -1])
def test_class_out_of_range(device, wrong):
    logits = hs.zeros(2, 3, device=device)
    with pytest.raises(IndexError):
        F.cross_entropy(logits, hs.tensor([0, wrong], device=device)).item()
    assert F.cross_entropy(logits, hs.tensor([0, 2], device=device)).item() == pytest.approx(np.log(3))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(9, 5), (2, 19, 3, 4)], ids=["rows", "pixels"])
def test_nll_loss(device, shape, reduction):
    def loss(m, x, target, weight):
        return m.F.nll_loss(x, target, weight, reduction=reduction)

    check_loss(device, loss, Input(shape, uniform(-4, 0)), classes(shape, ignored=-100), weights(shape))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_mse_loss(device, reduction):
    check_loss(device, lambda m, x, y: m.F.mse_loss(x, y, reduction=reduction), (7, 19), (7, 19), dtypes=ALL_FLOATS)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@cases(
    {
        "rows": (Input((5, 130)), -1),
        "columns": (Input((19, 8), layout="strided"), 0),
        "channels": (Input((2, 19, 3, 5), layout="channels_last"), 1),
        "large-values": (Input((4, 7), integers(1000, 1004)), 1),
        "masked": (given([[0.0, -np.inf, 1.0], [2.0, 1.0, -np.inf]]), 1),
    }
)
def test_softmax(device, name, case):
    x, dim = case
    check(device, lambda m, x: getattr(m.F, name)(x, dim), x, dtypes=ALL_FLOATS, slack=2)
