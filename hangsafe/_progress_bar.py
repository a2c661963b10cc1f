"""A progress bar for a loop over batches."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from hangsafe._base import membership, trees

_TERMINAL_SECONDS = 1.0  # reading a metric waits for the GPU, so not often
_LOG_SECONDS = 30.0
_COUNTS = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


class _Bar(tqdm):
    monitor_interval = 0  # no thread


_Bar.set_lock(threading.RLock())  # tqdm's own is shared with forked workers, and one could die holding it


def progress(batches: Iterable[Any], description: str = "", **metrics: Any) -> Iterator[Any]:
    """Yields the batches, and shows samples per second and each metric on stderr. Only rank 0 shows anything."""
    for name, metric in metrics.items():
        if not hasattr(metric, "compute"):
            advice = ". The text goes second, or as description=" if isinstance(metric, str) else ""
            raise TypeError(f"progress: got {name}={metric!r}, expected a metric, such as hs.metrics.Mean(){advice}")
    if membership.rank_and_size()[0] != 0 or sys.stderr is None:
        return iter(batches)
    return _shown(batches, str(description), metrics)


def _shown(batches: Iterable[Any], description: str, metrics: dict[str, Any]) -> Iterator[Any]:
    began = time.monotonic()
    iterator = iter(batches)
    display = _Display(description, _length(batches), getattr(iterator, "position", 0), metrics, began)
    try:
        for batch in iterator:
            yield batch
            # A loader knows its batches' sizes, whatever they hold.
            display.advance(getattr(iterator, "samples", None) or display.samples + _size(batch))
        display.draw()
    finally:
        display.close()  # reads no metric: the loop may have been left because the GPU is stuck


class _Display:
    """A bar on a terminal. In a log, a plain line now and then."""

    def __init__(self, description: str, total: int | None, done: int, metrics: dict[str, Any], began: float) -> None:
        self.samples = 0
        self._description, self._total, self._done, self._metrics = description, total, done, metrics
        self._first, self._began, self._drawn_at = done, began, began
        self._format = ("{desc}: " if description else "") + _COUNTS
        self._bar = None
        if sys.stderr.isatty():
            shape = self._format.replace(_COUNTS, "{percentage:3.0f}%|{bar}| " + _COUNTS)
            self._bar = _Bar(desc=description, total=total, initial=done, bar_format=shape, dynamic_ncols=True)

    def advance(self, samples: int) -> None:
        self.samples = samples
        self._done += 1
        if time.monotonic() - self._drawn_at >= (_LOG_SECONDS if self._bar is None else _TERMINAL_SECONDS):
            self.draw()

    def draw(self) -> None:
        values = [f"{name} {metric.compute():.4g}" for name, metric in self._metrics.items()]
        self._drawn_at = time.monotonic()  # after the metrics, by when the GPU has caught up
        seconds = max(self._drawn_at - self._began, 1e-9)
        rate = self.samples * membership.rank_and_size()[1] / seconds
        text = ", ".join([f"{rate:,.{0 if rate >= 100 else 1}f} samples/s", *values])
        if self._bar is not None:
            self._bar.n = self._done
            self._bar.set_postfix_str(text)
            return
        options = {"prefix": self._description, "bar_format": self._format, "postfix": text, "initial": self._first}
        print(tqdm.format_meter(self._done, self._total, seconds, **options), file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.n = self._done
            self._bar.close()


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None


def _size(batch: Any) -> int:
    leaves, _ = trees.flatten(batch)
    return next((leaf.shape[0] for leaf in leaves if getattr(leaf, "shape", None)), 1)
