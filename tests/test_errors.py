"""A mistake raises at the call, naming the op, what came and what was expected."""

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe.nn import functional as F

# Each mistake is made with `t`, which gives zeros of a shape on the device under test.
MISTAKES = [
    (lambda t: t(2, 3) + t(4), ValueError, r"add: got shapes \(2, 3\) and \(4,\), expected"),
    (lambda t: t(2) + np.ones(2), TypeError, r"add: got ndarray, expected .* hs.tensor"),
    (lambda t: t(2).bool() - t(2).bool(), TypeError, "sub: got tensors of hangsafe.bool"),
    (lambda t: t(2).add_(t(3, 2)), ValueError, r"add_: got a result of shape \(3, 2\), expected .*\(2,\)"),
    (lambda t: t(2).long().div_(2), TypeError, "div_: got a result of hangsafe.float32"),
    (lambda t: t(1).expand(3).add_(1), RuntimeError, "add_: got an expanded tensor"),
    (lambda t: t(2).byte().fill_(300), ValueError, "fill_: got 300, expected a value from 0 to 255"),
    (lambda t: t(2, 3) @ t(2, 3), ValueError, r"matmul: got shapes \(2, 3\) and \(2, 3\), expected"),
    (lambda t: t(2, 2) @ t(2, 2).half(), TypeError, "matmul: got tensors of hangsafe.float32 and hangsafe.float16"),
    (lambda t: t(2, 3).view(4, -1), ValueError, r"view: got shape \(4, -1\), expected .* 6 elements"),
    (lambda t: t(2, 3).sum(2), IndexError, "sum: got dim=2, expected one from -2 to 1"),
    (lambda t: t(2, 3).permute(0, 0), ValueError, "permute: got dims"),
    (lambda t: t(0).max(), ValueError, r"max: got shape \(0,\), expected at least one"),
    (lambda t: t(2).long().mean(), TypeError, "mean: got hangsafe.int64, expected a floating"),
    (lambda t: t(2, 3)[2], IndexError, "index: got 2 for dimension 0, which has size 2"),
    (lambda t: t(2)[0, 0], IndexError, "index: got 2 indices"),
    (lambda t: t(2)[t(1)], IndexError, "index: got an index of hangsafe.float32"),
    (lambda t: t(2)[::-1], ValueError, r"index: got a step of -1.*flip"),
    (lambda t: t(2).item(), ValueError, r"item\(\): got a tensor of shape \(2,\), expected one"),
    (lambda t: hs.cat([t(2, 3), t(2, 4)]), ValueError, r"cat: got shape \(2, 4\) at position 1"),
    (lambda t: hs.stack([t(2), [1, 2]]), TypeError, "stack: got list, expected a hangsafe Tensor"),
    (lambda t: t(1).backward(), RuntimeError, "backward: got a tensor with no history"),
    (lambda t: t(2).requires_grad_().backward(), ValueError, r"backward: got shape \(2,\)"),
    (lambda t: t(2).long().requires_grad_(), TypeError, "requires_grad: got a tensor of hangsafe.int64"),
    (lambda t: F.linear(t(2, 3), t(4, 5)), ValueError, r"linear: got input of shape \(2, 3\), expected 5 features"),
    (lambda t: F.conv2d(t(1, 3, 4, 4), t(2, 4, 1, 1)), ValueError, "conv2d: got .* 3 channels, expected 4"),
    (lambda t: F.conv2d(t(1, 1, 2, 2), t(1, 1, 3, 3)), ValueError, "conv2d: .* expected at least 3 x 3"),
    (lambda t: F.conv2d(t(1, 1, 2, 2).double(), t(1, 1, 1, 1)), TypeError, "conv2d: got input of hangsafe.float64"),
    (lambda t: F.batch_norm(t(2, 3, 1, 1), t(4), t(4)), ValueError, "batch_norm: .* 3 channels, .*running_mean"),
    (lambda t: F.max_pool2d(t(1, 1, 1, 1), 2), ValueError, "max_pool2d: got images of size"),
    (lambda t: F.cross_entropy(t(2, 3), t(2)), TypeError, "cross_entropy: got a target of hangsafe.float32"),
    (lambda t: F.cross_entropy(t(2, 3), t(2, 1).long()), ValueError, r"target of shape \(2, 1\), expected \(2,\)"),
    (lambda t: F.relu(np.ones(2)), TypeError, "relu: got ndarray, expected a hangsafe Tensor"),
    (lambda t: F.linear(torch.ones(2), t(2, 2)), TypeError, "linear: got torch.Tensor, expected a hangsafe Tensor"),
    (lambda t: t(2).to(torch.float16), TypeError, "to: got torch.float16, expected"),
    (lambda t: t(2).sum(keep_dim=True), TypeError, "sum: got an unknown keyword 'keep_dim'. Did you mean 'keepdim'"),
    (lambda t: t(2).to(devise="cpu"), TypeError, "Did you mean 'device'"),
    (lambda t: F.mse_loss(t(2), t(2), reduction="meen"), ValueError, "Did you mean 'mean'"),
    (lambda t: F.interpolate(t(1, 1, 2, 2), 4, mode="bilnear"), ValueError, "Did you mean 'bilinear'"),
    (lambda t: hs.add(t(2), 1, out=t(3)), ValueError, r"add: got out of shape \(3,\), expected \(2,\)"),
    (lambda t: hs.einsum("ij,jk->ik", t(2, 3), t(4, 2)), ValueError, "einsum: got sizes 3 and 4 for dimension 'j'"),
    (lambda t: hs.einsum("ij->k", t(2, 3)), ValueError, "einsum: got 'ij->k', expected an output of the inputs'"),
    (lambda t: t(2, 3).bmm(t(3, 2)), ValueError, "bmm: got shapes .* expected 3 and 3 dimensions"),
    (lambda t: t(3).topk(4), ValueError, "topk: got k=4, expected 0 to 3"),
    (lambda t: t(3).scatter(0, t(2).long(), t(2).half()), TypeError, "scatter: got a source of hangsafe.float16"),
    (lambda t: F.embedding(t(2).long() - 1, t(3, 2)).sum().item(), IndexError, "from -1 to -1|out of range"),
    (lambda t: F.layer_norm(t(2, 3), 4), ValueError, r"layer_norm: .* expected one that ends in \(4,\)"),
    (lambda t: F.pad(t(1, 2, 2), (2, 0), "reflect"), ValueError, "pad: .* too much for 2 elements"),
    (lambda t: F.scaled_dot_product_attention(t(4, 2, 8), t(2, 2, 8), t(2, 2, 8)), ValueError, "enable_gqa=True"),
    (lambda t: hs.zeros(2, device="cdua"), ValueError, "Did you mean 'cuda'"),
    (lambda t: hs.device("cuda:x"), ValueError, "device: got 'cuda:x'"),
    (lambda t: hs.zeroes, AttributeError, "Did you mean 'zeros'"),
    (lambda t: hs.tensor([[1], [2, 3]]), ValueError, "tensor: got rows of different lengths"),
    (lambda t: hs.Tensor("ab"), TypeError, r"Use hs.tensor\(data\)"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[message[:40] for _, _, message in MISTAKES])
def test_a_mistake_is_explained(device, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(lambda *shape: hs.zeros(shape, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("op", [hs.add, hs.matmul, F.linear, F.mse_loss, hs.Tensor.add_, lambda *pair: hs.cat(pair)])
def test_mixed_devices_are_named(op):
    with pytest.raises(ValueError, match="got tensors on cuda:0 and cpu, expected one device"):
        op(hs.ones(2, 2, device="cuda"), hs.ones(2, 2))
