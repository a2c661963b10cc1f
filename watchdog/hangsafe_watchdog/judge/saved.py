"""The facts that a report was judged from, kept in it so that they can be judged again with no process and no sleep."""

from __future__ import annotations

import base64
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from hangsafe._diagnosis.decoding import ReportError, decode
from hangsafe._diagnosis.facts import Look
from hangsafe._diagnosis.report import SavedFacts

from .policy import Judgement, Policy

VERSION = 1
MAX_BYTES = 256 << 10
_MOST_SAMPLES = 48  # about three times --stall-after
_MOST_ITEMS = 20_000  # threads and nodes, in all the looks together
_MOST_JSON_BYTES = 64 << 20


class Series:
    """The latest looks. Of those that share a sample, the first and the last two say all that the others do."""

    def __init__(self) -> None:
        self._samples: deque[list[Look]] = deque(maxlen=_MOST_SAMPLES)

    def add(self, look: Look) -> None:
        if self._samples and self._samples[-1][0].sampled_at == look.sampled_at:
            self._samples[-1] = [self._samples[-1][0], *self._samples[-1][1:][-1:], look]
        else:
            if self._samples:
                del self._samples[-1][1:-1]
            self._samples.append([look])
        while len(self._samples) > 1 and sum(map(_size, self.looks())) > _MOST_ITEMS:
            self._samples.popleft()

    def looks(self) -> list[Look]:
        return [look for looks in self._samples for look in looks]


def _size(look: Look) -> int:
    nodes = sum(len(each.nodes) for each in look.recordings) + sum(len(each.nodes) for each in look.ended_ranks)
    return nodes + sum(len(each.threads) for each in look.processes) + len(look.deaths)


def packed(
    looks: list[Look], stall_after: float, kill_after: float, mask: Callable[[object], object]
) -> SavedFacts | None:
    """As many of the latest as fit, or None."""
    if sum(map(_size, looks)) > _MOST_ITEMS:
        return None
    texts: list[bytes] = []
    gauge, room = zlib.compressobj(), MAX_BYTES * 3 // 4
    for look in reversed(looks):
        text = json.dumps(mask(json.loads(json.dumps(look, default=vars))), separators=(",", ":")).encode()
        if (room := room - len(gauge.compress(text) + gauge.flush(zlib.Z_SYNC_FLUSH))) < 0:
            break
        texts.insert(0, text)
    while len(data := base64.b64encode(zlib.compress(b"[%b]" % b",".join(texts)))) > MAX_BYTES:
        del texts[0]
    return SavedFacts(VERSION, stall_after, kill_after, data.decode()) if texts else None


def unpacked(saved: SavedFacts) -> list[Look]:
    if saved.version != VERSION:
        raise ReportError(f"its facts have version {saved.version}, and this hangsafe reads version {VERSION}")
    try:
        plain = json.loads(zlib.decompressobj().decompress(base64.b64decode(saved.looks), _MOST_JSON_BYTES))
    except (ValueError, zlib.error) as error:
        raise ReportError(f"its facts are damaged ({error})") from None
    return decode(list[Look], plain, "facts")


def judge_again(looks: Iterable[Look], stall_after: float, kill_after: float) -> Iterator[Judgement]:
    return map(Policy(stall_after, kill_after).judge, looks)
