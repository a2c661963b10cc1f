"""The names around a model that PyTorch scripts use, and what is said of those that are left out."""

import importlib

import pytest

import hangsafe as hs
from hangsafe._base.moved import LEFT_OUT, STAND_INS
from hangsafe._device import numerics
from tests import jobs
from tests.idioms import as_in_pytorch


def test_every_stand_in_imports_and_is_an_attribute():
    for name in STAND_INS:
        found = hs
        for part in name.split("."):
            found = found if part in ("annotations", "collate") else getattr(found, part)
        assert found is importlib.import_module(f"hangsafe.{name}")


@pytest.mark.parametrize("name", [*LEFT_OUT, "distributions.normal"])
def test_a_part_that_is_left_out_imports_and_says_what_to_use(name):
    found = importlib.import_module(f"hangsafe.{name}").Anything
    with pytest.raises(NotImplementedError, match=r"Anything is not supported: (?!None)"):
        found()


def test_safetensors_imports_with_hangsafe_for_pytorch(tmp_path):
    """timm imports it, and it lists every element type."""
    source = """
        import sys, hangsafe
        sys.modules["torch"] = hangsafe
        import safetensors.torch
    """
    job = jobs.run(tmp_path, source)
    assert job.returncode == 0, job.stderr


def test_marked_code_runs_as_it_is():
    def function():
        pass

    for mark in hs.jit.script, hs.jit.ignore(drop=True), hs.fx.wrap, hs.compile, hs.compile(mode="max-autotune"):
        assert mark(function) is function
    assert not (hs.jit.is_scripting() or hs.compiler.is_compiling() or hs.onnx.is_in_onnx_export())


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: hs.nn.LSTM(2, 2), NotImplementedError, "nn.LSTM is not supported: .*TransformerEncoder"),
        (lambda: hs.view_as_complex, AttributeError, "not supported: there are no complex numbers"),
        (lambda: hs.sparse_coo_tensor, AttributeError, "not supported: there are no sparse tensors"),
        (lambda: hs.ones(1).to_sparse(), AttributeError, "not supported: there are no sparse tensors"),
        (lambda: hs.ones(1, dtype=hs.complex64), TypeError, "not supported: there are no complex numbers"),
        (lambda: hs.ones(1).to(hs.complex64), TypeError, "not supported: there are no complex numbers"),
        (lambda: hs.ones(1, device="meta"), ValueError, "'meta' is not supported"),
        (lambda: hs.linalg.svd, AttributeError, "not supported: matrices are not factorised"),
        (lambda: hs.distributed.new_group, AttributeError, "not supported: the collectives are"),
        (lambda: hs.distributed.init_process_group("nccl", "tcp://"), NotImplementedError, "Start with torchrun"),
        (lambda: hs.nn.LazyLinear, AttributeError, "not supported: a layer needs its sizes"),
        (lambda: hs.optim.LBFGS, AttributeError, "not supported: use AdamW"),
        (lambda: hs.jit.trace(hs.nn.ReLU(), ()), NotImplementedError, "not traced"),
        (lambda: hs.nn.functional.ctc_loss, AttributeError, "If it is PyTorch's, it is not supported"),
        (lambda: hs.nn.Conv2D, AttributeError, "Did you mean 'Conv2d'"),
    ],
)
def test_what_is_left_out_says_so(use, error, message):
    with pytest.raises(error, match=message):
        use()


def test_cudnn_settings_reach_the_back_end(monkeypatch):
    monkeypatch.setattr(hs.backends.cudnn, "allow_tf32", False)
    assert not numerics.may_use_tf32()


@as_in_pytorch
def test_keywords_of_whole_families(T):
    x, out = T.arange(6.0).reshape(2, 3), T.zeros(2, 3)
    assert T.mul(x, 2, out=out) is out
    return x.sum(axis=1, keepdims=True), T.cat([x, x], axis=1), out, T.zeros(1, pin_memory=False)


def test_a_generator_is_apart_from_the_global_one(device):
    def draws(seed):
        generator = hs.Generator(device).manual_seed(seed)
        weight = hs.nn.init.normal_(hs.empty(3, device=device), generator=generator)
        return weight.tolist(), hs.randn(3, device=device, generator=generator).tolist()

    hs.manual_seed(0)
    expected = hs.rand(2, device=device).tolist()
    hs.manual_seed(0)
    assert draws(1) == draws(1) != draws(2) and draws(1)[0] != draws(1)[1]
    assert hs.rand(2, device=device).tolist() == expected


@as_in_pytorch
def test_old_spellings(T):
    x = T.tensor([[1.5, 2.5]], requires_grad=True)
    y = (x * 2).unsqueeze_(0).transpose_(0, 2)
    y.mul_(3).sum().backward()
    kinds = [isinstance(value, T.FloatTensor) for value in (x, x.long(), 1.0)]
    casts = x.type(T.LongTensor), x.type(T.int32), x.type("torch.DoubleTensor").type(), T.ones(1).long().type(x.type())
    return y, x.grad, kinds, casts, T.LongTensor([1, 2]), T.FloatTensor(2, 3).shape, x.new(2, 1).shape, x.new([4])


@as_in_pytorch
def test_old_names_for_a_reduction(T):
    x, y = T.arange(3.0), T.ones(3)
    ways = [{"size_average": each, "reduce": other} for each in (None, True, False) for other in (None, True, False)]
    return [(T.nn.L1Loss(**way)(x, y), T.nn.functional.mse_loss(x, y, reduction="sum", **way)) for way in ways]


@as_in_pytorch
def test_a_norm_without_a_bias_folds_into_a_convolution(T):
    conv, norm = T.nn.Conv2d(1, 2, 1, bias=False), T.nn.BatchNorm2d(2, bias=False)
    x = T.arange(4.0).reshape(2, 1, 2, 1)
    conv.weight.data.copy_(x[1].reshape(2, 1, 1, 1))
    norm(conv(x)).square().sum().backward()
    return norm.weight.grad, list(norm.state_dict()), T.nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval())(x)


@as_in_pytorch
def test_a_part_of_a_shape_is_a_shape(T):
    x = T.ones(2, 3, 4)
    return x.shape[1:].numel(), T.Tensor(x.shape[1:]).shape, x.new(x.size()[:1] + (5,)).shape  # noqa: RUF005


@as_in_pytorch
def test_trees(T):
    trees = T.utils._pytree
    leaves, structure = trees.tree_flatten({"a": [1, (2, 3)], "b": 4})
    return trees.tree_map(str, trees.tree_unflatten(leaves[::-1], structure))


@as_in_pytorch
def test_a_function_under_autocast(T):
    seen = []

    class Wide(T.autograd.Function):
        @staticmethod
        @T.amp.custom_fwd(device_type="cpu", cast_inputs=T.float32)
        def forward(ctx, x):
            seen.append((x.dtype == T.float32, T.is_autocast_enabled("cpu")))
            return x * 2

        @staticmethod
        @T.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            seen.append(T.is_autocast_enabled("cpu"))
            return grad * 2

    x = T.ones(1, dtype=T.bfloat16, requires_grad=True)
    with T.autocast("cpu"):
        Wide.apply(x).backward()
    return seen, x.grad
