"""Compiled kernels and tuned plans, kept between runs.

An entry is one file, written whole and renamed into place, so ranks need no lock and a killed one leaves nothing to
wait for. It begins with a digest of its key and content: a damaged entry is a miss, and is rebuilt. The cache is only
ever a shortcut, so a folder that cannot be written is no error.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from hangsafe._base import settings

_FORMAT = "v1"


def _path(kind: str, key: str) -> Path:
    return Path(settings.current().cache_dir, _FORMAT, kind, hashlib.sha256(key.encode()).hexdigest())


def _sealed(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest() + content


def read(kind: str, key: str) -> bytes | None:
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    content = stored[hashlib.sha256().digest_size :]
    return content if stored == _sealed(key, content) else None


def write(kind: str, key: str, content: bytes) -> None:
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(_sealed(key, content))
            os.replace(temporary, path)
        except BaseException:
            os.unlink(temporary)
            raise
