"""JAX: a process's index is its rank, and the calls of `multihost_utils` are its collectives."""

from __future__ import annotations

import _thread
import functools
import sys
from typing import TYPE_CHECKING, Any

from hangsafe import _native
from hangsafe._record.agent import addresses, spans
from hangsafe._record.agent.wrapping import around, guarded
from hangsafe.collectives import Group, World

if TYPE_CHECKING:
    from collections.abc import Callable

_COLLECTIVES = ("sync_global_devices", "process_allgather", "broadcast_one_to_all")

_group: Group | None = None
_inside: set[int] = set()  # The threads that are in one, which may call another.


def install_distributed(module: Any) -> None:
    around(module.State, "initialize", _initialize)
    around(module.State, "shutdown", _shutdown)


def install_multihost(module: Any) -> None:
    for name in _COLLECTIVES:
        around(module, name, functools.partial(_collective, name))


def _join(address: object, size: object, rank: object) -> World | None:
    known = isinstance(address, str) and isinstance(size, int) and isinstance(rank, int)
    return World("jax", rank, size, job=address) if known else None  # type: ignore[arg-type]


def _initialize(real: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    global _group
    # What the caller has left for JAX to find out is known only afterwards.
    if world := guarded(_join, *args[:3]) if len(args) >= 3 and state.client is None else None:
        with world.rendezvous("jax.distributed.initialize"), addresses.connecting(args[0]):
            real(state, *args, **kwargs)
    else:
        real(state, *args, **kwargs)
        if world := guarded(lambda: _join(state.coordinator_address, state.num_processes, state.process_id)):
            world.joined()
    _group = world.group("world") if world else None


def _shutdown(real: Callable[..., None], state: object) -> None:
    """It waits for the other processes, which may have any amount of work left."""
    global _group
    if _group is None:
        return real(state)
    _group.world.leave()
    _group = None
    with _native.Wait("exit-jax", name="jax.distributed.shutdown", provable=False, idle=True):
        return real(state)


def _involves_all(arguments: object) -> bool:
    """An array that is spread over processes may need only some of them, or none."""
    leaves = sys.modules["jax"].tree_util.tree_leaves(arguments)
    return all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)


def _collective(name: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _group is None or _thread.get_ident() in _inside or not guarded(_involves_all, (args, kwargs)):
        return real(*args, **kwargs)
    op = _group.enqueue(name)
    _inside.add(_thread.get_ident())
    try:
        return spans.call_while(op.wait(provable=False), real, args, kwargs)
    finally:
        _inside.discard(_thread.get_ident())
        op.finish()
