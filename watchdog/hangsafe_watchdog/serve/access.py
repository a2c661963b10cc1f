"""Who is asking the HTTP server, and whose jobs they may see."""

from __future__ import annotations

import base64
import hmac
import ipaddress
import os
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

EVERYONE = -1  # in place of a uid: the viewer may see every user's jobs


def has_token(authorization: str, token: str | None) -> bool:
    """As a bearer token, or as the password that a browser asks for."""
    scheme, _, credentials = authorization.partition(" ")
    offered = credentials.strip().encode("latin-1", "replace")
    if scheme.lower() == "basic":
        try:
            offered = base64.b64decode(offered).partition(b":")[2]
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    return bool(token) and hmac.compare_digest(offered, os.fsencode(token or ""))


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
