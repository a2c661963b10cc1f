"""The DataLoader: which samples make up each batch, and where in the data training is."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.util import Finalize
from typing import Any, TypeVar, cast

import numpy as np

import hangsafe as hs
from hangsafe._base import membership, trees
from hangsafe._base.checks import keywords
from hangsafe._device import backends
from hangsafe._device.backends import DeviceLike
from hangsafe._device.interface import Backend
from hangsafe.data.collate import Kept, as_array, is_numeric
from hangsafe.data.crew import Crew
from hangsafe.data.loading import Plan, Recipe, is_stream
from hangsafe.data.prefetch import Prefetcher
from hangsafe.data.randomness import LoaderSeed

_Function = TypeVar("_Function", bound=Callable[..., Any])
_STATE_VERSION = 2
_STATE_KEYS = {"version", "epoch", "position", "seed", "seeded_in", "division"}
_MOST_BATCHES_QUEUED = 8  # on a GPU; each holds its memory until the GPU gets to it
_BEFORE_CHILDREN_ARE_JOINED = 10  # a priority among multiprocessing's exit steps


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"DataLoader: got {name}={value!r}, expected a whole number that is {least} or more")
    return operator.index(value)


def _noting_seed(init: _Function) -> _Function:
    """Tells `seed=0` from no seed at all."""

    @functools.wraps(init)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **{"seed": None, **kwargs})

    return cast(_Function, noting)


class DataLoader:
    """Each iteration is one epoch of batches, as tensors on `device`. `docs/data.md` describes the arguments."""

    _moves_tensors = True  # to the CPU, when there is no `device`

    @keywords
    @_noting_seed
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        device: DeviceLike = None,
        seed: int | None = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        _check_source(dataset, bool(shuffle), sampler, batch_sampler)
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("DataLoader: a batch_sampler makes the batches, so leave out batch_size and drop_last")
        if not timeout >= 0 or (timeout and not num_workers):
            raise ValueError(f"DataLoader: got timeout={timeout!r}, expected 0, or seconds if there are workers")
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size = None if batch_size is None else _whole("batch_size", batch_size, 1)
        self.num_workers = _whole("num_workers", num_workers, 0)
        self.drop_last = bool(drop_last)
        self._shuffle, self._collate, self.pin_memory = bool(shuffle), collate_fn, pin_memory
        self._seed = LoaderSeed(None if seed is None else _whole("seed", seed, 0), generator)
        self._timeout, self._persistent = timeout or None, persistent_workers
        slots = _whole("prefetch_factor", 2 if prefetch_factor is None else prefetch_factor, 1)
        self._crew_options = slots, multiprocessing_context, worker_init_fn
        self._backend = backends.get(device)
        self._given_shard = _given_shard(rank, world_size)

        if self.drop_last and not is_stream(dataset) and not len(self):
            shared = f" for {ranks} ranks" if (ranks := self._shard()[1]) > 1 else ""
            warnings.warn(
                f"DataLoader: it has no batches, because drop_last leaves out any smaller than batch_size={batch_size} "
                f"and the data set has {len(dataset)} samples{shared}",
                stacklevel=4,
            )

        self._epoch = self._position = 0
        self._current: object | None = None  # stands for the iterator that moves the position
        self._idle_crews: list[Crew] = []
        if persistent_workers:
            Finalize(self, _close_all, (self._idle_crews,), exitpriority=_BEFORE_CHILDREN_ARE_JOINED)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next iteration's epoch. A place that was loaded for that epoch is kept."""
        if _whole("epoch", epoch, 0) != self._epoch or self._current is not None:
            self._move_to(operator.index(epoch), 0)

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._position, self._current = epoch, position, None

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)  # type: ignore[arg-type]
        if self.sampler is not None or is_stream(self.dataset):
            count = len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]
        else:
            count = self._samples_per_rank()
        size = self.batch_size or 1
        return count // size if self.drop_last else -(-count // size)

    def __iter__(self) -> _Epoch:
        if self._current is not None:  # the last epoch was left early
            self._move_to(self._epoch + 1, 0)
        return _Epoch(self)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. Prefetched ones do not count."""
        seed = self._current_seed()
        place = {"epoch": self._epoch, "position": self._position, "seed": seed.value, "seeded_in": seed.first_epoch}
        return {"version": _STATE_VERSION, **place, "division": self._division()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict.get("version") == 1:
            state_dict = {**state_dict, "version": 2, "seeded_in": None}
        if state_dict.get("version") != _STATE_VERSION or state_dict.keys() != _STATE_KEYS:
            raise ValueError(f"DataLoader: got {dict(state_dict)}, expected a loader's state of version 1 or 2")
        epoch, position, seed = (_whole(key, state_dict[key], 0) for key in ("epoch", "position", "seed"))
        if position and state_dict["division"] != self._division():
            raise ValueError(
                f"DataLoader: the state is from the middle of an epoch with {state_dict['division']}, but this loader "
                f"has {self._division()}. Resume as before, or from a checkpoint saved between epochs"
            )
        first_epoch = state_dict["seeded_in"]
        self._seed.load(seed, None if first_epoch is None else _whole("seeded_in", first_epoch, 0))
        self._move_to(epoch, position)

    def _current_seed(self) -> LoaderSeed:
        if not self._position and self._current is None:
            self._seed.renew(self._epoch, self._shard()[1] > 1)
        return self._seed

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_seed"], int):  # as version 0.1 pickled it
            self._seed = LoaderSeed(state["_seed"], None)

    def _division(self) -> dict[str, Any]:
        """What a position depends on."""
        size = {"workers": self.num_workers} if is_stream(self.dataset) else {"samples": len(self.dataset)}
        return {**size, "batch_size": self.batch_size, "shuffle": self._shuffle, "world_size": self._shard()[1]}

    def _collate_function(self) -> Callable[[Any], Any] | None:
        return self._collate

    def _shard(self) -> tuple[int, int]:
        return self._given_shard or membership.rank_and_size()

    def _samples_per_rank(self) -> int:
        count, ranks = len(self.dataset), self._shard()[1]
        return count // ranks if self.drop_last else -(-count // ranks)

    def _plan(self) -> Plan:
        seed = " ".join(map(str, [*self._current_seed().for_epoch(self._epoch), self._shard()[0]]))
        if is_stream(self.dataset):
            return Plan(seed, None)
        if self.batch_sampler is not None:
            batches = [list(batch) for batch in itertools.islice(self.batch_sampler, len(self))]
        else:
            order, size = self._order(), self.batch_size or 1
            end = len(order) - len(order) % size if self.drop_last else len(order)
            batches = [order[start : start + size] for start in range(0, end, size)]
        return Plan(seed, list(enumerate(batches))[self._position :])

    def _order(self) -> Any:
        if self.sampler is not None:
            return list(itertools.islice(self.sampler, len(self.sampler)))  # type: ignore[arg-type]
        return self._own_order()

    def _own_order(self) -> Any:
        order = np.arange(len(self.dataset))
        if self._shuffle:
            # NumPy keeps a bit generator's output the same in every release, but not its shuffle.
            order = np.random.PCG64(self._seed.for_epoch(self._epoch)).random_raw(len(order)).argsort(kind="stable")
        rank, ranks = self._shard()
        return np.resize(order, self._samples_per_rank() * ranks)[rank::ranks]


def _check_source(dataset: Any, shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
    has_samples = hasattr(dataset, "__iter__" if is_stream(dataset) else "__len__")
    if not has_samples or isinstance(dataset, (str, os.PathLike)):
        raise TypeError(
            f"DataLoader: got {type(dataset).__name__}, expected a data set: something with __len__ and __getitem__, "
            "such as hs.data.ImageFolder(path), or with __iter__"
        )
    samplers = [each for each in (sampler, batch_sampler) if each is not None]
    if is_stream(dataset) and (shuffle or samplers):
        raise ValueError("DataLoader: an iterable data set chooses its own order, so leave out shuffle and samplers")
    if shuffle + len(samplers) > 1:
        raise ValueError("DataLoader: give only one of shuffle, sampler and batch_sampler")
    if samplers and not hasattr(samplers[0], "__len__"):
        raise TypeError(f"DataLoader: the sampler, a {type(samplers[0]).__name__}, needs __len__ to end an epoch")


def _given_shard(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    size = _whole("world_size", world_size, 1)
    number = _whole("rank", 0 if rank is None and size == 1 else rank, 0)
    if number >= size:
        raise ValueError(f"DataLoader: got rank={number}, expected one under world_size={size}")
    return number, size


def _close_all(crews: list[Crew]) -> None:
    while crews:
        crews.pop().close()


def _to_tensors(backend: Backend, moves_tensors: bool, batch: Any) -> Any:
    device = backends.device_of(backend)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Kept):
            return leaf.value
        if isinstance(leaf, hs.Tensor):
            return leaf.to(device) if moves_tensors else leaf
        leaf = as_array(leaf)
        return hs.tensor(_signed(leaf), device=device) if is_numeric(leaf) else leaf

    leaves, structure = trees.flatten(batch)
    return trees.unflatten(structure, map(convert, leaves))


def _signed(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Masks and labels often come as uint16 or uint32, which tensors do not have."""
    if values.dtype.kind == "u" and values.itemsize in (2, 4):
        return values.astype(f"i{2 * values.itemsize}")
    return values


class _Pipeline:
    """The workers and the thread of one epoch. They know nothing of the iterator, so dropping that can end them."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.prefetcher: Prefetcher | None = None
        self.keep_crew_in: list[Crew] | None = None

    def close(self) -> None:
        if self.keep_crew_in is None:
            self.crew.stop()
        try:
            if self.prefetcher is not None:
                self.prefetcher.stop()
        finally:
            if self.keep_crew_in is None:
                self.crew.close()
            else:
                self.keep_crew_in.append(self.crew)


class _Epoch:
    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._plan = loader, loader._plan()
        self.position = loader._position
        self.samples = 0  # in the batches handed out so far
        self._pipeline: _Pipeline | None = None
        self._marks: deque[tuple[Any, int]] = deque()
        self._ended = False
        self._process = os.getpid()

        recipe = Recipe(
            loader.dataset, loader._collate_function(), loader.batch_size, loader.drop_last, bool(loader.batch_size)
        )
        convert = functools.partial(_to_tensors, loader._backend, loader._moves_tensors)
        skipped = self.position if self._plan.batches is None else 0  # a stream can only be read again from its start
        if loader.num_workers:
            self._start_workers(recipe, convert, skipped)
        else:
            loaded = itertools.islice(recipe.batches(self._plan, lambda place, index: None), skipped, None)
            self._batches = ((convert(batch), size) for batch, size in loaded)
        self._token = loader._current = object()

    def _start_workers(self, recipe: Recipe, convert: Callable[[Any], Any], skipped: int) -> None:
        loader = self._loader
        is_new = not loader._idle_crews
        self._pipeline = pipeline = _Pipeline(Crew(recipe) if is_new else loader._idle_crews.pop())
        self._close_pipeline = Finalize(self, pipeline.close, exitpriority=_BEFORE_CHILDREN_ARE_JOINED)
        if is_new:
            pipeline.crew.start(loader.num_workers, *loader._crew_options)
        pipeline.prefetcher = Prefetcher(itertools.islice(pipeline.crew.batches(self._plan, convert), skipped, None))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        if os.getpid() != self._process and self._pipeline is not None:
            raise RuntimeError("DataLoader: this iterator's workers belong to the parent process: iterate anew here")
        loader = self._loader
        self._keep_near_the_gpu()
        try:
            batch, size = next(self._batches) if self._pipeline is None else self._take(self._pipeline)
        except StopIteration:
            if loader._current is self._token:
                loader._move_to(loader._epoch + 1, 0)
            if self._pipeline is not None and loader._persistent:
                self._pipeline.keep_crew_in = loader._idle_crews
            self._end()
            raise
        except BaseException:
            self._end()
            raise
        self.position += 1
        self.samples += size
        if loader._current is self._token:
            loader._position = self.position
        return batch

    def _take(self, pipeline: _Pipeline) -> Any:
        assert pipeline.prefetcher is not None
        if pipeline.crew.stopped:
            raise RuntimeError("DataLoader: the workers have been stopped, because the program is ending")
        outcome = pipeline.prefetcher.take(str(self.position), self._loader._timeout)
        if outcome is None:
            raise TimeoutError(f"DataLoader: waited {self._loader._timeout} s for {pipeline.crew.awaited()}")
        item, error = outcome
        del outcome
        if error is None:
            return item
        try:
            raise error
        finally:
            del error  # or it and this frame would keep each other, and the last batches, alive

    def _keep_near_the_gpu(self) -> None:
        """A loop that never reads a result would otherwise run ahead, and fill the GPU with batches."""
        backend: Any = self._loader._backend
        if backend.type == "cuda":
            stream = backend.queue().outside
            self._marks.append((stream, stream.mark("")))
            if len(self._marks) > _MOST_BATCHES_QUEUED:
                earlier, sequence = self._marks.popleft()
                if earlier is stream:
                    stream.wait(sequence)

    def _end(self) -> None:
        self._ended = True
        if self._pipeline is not None:
            self._close_pipeline()
