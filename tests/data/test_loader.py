import gc
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

import hangsafe as hs
from hangsafe.data import Arrays, DataLoader, Subset, transforms

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    if multiprocessing.active_children():
        gc.collect()
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("loader")]


class Calls:
    def __init__(self, function, count=12):
        self.function, self.count = function, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def epoch_of(loader):
    return [batch.tolist() for batch in loader]


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def epochs(**options):
        loader = DataLoader(range(23), 4, shuffle=True, **{"seed": 0, **options})
        return epoch_of(loader), epoch_of(loader)

    first, second = epochs()
    assert [len(batch) for batch in first] == [4] * 5 + [3]
    assert sorted(np.concatenate(first)) == list(range(23))
    assert first != second
    assert (first, second) == epochs(num_workers=3) == epochs(num_workers=2, persistent_workers=True) != epochs(seed=1)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [2, 12, 13, 25])
@pytest.mark.filterwarnings("ignore:DataLoader. it has no batches")
def test_ranks_share_the_data_in_equal_batches(count, drop_last):
    loaders = [DataLoader(range(count), 2, True, drop_last=drop_last, rank=rank, world_size=3) for rank in range(3)]
    shards = [epoch_of(loader) for loader in loaders]
    assert len({tuple(map(len, shard)) for shard in shards}) == 1
    assert len(shards[0]) == len(loaders[0])
    seen = [index for shard in shards for batch in shard for index in batch]
    assert len(set(seen)) == (count // 6 * 6 if drop_last else count)
    assert len(seen) == (count // 6 * 6 if drop_last else -(-count // 3) * 3)


@with_and_without_workers
def test_batches_arrive_whole_on_the_device(workers, device):
    images = np.random.default_rng(0).integers(0, 255, (40, 5, 4, 3), np.uint8).transpose(0, 3, 1, 2)
    dataset = Subset(Arrays(images, np.arange(40)), range(39, -1, -1))
    batches = list(DataLoader(dataset, 3, num_workers=workers, device=device))  # kept while the slots are reused
    assert {(x.device.type, x.dtype, y.dtype) for x, y in batches} == {(device, hs.uint8, hs.int64)}
    assert np.array_equal(np.concatenate([x.numpy() for x, _ in batches]), images[::-1])


def test_a_subclass_that_changes_samples_is_obeyed():
    class Doubled(Arrays):
        def __getitem__(self, index):
            return 2 * self.arrays[0][index]

    assert epoch_of(DataLoader(Doubled(np.arange(3)), 3)) == [[0, 2, 4]]


@with_and_without_workers
def test_pytorch_data_sets_and_samplers_give_pytorchs_batches(workers):
    data = torch.utils.data
    tensors = data.Subset(data.TensorDataset(torch.randn(9, 2), torch.arange(9)), [8, 1, 2, 5, 3])
    nested = Calls(lambda i: {"x": torch.full((2,), i), "pair": (i / 2, np.float32(i)), "name": f"n{i}"})
    sampler = data.BatchSampler([3, 1, 2, 0, 4], 2, False)
    for dataset, options in [(tensors, {"batch_size": 2}), (nested, {"batch_sampler": sampler})]:
        ours, _ = hs.trees.flatten(list(DataLoader(dataset, num_workers=workers, **options)))
        theirs, _ = hs.trees.flatten(list(data.DataLoader(dataset, **options)))
        for mine, other in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(np.asarray(mine), np.asarray(other), strict=True)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 11, info.num_workers) if info else range(11))


@with_and_without_workers
def test_an_iterable_data_set_splits_itself_and_resumes(workers):
    expected = epoch_of(torch.utils.data.DataLoader(Stream(), 2, num_workers=workers))
    loader, resumed = (DataLoader(Stream(), 2, num_workers=workers) for _ in range(2))
    assert epoch_of(loader) == expected
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert epoch_of(resumed) == expected[1:]


@with_and_without_workers
def test_a_collate_function_may_give_batches_of_any_size(workers):
    def collate(samples):
        return torch.ones(5000 * samples[0], 2), "text"

    loader = DataLoader(range(8), collate_fn=collate, num_workers=workers)
    assert [(x.sum().item(), text) for x, text in loader] == [(10000 * i, "text") for i in range(8)]


def test_resuming_repeats_the_random_choices_with_any_number_of_workers():
    def sample(index):
        ours = transforms.RandomScale()(hs.data.images.Image.new("L", (100, 100))).width
        return np.array([index, ours, random.random(), np.random.rand(), torch.rand(()).item(), hs.rand(1).item()])

    loader = DataLoader(Calls(sample), 2, shuffle=True, num_workers=2, seed=5)
    earlier = epoch_of(loader)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), epoch_of(batches)
    assert len(np.unique(np.array(earlier + rest)[..., 2:])) == 22 * 4

    resumed = DataLoader(Calls(sample), 2, shuffle=True, num_workers=3)
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert (epoch_of(resumed), resumed.epoch) == (rest, 2)
    with pytest.raises(ValueError, match="middle of an epoch with .*'batch_size': 2"):
        DataLoader(Calls(sample), 3, shuffle=True).load_state_dict(state)


def test_leaving_an_epoch_early_starts_the_next():
    loader, undisturbed = (DataLoader(range(50), 5, shuffle=True, seed=0, num_workers=workers) for workers in (2, 0))
    for _ in range(3):
        assert next(iter(loader)).tolist() == epoch_of(undisturbed)[0]
    assert not [thread for thread in threading.enumerate() if thread.name == "loader-prefetch"]


def test_spawned_workers():
    loader = DataLoader(range(4), 2, num_workers=1, multiprocessing_context="spawn")
    assert epoch_of(loader) == [[0, 1], [2, 3]]


@with_and_without_workers
def test_an_error_comes_in_its_turn_with_its_type_and_sample(workers):
    batches = iter(DataLoader(Calls(lambda index: 1 / (index - 5)), 2, num_workers=workers))
    next(batches), next(batches)
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "while loading sample 5" in str([caught.value.args, getattr(caught.value, "__notes__", "")])


@with_and_without_workers
def test_stop_iteration_from_a_sample_does_not_end_the_epoch_silently(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Calls(lambda index: next(iter([]))), num_workers=workers))


@pytest.mark.parametrize(
    ("die", "how"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os.fork() and os._exit(3) or time.sleep(3) or os._exit(0), "exited with code 3"),  # noqa: RUF021
    ],
    ids=["signal", "exit", "its child keeps the socket open"],
)
def test_a_dead_worker_raises(die, how):
    with pytest.raises(RuntimeError, match=rf"worker 1 \(pid \d+\) {how} while loading sample 7"):
        list(DataLoader(Calls(lambda index: die() if index == 7 else index), 2, num_workers=2))


def test_a_timeout_names_the_sample_and_ends_the_worker():
    started = multiprocessing.get_context("fork").Event()
    batches = iter(DataLoader(Calls(lambda i: started.set() or time.sleep(100)), num_workers=1, timeout=0.5))
    assert started.wait(60)
    with pytest.raises(TimeoutError, match="worker 0 .* while loading sample 0"):
        next(batches)


def test_epochs_leave_no_file_open_even_without_the_garbage_collector(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    loader = DataLoader(Arrays(np.zeros((8, 100))), 2, num_workers=1)
    counts = []
    for _ in range(3):
        list(loader)
        next(iter(loader))
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[0]


def test_bad_arguments():
    with pytest.raises(TypeError, match="got str, expected a data set"):
        DataLoader("folder")
    with pytest.raises(ValueError, match="batch_size=0"):
        DataLoader(range(3), 0)
    with pytest.raises(ValueError, match="rank=2"):
        DataLoader(range(3), rank=2, world_size=2)
    with pytest.raises(ValueError, match=r"different shapes, \(0,\) and \(1,\)"):
        list(DataLoader(Calls(np.zeros), 2))


def test_dropping_the_only_batch_is_not_silent():
    with pytest.warns(UserWarning, match="no batches.*batch_size=8.*5 samples"):
        DataLoader(range(5), 8, drop_last=True)


def test_unsigned_labels_are_widened():
    ((short, long),) = DataLoader(Arrays(np.uint16([65535]), np.uint32([2**32 - 1])))
    assert (short.item(), long.item()) == (65535, 2**32 - 1)


def test_samples_that_cannot_be_stacked_are_explained():
    with pytest.raises(TypeError, match="hold None"):
        list(DataLoader([(0, 1), (0, None)], 2))
    with pytest.raises(ValueError, match="different channels, 3 and 1"):
        list(DataLoader([Image.new("RGB", (2, 2)), Image.new("L", (2, 2))], 2))
