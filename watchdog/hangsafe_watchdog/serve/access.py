"""Who is asking the HTTP server, and whose jobs they may see."""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

from ..http_server import Request

EVERYONE = -1  # in place of a uid: the viewer may see every user's jobs


def viewer_of(request: Request, token: str | None, on_loopback: bool) -> int | None:
    """The user whose jobs the asker may see, or EVERYONE, or None."""
    if request.has_token(token):
        return EVERYONE
    return local_viewer(request.connection) if on_loopback and names_loopback(request.headers.get("Host", "")) else None


def names_loopback(host_header: str) -> bool:
    """A web page can point a name of its own at 127.0.0.1, but its requests then carry that name."""
    try:
        host = urlsplit(f"//{host_header}").hostname or "localhost"
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def local_viewer(connection: socket.socket) -> int | None:
    """The user at the other end of a loopback connection, by the kernel's table of sockets."""
    client, server = connection.getpeername()[:2], connection.getsockname()[:2]
    ends = [[_in_table(client, mapped), _in_table(server, mapped)] for mapped in (False, True)]
    for table in ("tcp", "tcp6"):
        try:
            rows = Path("/proc/net", table).read_text().splitlines()[1:]
        except OSError:
            continue
        for fields in map(str.split, rows):
            # A socket that its process has closed has no inode, and is listed as root's.
            if fields[1:3] in ends and fields[9] != "0":
                uid = int(fields[7])
                return EVERYONE if uid in (0, os.geteuid()) else uid
    return None


def _in_table(address: tuple[str, int], mapped: bool) -> str:
    """`mapped` is how an IPv6 socket has an IPv4 address."""
    host, port = address
    packed = ipaddress.ip_address(host).packed
    if mapped and len(packed) == 4:
        packed = bytes(10) + b"\xff\xff" + packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{port:04X}"
