"""`hs.utils.data`, and how orders follow from seeds."""

import numpy as np
import pytest
from PIL import Image

import hangsafe as hs
from hangsafe.utils import data
from tests.idioms import as_in_pytorch


def order(loader):
    return [index for batch in loader for index in batch.tolist()]


@as_in_pytorch
def test_which_orders_repeat(T):
    def shuffled(**options):
        return T.utils.data.DataLoader(range(40), 8, shuffle=True, **options)

    def after_seed(seed, loader=None):
        T.manual_seed(seed)
        return order(shuffled() if loader is None else loader)

    kept, own = shuffled(), lambda: order(shuffled(generator=T.Generator().manual_seed(1)))
    return [
        after_seed(1) == after_seed(1),
        after_seed(1) == after_seed(2),
        after_seed(1, kept) == after_seed(1, kept),
        order(kept) == order(kept),
        order(shuffled()) == order(shuffled()),
        own() == own(),
        len(kept.sampler),
    ]


def test_a_new_loader_augments_anew():
    images = [Image.fromarray(np.arange(4, dtype=np.uint8).reshape(1, 4))] * 32

    class Flipped(data.Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            return hs.data.transforms.RandomHorizontalFlip()(images[index])

    assert order(data.DataLoader(Flipped(), 32)) != order(data.DataLoader(Flipped(), 32))


def test_a_loaders_state_of_version_1_goes_on_with_its_seed():
    loader, fixed = hs.data.DataLoader(range(9), 3, True), hs.data.DataLoader(range(9), 3, True, seed=0)
    loader.load_state_dict({"version": 1, "epoch": 0, "position": 1, "seed": 0, "division": fixed._division()})
    assert order(loader) == order(fixed)[3:]
    hs.manual_seed(5)
    assert order(loader) == order(fixed)


@as_in_pytorch
def test_data_sets_combine(T):
    D = T.utils.data
    rows = D.TensorDataset(T.arange(10.0).reshape(5, 2), T.arange(5))
    joined = rows + D.Subset(rows, [4, 0])
    parts = D.random_split(joined, [0.5, 0.3, 0.2], generator=T.Generator().manual_seed(0))
    places = sorted(int(index) for part in parts for index in part.indices)
    return list(D.DataLoader(rows, 2)), list(D.DataLoader(joined, 4)), joined[-1], list(map(len, parts)), places


@as_in_pytorch
def test_streams_chain(T):
    class Counting(T.utils.data.IterableDataset[int]):
        def __iter__(self):
            return iter(range(3))

    return list(T.utils.data.DataLoader(T.utils.data.ChainDataset([Counting(), Counting()]), 4))


@as_in_pytorch
def test_samplers(T):
    D = T.utils.data
    shares = [D.DistributedSampler(range(7), 3, rank, shuffle=False) for rank in range(3)]
    shuffled = [D.distributed.DistributedSampler(range(6), 3, rank, drop_last=True) for rank in range(3)]
    before = list(map(list, shuffled))
    for sampler in shuffled:
        sampler.set_epoch(1)
    return [
        list(map(list, shares)),
        [sorted(index for sampler in shuffled for index in sampler), before == list(map(list, shuffled))],
        [list(D.BatchSampler(D.SequentialSampler(range(5)), 2, drop_last)) for drop_last in (False, True)],
        [sorted(D.RandomSampler(range(3), num_samples=6)), len(list(D.RandomSampler(range(3), True, 7)))],
        [sorted(D.SubsetRandomSampler([7, 3, 5])), sorted(D.WeightedRandomSampler(T.tensor([1, 0, 9]), 2, False))],
        set(D.WeightedRandomSampler([0, 1e-9, 1], 20)),
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_collate_function_returns_is_not_converted(workers):
    def collate(samples):
        return data.default_collate(samples) * 2, np.ones(1), hs.ones(1).bfloat16()

    ((doubled, array, narrow),) = data.DataLoader([1, 2], 2, collate_fn=collate, num_workers=workers)
    assert (doubled.tolist(), type(array), narrow.dtype) == ([2, 4], np.ndarray, hs.bfloat16)


def test_tensors_keep_their_device_and_type(device):
    rows = hs.ones(4, 2, device=device).bfloat16()
    for dataset in data.TensorDataset(rows), [(row,) for row in rows]:
        (batch,) = next(iter(data.DataLoader(dataset, 2)))
        assert (batch.device, batch.dtype) == (rows.device, rows.dtype)


def test_to_tensor():
    image = Image.fromarray(np.array([[[0, 51, 255]]], np.uint8))
    assert hs.data.transforms.ToTensor()(image).flatten().tolist() == pytest.approx([0, 0.2, 1])
