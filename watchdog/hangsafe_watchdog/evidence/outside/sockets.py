"""Sockets by inode: their addresses, their peers on this host, and whether bytes are moving."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .. import procfs

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO, _TCP_INFO_BYTES_OFFSET = 2, 120
_UNIX_SHOW_NAME_AND_PEER, _UNIX_DIAG_NAME, _UNIX_DIAG_PEER = 5, 0, 2
_ESTABLISHED, _CONNECTING, _LISTENING = 1, 2, 10
_ALL_STATES = 0xFFFFFFFF


@dataclass
class Socket:
    protocol: str  # tcp, udp or unix
    state: int
    local: str = ""
    remote: str = ""
    peer: int = 0  # the inode of the other end, if that is on this host and has been accepted
    queued: str = ""  # changes as bytes enter or leave its buffers
    transferred: int = 0

    @property
    def listening(self) -> bool:
        return self.state == _LISTENING or (self.protocol == "udp" and self.remote.endswith(":0"))

    @property
    def connecting(self) -> bool:
        return self.state == _CONNECTING


def sockets_seen_by(pid: int) -> dict[int, Socket]:
    """Those of its network namespace. Byte counts and Unix sockets are known only if that is also the watcher's."""
    found = {}
    for table in "tcp", "tcp6", "udp", "udp6":
        for row in map(str.split, procfs.read(pid, f"net/{table}").splitlines()[1:]):
            if len(row) > 9 and row[9] != "0":
                local, remote = _address(row[1]), _address(row[2])
                found[int(row[9])] = Socket(table[:3], int(row[3], 16), local, remote, queued=row[4])
    by_ends = {(each.local, each.remote): inode for inode, each in found.items()}
    for each in found.values():
        each.peer = by_ends.get((each.remote, each.local), 0)

    for family in socket.AF_INET, socket.AF_INET6:
        request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), 1 << _ESTABLISHED)
        for message in _ask_kernel(request):
            (inode,), info = struct.unpack_from("I", message, 68), _attributes(message[72:]).get(_INET_DIAG_INFO, b"")
            if inode in found and len(info) >= _TCP_INFO_BYTES_OFFSET + 16:
                found[inode].transferred = sum(struct.unpack_from("QQ", info, _TCP_INFO_BYTES_OFFSET))
    for message in _ask_kernel(struct.pack("B3xIII8x", socket.AF_UNIX, _ALL_STATES, 0, _UNIX_SHOW_NAME_AND_PEER)):
        (state, inode), attributes = struct.unpack_from("2xBxI", message), _attributes(message[16:])
        name = attributes.get(_UNIX_DIAG_NAME, b"").strip(b"\0").decode(errors="replace")
        (peer,) = struct.unpack("I", attributes.get(_UNIX_DIAG_PEER, bytes(4)))
        found[inode] = Socket("unix", state, local=name, peer=peer)
    return found


def unheard_among(addresses: Iterable[str], sockets: Iterable[Socket]) -> tuple[str, ...]:
    """Those of the HOST:PORTs that are on this host, where nothing listens on that port."""
    known = [each for each in sockets if each.protocol == "tcp"]
    ports = {each.local.rpartition(":")[2] for each in known if each.listening}
    hosts = {"localhost", "0.0.0.0", "::1", socket.gethostname(), *(each.local.rpartition(":")[0] for each in known)}
    places = ((address, *address.rpartition(":")[::2]) for address in addresses)
    return tuple(
        address
        for address, host, port in places
        if (host.strip("[]") in hosts or host.startswith("127.")) and port.isdecimal() and port not in ports
    )


def _address(text: str) -> str:
    host, _, port = text.partition(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"{len(words)}I", *words))
    address = getattr(address, "ipv4_mapped", None) or address
    return f"[{address}]:{int(port, 16)}" if address.version == 6 else f"{address}:{int(port, 16)}"


def _ask_kernel(request: bytes) -> Iterator[bytes]:
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(struct.pack("IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        while data := link.recv(1 << 16, socket.MSG_DONTWAIT):
            while data:
                length, kind = struct.unpack_from("IH", data)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield data[16:length]
                data = data[(length + 3) & ~3 :]


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= 4:
        length, kind = struct.unpack_from("HH", data)
        found[kind] = data[4:length]
        data = data[max((length + 3) & ~3, 4) :]
    return found
