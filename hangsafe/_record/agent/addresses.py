"""The addresses that this process keeps trying to connect to. A watcher looks whether anybody listens there."""

from __future__ import annotations

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._record.agent.parties import fact
from hangsafe._record.agent.wrapping import around, guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ATTRIBUTE = "_hangsafe_address"

_refused: dict[object, _native.Node] = {}  # Only the latest.


class connecting:
    """For as long as it lives, or its `with` block lasts. `address` ends in HOST:PORT."""

    def __init__(self, address: object) -> None:
        self._node: _native.Node | None = _shown(address)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._node = None


def keep_connecting(owner: object, address: object) -> None:
    vars(owner)[_ATTRIBUTE] = connecting(address)


def _shown(address: object) -> _native.Node:
    return fact(marks.ADDRESS, str(address).rpartition("/")[2])


def install_sockets(module: Any) -> None:
    around(module.socket, "connect", _connect)


def _connect(real: Callable[..., None], socket: object, address: Any, /) -> None:
    try:
        real(socket, address)
    except ConnectionRefusedError:
        if type(address) is tuple and address not in _refused:
            _refused.clear()
            _refused[address] = guarded(_shown, f"{address[0]}:{address[1]}")
        raise
    _refused.clear()
