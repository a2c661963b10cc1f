"""Generated kernels: a step that fuses gives what the same ops give one by one, in as few passes as were meant."""

import copy
import gc
import os
import threading
import weakref

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe._device.cuda import cublas, long_loss, unfolding
from hangsafe._device.cuda.fusion import deferring, launching, source
from hangsafe.nn import functional as F
from hangsafe.utils.checkpoint import checkpoint
from tests.cuda.programs import Program

pytestmark = pytest.mark.gpu
PROGRAMS = int(os.environ.get("PROGRAMS", 100))


@pytest.fixture(autouse=True)
def fuse_small_ops(monkeypatch):
    monkeypatch.setattr(deferring, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(cublas, "SHORTEST_PLANNED", 16)
    hs.manual_seed(0)


@pytest.fixture
def groups(monkeypatch):
    launched, launch = [], launching.launch
    monkeypatch.setattr(launching, "launch", lambda *args: launched.append(args[1]) or launch(*args))
    return launched


def randn(*shape, dtype=hs.float32):
    return hs.randn(*shape).to("cuda", dtype)


def assert_close(got, expected, tolerance):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]
    for position, pair in enumerate(zip(got, expected, strict=True)):
        ours, theirs = (x.detach().double().cpu().numpy() for x in pair)
        allowed = tolerance * (np.abs(theirs) + np.sqrt(np.mean(theirs**2)) + 0.05)
        assert (np.abs(ours - theirs) <= allowed).all(), f"result {position} is off by {np.abs(ours - theirs).max()}"


def check(function, *inputs, tolerance=1e-5):
    """The results and gradients of a rehearsal, a capture and a replay."""

    def step(*tensors):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        out = function(*leaves)
        if out.requires_grad:
            out.backward(out.detach().cos())
        return [out.detach(), *[x.grad for x in leaves if x.grad is not None]]

    expected, captured = step(*inputs), hs.capture(step)
    for _ in range(3):
        assert_close(captured(*inputs), expected, tolerance)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(seed):
    program = Program(seed)
    captured = hs.capture(program)
    tolerance = {hs.bfloat16: 4e-2, hs.float16: 6e-3}.get(program.narrow, 2e-4)
    for turn in range(3):
        assert_close(captured(*program.inputs(turn)), program(*program.inputs(turn)), tolerance)


def rms_norm(x, weight):
    return weight * (x.float() * hs.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


def rotate_halves(x, cos, sin):
    return x * cos.detach() + hs.cat([-x[..., 16:], x[..., :16]], -1) * sin.detach()


def rotate_pairs(x, cos, sin):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos.detach()[..., :16], sin.detach()[..., :16]
    return hs.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


IDIOMS = {
    "layer norm": (lambda x, y, w, b: F.layer_norm(x + y, (96,), w, b), [(70, 96), (70, 96), (96,), (96,)]),
    "rms norm": (rms_norm, [(3, 11, 520), (520,)]),
    "rotated halves": (rotate_halves, [(2, 3, 5, 32), (5, 32), (5, 32)]),
    "rotated pairs": (rotate_pairs, [(2, 3, 5, 32), (5, 32), (5, 32)]),
    "softmax": (lambda x, bias: (x * 0.3 + bias.detach()).softmax(-1), [(6, 9, 37), (9, 37)]),
    "gated halves": (lambda x: F.silu(x[:, :24]) * x[:, 24:], [(10, 48)]),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_one_kernel_each_way(name, groups):
    function, shapes = IDIOMS[name]
    inputs = [randn(*shape) for shape in shapes]
    check(function, *inputs)
    gradient = hs.ones_like(function(*inputs))

    def step(first, *others):
        first = first.detach().requires_grad_()
        out = function(first, *others)
        out.data_ptr()
        out.backward(gradient)
        return first.grad

    groups.clear()
    hs.capture(step)(*inputs)
    assert len(groups) == 2


@pytest.mark.parametrize("dtype", [hs.float16, hs.bfloat16, hs.float32, hs.float64])
def test_elementwise_chains_round_as_they_would_unfused(dtype):
    check(
        lambda a, b: hs.where(a > b, F.gelu(a * b + a), (a - b).sigmoid() / 3) * 0.1,
        *randn(2, 9, 40, dtype=dtype),
        tolerance=0 if dtype.itemsize == 2 else 4 * hs.finfo(dtype).eps,  # within an op, a product may merge with a sum
    )


def test_integers_and_masks():
    numbers = hs.randint(-50, 50, (2, 7, 12)).to("cuda", hs.int32)
    check(
        lambda a, b: ((a * 1000003 + b.long()) % 7 // 2 - (~(a > b) | (b == 3)).int()).to(hs.int8),
        *numbers,
        tolerance=0,
    )


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((700, 40), (0,)),
        ((3, 90, 24), (1,)),
        ((5, 6, 7, 8), (0, 2)),
        ((4, 50, 3, 8), (1, 3)),
        ((2, 5000), (1,)),
        ((2, 16384), (1,)),
        ((2, 33024), (1,)),
        ((2, 16385), (1,)),
        ((9, 3), (1,)),
    ],
)
def test_reductions(shape, axes):
    check(lambda x: (x * 2).mean(axes) + x.tanh().amax(axes), randn(*shape), tolerance=1e-4)


def test_indices_past_31_bits(monkeypatch):
    monkeypatch.setattr(source, "_MOST_NARROW_INDEX", 0)
    check(lambda x, w: rms_norm(x.transpose(0, 1)[1:], w), randn(5, 60, 24), randn(24))


def test_a_long_chain_and_a_wide_one():
    def function(x):
        for _ in range(150):
            x = x * 0.99 + 0.01
        return sum(x.roll(shift, 0) for shift in range(20))

    check(function, randn(24, 8), tolerance=1e-4)


def train_both(model, loss, *batch, dtype, tolerance):
    def step_of(model):
        def step(*batch):
            model.zero_grad()
            with hs.autocast("cuda", dtype=dtype):
                value = loss(model, *batch)
            value.backward()
            return [value.detach(), *[weight.grad for weight in model.parameters()]]

        return step

    expected, captured = step_of(copy.deepcopy(model))(*batch), hs.capture(step_of(model))
    for _ in range(3):
        assert_close(captured(*batch), expected, tolerance)


@pytest.mark.parametrize("widened", [False, True])
def test_gpt_with_an_odd_vocabulary(widened, groups):
    def loss(model, tokens):
        logits = model(tokens[:, :-1])
        return F.cross_entropy((logits.float() if widened else logits).flatten(0, 1), tokens[:, 1:].flatten())

    model, tokens = hs.models.GPT2(1, 2, 32, 2051, 16).cuda(), hs.randint(0, 2051, (2, 17)).cuda()
    train_both(model, loss, tokens, dtype=hs.bfloat16, tolerance=4e-2)
    assert not any(output.value.shape[-1:] == (2051,) for group in groups for output in group.outputs)  # never copied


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


def test_a_step_leaves_no_memory_to_the_garbage_collector():
    x, weight = randn(64, 96), randn(96).requires_grad_()
    step = hs.capture(lambda x: rms_norm(x + x.tanh(), weight).sum().backward())
    gc.collect()
    gc.disable()
    try:
        before = hs.cuda.memory_allocated()
        step(x)
        assert hs.cuda.memory_allocated() - before < x.nbytes
    finally:
        gc.enable()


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


@pytest.mark.parametrize("dtype", [hs.float16, hs.float32])
def test_cross_entropy_on_long_rows(dtype):
    logits, target = randn(5, 9001, dtype=dtype) * 4, hs.tensor([3, -100, 9000, 0, 8197]).cuda()
    logits[0, 5:4000] = -np.inf
    for how in ("none", "mean"):
        ours, theirs = logits.clone().requires_grad_(), logits.double().cpu().requires_grad_()
        losses = [F.cross_entropy(x, target.to(x.device), reduction=how) for x in (ours, theirs)]
        sum(loss.sum().cpu() for loss in losses).backward()
        assert_close([losses[0], ours.grad], [losses[1].to(dtype), theirs.grad.to(dtype)], 2e-3 / dtype.itemsize)


@pytest.mark.parametrize("classes", [2051, 70000])  # the second is too long for shared memory
@pytest.mark.parametrize(
    ("finish", "passes"),
    [
        (lambda x, target: F.cross_entropy(x, target) / 4, 1),
        (lambda x, target: (F.cross_entropy(x, target, reduction="none") * (target % 3)).sum(), 1),
        (lambda x, target: F.cross_entropy(x, target, reduction="sum").log(), 2),  # its gradient needs the loss
    ],
)
def test_a_steps_loss_and_its_gradient_share_a_pass(finish, passes, classes, monkeypatch):
    logits, target = randn(5, classes, dtype=hs.bfloat16) * 4, hs.tensor([4, -100, classes - 1, 0, 2048]).cuda()
    launched, launch = [], long_loss._Loss.of_rows
    monkeypatch.setattr(long_loss._Loss, "of_rows", lambda *args: launched.append(1) or launch(*args))

    def step(x):
        x = x.detach().requires_grad_()
        loss = finish(x.float(), target.to(x.device))
        loss.backward()
        return [loss.detach(), x.grad.float() * 1000]

    expected, captured = step(logits.cpu()), hs.capture(step)
    for _ in range(3):
        assert_close(captured(logits), expected, 1e-2)
    assert len(launched) == 2 * passes


@pytest.mark.parametrize("classes", [2051, 70000])
@pytest.mark.parametrize("holder", [None, "tensor", "view", "deferred op", "other loss", "retained graph"])
def test_the_gradient_overwrites_logits_that_nothing_holds(holder, classes, monkeypatch):
    head, hidden, target = nn.Linear(16, classes).cuda(), randn(16, 16), hs.arange(16).cuda() * 128
    in_place, launch = [], long_loss._Loss.of_rows

    def of_rows(loss, queue, logits, *others):
        in_place.extend(out.pointer == logits.pointer for out in others[3:])
        return launch(loss, queue, logits, *others)

    def step():
        head.zero_grad()
        with hs.autocast("cuda", dtype=hs.float16):
            logits = head(hidden)
            loss = F.cross_entropy(logits, target)
            loss = loss + logits.square().mean() if holder == "other loss" else loss
            kept = {"tensor": logits, "view": logits[3], "deferred op": logits.detach() + 1}.get(holder, hidden)
        del logits
        (loss * 100).backward(retain_graph=holder == "retained graph")
        if holder == "retained graph":
            (loss * 100).backward()
        return [loss.detach(), kept.detach() * 1, head.weight.grad]

    expected, captured = step(), hs.capture(step)
    monkeypatch.setattr(long_loss._Loss, "of_rows", of_rows)
    for _ in range(3):
        assert_close(captured(), expected, 5e-3)
    assert in_place[0] or holder


def test_checkpointed_losses_let_go_of_their_logits():
    head, hidden, target = nn.Linear(16, 2048).cuda(), randn(6, 24, 16).requires_grad_(), hs.zeros(24).long().cuda()
    storages, most_alive = [], []

    def chunk_loss(x):
        logits = head(x)
        storages.append(weakref.ref(logits._array.storage))
        loss = F.cross_entropy(logits, target)
        most_alive.append(sum(each() is not None for each in storages))
        return loss

    hs.capture(lambda: sum(checkpoint(chunk_loss, x, use_reentrant=False) for x in hidden).backward())()
    assert max(most_alive) == 1 and len(most_alive) == 12


def test_a_loss_with_nothing_to_count_is_not_a_number():
    logits, target = randn(3, 2048).requires_grad_(), hs.full((3,), -100).cuda()
    loss = F.cross_entropy(logits, target)
    loss.backward()
    assert loss.isnan().item() and not logits.grad.any().item()


def test_casts_of_one_tensor_stay_apart():
    def function(x):
        wide = x.detach() * 2
        first, second = wide.half(), wide.half()
        first += 1
        return first + second + wide.half()

    check(function, randn(4, 8), tolerance=0)


def test_what_outlives_a_step_is_computed_by_each_replay():
    kept = {}

    @hs.capture
    def step(x):
        kept["y"] = x * 2 + 1

    for _ in range(4):
        x = randn(8, 8)
        step(x)
        assert_close([kept["y"]], [x * 2 + 1], 0)


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


def test_another_thread_reads_and_overwrites_while_a_step_runs():
    weight, seen = hs.ones(8, 8, device="cuda"), []

    @hs.capture
    def step(x):
        y, z = x * weight, x + 1
        if not seen:
            in_a_thread(lambda: seen.append(z.sum().item()))
        in_a_thread(lambda: weight.add_(1))
        weight.mul_(2)
        return y + z

    x = hs.ones(8, 8, device="cuda")
    assert step(x)[0, 0].item() == 1 + 2 and seen == [128]
    assert step(x)[0, 0].item() == 5 + 2  # the capture, which the thread's write comes before
    assert step(x)[0, 0].item() == 10 + 2


def test_a_value_survives_an_error_in_its_step():
    kept = []

    def step(x):
        kept.append(x + 1)
        raise KeyError

    with pytest.raises(KeyError):
        hs.capture(step)(hs.ones(8, device="cuda"))
    assert kept[0].sum().item() == 16


def test_a_fused_kernel_is_marked_with_its_ops_and_a_line_of_the_step():
    def step(x):
        (x.tanh() * 3).data_ptr()
        stream = x._array.backend.queue()
        stream.wait(stream.node.submitted)
        return stream.last_op()

    assert hs.capture(step)(randn(8, 8)) == f"tanh+mul at {__file__}:{step.__code__.co_firstlineno + 1}"
