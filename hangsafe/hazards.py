"""Warnings of a hang that has not happened yet. Each is given once for its lines, on stderr and in the journal."""

from __future__ import annotations

import os
import threading

from hangsafe import _native
from hangsafe._base import settings
from hangsafe._record import runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    # A key that no other lock will ever have, the lock's name, and a label of the line that takes it.
    Taking = tuple[Hashable, str, int]

_MOST_LOCKS = 4096  # Programs that make a lock for each object must not grow these tables for ever.
_MOST_AFTER_EACH = 64
_MOST_SEARCHED = 256
_MOST_WARNINGS = 20


class _Order:
    """One lock was taken while another was held, always under the locks in `gates`."""

    __slots__ = ("gates", "inner", "outer", "thread")

    def __init__(self, outer: Taking, inner: Taking, gates: frozenset[Hashable]) -> None:
        self.outer = outer
        self.inner = inner
        self.gates = gates
        self.thread = _thread_name()


# No lock guards these, since a lock's own code calls in here. At worst a race loses one order.
_taken_after: dict[Hashable, dict[Hashable, _Order]] = {}
_warned: set[Hashable] = set()


def taking_lock(held: Sequence[Taking], lock: Taking) -> None:
    """Call this before a thread that holds `held` waits for `lock` with no timeout."""
    keys = frozenset(key for key, _, _ in held)
    if lock[0] in keys:
        return
    for outer in held:
        later = _bounded(_taken_after, _MOST_LOCKS).setdefault(outer[0], {})
        known = later.get(lock[0])
        if known and known.gates <= keys:
            continue
        gates = known.gates & keys if known else keys - {outer[0]}
        order = _bounded(later, _MOST_AFTER_EACH)[lock[0]] = _Order(outer, lock, gates)
        if way_back := _way(lock[0], outer[0], gates):
            _warn_of_orders([*way_back, order])


def waiting_in_op(facts: tuple[str, int, int, str, int, str, int]) -> None:
    """The native engine calls this when an op waits for another that has yet to get a worker of the same pool."""
    op, op_site, site, needed, needed_site, pool, workers = facts
    enough = "It has no other" if workers == 1 else f"If all {workers} wait like this at once, none is left to run it"
    _warn_once(
        "pool-hazard",
        (_place(site), _place(needed_site)),
        site,
        f'a wait inside an op could starve pool "{pool}".\n'
        f'  op "{op}", pushed at {_place(op_site)}, keeps its worker while it waits at {_place(site)}\n'
        f'  for op "{needed}", pushed at {_place(needed_site)}, which needs a worker of that pool too.\n'
        f"  {enough}. List what the op needs in `reads`, or give the other op a pool of its own.",
    )


def _bounded(table: dict, most: int) -> dict:
    if len(table) >= most:
        for key in list(table)[: most // 2]:
            table.pop(key, None)
    return table


def _way(start: Hashable, end: Hashable, gates: frozenset[Hashable]) -> list[_Order]:
    """The orders that lead from one lock to another. An order that shares a gate with ours cannot meet it."""
    ways: dict[Hashable, list[_Order]] = {start: []}
    queue = [start]
    for key in queue:
        for following, order in _taken_after.get(key, {}).copy().items():
            if following in ways or order.gates & gates:
                continue
            ways[following] = [*ways[key], order]
            if following == end:
                return ways[end]
            if len(queue) < _MOST_SEARCHED:
                queue.append(following)
    return []


def _warn_of_orders(orders: list[_Order]) -> None:
    lines = [
        f'  {order.thread} took "{order.inner[1]}" at {_place(order.inner[2])} '
        f'while it held "{order.outer[1]}" from {_place(order.outer[2])}'
        for order in orders
    ]
    how = "in both orders" if len(orders) == 2 else "in a circular order"
    advice = "  Threads that do this at the same time will deadlock. Take the locks in one order everywhere."
    places = frozenset(_place(order.inner[2]) for order in orders)
    _warn_once("lock-hazard", places, orders[-1].inner[2], "\n".join([f"locks were taken {how}.", *lines, advice]))


def _warn_once(kind: str, key: Hashable, site: int, text: str) -> None:
    if key in _warned or len(_warned) >= _MOST_WARNINGS or not settings.current().warnings:
        return
    _warned.add(key)
    _native.note(kind, text.partition("\n")[0], site)
    # Names come from the job, and must not reach the terminal as escape sequences.
    runtime.warn("warning: " + "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text))


def _place(site: int) -> str:
    _, file, line = _native.describe_label(site)
    return f"{os.path.basename(file)}:{line}"


def _thread_name() -> str:
    # current_thread() would register a foreign thread, and take a lock to do so.
    thread = getattr(threading, "_active", {}).get(threading.get_ident())
    return thread.name if thread else "a thread"
