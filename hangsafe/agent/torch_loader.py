"""Records which worker of a PyTorch DataLoader owes the batch that a thread waits for."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from hangsafe import _native

from .torch_ops import keep_from_dynamo

if TYPE_CHECKING:
    from types import ModuleType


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
        # The watcher makes the edge, since it leads into another process.
        batch = _native.Node("torch-batch", str(self._rcvd_idx), provable=False)
        batch.detail = f"{_native.thread_id()} {task[0]} {self._workers[task[0]].pid}"
        with _native.Wait("batch", [batch], provable=False):
            return original(self)

    iterator._get_data = _get_data
