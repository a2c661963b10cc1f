"""MXNet's RecordIO files.

A record is one or more parts. Each has the magic number, a word of 3 flag bits and 29 length bits, and its bytes padded
to a multiple of 4. The writer splits a record wherever the magic number occurs in it, and leaves that number out.
"""

from __future__ import annotations

import codecs
import os
import struct
from typing import Any, BinaryIO

import numpy as np

from hangsafe._base.checks import keywords
from hangsafe.data.datasets import Dataset, Path, Transform, check_transforms
from hangsafe.data.images import check_decoder, decode_image, read_file

_MAGIC = struct.pack("<I", 0xCED7230A)
_PART = struct.Struct("<4sI")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_LENGTH_BITS = 29
_IMAGE_HEADER = struct.Struct("<IfQQ")  # how many labels follow, the label if none does, and two ids


class RecordIO(Dataset):
    """Each record's bytes, in the order of the index. With no .idx beside the file, it is scanned once."""

    @keywords
    def __init__(self, path: Path, index: Path | None = None) -> None:
        self.path = os.path.expanduser(path)
        if self.path.lower().endswith(".idx"):
            raise ValueError(f"{self.path}: this is the index, expected the .rec file")
        if not os.path.isfile(self.path):
            raise FileNotFoundError(f"{self.path}: there is no such file")
        beside = os.path.splitext(self.path)[0] + ".idx"
        index = beside if index is None and os.path.exists(beside) else index
        with open(self.path, "rb", buffering=0) as file:
            offsets = self._scan(file) if index is None else _read_index(os.path.expanduser(index))
            self._offsets = np.array(offsets, np.int64)
            if not offsets:
                raise ValueError(f"{index or self.path}: it holds no records")
            last = int(self._offsets.argmax())
            self._parts(file, last, offsets[last])  # finds a truncated file now, not hours into training

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        # Opened each time, so that no position is shared among threads or forked workers.
        with open(self.path, "rb", buffering=0) as file:
            parts = self._parts(file, index, int(self._offsets[index]))
            return _MAGIC.join(os.pread(file.fileno(), length, start) for start, length in parts)

    def _source(self, index: int) -> str:
        return self._place(index, int(self._offsets[index]))

    def _place(self, index: int, offset: int) -> str:
        return f"{self.path}, record {index} at byte {offset}"

    def _scan(self, file: BinaryIO) -> list[int]:
        offsets: list[int] = []
        offset, size = 0, os.fstat(file.fileno()).st_size
        while offset < size:
            start, length = self._parts(file, len(offsets), offset)[-1]
            offsets.append(offset)
            offset = start + length + -length % 4
        return offsets

    def _parts(self, file: BinaryIO, index: int, offset: int) -> list[tuple[int, int]]:
        """The start and length of each part of the record at `offset`, all checked against the file's size."""
        size = os.fstat(file.fileno()).st_size
        parts: list[tuple[int, int]] = []
        position = offset
        while True:
            start = position + _PART.size
            if start > size:
                raise ValueError(f"{self._place(index, offset)}: the file is truncated at byte {size}")
            magic, word = _PART.unpack(os.pread(file.fileno(), _PART.size, position))
            flag, length = divmod(word, 1 << _LENGTH_BITS)
            if magic != _MAGIC or flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                raise ValueError(
                    f"{self._place(index, offset)}: found no record header at byte {position}; "
                    "the file is damaged, is not RecordIO, or does not go with its index"
                )
            if start + length > size:
                raise ValueError(
                    f"{self._place(index, offset)}: it claims {length} bytes, but the file is truncated at byte {size}"
                )
            parts.append((start, length))
            if flag in (_WHOLE, _LAST):
                return parts
            position = start + length + -length % 4


def _read_index(path: str) -> list[int]:
    data = read_file(path)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    offsets = []
    for number, line in enumerate(text.splitlines(), start=1):
        fields = line.split()
        if not fields:
            continue
        offset = fields[-1]
        if len(fields) != 2 or not (offset.isascii() and offset.isdigit() and len(offset) < 19):
            raise ValueError(f"{path}, line {number}: got {line[:60]!r}, expected a key, a tab and a byte offset")
        offsets.append(int(offset))
    return offsets


class ImageRecords(RecordIO):
    """(image, label) from a file that im2rec wrote. A whole label is an int, and several are a float32 array."""

    @keywords
    def __init__(
        self,
        path: Path,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        index: Path | None = None,
        decoder: str = "pillow",
    ) -> None:
        check_decoder("ImageRecords", decoder)
        check_transforms("ImageRecords", transform, target_transform)
        super().__init__(path, index)
        self.transform, self.target_transform, self._decoder = transform, target_transform, decoder

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        record, source = super().__getitem__(index), self._source(index)
        if len(record) < _IMAGE_HEADER.size:
            raise ValueError(f"{source}: it has {len(record)} bytes, too few for an image record's header")
        count, label, _, _ = _IMAGE_HEADER.unpack_from(record)
        start = _IMAGE_HEADER.size + 4 * count
        if start > len(record):
            raise ValueError(f"{source}: its header claims {count} labels, but it has only {len(record)} bytes")
        if count:
            label = np.frombuffer(record, "<f4", count, _IMAGE_HEADER.size).copy()
        elif label.is_integer():
            label = int(label)
        image = decode_image(record[start:], source, self._decoder)
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(label) if self.target_transform else label,
        )
