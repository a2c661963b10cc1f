import numpy as np
import pytest

import hangsafe as hs
from tests.idioms import as_in_pytorch


def leaves(T):
    return T.tensor([1.0, 2.0], requires_grad=True), T.tensor([3.0, 5.0], requires_grad=True)


@as_in_pytorch
def test_grad_touches_no_leaf_and_frees_only_its_path(T):
    a, b = leaves(T)
    hidden, other = a.exp(), b.exp()
    loss = (hidden * other).sum()
    found = T.autograd.grad([loss, hidden], [hidden, a, T.ones(1, requires_grad=True)], [None, b], allow_unused=True)
    untouched = a.grad, b.grad
    other.sum().backward()
    return found, untouched, b.grad


@as_in_pytorch
def test_backward_from_several_and_to_some(T):
    a, b = leaves(T)
    T.autograd.backward([(a * b).sum(), a * a], [None, T.ones(2)], inputs=[a])
    return a.grad, b.grad


@as_in_pytorch
def test_hooks_see_and_replace_gradients(T):
    (a, b), seen = leaves(T), []
    hidden = a * b
    hidden.retain_grad()
    hidden.register_hook(lambda grad: seen.append(grad) or grad * 2)
    hidden.register_hook(lambda grad: grad * 100).remove()
    a.register_hook(lambda grad: grad.clamp(max=10))
    b.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
    for _ in range(2):
        (hidden + hidden * a).sum().backward(retain_graph=True)
    return seen, hidden.grad, a.grad, b.grad


@as_in_pytorch
def test_a_retained_gradient_follows_an_in_place_op(T):
    hidden = leaves(T)[0] - 1.5
    hidden.retain_grad()
    hidden.relu_().sum().backward()
    return hidden.grad


@as_in_pytorch
def test_grad_cam_through_a_fused_norm(T):
    norm, kept = T.nn.BatchNorm2d(1), []
    norm.register_forward_hook(lambda module, args, output: kept.append(output))
    x = T.arange(4.0).reshape(1, 1, 2, 2)
    return T.autograd.grad((norm(x) + x).relu().square().sum(), kept)


def test_a_gradient_that_fusion_skips_is_an_error():
    hidden = hs.nn.BatchNorm2d(1)(hs.randn(2, 1, 2, 2))
    with pytest.raises(RuntimeError, match="has been fused"):
        hs.autograd.grad(hidden.relu().sum(), hidden)


@as_in_pytorch
def test_numpy_memory_is_read_when_the_op_is_called(T):
    buffer = np.ones((1, 1, 1, 2), "float32")
    norm = T.nn.BatchNorm2d(1).eval()
    results = [norm(T.from_numpy(buffer)), norm(T.ones(1, 1, 1, 2)) + T.as_tensor(buffer)]
    buffer[:] = 7
    return results


@as_in_pytorch
def test_bytes_are_a_mask(T):
    x, mask = T.arange(4.0), T.tensor([1, 0, 0, 1], dtype=T.uint8)
    return x[mask], x[None][:, mask]


@as_in_pytorch
def test_a_function_with_a_context_step_and_a_dirty_input(T):
    class Scale(T.autograd.Function):
        forward = staticmethod(lambda x, factor=3: x.mul_(factor))
        backward = staticmethod(lambda ctx, grad: (grad * ctx.factor, None))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = inputs[1]
            ctx.mark_dirty(inputs[0])

    a, _ = leaves(T)
    hidden = a * 1
    Scale.apply(hidden[1:])
    hidden.sum().backward()
    return hidden, a.grad


@as_in_pytorch
def test_modes_and_old_names(T):
    a, _ = leaves(T)
    with T.inference_mode():
        inside = (a * 2).requires_grad
    decorated = [mode(lambda: (a * 2).requires_grad)() for mode in (T.inference_mode, T.inference_mode(False))]
    variable = T.autograd.Variable(a * 2, requires_grad=True)
    return inside, decorated, variable.is_leaf, isinstance(a, T.autograd.Variable), (a * 2).detach_().requires_grad


def test_second_derivatives_are_refused():
    a, _ = leaves(hs)
    with pytest.raises(NotImplementedError, match="create_graph=True is not supported"):
        hs.autograd.grad(a.sum(), a, create_graph=True)


def test_a_hook_added_later_reaches_a_captured_step(device):
    weight = hs.ones(2, device=device, requires_grad=True)
    step = hs.capture(lambda x: hs.autograd.grad((weight * x).sum(), weight)[0])
    x = hs.ones(2, device=device)
    assert [step(x).tolist() for _ in range(4)] == [[1, 1]] * 4
    weight.register_hook(lambda grad: grad * 2)
    assert [step(x).tolist() for _ in range(4)] == [[2, 2]] * 4
