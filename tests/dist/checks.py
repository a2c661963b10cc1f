"""Checks that every rank of a job runs, on either device."""

import copy
import time

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import dist, nn
from hangsafe.nn import functional as F
from hangsafe.nn.parallel import DistributedDataParallel
from tests.dist.programs import assert_same_state, batches, pair, train


def collectives(device, dtypes):
    rank, size = dist.get_rank(), dist.get_world_size()
    every = np.stack([np.arange(6).reshape(2, 3) % 2 + each for each in range(size)])
    for dtype in dtypes:
        for op, reduce in (("sum", np.sum), ("max", np.max), ("min", np.min), ("product", np.prod)):
            x = hs.tensor(every[rank], device=device).to(dtype)
            dist.all_reduce(x, dist.ReduceOp(op))
            assert x.dtype is dtype and x.tolist() == reduce(every, 0).tolist(), (dtype, op)
        x = hs.tensor(every[rank], device=device).to(dtype)
        gathered = [hs.empty_like(x) for _ in range(size)]
        dist.all_gather(gathered, x)
        assert [each.tolist() for each in gathered] == every.tolist()
        dist.broadcast(x, src=size - 1)
        assert x.tolist() == every[-1].tolist()

    x = hs.tensor(every[rank].astype(np.float32), device=device)
    x = x.t().contiguous().t() if rank else x  # the same values, laid out differently
    dist.all_reduce(x, dist.ReduceOp.AVG)
    assert x.tolist() == every.mean(0).tolist()
    flags, scalar = hs.tensor([rank == 0, False], device=device), hs.tensor(1.0, device=device)
    for each in (flags, scalar, hs.zeros(0, device=device)):
        dist.all_reduce(each)
    assert flags.tolist() == [True, False] and scalar.item() == size
    dist.barrier()


def matches_one_large_batch(device, norm, capture=False, tolerance=2e-4):
    """The last rank's share is the smallest, and every rank but the first starts from other weights."""
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, part = pair(device, norm)
    if rank:
        nn.init.normal_(part.stem.weight)
    train(whole, batches(3 * size - 2, device, 5))
    shares = [(x[3 * rank : 3 * rank + 3], y[3 * rank : 3 * rank + 3]) for x, y in batches(3 * size - 2, device, 5)]
    train(DistributedDataParallel(part, bucket_cap_mb=0.0005), shares, weight=size, capture=capture)
    assert_same_state(part, whole, tolerance)
    if device == "cpu" or not capture:
        assert part.never_used.weight.grad is None


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.norm = nn.Identity()
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, which):
        return self.branches[which](self.norm(self.first(x))).square().sum()


def unused_parameters_and_accumulation(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    hs.manual_seed(1)
    whole, inputs = Branches().to(device), hs.randn(2, size, 3, 4, device=device)
    model = DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1e-5)
    with model.no_sync():
        model(inputs[0, rank], 0).backward()
    held = model.module.first.weight.grad
    model(inputs[1, rank], rank).backward()
    for each in range(size):
        ((whole(inputs[0, each], 0) + whole(inputs[1, each], each)) / size).backward()
    assert model.module.first.weight.grad is held
    for got, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert (got.grad is None) == (expected.grad is None)
        assert got.grad is None or hs.allclose(got.grad, expected.grad, 1e-3, 1e-3)

    whole.norm = nn.SyncBatchNorm(4, device=device)
    whole.zero_grad()
    DistributedDataParallel(whole, bucket_cap_mb=1e-5)(inputs[0, rank], 3 - rank).backward()
    assert_same_on_all_ranks([whole.first.weight.grad, whole.branches[3].weight.grad])


def buffers_follow_rank_zero(device):
    model = DistributedDataParallel(nn.BatchNorm1d(2, device=device))
    model(hs.arange(8.0, device=device).view(4, 2) * (dist.get_rank() + 1)).sum().backward()
    assert model.module.running_mean.tolist() == pytest.approx([0.3, 0.4])
    if dist.get_rank() == 0:
        model.eval()(hs.ones(1, 2, device=device))  # alone, so it must need no collective


def reading_on_one_rank_changes_no_gradient(device):
    """A read launches what was deferred, and must not change how often or in what order the ranks meet."""
    first, second = nn.SyncBatchNorm(4).to(device), nn.SyncBatchNorm(4).to(device)
    x = hs.tensor(np.random.default_rng(dist.get_rank()).normal(size=(2, 4, 4, 4)).astype(np.float32), device=device)

    def gradient(reads):
        source = x.clone().requires_grad_()
        skip = first(source * source)
        if reads:
            skip.mean().item()
        y = F.relu(second(source) + skip)
        ((y * skip).sum() + F.max_pool2d(skip, 2).exp().sum()).backward()
        return source.grad.numpy()

    np.testing.assert_allclose(gradient(dist.get_rank() == 0), gradient(False), 1e-4, 1e-4)


def different_models_are_refused(device):
    last = dist.get_world_size() - 1
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 4 if dist.get_rank() == last else 3)).to(device)
    with pytest.raises(dist.DistError, match=rf"1.weight is float32 \(3, 2\).*; rank {last}: 1.weight is float32 \(4"):
        DistributedDataParallel(model)


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        first = tensor.detach().clone()
        dist.broadcast(first)
        assert hs.equal(first, tensor)


def everything(device, dtypes, tolerance=2e-4):
    collectives(device, dtypes)
    for norm in (False, True):
        matches_one_large_batch(device, norm, tolerance=tolerance)
        matches_one_large_batch(device, norm, capture=True, tolerance=tolerance)
    unused_parameters_and_accumulation(device)
    buffers_follow_rank_zero(device)
    reading_on_one_rank_changes_no_gradient(device)
    different_models_are_refused(device)
    print(f"rank {dist.get_rank()} passed")


def buckets_overlap_the_backward_pass():
    """The first layer's backward waits until the last layer's bucket has arrived, so that must have been sent."""
    transfers = dist.world.get()._mpi._queue
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), bucket_cap_mb=1e-6)
    seen = []

    class Pause(hs.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            while transfers:
                time.sleep(0.001)
            seen.append(len(model._reducer._round._sent))
            return grad

    model.module[0].register_forward_hook(lambda module, args, output: Pause.apply(output))
    model(hs.ones(1, 2)).sum().backward()
    assert seen == [2]


def replicas_inside_ranks():
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, part = pair("cpu")
    train(whole, batches(4 * size, "cpu"))
    shares = [(x.chunk(size)[rank], y.chunk(size)[rank]) for x, y in batches(4 * size, "cpu")]
    train(DistributedDataParallel(nn.DataParallel(part, ["cpu"] * 2)), shares, weight=size)
    assert_same_state(part, whole)


def bad_arguments():
    x = hs.ones(2)
    for call, error, message in [
        (lambda: dist.all_reduce([1.0]), TypeError, "got list, expected a hangsafe Tensor"),
        (lambda: dist.all_reduce(x, "summ"), ValueError, "Did you mean 'sum'"),
        (lambda: dist.all_reduce(x.long(), dist.ReduceOp.AVG), TypeError, "expected a floating-point type"),
        (lambda: dist.all_reduce(x.expand(3, 2)), ValueError, "expanded tensor"),
        (lambda: dist.broadcast(x, src=9), ValueError, "expected a rank from 0 to"),
        (lambda: dist.all_gather([x], x), ValueError, "got 1 tensors"),
        (lambda: dist.all_gather([x.long()] * dist.get_world_size(), x), ValueError, "got int64"),
    ]:
        with pytest.raises(error, match=message):
            call()
