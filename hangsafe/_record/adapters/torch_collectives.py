"""Records PyTorch's process groups and collectives.

A kernel in the dispatcher sees every collective start, those that C++ issues too. What blocks on one is wrapped
apart from that: `Work.wait`, a future's `wait`, and the calls inside which DistributedDataParallel waits in C++.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

from hangsafe import _native, collectives
from hangsafe._base.notices import say_once
from hangsafe._record.agent.addresses import connecting
from hangsafe._record.agent.wrapping import unseen, without_agent
from hangsafe._record.runtime import warn
from hangsafe.collectives import Group, Op, World, wait_for

from .torch_ops import METHODS, OPS, Signature, collective_ops, first_tensor, keep_from_dynamo

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

_KEPT_NEW_GROUPS = 8
_KEPT_FUNCTIONAL = 64


class _Span:
    """The collectives that C++ issues during one call, and waits for before it returns."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.tasks: set[int] = set()
        self.site = _native.user_site()
        self.thread = _native.thread_id()
        self._wait: _native.Wait | None = None

    def begin_wait(self) -> None:
        self.end_wait()
        if pending := [op for op in self.ops if not op.finished and not op.group.device]:
            self._wait = wait_for(pending).__enter__()

    def end_wait(self) -> None:
        if wait := self._wait:
            self._wait = None
            wait.__exit__()


class _Calls(_thread._local):
    latest: Op | None = None
    from_python = False
    span: _Span | None = None


_calls = _Calls()


class _Recorder:
    def __init__(self, c10d: ModuleType) -> None:
        self.c10d = c10d
        self.torch: Any = sys.modules["torch"]
        self.world: World | None = None
        self.backward: _Span | None = None  # on a GPU the pass runs on another thread, which has no Python stack
        self._pid = 0
        self._device: int | None = None
        self._has_captured = False
        self._groups: dict[tuple[str, bool], Group | None] = {}
        self._new_groups: deque[Group] = deque()
        self._awaitable: weakref.WeakKeyDictionary[Any, Op] = weakref.WeakKeyDictionary()
        self._functional: dict[int, Op] = {}
        self._libraries: dict[str, Any] = {}  # a registration lasts as long as its Library

    # Start-up and shut-down.

    def init_process_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            world = None if self.c10d.is_initialized() else self._join(_arguments(original, args, kwargs))
        except Exception as error:
            world = None
            warn(f"cannot record the collectives of PyTorch {self.torch.__version__}, so the job runs on: {error!r}")
        if world is None:
            return original(*args, **kwargs)
        with world.rendezvous("init_process_group"), connecting(_store_address(_arguments(original, args, kwargs))):
            result = original(*args, **kwargs)
        self.world, self._pid = world, os.getpid()
        return result

    def _join(self, given: dict[str, Any]) -> World | None:
        url = urlsplit(str(given.get("init_method") or "env://"))
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        rank, size = given.get("rank", -1), given.get("world_size", -1)
        rank = str(rank if rank != -1 else query.get("rank", os.environ.get("RANK", "")))
        size = str(size if size != -1 else query.get("world_size", os.environ.get("WORLD_SIZE", "")))
        if not (rank.isdecimal() and size.isdecimal()) or given.get("backend") == "fake":
            return None
        if not self._libraries:
            self._hook()
        self._groups.clear()
        self._new_groups.clear()
        job = None if url.scheme == "env" else f"{url.netloc}{url.path}"
        return World("torch", int(rank), int(size), job=job)

    def new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments(original, args, kwargs)
        members = given.get("global_ranks_in_group")
        if not (self.world and members and self.world.rank in members):
            return original(*args, **kwargs)
        group = self.world.group(f"new {given.get('group_name')}", members)
        self._new_groups.append(group)
        if len(self._new_groups) > _KEPT_NEW_GROUPS:
            self._new_groups.popleft().close()
        op = group.enqueue("new_group")
        try:
            # gloo connects every pair of members here.
            with op.wait(provable=str(given.get("backend")) == "gloo"):
                return original(*args, **kwargs)
        finally:
            op.finish()

    def destroy_process_group(self, original: Callable[..., Any], group: Any = None, *args: Any, **kwargs: Any) -> Any:
        world = self.world
        if world and (group is None or group is self.c10d.GroupMember.WORLD):
            pending = self._on_device()
            self.world = None
            world.leave()
            # NCCL lets its kernels finish first, and waits for the graphs that hold some to be deleted.
            wait = _native.Wait("collective", [op.node for op in pending], name="destroy_process_group", provable=False)
            with wait if pending or self._has_captured else contextlib.nullcontext():
                return original(group, *args, **kwargs)
        return original(group, *args, **kwargs)

    def _hook(self) -> None:
        torch, distributed = self.torch, sys.modules["torch.distributed"]
        library = self._libraries["c10d"] = torch.library.Library("c10d", "IMPL")
        for name, overload in collective_ops(torch).items():
            kernel = self._kernel(overload, OPS[name]) if name in OPS else self._unknown_kernel(overload)
            library.impl(name, _unseen(kernel), "BackendSelect", with_keyset=True)
        for name in METHODS:
            _wrap(distributed.ProcessGroup, name, self._issue)
        _wrap(distributed.Work, "wait", self._wait)
        _wrap(distributed.Work, "get_future", self._follow)
        _wrap(torch._C.Future, "wait", self._wait)
        _wrap(torch._C.Future, "then", self._follow)
        _wrap(distributed, "_broadcast_coalesced", self._blocking)
        _wrap(distributed, "_verify_params_across_processes", self._blocking)
        _wrap(distributed.Reducer, "_rebuild_buckets", self._blocking)
        _wrap(distributed.Reducer, "_delay_all_reduce", self._blocking)
        _wrap(torch.cuda, "synchronize", self._synchronize)
        _wrap(torch.autograd, "_engine_run_backward", self._run_backward)

    # Enqueueing.

    def _kernel(self, overload: Any, signature: Signature) -> Callable[..., Any]:
        names = [argument.name for argument in overload._schema.arguments]
        below = self._below_backend_select()

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False))
            op = self._enqueue(signature, given) if self.world and self._pid == os.getpid() else None
            if op is None:
                return overload.redispatch(keys & below, *args, **kwargs)
            # NCCL blocks here to connect on first use, when its queue is full, and in a barrier that is not async.
            syncs = op.group.device and signature.kind == "barrier" and not given.get("async_op", True)
            monitored = signature.kind == "monitored_barrier"
            try:
                if op.group.device or monitored:
                    _native.claim_nccl_calls(op.node)
                    with wait_for(self._on_device(op.group) if syncs else [op], provable=syncs):
                        result = overload.redispatch(keys & below, *args, **kwargs)
                else:
                    result = overload.redispatch(keys & below, *args, **kwargs)
            except BaseException:
                op.finish() if monitored else op.cancel()
                raise
            finally:
                _native.claim_nccl_calls(None)
            if syncs:
                op.group.finish_all()
            elif monitored:
                op.finish()
            else:
                self._started(op, args[0])
            return result

        return kernel

    def _unknown_kernel(self, overload: Any) -> Callable[..., Any]:
        """Whether all ranks take part in it is not known, so it is not counted."""
        below = self._below_backend_select()

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            say_once(
                f"{overload} of PyTorch {self.torch.__version__} is not recorded, so a hang in it cannot be named."
            )
            if self.world:
                self.world.lose_count()
            return overload.redispatch(keys & below, *args, **kwargs)

        return kernel

    def _below_backend_select(self) -> Any:
        return self.torch._C._dispatch_keyset_full_after(self.torch._C.DispatchKey.BackendSelect)

    def _enqueue(self, signature: Signature, given: dict[str, Any]) -> Op | None:
        tensor = first_tensor(next(iter(given.values()))) if signature.agreed is None else None
        agreed = first_tensor(given.get(signature.agreed or ""))
        either = agreed if agreed is not None else tensor
        if either is not None and either.is_meta:  # being traced
            return None
        process_group = self.c10d.ProcessGroup.unbox(given["process_group"])
        key = (process_group.group_name, either is not None and not either.is_cpu)
        if key not in self._groups:
            self._groups[key] = self._group_for(process_group, on_gpu=key[1])
        group = self._groups[key]
        if group is None:
            return None
        if group.device and either is not None and either.is_cuda and self.torch.cuda.is_current_stream_capturing():
            # It runs only when the graph is replayed, which the NCCL recorder counts apart from these.
            self._has_captured = True
            group.world.lose_count()
            return None
        peer = collectives.ANY if signature.kind == "recv" else None
        if signature.peer:
            if not 0 <= given[signature.peer] < len(group.members):
                return None
            peer = group.members[given[signature.peer]]
        if group.device and either is not None:
            self._device = either.device.index
        if group.device and signature.uneven_on_device:
            agreed = None
        span = self.backward if self.torch._C._current_graph_task_id() != -1 else None
        # A hook written in Python has a line of its own to show.
        site = span.site if span and not _calls.from_python and span.thread != _native.thread_id() else None
        return group.enqueue(
            signature.kind,
            None if agreed is None else agreed.shape,
            None if agreed is None else agreed.dtype,
            peer=peer,
            tag=0 if group.device else given.get("tag", 0),  # NCCL has no tags
            site=site,
            thread=span.thread if span else None,
        )

    def _group_for(self, process_group: Any, on_gpu: bool) -> Group | None:
        known = self.c10d._world
        if not self.world or process_group not in known.pg_group_ranks or process_group not in known.pg_map:
            return None
        if on_gpu and str(known.pg_map[process_group][0]) in ("gloo", "mpi"):  # these copy through the host
            key = (process_group.group_name, False)
            if key not in self._groups:
                self._groups[key] = self._group_for(process_group, on_gpu=False)
            return self._groups[key]
        ranks = known.pg_group_ranks[process_group]
        name = "world" if process_group is self.c10d.GroupMember.WORLD else process_group.group_name
        return self.world.group(name, sorted(ranks, key=ranks.get), device=on_gpu)

    def _started(self, op: Op, output: Any) -> None:
        _calls.latest = op
        if op.group.device:
            return
        if span := _calls.span:
            span.ops.append(op)
            span.begin_wait()
        elif (span := self.backward) and self.torch._C._current_graph_task_id() != -1:
            # Checkpointing runs passes inside the pass, and DDP waits at the end of whichever fills its last bucket.
            if (task := self.torch._C._current_graph_task_id()) not in span.tasks:
                span.tasks.add(task)
                self._after_gradients(span.begin_wait, then=span.end_wait)
            span.ops.append(op)
        elif not _calls.from_python and (tensor := first_tensor(output)) is not None and not tensor.is_sparse:
            self._hook_functional()
            self._functional[tensor.untyped_storage()._cdata] = op
            if len(self._functional) > _KEPT_FUNCTIONAL:
                del self._functional[next(iter(self._functional))]

    def _after_gradients(self, first: Callable[[], None], then: Callable[[], None]) -> None:
        """DDP waits for its buckets in a callback that it queues after the last one, so ours come before and after."""
        engine = self.torch.autograd.Variable._execution_engine

        def before() -> None:
            first()
            engine.queue_callback(then)

        engine.queue_callback(keep_from_dynamo(before))

    def _issue(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _calls.latest, _calls.from_python = None, True
        try:
            work = original(*args, **kwargs)
        finally:
            _calls.from_python = False
        if work is not None and _calls.latest:
            self._awaitable[work] = _calls.latest
        return work

    def _follow(self, original: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> Any:
        future = original(source, *args, **kwargs)
        if op := self._awaitable.get(source):
            self._awaitable[future] = op
        return future

    # Waiting.

    def _wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        op = self._awaitable.get(work)
        if op is None or op.finished:
            return original(work, *args, **kwargs)
        # On a GPU this only orders streams, except for a barrier or when PyTorch is told to block.
        timed = any([*args, *kwargs.values()])
        with op.wait(provable=not timed):
            result = original(work, *args, **kwargs)
        if not op.group.device:
            op.finish()
        return result

    def _synchronize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It covers every stream. Where NCCL is recorded, the sync is too, with the collective that it is stuck at."""
        pending = [] if args or kwargs else self._on_device()
        if not pending or self._pid != os.getpid():
            return original(*args, **kwargs)
        # A program that never chose a device syncs the first, wherever its collectives run.
        same_device = self._device == self.torch.cuda.current_device()
        with contextlib.nullcontext() if _native.records_nccl() else wait_for(pending, provable=same_device):
            result = original()
        for op in pending if same_device else ():
            op.group.finish_all()
        return result

    def _blocking(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, span = _calls.span, _Span()
        _calls.span = span
        try:
            return original(*args, **kwargs)
        finally:
            _calls.span = outer
            span.end_wait()
            for op in span.ops:
                op.finish()

    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.world or self.backward:
            return original(*args, **kwargs)
        span = self.backward = _Span()
        try:
            return original(*args, **kwargs)
        finally:
            self.backward = None
            span.end_wait()
            # Those that the program still holds a handle to may be under way.
            held = set(self._awaitable.values()) if span.ops else ()
            for op in span.ops:
                if op not in held:
                    op.finish()

    def _hook_functional(self) -> None:
        """Functional collectives, which DTensor and compiled code use, are waited for by their output."""
        if "functional" in self._libraries:
            return
        library = self._libraries["functional"] = self.torch.library.Library("_c10d_functional", "IMPL")
        overload, below = self.torch.ops._c10d_functional.wait_tensor.default, self._below_backend_select()

        def kernel(keys: Any, tensor: Any) -> Any:
            op = self._functional.pop(tensor.untyped_storage()._cdata, None) if tensor.is_cpu else None
            with op.wait() if op else contextlib.nullcontext():
                result = overload.redispatch(keys & below, tensor)
            if op:
                op.finish()
            return result

        library.impl("wait_tensor", _unseen(kernel), "BackendSelect", with_keyset=True)

    def _on_device(self, only: Group | None = None) -> list[Op]:
        """The latest unfinished collective of each sequence on the GPU. It stands for those before it."""
        groups = [only] if only else [group for group in self._groups.values() if group and group.device]
        return [op for group in groups for op in group.latest() if not op.finished]


def _store_address(given: dict[str, Any]) -> str:
    url = urlsplit(str(given.get("init_method") or "env://"))
    from_variables = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    return "" if given.get("store") else from_variables if url.scheme == "env" else url.netloc


def _arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind_partial(*args, **kwargs).arguments)
    except TypeError:
        return {}  # the call itself will say what is wrong


def _unseen(kernel: Callable[..., Any]) -> Callable[..., Any]:
    wrapper = unseen(kernel)
    wrapper.__code__ = wrapper.__code__.replace(co_name="kernel")  # its own code, since Dynamo's setting goes by that
    return keep_from_dynamo(wrapper)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, self, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_agent(error.__traceback__)
            raise

    wrapper: Any = method if isinstance(owner, type) else unseen(around, original)
    # pybind11 tells a call to the base class from a call to an override by the name and first argument of the frame.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    setattr(owner, name, functools.wraps(original)(keep_from_dynamo(wrapper, callees=isinstance(owner, type))))
    keep_from_dynamo(around, callees=False)


def install(c10d: ModuleType) -> None:
    """For `torch.distributed.distributed_c10d`. All else is hooked only once the job makes a process group."""
    recorder = _Recorder(c10d)
    package = sys.modules["torch.distributed"]
    for name, around in [
        ("init_process_group", recorder.init_process_group),
        ("_new_process_group_helper", recorder.new_group),
        ("destroy_process_group", recorder.destroy_process_group),
    ]:
        exported = getattr(package, name, None) is getattr(c10d, name)
        _wrap(c10d, name, around)
        if exported:  # hs.watch() came after the import
            setattr(package, name, getattr(c10d, name))
