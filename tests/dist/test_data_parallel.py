import copy
import gc
import threading
import weakref

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe.nn import functional as F
from tests import jobs
from tests.dist.programs import assert_same_state, batches, pair, train


class Lambda(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.mark.parametrize("replicas, size", [(2, 8), (4, 8), (4, 7), (4, 3)])
@pytest.mark.parametrize("norm", [False, True])
def test_replicas_match_one_large_batch(device, replicas, size, norm):
    whole, part = pair(device, norm)
    train(whole, batches(size, device))
    model = nn.DataParallel(part, [device] * replicas)
    train(model, batches(size, device))
    tolerance = 2e-4 if device == "cpu" else 5e-3  # a GPU's float32 convolutions may round to TF32
    assert_same_state(part, whole, tolerance)
    assert part.never_used.weight.grad is None
    images, _ = next(batches(size, device))
    np.testing.assert_allclose(model.eval()(images).numpy(), whole.eval()(images).numpy(), atol=10 * tolerance)


def test_a_large_mean_does_not_swallow_the_variance():
    x = hs.randn(16, 3) + 1000
    got = nn.DataParallel(nn.SyncBatchNorm(3), ["cpu"] * 4)(x)
    np.testing.assert_allclose(got.numpy(), nn.BatchNorm1d(3).double()(x.double()).numpy(), atol=2e-3)


def test_each_replica_has_its_own_thread_forward_and_backward():
    seen = []

    class Noting(hs.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(threading.current_thread().name)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            seen.append(threading.current_thread().name)
            return grad * 2

    x = hs.ones(3, 2, requires_grad=True)
    model = nn.DataParallel(Lambda(lambda self, x: Noting.apply(x)), ["cpu"] * 3)
    model(x).sum().backward()
    assert sorted(seen) == sorted(2 * ["replica 0", "replica 1", "replica 2"])
    assert x.grad.tolist() == [[2, 2]] * 3
    threads = threading.active_count()
    for _ in range(20):
        copy.deepcopy(model)(x)
    assert threading.active_count() == threads


def test_structures_modes_and_outside_leaves():
    outside = hs.ones(2, requires_grad=True)

    def forward(self, x, scale, *, more):
        return {"y": self.linear(x) * scale, "loss": (more[0] * outside).sum(), "none": None}

    model = nn.DataParallel(Lambda(forward, linear=nn.Linear(2, 3)), ["cpu"] * 2)
    x = hs.ones(4, 2)
    out = model(x, 2.0, more=[x])
    assert (out["y"].shape, out["loss"].tolist(), out["none"]) == ((4, 3), [4, 4], None)
    out["loss"].sum().backward(retain_graph=True)
    assert outside.grad.tolist() == [4, 4] and model.module.linear.weight.grad is None
    out["y"].sum().backward()
    assert model.module.linear.bias.grad.tolist() == [8, 8, 8]
    with pytest.raises(RuntimeError, match="freed by an earlier backward"):
        out["y"].sum().backward()
    with hs.no_grad(), hs.autocast("cpu"):
        y = model(x, 1.0, more=[x])["y"]
    assert y.dtype is hs.bfloat16 and not y.requires_grad


def test_only_the_first_replica_updates_a_plain_batch_norm():
    norm = nn.BatchNorm1d(1, momentum=1.0)
    nn.DataParallel(norm, ["cpu"] * 2)(hs.tensor([[0.0], [2.0], [10.0], [30.0]]))
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (1, 1)


def test_a_pass_leaves_no_garbage():
    made = []

    def forward(self, x):
        y = self.norm(x * 2)
        made.append(weakref.ref(y._array.storage))
        return y * y

    model = nn.DataParallel(Lambda(forward, norm=nn.SyncBatchNorm(2)), ["cpu"] * 2)
    gc.disable()
    try:
        model(hs.randn(4, 2)).sum().backward()
        assert [each() for each in made] == [None, None]
    finally:
        gc.enable()


def test_a_replica_that_raises_wakes_the_others():
    woken = []

    def forward(self, x):
        if x[0, 0].item() < 0:
            raise KeyError("bad sample")
        try:
            return self.norm(x)
        except RuntimeError as error:
            woken.append(repr(error.__cause__))
            raise

    model = nn.DataParallel(Lambda(forward, norm=nn.SyncBatchNorm(1)), ["cpu"] * 3)
    with pytest.raises(KeyError, match="bad sample"):
        model(hs.tensor([[1.0], [2.0], [-1.0]]))
    assert woken == ["KeyError('bad sample')"] * 2
    assert model(hs.tensor([[1.0], [2.0], [3.0]])).numpy()[:, 0] == pytest.approx([-1.2247, 0, 1.2247], abs=1e-3)


def test_different_barriers_are_a_deadlock_that_names_both(tmp_path):
    source = """
        import hangsafe as hs
        from hangsafe import nn

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.left, self.right = nn.SyncBatchNorm(1), nn.SyncBatchNorm(1)

            def forward(self, x):
                if x[0, 0] > 0:
                    return self.left(x)
                return self.right(x) if x[0, 0] < 0 else x

        model = nn.DataParallel(Model(), ["cpu"] * 3)
        for last in (-1.0, 0.0):
            try:
                model(hs.tensor([[1.0], [1.0], [last]]))
            except hs.DeadlockError as error:
                print(error.report["cause"]["kind"], error.report["summary"])
                print(sorted(site["line"] for site in error.report["cause"]["sites"]))
        print(model(hs.ones(3, 1)).shape)
    """
    job = jobs.run(tmp_path, source)
    assert job.returncode == 0, job.stderr
    other, other_lines, skipped, skipped_lines, shape = job.stdout.splitlines()
    assert other.startswith("replica-mismatch") and skipped.startswith("replica-mismatch")
    assert 'replica 0 and replica 1 are at layer "left"; replica 2 is at layer "right"' in other
    assert "replica 2 is at the end of the forward pass" in skipped
    assert other_lines == str([job.line("self.left(x)"), job.line("self.right(x)")])
    assert (skipped_lines, shape) == (str([job.line("self.left(x)")]), "(3, 1)")


def test_bad_input():
    linear = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="a device for each replica"):
        nn.DataParallel(linear, "cpu")
    with pytest.raises(TypeError, match="DataParallel: got an unknown keyword 'devices'"):
        nn.DataParallel(linear, devices=["cpu"])
    with pytest.raises(TypeError, match="^SyncBatchNorm: got an unknown keyword 'momentun'"):
        nn.SyncBatchNorm(3, momentun=0.1)
    with pytest.raises(TypeError, match="^BatchNorm2d: got an unknown keyword"):
        nn.BatchNorm2d(3, momentun=0.1)
    with pytest.raises(ValueError, match="same batch size"):
        nn.DataParallel(Lambda(lambda self, a, b: a), ["cpu"] * 2)(hs.ones(4), hs.ones(1))
    with pytest.raises(TypeError, match="returned str"):
        nn.DataParallel(Lambda(lambda self, a: "text"), ["cpu"] * 2)(hs.ones(4))


@pytest.mark.gpu
def test_replicas_on_different_devices():
    whole, part = pair("cuda")
    for net in (whole, part):
        net.stem.requires_grad_(False)
    train(whole, batches(8, "cuda"))
    model = nn.DataParallel(part, ["cuda", "cpu"])
    train(model, batches(8, "cuda"))
    assert_same_state(part, whole, 5e-3)
    assert model.eval()(hs.ones(2, 3, 6, 6)).is_cuda


@pytest.mark.gpu
def test_a_copy_between_gpus_on_one():
    from hangsafe._device.cuda import peer

    x = hs.randn(5, 7, device="cuda")
    expected = x.t()[1:].numpy()
    moved = hs.Tensor(peer.copy_to(x.t()[1:]._array, x._array.backend))
    x.zero_()
    np.testing.assert_array_equal(moved.numpy(), expected)


@pytest.mark.gpu
def test_capture_refuses_it_by_name():
    model = nn.DataParallel(nn.Linear(2, 2).cuda(), [0, 0])
    with pytest.raises(hs.CaptureError, match="nn.DataParallel"):
        hs.capture(lambda x: F.relu(model(x + 1)))(hs.ones(4, 2, device="cuda"))


def test_a_shared_norm_with_several_readers_matches_one_large_batch(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.BatchNorm2d(4), nn.BatchNorm2d(4)

        def forward(self, x):
            skip = self.first(x * x)
            return F.relu(self.second(x) + skip) * skip + F.max_pool2d(skip.relu(), 3, 1, 1)

    whole, part = Block().to(device), nn.SyncBatchNorm.convert_sync_batchnorm(Block()).to(device)
    x, seed = hs.randn(6, 4, 3, 3, device=device), hs.randn(6, 4, 3, 3, device=device)
    gradients = []
    for model in (whole, nn.DataParallel(part, [device] * 2)):
        source = x.clone().requires_grad_()
        model(source).backward(seed)
        gradients.append([each.grad.numpy() for each in (source, *model.parameters())])
    for expected, got in zip(*gradients, strict=True):
        np.testing.assert_allclose(got, expected, 1e-4, 1e-4)
