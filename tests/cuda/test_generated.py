"""Generated kernels: a step that fuses gives what the same ops give one by one, in as few passes as were meant."""

import gc
import os
import threading

import pytest

import hangsafe as hs
from hangsafe._device.cuda.fusion import source
from hangsafe.nn import functional as F
from tests.cuda.fusing import assert_close, check, randn
from tests.cuda.programs import Program

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fuse_small_ops")]
PROGRAMS = int(os.environ.get("PROGRAMS", 100))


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
