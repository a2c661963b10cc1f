"""ZeroMQ: where its sockets lead, and that a poll with a timeout is a pause."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hangsafe._native import agent as native
from hangsafe._record.agent.addresses import keep_connecting
from hangsafe._record.agent.spans import takes_work
from hangsafe._record.agent.threads import timeout_among
from hangsafe._record.agent.wrapping import around

if TYPE_CHECKING:
    from collections.abc import Callable

_REP, _ONLY_SEND = 4, (1, 8, 9)  # The latter are PUB, PUSH and XPUB.
_ON_THIS_HOST = ("ipc:", "inproc:", "tcp://127.", "tcp://localhost", "tcp://[::1]")

_has_unseen_peers = False


def install_sockets(module: Any) -> None:
    around(module.Socket, "connect", _connect)
    around(module.Socket, "bind", _bind)


def install_polls(module: Any) -> None:
    around(module.Poller, "poll", _poll)


def _is_remote(address: object) -> bool:
    global _has_unseen_peers
    is_remote = not str(address).startswith(_ON_THIS_HOST)
    _has_unseen_peers |= is_remote
    return is_remote


def _connect(real: Callable[..., Any], socket: object, addr: object) -> Any:
    """It connects in the background, and tries for ever."""
    result = real(socket, addr)
    keep_connecting(socket, addr)
    _is_remote(addr)
    return result


def _bind(real: Callable[..., Any], socket: Any, addr: object) -> Any:
    result = real(socket, addr)
    if (_is_remote(addr) and socket.type not in _ONLY_SEND) or socket.type == _REP:
        takes_work(socket)
    return result


def _poll(real: Callable[..., Any], poller: object, *args: Any, **kwargs: Any) -> Any:
    """A loop of polls that find nothing is left untraced if a peer on another host may yet have something to say."""
    if _has_unseen_peers or not (milliseconds := timeout_among(args, kwargs)):
        return real(poller, *args, **kwargs)
    events: list[Any] = []

    def poll() -> bool:
        events.extend(real(poller, *args, **kwargs))
        return bool(events)

    native.pause_during(milliseconds / 1000, poll)
    return events
