import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import hangsafe as hs
from hangsafe._tensor import modes
from hangsafe._tensor.backward import after_backward
from hangsafe.nn import functional as F
from tests.calls import backend_calls


def leaf(device, values=(1.0, 2.0, 3.0)):
    return hs.tensor(values, device=device, requires_grad=True)


def test_gradients_accumulate_without_sharing_memory(device):
    a, b, seed = leaf(device), leaf(device), hs.ones(3, device=device)
    (a + b).backward(seed)
    (a * 2 + b).sum().backward()
    a.backward(seed)
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([4] * 3, [2] * 3, [1] * 3)


def test_two_leaves_do_not_take_one_fresh_gradient(device):
    a, b = leaf(device), leaf(device)
    ((a + b) * 2).sum().backward()
    a.grad.zero_()
    assert b.grad.tolist() == [2] * 3


def test_a_leaf_takes_a_fresh_gradient_without_a_copy(device):
    a, seed = leaf(device), hs.ones(3, device=device)
    out = a * 2
    with backend_calls(device) as calls:
        out.backward(seed)
    assert calls == ["map:mul"]


def test_a_gradient_has_its_leafs_layout(device):
    weight = hs.randn(2, 3, 4, 5, device=device).contiguous(hs.channels_last).requires_grad_()
    weight.flatten().exp().sum().backward()
    assert weight.grad.stride() == weight.stride()


def test_a_long_chain_needs_no_recursion():
    out = x = leaf("cpu")
    for _ in range(20_000):
        out = out + 1
    out.sum().backward()
    del out
    assert x.grad.tolist() == [1] * 3


def test_saved_values_are_freed_during_backward_by_refcount(device):
    gc.disable()
    try:
        x = leaf(device)
        hidden = x.exp()
        storage, freed = weakref.ref(hidden._array.storage), []
        loss = hidden[1:].sin().sum()
        del hidden
        x._on_gradient = lambda _: freed.append(storage() is None)
        loss.backward()
        assert freed == [True]
    finally:
        gc.enable()


def test_hooks_see_complete_gradients_then_the_end(device):
    a, b, events = leaf(device), leaf(device), []

    def hook(tensor):
        events.append(tensor.grad.tolist())
        after_backward(lambda: events.append("end"))

    a._on_gradient = b._on_gradient = hook
    (a * 2 + a + b).sum().backward()
    assert events == [[1] * 3, [3] * 3, "end", "end"]


def test_a_second_backward_needs_retain_graph(device):
    x = leaf(device)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [4, 8, 12]
    with pytest.raises(RuntimeError, match=r"mul saved.*retain_graph"):
        loss.backward()


def test_an_overwritten_saved_value_raises(device):
    factor = hs.ones(3, device=device)
    loss = (leaf(device) * factor).sum()
    factor[0] = 5
    with pytest.raises(RuntimeError, match=r"mul needs.*in-place"):
        loss.backward()


def test_an_accumulator_keeps_its_memory_and_gains_history(device):
    x, total = leaf(device), hs.zeros(3, device=device)
    array = total._array
    total += x
    total *= x
    total.sum().backward()
    assert total._array is array and total.tolist() == [1, 4, 9] and x.grad.tolist() == [2, 4, 6]


def test_a_detached_alias_sees_a_write_with_history(device):
    x = leaf(device)
    y = x * 2
    alias = y.detach()
    y *= y
    y.sum().backward()
    assert alias.tolist() == [4, 16, 36] and x.grad.tolist() == [8, 16, 24]


def test_a_leaf_is_written_only_without_grad(device):
    x = leaf(device)
    with pytest.raises(RuntimeError, match="leaf that requires grad"):
        x -= 1
    with hs.no_grad():
        x -= 1
    x.data *= 2
    assert x.tolist() == [0, 2, 4] and x.is_leaf and x.requires_grad


def test_modes_are_per_thread_and_can_be_carried_over():
    def under(carried):
        with modes.applied(carried):
            return modes.current()

    with hs.no_grad(), hs.autocast("cpu"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(under, modes.current()).result() == (False, hs.bfloat16, None)
        assert pool.submit(modes.current).result() == (True, None, None)
    assert hs.is_grad_enabled()


@pytest.mark.parametrize("decorator", [hs.no_grad, hs.no_grad()])
def test_no_grad_decorates_functions_and_generators(decorator):
    @decorator
    def generate():
        yield hs.is_grad_enabled()
        yield hs.enable_grad()(hs.is_grad_enabled)()

    assert decorator(hs.is_grad_enabled)() is False
    assert [(inside, hs.is_grad_enabled()) for inside in generate()] == [(False, True), (True, True)]


class Powers(hs.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x * x * scale, x * x * x, x.argmax()

    @staticmethod
    def backward(ctx, square, cube, position):
        (x,) = ctx.saved_tensors
        return square * 2 * x * ctx.scale + cube * 3 * x * x, None


def test_a_function_with_several_outputs(device):
    x = leaf(device)
    square, cube, position = Powers.apply(x, 10)
    assert not position.requires_grad
    square.sum().backward(retain_graph=True)
    assert x.grad.tolist() == [20, 40, 60]
    x.grad = None
    (square + cube + cube).sum().backward()
    assert x.grad.tolist() == [26, 64, 114]


def test_a_function_may_modify_its_gradient(device):
    class Reverse(hs.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: grad.mul_(-1))

    a, b = leaf(device), leaf(device)
    ((a * 1 + Reverse.apply(b)) * 2).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2] * 3, [-2] * 3)


@pytest.mark.parametrize(
    ("returned", "message"), [(lambda grad: (grad, grad), "got 2 gradients"), (lambda grad: grad[1:], "shape")]
)
def test_a_wrong_backward_is_named(returned, message):
    class Wrong(hs.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: returned(grad))

    with pytest.raises((RuntimeError, ValueError), match=f"Wrong.backward: .*{message}"):
        Wrong.apply(leaf("cpu")).sum().backward()


@pytest.mark.parametrize("dtype", [hs.float16, hs.bfloat16])
def test_autocast_types(device, dtype):
    x, weight = hs.randn(2, 8, 4, 4, device=device), hs.randn(8, 8, 1, 1, device=device, requires_grad=True)
    matrix, target = hs.randn(3, 8, device=device, requires_grad=True), hs.randint(3, (2,), device=device)
    with hs.autocast(device, dtype):
        with backend_calls(device) as calls:
            features = F.conv2d(x, weight)
        features = F.batch_norm(features, None, None, training=True)
        logits = F.linear(features.mean((2, 3)), matrix)
        loss = F.cross_entropy(logits, target)
        assert {features.dtype, logits.dtype, (matrix @ matrix.T).dtype} == {dtype}
        assert {loss.dtype, logits.softmax(1).dtype, F.mse_loss(logits, logits).dtype} == {hs.float32}
        with hs.autocast(device, enabled=False):
            assert F.conv2d(x, weight).dtype is hs.float32
    loss.backward()
    assert calls == ["empty", "map:copy", "conv2d"]  # the weight is not cast
    assert weight.grad.dtype is matrix.grad.dtype is hs.float32
