"""Cross-entropy over a vocabulary: its values, its passes over the logits, and how long it keeps them."""

import weakref

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe._device.cuda import long_loss
from hangsafe.nn import functional as F
from hangsafe.utils.checkpoint import checkpoint
from tests.cuda.fusing import assert_close, randn, train_both

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fuse_small_ops")]


@pytest.mark.parametrize("widened", [False, True])
def test_gpt_with_an_odd_vocabulary(widened, groups):
    def loss(model, tokens):
        logits = model(tokens[:, :-1])
        return F.cross_entropy((logits.float() if widened else logits).flatten(0, 1), tokens[:, 1:].flatten())

    model, tokens = hs.models.GPT2(1, 2, 32, 2051, 16).cuda(), hs.randint(0, 2051, (2, 17)).cuda()
    train_both(model, loss, tokens, dtype=hs.bfloat16, tolerance=4e-2)
    assert not any(output.value.shape[-1:] == (2051,) for group in groups for output in group.outputs)  # never copied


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
