"""In a captured step, a batch norm computes a widening 1 x 1 convolution itself, and gives what the separate ops do."""

import copy

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe._device import backends
from hangsafe._device.cuda import pointwise_conv
from hangsafe.nn import functional as F

pytestmark = pytest.mark.gpu


@pytest.fixture
def stored(monkeypatch):
    """The shapes of the convolutions that the project's own kernel has written out."""
    shapes, store = [], pointwise_conv._stored
    monkeypatch.setattr(pointwise_conv, "_stored", lambda *args: shapes.append((out := store(*args)).shape) or out)
    return shapes


def images(channels):
    """The last tile is ragged, and blocks differ in their number of tiles."""
    hs.manual_seed(0)
    width = 31 * backends.get("cuda").gpu.multiprocessors + 1
    return hs.randn(3, channels, 11, width).to("cuda", memory_format=hs.channels_last)


def conv_norm(inputs, outputs):
    layers = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
    nn.init.uniform_(layers[1].weight, 0.5, 1.5)
    nn.init.uniform_(layers[1].bias, -0.5, 0.5)
    return layers


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.narrow, self.widen = conv_norm(inputs, width), conv_norm(width, outputs)
        self.skip = nn.Identity() if inputs == outputs else conv_norm(inputs, outputs)

    def forward(self, x):
        return F.relu(self.widen(F.relu(self.narrow(x))) + self.skip(x))


def compare(model, forward, x, stored, dtype=hs.float16):
    """Returns the shapes that a captured step stored."""

    def step_of(model):
        optimizer = hs.optim.SGD(model.parameters(), 1e-4)

        def step(x):
            optimizer.zero_grad()
            x = x.detach().requires_grad_()
            with hs.autocast("cuda", dtype=dtype):
                out, *others = forward(model, x)
            out.backward(out.detach().cos() / 64)
            optimizer.step()
            gradients = [weight.grad for weight in model.parameters()]
            return [out.detach(), x.grad, *[each.detach() for each in others], *gradients, *model.buffers()]

        return step

    def on_host(results):
        return [each.double().cpu().numpy() for each in results]

    twin = copy.deepcopy(model.to("cuda", memory_format=hs.channels_last))
    expected, captured = on_host(step_of(twin)(x)), hs.capture(step_of(model))
    stored.clear()
    start = copy.deepcopy(model.state_dict())
    for _ in range(2):
        model.load_state_dict(start)
        for position, (ours, theirs) in enumerate(zip(on_host(captured(x)), expected, strict=True)):
            error = np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + 1e-3)
            assert error < 4 * hs.finfo(dtype).eps, f"result {position}"
    return [shape for shape in stored if shape[1] >= 256]


@pytest.mark.parametrize(
    ("widths", "dtype", "training"),
    [((64, 64, 128), hs.float16, True), ((128, 128), hs.bfloat16, True), ((64, 64), hs.float16, False)],
)
def test_bottlenecks_store_no_wide_convolution(widths, dtype, training, stored):
    outputs = 4 * widths[0]
    blocks = [Bottleneck(outputs if at else widths[0], width, outputs) for at, width in enumerate(widths)]
    model = nn.Sequential(*blocks).train(training)
    assert not compare(model, lambda model, x: [model(x)], images(widths[0]), stored, dtype)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_with_no_skip(activation, stored):
    model = nn.Sequential(conv_norm(64, 256), activation(), conv_norm(256, 64))
    wide = compare(model, lambda model, x: [model(x)], images(64), stored)
    assert len(wide) == 2 * (activation is nn.SiLU)  # its gradient reads that of the second convolution


def test_the_pixels_past_the_end_do_not_overflow_into_the_filters_gradient():
    model, x = conv_norm(64, 256).cuda(), 1 + 0.05 * images(64)
    nn.init.constant_(model[1].bias, 8)  # the ReLU lets all through, and a pixel of zeros is far from the mean

    def step(x):
        with hs.autocast("cuda", dtype=hs.float16):
            out = F.relu(model(x))
        out.backward((out.detach() - 8) * 128)

    hs.capture(step)(x)
    assert model[0].weight.grad.isfinite().all().item()


def kept_past_the_optimizer(model, x):
    y = model[0](x)
    return F.relu(model[1](y)), y


def with_its_input_overwritten(model, x):
    narrow = x.detach().half()
    with hs.no_grad():
        y = model[0](narrow)
    narrow.zero_()
    return [F.relu(model[1](y) + model[0](x))]


def with_a_second_reader(model, x):
    y = model[0](x)
    return [F.relu(model[1](y)) + y.tanh()]


def normalized_in_part(model, x):
    return [F.relu(model[1](model[0](x)[1:]))]


def with_a_changed_gradient(model, x):
    y = model[0](x)
    y.register_hook(lambda grad: grad.mul_(2))
    return [F.relu(model[1](y))]


def with_a_gradient_that_reads_it(model, x):
    y = model[0](x)
    z = F.relu(model[1](y))
    return [z * y.sigmoid() + z]


@pytest.mark.parametrize(
    "forward",
    [
        kept_past_the_optimizer,
        with_its_input_overwritten,
        with_a_second_reader,
        normalized_in_part,
        with_a_changed_gradient,
        with_a_gradient_that_reads_it,
    ],
)
def test_a_convolution(forward, stored, monkeypatch):
    monkeypatch.setattr(
        backends.get("cuda").gpu, "shared_bytes", 99 << 10
    )  # the least of any GPU that has these kernels
    compare(conv_norm(64, 256), forward, images(64), stored)
