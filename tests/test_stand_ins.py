"""The names around a model that PyTorch scripts use, and what is said of those that are left out."""

import importlib

import pytest

import hangsafe as hs
from hangsafe._base.moved import STAND_INS
from hangsafe._device import numerics
from tests.idioms import as_in_pytorch


def test_every_stand_in_imports_and_is_an_attribute():
    for name in STAND_INS:
        found = hs
        for part in name.split("."):
            found = getattr(found, part) if part != "annotations" else found
        assert found is importlib.import_module(f"hangsafe.{name}")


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
