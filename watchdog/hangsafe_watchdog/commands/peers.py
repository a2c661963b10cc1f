"""The other hosts' watchers: the --peers option."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from ..console import UserError
from ..evidence.ranks.exchange import LISTED
from ..evidence.ranks.hosts import Hosts

DEFAULT_PORT = 9787

_ADDRESS = re.compile(r"(?P<host>[A-Za-z0-9_][\w.-]*|\[[0-9A-Fa-f:.]+\])(:(?P<port>\d{1,5}))?", re.ASCII)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        metavar="auto|HOST[:PORT],...|@FILE",
        help="link with the watchers on a job's other hosts: those that its launcher points to, which needs a token, "
        f"or those in a list or a hosts file (HANGSAFE_PEERS; default port {DEFAULT_PORT})",
    )


def start(arguments: argparse.Namespace, token: str | None) -> None:
    given = arguments.peers if arguments.peers is not None else os.environ.get("HANGSAFE_PEERS", "")
    if given.strip() != "auto":
        LISTED.connect(addresses(given), token)
    elif token:
        Hosts.token = token
    else:
        raise UserError(
            "--peers auto listens on the network, so it needs a token that is the same on every host: set "
            "HANGSAFE_TOKEN, or give --token-file. `openssl rand -hex 16` makes one."
        )


def addresses(given: str) -> list[str]:
    found = []
    for word in _hosts_in(given[1:]) if given.startswith("@") else given.replace(",", " ").split():
        match = _ADDRESS.fullmatch(word)
        if not match or not 0 < int(match["port"] or DEFAULT_PORT) < 65536:
            advice = "; put @ before the name of a hosts file" if "/" in word and "://" not in word else ""
            raise UserError(f"--peers: {word!r} is not HOST or HOST:PORT{advice}")
        found.append(f"{match['host']}:{match['port'] or DEFAULT_PORT}")
    return list(dict.fromkeys(found))


def _hosts_in(path: str) -> list[str]:
    """The first word of each line, so that an Open MPI hostfile with its `slots=8` serves as it is."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"--peers: cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    hosts = [words[0] for line in lines if (words := line.partition("#")[0].split())]
    if not hosts:
        raise UserError(f"--peers: {path} names no host")
    return hosts
