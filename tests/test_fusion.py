import gc
import math
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import hangsafe as hs
from hangsafe._base import settings
from hangsafe.nn import functional as F
from tests.calls import backend_calls
from tests.reference import Input, check, given, uniform

SHAPE = (4, 3, 5, 5)
FORWARD = ["batch_norm_statistics", "batch_norm_apply"]
BACKWARD = ["batch_norm_sums", "batch_norm_input_gradient"]

fused = pytest.mark.skipif(not settings.current().fusion, reason="HANGSAFE_FUSION is off")


def norm(x, functional=F):
    return functional.batch_norm(x, None, None, training=True)


def images(device, requires_grad=False):
    return hs.randn(SHAPE, device=device).contiguous(hs.channels_last).requires_grad_(requires_grad)


def torchvision_style(x, skip):
    out = norm(x)
    out += skip
    return F.relu(out, inplace=True)


CHAINS = {
    "norm": lambda x, skip: norm(x),
    "relu": lambda x, skip: F.relu(norm(x)),
    "add": lambda x, skip: norm(x) + skip,
    "add relu": lambda x, skip: F.relu(norm(x) + skip),
    "skip first": lambda x, skip: hs.add(skip, norm(x)).relu(),
    "in place": torchvision_style,
}


@fused
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("grad", [True, False])
def test_a_chain_is_one_launch(device, chain, grad):
    x, skip = images(device, True), images(device, True)
    with backend_calls(device) as calls, hs.set_grad_enabled(grad):
        out = CHAINS[chain](x, skip)
        assert (out.shape, out.dtype, out.device, out.requires_grad) == (SHAPE, hs.float32, x.device, grad)
        out.numpy()
    assert calls == [*FORWARD, "to_host"]


@fused
def test_two_gradient_terms_reach_the_norm_unsummed(device):
    out = F.relu(norm(images(device, True)))
    total, seed = out + out, images(device)
    with backend_calls(device) as calls:
        total.backward(seed)
    assert calls == BACKWARD


@fused
def test_a_skip_that_is_a_norm_joins_the_launch(device):
    x, y = images(device), images(device)
    with backend_calls(device) as calls:
        torchvision_style(x, norm(y)).numpy()
    assert calls == ["batch_norm_statistics", *FORWARD, "to_host"]


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("read_again", [False, True])
def test_a_norm_added_to_a_norm(device, channels, read_again):
    def block(m, x, y, weight, bias):
        skip = m.F.batch_norm(y * 2 + 5, None, None, weight, bias, training=True)
        out = m.F.relu(norm(x, m.F) + skip)
        return out * skip if read_again else out

    shape = (4, channels, 5, 5)
    check(device, block, shape, shape, (channels,), (channels,), dtypes=["float32", "float64"], slack=5)


@fused
def test_a_max_pool_picks_before_the_norm_is_computed(device):
    x, seed = images(device, True), hs.ones(4, 3, 2, 2, device=device)
    with backend_calls(device) as calls:
        F.max_pool2d(F.relu(norm(x)), 2).backward(seed)
    forward = ["batch_norm_statistics", "max_pool2d", "batch_norm_apply"]
    assert calls == [*forward, "batch_norm_sums", "pooled_norm_input_gradient"]


POOLS = {
    "overlapping": lambda F, x: F.max_pool2d(x, 3, 2, 1),
    "ragged": lambda F, x: F.max_pool2d(x, (2, 3), (2, 4), 1, ceil_mode=True),
    "adaptive": lambda F, x: F.adaptive_max_pool2d(x, (3, 2)),
}


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("channels, relu, training", [(3, False, True), (24, True, True), (24, True, False)])
def test_a_pooled_norm_whose_weights_are_positive_negative_and_zero(device, pool, channels, relu, training):
    def block(m, x, weight, bias, mean, variance):
        out = m.F.batch_norm(x, *((None, None) if training else (mean, variance)), weight, bias, training=training)
        out = POOLS[pool](m.F, m.F.relu(out) if relu else out)
        return out * out + out

    weight, bias = given([1.5, -0.5, 0.0] * (channels // 3)), given([0.25] * channels)
    running = Input((channels,), uniform(0.5, 1), grad=False)
    check(device, block, (2, channels, 7, 6), weight, bias, running, running, dtypes=["float32", "float64"], slack=5)


def test_a_window_that_lies_wholly_in_the_padding(device):
    x, weight = hs.randn(2, 3, 1, 1, device=device), hs.tensor([1.0, -1.0, 0.0], device=device)
    out = F.max_pool2d(F.batch_norm(x, None, None, weight, training=True), 2, 1, 1, 2)
    assert out.flatten().tolist() == [-math.inf] * 6


def test_an_infinite_input_has_a_finite_gradient_with_running_statistics(device):
    x = hs.full((2, 1, 2, 2), math.inf, device=device).requires_grad_()
    F.batch_norm(x, hs.zeros(1, device=device), hs.full((1,), 4.0, device=device), eps=0.0).sum().backward()
    assert x.grad.flatten().tolist() == [0.5] * 8


def test_a_pool_names_an_argument_that_is_no_tensor():
    with pytest.raises(TypeError, match="Tensor"):
        F.max_pool2d(hs.zeros(SHAPE).numpy(), 2)


@pytest.mark.parametrize("dtype", [hs.float16, hs.bfloat16])
def test_pooled_and_added_norms_in_16_bits_match_float32(device, dtype):
    x, y = (hs.randn(4, 16, 9, 9, device=device).to(dtype) for _ in range(2))
    weight, seed = hs.tensor([1.0, -1.0] * 8, device=device), hs.randn(4, 16, 5, 5, device=device).to(dtype)

    def run(dtype):
        first, second = (each.detach().to(dtype).requires_grad_() for each in (x, y))
        pooled = F.max_pool2d(F.relu(F.batch_norm(first, None, None, weight, training=True)), 3, 2, 1)
        out = pooled + (norm(second) + norm(first))[:, :, :5, :5]
        out.backward(seed.to(dtype))
        return [each.float() for each in (out.detach(), first.grad, second.grad)]

    for got, expected in zip(run(dtype), run(hs.float32), strict=True):
        assert (got - expected).abs().max().item() < 0.02 * expected.abs().max().item()


def test_every_intermediate_may_have_a_second_reader(device):
    def block(m, x, skip):
        first = norm(x, m.F)
        second = first + skip
        out = m.F.relu(second)
        return out * first + second * out + (first + first) + out

    check(device, block, SHAPE, SHAPE, dtypes=["float32"], slack=5)


def test_a_skip_that_broadcasts_is_added_apart(device):
    check(device, lambda m, x, skip: m.F.relu(norm(x, m.F) + skip), SHAPE, (3, 1, 1), dtypes=["float32"], slack=5)


def test_each_op_keeps_the_grad_mode_of_its_call(device):
    x, skip = images(device, True), images(device, True)
    with hs.no_grad():
        constant = norm(x)
    tracked = norm(x)
    with hs.no_grad():
        assert not F.relu(tracked).requires_grad
        tracked.numpy()
        added = F.relu(norm(skip) + norm(x))
    pending = F.relu(norm(x))
    with hs.no_grad():
        assert not F.max_pool2d(pending, 2).requires_grad and not added.requires_grad
    F.relu(constant + skip).sum().backward()
    assert x.grad is None and skip.grad is not None
    tracked.sum().backward()
    assert x.grad is not None


@pytest.mark.parametrize("overwritten", [0, 1])
@pytest.mark.parametrize("prepare", [lambda skip: skip, norm], ids=["plain", "norm"])
def test_overwriting_an_input_launches_first(device, overwritten, prepare):
    inputs = images(device), images(device)
    expected = torchvision_style(inputs[0], prepare(inputs[1])).clone()
    out = torchvision_style(inputs[0], prepare(inputs[1]))
    inputs[overwritten][1:].zero_()
    assert hs.equal(out, expected)


def test_running_statistics_update_once_whether_read_or_not(device):
    x = hs.ones(SHAPE, device=device)
    mean, var = hs.zeros(3, device=device), hs.ones(3, device=device)
    F.batch_norm(x, mean, var, training=True, momentum=0.5)
    out = F.batch_norm(x, mean, var, training=True, momentum=0.5)
    F.relu(out).numpy()
    out.numpy()
    assert mean.tolist() == [0.75] * 3


def test_threads_share_one_launch(device):
    for _ in range(20):
        out, start = F.relu(norm(images(device))), threading.Barrier(3)

        def read(_, out=out, start=start):
            start.wait(30)
            return out._array

        with ThreadPoolExecutor(3) as pool:
            assert len({id(array) for array in pool.map(read, range(3))}) == 1


def test_an_unread_chain_is_freed_by_refcount(device):
    gc.disable()
    try:
        x = images(device, True) * 2
        storage = weakref.ref(x._array.storage)
        out = torchvision_style(x, x)
        del x, out
        assert storage() is None
    finally:
        gc.enable()


def test_fusion_can_be_switched_off():
    script = """
import hangsafe as hs
from hangsafe.nn import functional as F
from tests.calls import backend_calls
x = hs.randn(4, 3, 5, 5)
with backend_calls("cpu") as calls:
    F.relu(F.batch_norm(x, None, None, training=True) + x)
print(*calls)
"""
    environment = {**os.environ, "HANGSAFE_FUSION": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=100)
    assert printed.split() == [*FORWARD, "map:add", "map:relu"]


def test_a_pushed_write_launches_first(device):
    x, skip = images(device), images(device)
    expected = torchvision_style(x, skip).clone()
    out = torchvision_style(x, skip)
    hs.engine.push(skip.zero_, writes=[skip], name="clear")
    assert hs.equal(out, expected) and not skip.any()
