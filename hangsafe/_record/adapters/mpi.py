"""Records mpi4py's collectives, sends and receives, for programs that use it directly."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import os
import sys
from typing import TYPE_CHECKING, Any

from hangsafe import _native, collectives
from hangsafe.collectives import ANY, Group, Op, World, wait_for

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

# By method: the kind, and the position of `root`. Those on buffers also have a non-blocking form.
_COLLECTIVES = {
    "Barrier": ("barrier", None),
    "Bcast": ("broadcast", 1),
    "Gather": ("gather", 2),
    "Gatherv": ("gather", 2),
    "Scatter": ("scatter", 2),
    "Scatterv": ("scatter", 2),
    "Allgather": ("all_gather", None),
    "Allgatherv": ("all_gather", None),
    "Alltoall": ("all_to_all", None),
    "Alltoallv": ("uneven_all_to_all", None),  # ranks that exchange nothing need not wait for each other
    "Alltoallw": ("uneven_all_to_all", None),
    "Reduce": ("reduce", 3),
    "Allreduce": ("all_reduce", None),
    "Reduce_scatter": ("reduce_scatter", None),
    "Reduce_scatter_block": ("reduce_scatter", None),
    "Scan": ("scan", None),
    "Exscan": ("scan", None),
}
_ON_OBJECTS = {
    "barrier": ("barrier", None),
    "bcast": ("broadcast", 1),
    "gather": ("gather", 1),
    "scatter": ("scatter", 1),
    "allgather": ("all_gather", None),
    "alltoall": ("all_to_all", None),
    "reduce": ("reduce", 2),
    "allreduce": ("all_reduce", None),
    "scan": ("scan", None),
    "exscan": ("scan", None),
}
_SENDS = ("Send", "Ssend", "Bsend", "Rsend", "send", "ssend", "bsend")
# By method: the positions of dest, sendtag, source and recvtag.
_EXCHANGES = {"Sendrecv": (1, 2, 4, 5), "sendrecv": (1, 2, 4, 5), "Sendrecv_replace": (1, 2, 3, 4)}
_CONSTRUCTORS = ("Dup", "Clone", "Dup_with_info", "Split", "Split_type", "Create", "Create_cart", "Create_graph", "Sub")
_MOST_REQUESTS = 256


class _Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self._args[position] if position < len(self._args) else self._kwargs.get(name, default)


class _Recorder:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world: World | None = None
        self._groups: dict[int, Group] = {}  # by the communicator's handle
        self._children: dict[int, int] = {}
        self._requests: dict[int, Op] = {}

    def start(self) -> None:
        """A rank that never gets to a collective must be on record too."""
        mpi = self._mpi
        if self._world is None and mpi.Is_initialized() and not mpi.Is_finalized():
            self._world = World("mpi4py", mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size())
            self._world.joined()
            self._groups[mpi._handleof(mpi.COMM_WORLD)] = self._world.group("world")

    def group_of(self, comm: Any) -> Group | None:
        if sys._getframe(2).f_globals.get("__name__", "").startswith("hangsafe."):  # hs.dist records its own
            return None
        self.start()
        return self._groups.get(self._mpi._handleof(comm))

    # What each method enqueues.

    def collective(self, kind: str, root_at: int | None, buffer_at: int | None, group: Group, call: _Call) -> list[Op]:
        root = None if root_at is None else group.members[call.get(root_at, "root", 0)]
        buffer = None if buffer_at is None else call.get(buffer_at, "recvbuf" if buffer_at else "buf")
        shape, dtype = getattr(buffer, "shape", None), getattr(buffer, "dtype", None)
        return [group.enqueue(kind, shape, dtype, peer=root)]

    def send(self, group: Group, call: _Call) -> list[Op]:
        return self._pair("send", group, call.get(1, "dest"), call.get(2, "tag", 0))

    def recv(self, group: Group, call: _Call) -> list[Op]:
        source, tag = call.get(1, "source", self._mpi.ANY_SOURCE), call.get(2, "tag", self._mpi.ANY_TAG)
        return self._pair("recv", group, source, tag)

    def probe(self, group: Group, call: _Call) -> list[Op]:
        source, tag = call.get(0, "source", self._mpi.ANY_SOURCE), call.get(1, "tag", self._mpi.ANY_TAG)
        return self._pair("recv", group, source, tag)

    def exchange(self, at: tuple[int, ...], group: Group, call: _Call) -> list[Op]:
        """Its send may be over long before its receive, so only the receive is waited for."""
        source, tag = call.get(at[2], "source", self._mpi.ANY_SOURCE), call.get(at[3], "recvtag", self._mpi.ANY_TAG)
        for op in self._pair("send", group, call.get(at[0], "dest"), call.get(at[1], "sendtag", 0)):
            op.finish()
        return self._pair("recv", group, source, tag)

    def _pair(self, kind: str, group: Group, peer: int, tag: int) -> list[Op]:
        if peer == self._mpi.PROC_NULL:
            return []
        rank = ANY if peer == self._mpi.ANY_SOURCE else group.members[peer]
        return [group.enqueue(kind, peer=rank, tag=ANY if tag == self._mpi.ANY_TAG else int(tag))]

    # What follows a call.

    def finish(self, ops: list[Op], comm: Any, result: Any) -> None:
        for op in ops:
            op.finish()

    def withdraw(self, ops: list[Op], comm: Any, result: Any) -> None:
        """A probe leaves the message for a later receive."""
        for op in ops:
            op.cancel()

    def keep(self, ops: list[Op], comm: Any, request: Any) -> None:
        for op in ops:
            self._requests[id(request)] = op
        if len(self._requests) > _MOST_REQUESTS:
            del self._requests[next(iter(self._requests))]

    def adopt(self, ops: list[Op], parent: Any, comm: Any) -> None:
        """All members make a communicator's children in the same order, so that order names them."""
        self.finish(ops, parent, comm)
        handle = self._mpi._handleof(parent)
        number = self._children[handle] = self._children.get(handle, 0) + 1
        if self._world and comm:
            own, everyone = comm.Get_group(), self._mpi.COMM_WORLD.Get_group()
            members = self._mpi.Group.Translate_ranks(own, list(range(own.Get_size())), everyone)
            own.Free()
            everyone.Free()
            name = f"{ops[0].group.name}.{number}"
            self._groups[self._mpi._handleof(comm)] = self._world.group(name, members)

    def forget(self, comm: Any) -> None:
        self._children.pop(self._mpi._handleof(comm), None)
        if group := self._groups.pop(self._mpi._handleof(comm), None):
            group.close()

    # Requests.

    def wait(self, requests: list[Any], any_of: bool, call: Callable[[], Any]) -> Any:
        ops = [self._requests[id(request)] for request in requests if id(request) in self._requests and request]
        try:
            if not ops:
                return call()
            with wait_for(ops, any_of=any_of, provable=not any_of or len(ops) == sum(map(bool, requests))):
                return call()
        finally:
            self.collect(requests)

    def collect(self, requests: list[Any]) -> None:
        for request in requests:
            if not request and (op := self._requests.pop(id(request), None)):
                op.finish()

    def finalize(self, original: Callable[[], None]) -> None:
        if self._world:
            self._world.leave()
        with _finalizing():
            original()


def _finalizing() -> _native.Wait:
    """It waits for the other ranks, which may have any amount of work left."""
    return _native.Wait("exit-mpi", name="MPI_Finalize", provable=False, idle=True)


def _at_exit(pid: int) -> None:
    """mpi4py finalizes after Python has shut down, so the wait has to outlive every module."""
    if pid == os.getpid():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_finalizing().__enter__()))


def _replace(owner: type, name: str, make: Callable[[Any], Any]) -> None:
    """mpi4py's classes refuse new attributes, and a subclass would change what `type` and `pickle` see."""
    if name not in vars(owner):
        return
    found = vars(owner)[name]
    is_function = callable(found) and type(found).__name__ not in ("classmethod_descriptor", "staticmethod")
    wrapper = functools.wraps(getattr(owner, name))(make(getattr(owner, name)))
    gc.get_referents(vars(owner))[0][name] = wrapper if is_function else staticmethod(wrapper)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _hook_comm(recorder: _Recorder, mpi: Any, name: str, enqueue: Any, then: Any, blocks: bool = True) -> None:
    def make(original: Any) -> Any:
        def method(comm: Any, *args: Any, **kwargs: Any) -> Any:
            group = recorder.group_of(comm)
            try:
                ops = enqueue(group, _Call(args, kwargs)) if group else []
            except (IndexError, TypeError, ValueError):
                ops = []  # mpi4py will say what is wrong with the arguments
            if not ops:
                return original(comm, *args, **kwargs)
            try:
                if blocks:
                    with wait_for(ops):
                        result = original(comm, *args, **kwargs)
                else:
                    result = original(comm, *args, **kwargs)
            except BaseException as error:
                if not (isinstance(error, mpi.Exception) and error.Get_error_class() == mpi.ERR_TRUNCATE):
                    ops[0].group.world.lose_count()  # since whether it had begun is not known
                recorder.finish(ops, comm, None)
                raise
            then(ops, comm, result)
            return result

        return method

    for owner in (mpi.Comm, mpi.Intracomm, mpi.Cartcomm):
        _replace(owner, name, make)


def _hook_requests(recorder: _Recorder, mpi: Any, name: str) -> None:
    several, waits = name.lower() not in ("wait", "test"), name.lower().startswith("wait")

    def make(original: Any) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            given = _Call(args, kwargs).get(0, "requests")
            requests = (list(given) if isinstance(given, (list, tuple)) else []) if several else [given]
            if waits:
                any_of = several and not name.endswith("all")
                return recorder.wait(requests, any_of, lambda: original(*args, **kwargs))
            result = original(*args, **kwargs)
            recorder.collect(requests)
            return result

        return method

    _replace(mpi.Request, name, make)


def _before(step: Callable[..., None], original: Any) -> Any:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        step(*args)
        return original(*args, **kwargs)

    return function


def _non_blocking(name: str) -> str:
    return ("I" if name[0].isupper() else "i") + name.lower()


def install(mpi: ModuleType) -> None:
    """For `mpi4py.MPI`."""
    recorder = _Recorder(mpi)
    hook = functools.partial(_hook_comm, recorder, mpi)
    for name, (kind, root_at) in (_COLLECTIVES | _ON_OBJECTS).items():
        enqueue = functools.partial(recorder.collective, kind, root_at, {"Bcast": 0, "Allreduce": 1}.get(name))
        hook(name, enqueue, recorder.finish)
        hook(_non_blocking(name), enqueue, recorder.keep, blocks=False)
    for names, pair in (_SENDS, recorder.send), (("Recv", "recv"), recorder.recv):
        for name in names:
            hook(name, pair, recorder.finish)
            hook(_non_blocking(name), pair, recorder.keep, blocks=False)
    for name, positions in _EXCHANGES.items():
        hook(name, functools.partial(recorder.exchange, positions), recorder.finish)
    for name in ("Probe", "probe"):
        hook(name, recorder.probe, recorder.withdraw)
    for name in ("Mprobe", "mprobe"):
        hook(name, recorder.probe, recorder.finish)
    for name in _CONSTRUCTORS:
        hook(name, functools.partial(recorder.collective, "new_communicator", None, None), recorder.adopt)
    for name in ("Free", "free", "Disconnect"):
        _replace(mpi.Comm, name, functools.partial(_before, recorder.forget))
    for verb in ("Wait", "wait", "Test", "test"):
        for which in ("", "all", "any", "some"):
            _hook_requests(recorder, mpi, verb + which)
    # Finalizing waits for the other ranks, so a rank that leaves early hangs the job instead of ending it.
    finalize = mpi.Finalize
    vars(mpi)["Finalize"] = functools.wraps(finalize)(lambda: recorder.finalize(finalize))
    atexit.register(_at_exit, os.getpid())
    sys.exit = _before(lambda *_: collectives.exit_at(_native.user_site()), sys.exit)
    recorder.start()
