"""Dask's distributed scheduler: a task is a piece of work, and futures and locks lead to the task that has them."""

from __future__ import annotations

import weakref
from itertools import islice
from typing import TYPE_CHECKING, Any

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._record.agent import enders, parties, spans
from hangsafe._record.agent.wrapping import around, guarded

if TYPE_CHECKING:
    from collections.abc import Callable

_HOLDS = "_hangsafe_holds"

_pools: weakref.WeakKeyDictionary[Any, spans.Pool] = weakref.WeakKeyDictionary()


def install_worker(module: Any) -> None:
    def task(_: object, __: object, ___: object, key: object, *____: object) -> spans.Span:
        return spans.Span(f"Dask task {module.key_split(key)}", marks.JOB, spans.digest(key))

    spans.span_during(module, "_run_task", task)


def install_core(module: Any) -> None:
    """The scheduler, workers, nannies and clients all keep a pool of connections, on the thread of their loop."""

    def start(real: Callable[..., Any], *args: object) -> Any:
        guarded(parties.keep_house, spans.housekeeping)
        return real(*args)

    around(module.ConnectionPool, "start", start)


def install_sync(module: Any) -> None:
    around(module.SyncMethodMixin, "sync", _sync)


def install_client(module: Any) -> None:
    def start(real: Callable[..., Any], client: object, **kwargs: object) -> Any:
        _pools[client] = spans.Pool("Dask")
        return real(client, **kwargs)

    def take(real: Callable[..., Any], futures: Any) -> Any:
        wait = guarded(lambda: _for_futures(futures.futures, None)) if futures.queue.empty() else None
        return spans.call_while(wait, real, (futures,), {})

    around(module.Client, "start", start)
    around(module.as_completed, "__next__", take)
    enders.SURVEYS.append(_show_clusters)


def _for_futures(futures: Any, timeout: float | None) -> _native.Wait:
    few = list(islice(futures, spans.MOST_AWAITED + 1)) if isinstance(futures, (list, set, dict, tuple)) else [futures]
    keys = [(spans.digest(each.key), "-") for each in few if hasattr(type(each), "done")]
    return spans.awaiting("Dask", keys if len(keys) == len(few) else [], timeout)


def _describe(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _native.Wait:
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    given = kwargs.get("callback_timeout") or kwargs.get("timeout")
    timeout = given if isinstance(given, (int, float)) else 1e9 if given else None
    if name == "_acquire":
        return spans.awaiting("Dask", [(spans.digest(("lock", owner.name)), "-")], timeout, "lock", str(owner.name))  # type: ignore[union-attr]
    if name == "_get" and owner:  # a Queue's or a Variable's
        return spans.awaiting("Dask", [], timeout, type(owner).__name__.lower(), str(owner.name))
    if kwargs.keys() == {"name", "timeout"}:  # only an Event's wait asks the scheduler for these
        return spans.awaiting("Dask", [], timeout, "event", str(kwargs["name"]))
    return _for_futures(args[0] if name in ("_gather", "_wait") else owner, timeout)


def _sync(real: Callable[..., Any], caller: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Every blocking call of the client's goes through it."""
    blocks = not (kwargs.get("asynchronous") or caller.asynchronous)
    wait = guarded(_describe, func, args, kwargs) if blocks else None
    result = spans.call_while(wait, real, (caller, func, *args), kwargs)
    if result is True and getattr(func, "__name__", "") in ("_acquire", "_release"):
        guarded(_change_holder, func.__self__, func.__name__ == "_acquire")
    return result


def _change_holder(lock: Any, is_taken: bool) -> None:
    holds = vars(lock).setdefault(_HOLDS, [])
    if is_taken:
        holds.append(spans.Span("", marks.HOLD, spans.digest(("lock", lock.name))).begin())
    elif holds:
        holds.pop(0).end()


def _show_clusters() -> None:
    """A LocalCluster's scheduler is in this process."""
    for client, pool in list(_pools.items()):
        if client.status == "closed":
            del _pools[client]
        elif type(client.cluster).__name__ == "LocalCluster" and not getattr(client.cluster, "_adaptive", None):
            task = next(iter(client.cluster.scheduler.unrunnable), None)
            needs = task and (task.resource_restrictions or task.worker_restrictions or task.host_restrictions)
            pool.show(True, f"no worker has what it needs, {needs}" if needs else "it has no worker" * bool(task))
