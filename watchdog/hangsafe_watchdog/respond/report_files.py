"""Reports on disk: private, complete, and bounded in number and size."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import stat
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from hangsafe._diagnosis.report import Report, Stack

MAX_REPORTS = 200  # for each user, in one directory
MAX_BYTES = 1 << 20
MAX_FOLDER_BYTES = 250 << 20  # for all users together

_NAME = re.compile(r"\d{8}-\d{6}-\d+(_\d+)?\.json")
_CUT = "this report was cut short to fit in 1 MB."


class Saved(NamedTuple):
    path: Path
    uid: int
    size: int


def save(report: Report, directory: Path, owner: int | None = None) -> Path:
    owner = os.geteuid() if owner is None else owner
    directory.mkdir(parents=True, exist_ok=True)
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{report.job.pid}"
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    path = next(path for name in names if not os.path.lexists(path := directory / f"{name}.json"))
    write(encoded(report), path, owner)
    for old in _surplus(saved_in(directory), owner):
        with contextlib.suppress(OSError):
            old.path.unlink()
    return path


def _surplus(saved: list[Saved], owner: int) -> list[Saved]:
    """Whoever takes most room gives up their oldest, so that one user's flood costs no other user a report."""
    surplus = [each for each in saved if each.uid == owner][:-MAX_REPORTS]
    kept, room = [each for each in saved if each not in surplus], Counter[int]()
    for each in kept:
        room[each.uid] += each.size
    while room.total() > MAX_FOLDER_BYTES:
        ((uid, _),) = room.most_common(1)
        surplus.append(oldest := next(each for each in kept if each.uid == uid))
        kept.remove(oldest)
        room[uid] -= oldest.size
    return surplus


def write(data: bytes, path: Path, owner: int) -> None:
    """Writes a file that only its owner can read, and that appears complete or not at all."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if owner != os.geteuid():
                with contextlib.suppress(PermissionError):
                    os.fchown(descriptor, owner, -1)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def encoded(report: Report) -> bytes:
    """The verdict and the cause always stay. The evidence is halved until it fits."""
    keep = 256
    while len(data := json.dumps(report.to_json(), indent=1).encode()) > MAX_BYTES and keep:
        keep //= 2
        small = {name: value for name, value in report.environment.items() if len(ascii(value)) < 256 * keep}
        report = dataclasses.replace(
            report,
            summary=report.summary[:10_000],
            chain=report.chain[:keep],
            events=report.events[:keep],
            threads=[Stack(stack.threads[:keep], stack.frames[:keep]) for stack in report.threads[:keep]],
            notes=list(dict.fromkeys([*report.notes[:keep], _CUT])),
            environment=small,
        )
    return data


def saved_in(directory: Path) -> list[Saved]:
    """The reports, oldest first. Any other file there is not ours to count or remove."""
    found = []
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    found.append((status.st_mtime_ns, Saved(Path(entry.path), status.st_uid, status.st_size)))
    return [each for _, each in sorted(found)]


def read_untrusted(path: Path) -> tuple[Report, int]:
    data, uid = read_plain_file(path, MAX_BYTES)
    return decoded(data), uid


def read_plain_file(path: Path, most: int) -> tuple[bytes, int]:
    """Its start, and its owner. Follows no link, and raises only OSError or ValueError."""
    place = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        status = os.fstat(place)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise ValueError("it is not a plain file")
        with open(os.open(f"/proc/self/fd/{place}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(min(most, status.st_size)), status.st_uid
    finally:
        os.close(place)


def decoded(data: bytes) -> Report:
    try:
        return Report.from_json(json.loads(data))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON, or is cut short ({error})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
