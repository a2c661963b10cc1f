"""How ranks meet when there is no MPI: each sends rank 0 one line of JSON, and gets one back.

Like NCCL's own bootstrap, this trusts the network that the job runs on.
"""

from __future__ import annotations

import contextlib
import json
import selectors
import socket
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hangsafe.dist.errors import DistError, name_ranks

FORMAT = 1
_LONGEST_LINE = 1 << 16
_STRAGGLER_SECONDS = 3.0  # after a conflict, how long others get to arrive and hear of it
_SEND_SECONDS = 10.0

Claim = tuple[int, int, str]  # a process's rank, world size and host


def conflict(claims: Sequence[Claim]) -> str:
    """What is wrong with these, if anything."""
    sizes: dict[int, list[int]] = {}
    for rank, size, _ in claims:
        sizes.setdefault(size, []).append(rank)
    if len(sizes) > 1:
        told = "; ".join(f"{name_ranks(ranks)}: {size}" for size, ranks in sizes.items())
        return f"the ranks were given different world sizes ({told})"
    for rank, count in Counter(rank for rank, _, _ in claims).items():
        if count > 1:
            hosts = ", ".join(sorted({host for claimed, _, host in claims if claimed == rank}))
            return f"{count} processes were each told that they are rank {rank} (on {hosts})"
    return ""


def meet(address: tuple[str, int], rank: int, size: int, secret: str, timeout: float) -> str:
    """Waits for all ranks, and gives each rank 0's `secret`."""
    claim = rank, size, socket.gethostname()
    deadline = time.monotonic() + timeout
    try:
        family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise DistError(f"rank {rank} cannot find the host of rank 0, {address[0]!r}: {error}") from None
    if rank == 0:
        # A host's own name often resolves to a loopback address there, and to another one elsewhere.
        is_local = address[0] in ("localhost", "127.0.0.1", "::1")
        try:
            server = socket.create_server((target[0] if is_local else "", address[1]), family=family, backlog=4096)
        except OSError as error:
            problem = _ask_other_rank_zero(family, target, claim) or (
                f"rank 0 cannot listen on port {address[1]} ({error.strerror}): change MASTER_PORT, or pass port= to "
                "hs.dist.init"
            )
            raise DistError(problem) from None
        with server:
            answer = _host(server, claim, secret, deadline)
    else:
        answer = _visit(family, target, claim, deadline)
    if answer["error"]:
        raise DistError(answer["error"])
    return answer["secret"]


def _ask_other_rank_zero(family: int, target: Any, claim: Claim) -> str:
    """If that is who has the port, it must hear of this one, or it would wait for a rank that never comes."""
    try:
        return _visit(family, target, claim, time.monotonic() + 0.5)["error"]
    except DistError:
        return ""


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps({"hangsafe": FORMAT, **message}).encode() + b"\n"


def _parse(line: bytes, **fields: type) -> dict[str, Any] | None:
    """None for anything but our own message with these fields."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(message, dict) or message.get("hangsafe") != FORMAT:
        return None
    return message if all(type(message.get(name)) is kind for name, kind in fields.items()) else None


def _host(server: socket.socket, own: Claim, secret: str, deadline: float) -> dict[str, Any]:
    guests: dict[socket.socket, Claim] = {}
    error, size = "", own[1]
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as connections:
        selector.register(server, selectors.EVENT_READ)
        expected = size
        while len(guests) + 1 < expected and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(min(left, 60)):
                if key.fileobj is server:
                    connection = connections.enter_context(server.accept()[0])
                    selector.register(connection, selectors.EVENT_READ, bytearray())
                elif claim := _receive(selector, key):
                    guests[key.fileobj] = claim  # type: ignore[index]
                    expected = max(expected, claim[1])
            if not error and (error := conflict([own, *guests.values()])):
                deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        error = conflict([own, *guests.values()])
        if not error and (missing := set(range(1, size)) - {rank for rank, _, _ in guests.values()}):
            error = f"{name_ranks(missing)} of {size} never joined"
        answer = {"error": error, "secret": "" if error else secret}
        for connection in guests:
            with contextlib.suppress(OSError):  # a rank that has died since is the watcher's to name
                connection.settimeout(_SEND_SECONDS)
                connection.sendall(_line(answer))
    return answer


def _receive(selector: selectors.BaseSelector, key: Any) -> Claim | None:
    """A guest's claim, once its line is whole. Whoever sends something else is ignored."""
    try:
        received = key.fileobj.recv(_LONGEST_LINE)
    except OSError:
        received = b""
    key.data.extend(received)
    if received and b"\n" not in received and len(key.data) < _LONGEST_LINE:
        return None
    selector.unregister(key.fileobj)
    message = _parse(bytes(key.data), rank=int, size=int, host=str)
    if message is None or not 0 <= message["rank"] < message["size"]:
        key.fileobj.close()
        return None
    return message["rank"], message["size"], message["host"]


def _visit(family: int, target: Any, claim: Claim, deadline: float) -> dict[str, Any]:
    rank, size, host = claim
    where = f"{target[0]}:{target[1]}"
    reason = "timed out"
    while (left := deadline - time.monotonic()) > 0:
        with socket.socket(family) as connection:
            try:
                connection.settimeout(min(left, _SEND_SECONDS))
                connection.connect(target)
                if connection.getsockname() == connection.getpeername():  # TCP allows that while nobody listens
                    continue
            except OSError as error:
                reason = error.strerror or reason
                time.sleep(0.05)
                continue
            try:
                connection.settimeout(left + _SEND_SECONDS)  # rank 0 knows who is missing, so it gives up first
                connection.sendall(_line({"rank": rank, "size": size, "host": host}))
                with connection.makefile("rb") as lines:
                    answer = _parse(lines.readline(_LONGEST_LINE), error=str, secret=str)
            except OSError:
                answer = None
            if answer is None:
                raise DistError(f"rank {rank} got no answer from rank 0 at {where}: it has ended, or is not hangsafe")
            return answer
    raise DistError(f"rank 0 of {size} never joined: rank {rank} could not reach it at {where} ({reason})")
