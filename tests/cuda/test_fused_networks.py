"""Products, attention, convolutions and norms among the generated kernels of a step."""

import copy

import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe._device.cuda import unfolding
from hangsafe.nn import functional as F
from tests.cuda.fusing import assert_close, check, randn, train_both

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fuse_small_ops")]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 1, 1)])
def test_attention_on_thirds_of_a_projection(order, groups):
    def loss(layer, x):
        parts = layer(x).unflatten(2, (6, 16)).transpose(1, 2).chunk(3, 1)
        return F.scaled_dot_product_attention(*[parts[at] for at in order], is_causal=True).float().sin().sum()

    train_both(nn.Linear(16, 96).cuda(), loss, randn(3, 24, 16), dtype=hs.float16, tolerance=1e-2)
    is_joined = any(output.value.count == 3 * 24 * 96 for group in groups for output in group.outputs)
    assert is_joined == (order != (0, 1, 2))  # else the product reads the gradients where cuDNN left them


def test_vit():
    model, images = hs.models.ViT(24, 1, 2, 32, 64, 32, 16).cuda(), randn(16, 3, 32, 32)
    train_both(model, lambda model, x: model(x).float().sin().mean(), images, dtype=hs.bfloat16, tolerance=5e-2)


@pytest.mark.parametrize("optimizer", ["AdamW", "by hand"])
def test_products_follow_their_weights(optimizer):
    """They read 16-bit copies, which must see the optimizer's writes and those from outside the step."""

    def losses(model, wrap):
        adam = hs.optim.AdamW(model.parameters(), 0.02)

        @wrap
        def step(x):
            model.zero_grad()
            with hs.autocast("cuda", dtype=hs.float16):
                loss = (F.linear(model(x), model[0].weight.t()).float() - 1).square().mean()
            loss.backward()
            if optimizer == "AdamW":
                adam.step()
            else:
                for weight in model.parameters():
                    weight.detach().sub_(weight.grad)
            return loss.detach()

        found = [step(x) for _ in range(4)]
        for weight in model.parameters():
            weight.detach().mul_(0.5)
        return [*found, step(x), step(x)]

    model, x = nn.Sequential(nn.Linear(32, 48), nn.Tanh()).cuda(), randn(24, 32)
    assert_close(losses(copy.deepcopy(model), hs.capture), losses(model, lambda step: step), 3e-3)


@pytest.mark.parametrize("others", [0, 1])
def test_a_first_layers_image_is_unfolded_once_unless_another_comes_between(others, monkeypatch):
    unfolded, unfold = [], unfolding.Unfolding._unfold
    monkeypatch.setattr(unfolding.Unfolding, "_unfold", lambda *args: unfolded.append(args[2].shape) or unfold(*args))

    def loss(layer, *images):
        return sum(layer(x).float().sin().sum() for x in images)

    images = [randn(2, 3, 9, 8) for _ in range(1 + others)]
    train_both(nn.Conv2d(3, 16, 3).cuda(), loss, *images, dtype=hs.float16, tolerance=1e-2)
    assert unfolded.count((2, 3, 9, 8)) == 2 * len(images) + 2 * (1 + 2 * others)  # uncaptured, and then two runs


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(8, 24, 1, bias=False), nn.BatchNorm2d(24), nn.SiLU(inplace=True))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Sigmoid())
        self.second = nn.Sequential(nn.Conv2d(32, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Hardswish())

    def forward(self, x):
        y = self.first(x)
        return self.second(hs.cat([y * self.gate(y), x], 1))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_with_any_activation(training):
    model, images = Excited().cuda().train(training), randn(6, 8, 9, 7).contiguous(memory_format=hs.channels_last)
    train_both(model, lambda model, x: model(x).float().sin().sum(), images, dtype=hs.float16, tolerance=1e-2)


@pytest.mark.parametrize(
    ("options", "is_one_kernel"),
    [
        ({"scale_factor": 2}, True),
        ({"scale_factor": (3, 1), "mode": "nearest-exact"}, True),
        ({"scale_factor": 2, "mode": "bilinear"}, False),
        ({"size": (7, 6)}, False),
    ],
)
def test_repeated_pixels_join_a_concatenation(options, is_one_kernel, groups):
    def function(small, skip):
        return hs.cat([skip, F.interpolate(small, **options)], 1)

    small = randn(2, 16, 5, 3).contiguous(memory_format=hs.channels_last)
    skip = F.interpolate(small, **options)[:, :8].tanh().contiguous(memory_format=hs.channels_last)
    check(function, small, skip)
    groups.clear()
    hs.capture(function)(small, skip)
    assert any(x.storage is small._array.storage for x in groups[0].inputs) == is_one_kernel
