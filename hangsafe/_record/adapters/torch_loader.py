"""Records which worker of a PyTorch DataLoader owes the batch that a thread waits for."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from hangsafe import _native

from .torch_ops import keep_from_dynamo

if TYPE_CHECKING:
    from types import ModuleType

_SPARE = "_hangsafe_waits"


def _make_wait(worker: int, pid: int) -> tuple[_native.Node, _native.Wait]:
    """The watcher makes the edge to the worker, since it leads into another process."""
    batch = _native.Node("torch-batch", provable=False)
    batch.detail = f"{worker} {pid}"
    _native.agent.place(batch, 0)  # the line that first asked need not be the one that waits
    return batch, _native.Wait("batch", [batch], provable=False)


def install(dataloader: ModuleType) -> None:
    """For `torch.utils.data.dataloader`."""
    iterator = dataloader._MultiProcessingDataLoaderIter
    original = iterator._get_data

    @functools.wraps(original)
    @keep_from_dynamo
    def _get_data(self: Any) -> Any:
        task = self._task_info.get(self._rcvd_idx)
        if not task:  # persistent workers are starting an epoch
            return original(self)
        # Making these costs a step more than recording does, so they are kept. While in use they are not on offer.
        spare, worker = vars(self).setdefault(_SPARE, {}), task[0]
        batch, wait = kept = spare.pop(worker, None) or _make_wait(worker, self._workers[worker].pid)
        batch.name = str(self._rcvd_idx)
        with wait:
            data = original(self)
        spare[worker] = kept
        return data

    iterator._get_data = _get_data
