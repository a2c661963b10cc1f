"""Ray: tasks, actors' calls and Train's functions are pieces of work, which `ray.get` and `ray.wait` wait for."""

from __future__ import annotations

import _thread
import functools
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent import parties, spans
from hangsafe._record.agent.enders import awaited
from hangsafe._record.agent.task_edges import FUTURES
from hangsafe._record.agent.threads import timeout_among
from hangsafe._record.agent.waits import slice_seconds
from hangsafe._record.agent.wrapping import around, guarded

if TYPE_CHECKING:
    from collections.abc import Callable

# Their actors poll each other for as long as a job runs.
_OWN_ACTORS = ("ray.train", "ray.tune", "ray.air", "ray.serve._private", "ray.data._internal.cluster_autoscaler")
_PATIENCE_S = 2
_START_S = 120  # It has timeouts of its own.

_kept: list[object] = []


def install_worker(module: Any) -> None:
    around(module.Worker, "get_objects", _get)
    around(module, "wait", _wait)
    FUTURES.append(_awaited)
    around(module, "init", _init)
    around(module, "connect", functools.partial(_connect, module))
    spans.span_during(module.Worker, "main_loop", lambda _: spans.housekeeping())
    script = getattr(sys.modules["__main__"], "__file__", "") or ""
    if os.path.abspath(script).startswith(os.path.dirname(os.path.dirname(module.__file__)) + os.sep):
        _kept.append(spans.housekeeping().begin())


def install_functions(module: Any) -> None:
    def get_execution_info(real: Callable[..., Any], manager: Any, job: object, descriptor: Any) -> Any:
        info = real(manager, job, descriptor)
        return guarded(_as_work, info, manager._worker, descriptor) or info

    around(module.FunctionActorManager, "get_execution_info", get_execution_info)


def install_train(module: Any) -> None:
    def run(real: Callable[..., None], runner: object, target: Callable[[], Any]) -> None:
        real(runner, spans.in_spans(target, lambda: spans.Span("Ray Train's function", marks.JOB)))

    around(module.ThreadRunner, "run", run)


def _keys(task: str) -> tuple[str, str]:
    """A task's id goes on with that of its actor."""
    return task[:24], task[16:32]


def _as_work(info: Any, worker: Any, descriptor: Any) -> Any:
    if descriptor.module_name.startswith(_OWN_ACTORS):
        return info
    function, actor = info.function, descriptor.class_name
    name = f"Ray {'call' if actor else 'task'} {actor}{'.' * bool(actor)}{descriptor.function_name.rpartition('.')[2]}"

    role = marks.CALL if actor else marks.JOB

    is_queue = descriptor.module_name == "ray.util.queue"

    def describe(*args: object) -> spans.Span | None:
        if is_queue and (descriptor.function_name not in ("get", "put") or args[-1] is not None):
            return None  # To poll a queue is no work.
        key, queue = _keys(worker.core_worker.get_current_task_id().hex())
        takes_one_at_a_time = actor and native.is_main_thread() and not worker.core_worker.current_actor_is_asyncio()
        return spans.Span(name, role, key, queue if takes_one_at_a_time else "-")

    return info._replace(function=functools.wraps(function)(spans.in_spans(function, describe)))


def _awaiting(references: Any, timeout: float | None) -> _native.Wait | None:
    few = references if len(references) <= spans.MOST_AWAITED else []
    keys = [_keys(each.hex()) for each in few if type(each).__name__ == "ObjectRef"]  # which begins with its task's id
    return None if timeout == 0 else spans.awaiting("Ray", keys if len(keys) == len(few) else [], timeout)


def _awaited(future: Any) -> _native.Node | None:
    """`await reference` goes through a future."""
    if reference := vars(future).get("object_ref"):
        return awaited(future, "result", str, spans.awaited_mark("Ray", *_keys(reference.hex()))).node
    return None


def _get(real: Callable[..., Any], worker: object, object_refs: Any, *args: Any, **kwargs: Any) -> Any:
    wait = guarded(_awaiting, object_refs, timeout := timeout_among(args, kwargs))
    return spans.call_while(wait, real, (worker, object_refs, *args), kwargs, pause=timeout)


def _wait(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    timeout = timeout_among((), kwargs)
    wait = guarded(_awaiting, args[0], timeout) if args and type(args[0]) is list else None
    return spans.call_while(wait, real, args, kwargs, lambda result: bool(result[0]), timeout)


def _init(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _native.expect("ray.init", _START_S):
        return real(*args, **kwargs)


def _connect(module: Any, real: Callable[..., None], node: Any, *args: Any, **kwargs: Any) -> None:
    real(node, *args, **kwargs)
    if module.global_worker.mode == module.SCRIPT_MODE:
        guarded(_thread.start_new_thread, guarded, (_follow_cluster, module.global_worker, node))


def _follow_cluster(worker: Any, node: Any) -> None:
    """On a thread of its own, since a driver waits in native code."""
    span = spans.housekeeping().begin()  # Its questions to the cluster are no work of the job's.
    pids = [each.process.pid for group in node.all_processes.values() for each in group]
    pool, helpers = spans.Pool("Ray"), [parties.fact(marks.HELPER, pid) for pid in pids]
    while worker.node is node:
        if helpers and native.is_asked():
            try:
                pool.show(*_demand(worker))
            except Exception:  # whatever Ray raises when its cluster does not answer
                pool.show(is_all_here=False)
        time.sleep(slice_seconds())
    span.end()


def _demand(worker: Any) -> tuple[bool, str]:
    """Whether the cluster is this one node, and what is wanted of it that is not free."""
    usage = worker.gcs_client.get_all_resource_usage(timeout=_PATIENCE_S).resource_usage_data
    if len(usage.batch) != 1:
        return False, ""
    free, total = usage.batch[0].resources_available, usage.batch[0].resources_total
    for demand in usage.resource_load_by_shape.resource_demands:
        for resource, amount in demand.shape.items():
            if amount > free.get(resource, 0):
                has = (
                    f"{free.get(resource, 0):g} of its {total[resource]:g} are free"
                    if resource in total
                    else "it has none"
                )
                return True, f"it needs {amount:g} {resource}, and {has}"
    for group in usage.placement_group_load.placement_group_data:
        return True, f"its placement group of {len(group.bundles)} bundles does not fit the free resources"
    return True, ""
