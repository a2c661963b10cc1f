"""Each op of `cases.py` against PyTorch, under autocast, and in a captured step."""

import numpy as np
import pytest

import hangsafe as hs
from hangsafe.nn import functional as F
from tests.ops.cases import ALL, index, mask
from tests.reference import ALL_TYPES, Input, Library, cases, check, difference, given, integers, tensors_for, to_numpy


@cases(ALL)
def test_against_pytorch(device, case):
    check(device, *case, dtypes=("float64", "float32", "bfloat16"), tf32=True, slack=3)


def _step(device, function):
    def step(*inputs):
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
        with hs.autocast(device, hs.bfloat16):
            out = function(Library(hs, device), *leaves)
        results = list(out) if isinstance(out, tuple | list) else [out]
        if totals := [each.float().square().sum() for each in results if each.requires_grad]:
            sum(totals).backward()
        return [each.detach() for each in results] + [each.grad for each in leaves if each.grad is not None]

    return step


def _assert_same(results, expected, tolerance):
    faults = [
        difference(got, to_numpy(want), got.dtype.name, tolerance) for got, want in zip(results, expected, strict=False)
    ]
    assert not any(faults), faults


@cases(ALL)
def test_under_autocast(device, case):
    function, *arguments = case
    inputs = tensors_for(device, arguments, seed=0)
    plain = function(Library(hs, device), *inputs)
    _assert_same(_step(device, function)(*inputs), plain if isinstance(plain, tuple | list) else [plain], 0.05)


@pytest.mark.gpu
@cases(ALL)
def test_captured(case):
    function, *arguments = case
    step = _step("cuda", function)
    captured = hs.capture(step)
    for seed in range(4):
        inputs = tensors_for("cuda", arguments, seed)
        _assert_same(captured(*inputs), step(*inputs), 0.02)


def test_types_under_autocast(device):
    x, ones = hs.randn(2, 4, 8, 8, device=device), hs.ones(4, 4, 1, 1, device=device)
    with hs.autocast(device, hs.float16):
        low = x.half()
        lowered = F.scaled_dot_product_attention(x, low, x), F.conv_transpose2d(x, ones), hs.einsum("...i,...i", x, x)
        raised = F.layer_norm(low, 8), F.group_norm(low, 2), low.cumsum(0), F.l1_loss(low, low), F.normalize(low)
    assert {each.dtype for each in lowered} == {hs.float16}
    assert {each.dtype for each in raised} == {hs.float32}


@pytest.mark.parametrize("length", [0, 1, 128, 129, 700])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable(device, length, descending):
    def top(m, x):
        return x.topk(length // 3, largest=descending).values

    check(device, lambda m, x: x.sort(descending=descending, stable=True), (3, length), dtypes=("bfloat16", "int8"))
    check(device, top, (3, length), dtypes=("bfloat16", "int8"), grad=False)


def test_nan_sorts_last(device):
    values = given([1.0, np.nan, -np.inf, np.inf, np.nan, 0.0])
    check(
        device,
        lambda m, x: (*x.sort(stable=True), *x.sort(descending=True, stable=True), x.median()),
        values,
        grad=False,
    )


def test_results_of_no_fixed_shape(device):
    def function(m, x, keep):
        runs = x.unique(return_inverse=True, return_counts=True) + x.unique_consecutive(return_counts=True)
        counts = x[0].bincount(), x.float().histc(3), x[0].repeat_interleave(x[1])
        return x.nonzero(), *m.where(keep), x.masked_select(keep), x.unique(dim=1), *runs, *counts

    check(device, function, index((2, 9), 3), mask(9), dtypes=["int64"])


def test_whole_numbers_in_a_range_or_a_triangle(device):
    def function(m, x):
        steps = [m.arange(-0.9, 2.2, 2.0, dtype=dtype, device=x.device) for dtype in (m.uint8, m.int32, m.int64)]
        return *steps, m.tril_indices(3, 4, 1, device=x.device), m.triu_indices(3, 2, device=x.device)

    check(device, function, (1,), dtypes=["float32"], grad=False)


def test_a_norm_below_one_has_no_slope_at_zero(device):
    check(device, lambda m, x: m.linalg.vector_norm(x, 0.5), given([0.0, 2.0, -1.0]))


def test_a_distance_between_bytes_is_refused():
    with pytest.raises(TypeError, match="pairwise_distance: got only bytes"):
        F.pairwise_distance(*hs.ones(2, 3, dtype=hs.uint8))


def test_any_op_takes_out_and_numpys_keywords(device):
    def function(m, x, y, places):
        m.maximum(x, y, out=y)
        m.max(y, axis=0, out=(x[0], places))
        return m.cat([x, y], axis=1).sum(axis=0, keepdims=True)

    check(device, function, (3, 4), (3, 4), index((4,), 1), dtypes=["float32"], grad=False)


def test_a_result_is_new_even_where_nothing_moves(device):
    def function(m, x):
        return [each.zero_() for each in (m.F.pixel_shuffle(x, 1), m.F.pixel_unshuffle(x, 1), x.roll(0), x.cumsum(0))]

    check(device, function, (1, 2, 3, 3), dtypes=["float32"], grad=False)


def test_the_last_write_to_a_place_wins(device):
    def assign(m, x, at, y):
        x = x.clone()
        x[at] = y
        return x

    check(device, assign, (5, 2), Input((9,), integers(-5, 5), "int64"), (9, 2), dtypes=ALL_TYPES, slack=0)


def test_error_functions_keep_their_digits_near_zero_and_in_the_tails(device):
    for function, values in {
        "erf": [1e-6, 0.49, 3],
        "erfc": [-3, 2, 6],
        "erfinv": [-1, 1e-4, 0.995, 0.9999, 2],
    }.items():
        for value in values:
            check(device, lambda m, x: getattr(m, function)(x), given([value]), dtypes=["float32"], grad=False)  # noqa: B023


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (5, True)])
def test_multinomial_follows_the_weights(device, count, replacement):
    hs.manual_seed(0)
    drawn = hs.tensor([2.0, 0.0, 5.0, 3.0], device=device).expand(3000, 4).multinomial(count, replacement).numpy()
    assert drawn.shape == (3000, count) and 1 not in drawn
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 3000, [0.2, 0, 0.5, 0.3], atol=0.03)
    assert (np.diff(np.sort(drawn)) == 0).any() == replacement


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -0.5], [1.0, np.nan]])
def test_multinomial_refuses_bad_weights(device, weights):
    with pytest.raises(IndexError):
        hs.tensor(weights, device=device).multinomial(1).item()


@pytest.mark.parametrize(
    ("draw", "mean", "std"),
    [
        (lambda x: x.bernoulli_(0.2), 0.2, 0.4),
        (lambda x: hs.bernoulli(x + 0.9), 0.9, 0.3),
        (lambda x: F.alpha_dropout(x.normal_(), 0.3, True) / 2, 0, 0.5),
        (lambda x: x.exponential_(4), 0.25, 0.25),
        (lambda x: x.random_(2, 4), 2.5, 0.5),
        (lambda x: hs.normal(x + 3, 0.5), 3, 0.5),
        (lambda x: F.gumbel_softmax(hs.stack([x, x + np.log(4)]), hard=True, dim=0)[0], 0.2, 0.4),
    ],
)
def test_draws_have_their_moments(device, draw, mean, std):
    hs.manual_seed(0)
    values = draw(hs.zeros(5000, device=device)).numpy()
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=0.02)


@pytest.mark.parametrize("captured", [False, True])
def test_attention_drops_the_same_weights_in_both_directions(device, captured):
    """With the identity for values, the result is the weights, and so is the values' gradient, transposed."""

    def step(q):
        identity = hs.eye(32, device=device).expand(2, 2, 32, 32).bfloat16()
        v = identity.clone().requires_grad_()
        out = F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)
        out.backward(identity)
        return out.detach(), v.grad.mT

    hs.manual_seed(0)
    run, seen = hs.capture(step) if captured else step, []
    for _ in range(4):
        weights, again = (each.numpy() for each in run(hs.zeros(2, 2, 32, 16, dtype=hs.bfloat16, device=device)))
        np.testing.assert_allclose(again, weights, rtol=0.02)
        np.testing.assert_allclose(weights[weights > 0], 1 / 32 / 0.75, rtol=0.02)
        assert (weights == 0).mean() == pytest.approx(0.25, abs=0.04)
        assert not any(np.array_equal(weights, earlier) for earlier in seen)
        seen.append(weights)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("lowest", ["-inf", "min"])
def test_attention_on_a_gpu_stores_no_scores(dtype, lowest):
    """The first tiles of a long row are masked out entirely, as left padding does."""
    low = -np.inf if lowest == "-inf" else hs.finfo(getattr(hs, dtype)).min
    bias = given(np.where(np.arange(300) < 280, low, 0).reshape(1, 1, 1, 300), grad=False)

    def attend(m, *tensors):
        out = m.F.scaled_dot_product_attention(*tensors)
        assert m.module is not hs or "softmax" not in history(out.grad_fn)
        return out

    def history(node):
        return [node.name, *(name for edge in node.edges if hasattr(edge, "edges") for name in history(edge))]

    check("cuda", attend, (1, 2, 9, 64), (1, 2, 300, 64), (1, 2, 300, 64), bias, dtypes=[dtype], slack=3)
