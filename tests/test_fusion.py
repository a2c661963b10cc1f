import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import hangsafe as hs
from hangsafe import settings
from hangsafe.nn import functional as F
from tests.calls import backend_calls
from tests.reference import check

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
def test_two_deferred_operands_take_a_launch_each(device):
    x, y = images(device), images(device)
    with backend_calls(device) as calls:
        torchvision_style(x, norm(y)).numpy()
    assert sorted(calls) == sorted([*FORWARD, *FORWARD, "to_host"])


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
    F.relu(constant + skip).sum().backward()
    assert x.grad is None and skip.grad is not None
    tracked.sum().backward()
    assert x.grad is not None


@pytest.mark.parametrize("overwritten", [0, 1])
def test_overwriting_an_input_launches_first(device, overwritten):
    inputs = images(device), images(device)
    expected = torchvision_style(*inputs).clone()
    out = torchvision_style(*inputs)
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
