"""The safetensors format: the length of a JSON header, that header, and then each tensor's bytes in row-major order.

The library of that name is not used, because its NumPy side has no bfloat16, it needs every tensor on the host at
once, and its errors name neither the file nor the place. The tests check both directions against it.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import stat
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

import hangsafe as hs
from hangsafe._device import dtypes
from hangsafe._device.dtypes import DType
from hangsafe._tensor.tensor import Tensor

METADATA = "__metadata__"
PARTIAL = ".partial"
_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000  # the format's own limit
_SHOWN_BYTES = 32
_FLUSH_SECONDS = 300  # a flush to a slow disk shows no progress
_TYPES = {
    "BOOL": dtypes.bool_,
    "U8": dtypes.uint8,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def write(path: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    header: dict[str, Any] = {METADATA: dict(metadata)}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # so that each is aligned
    places, end = {}, 0
    for name in names:
        start, end = end, end + tensors[name].numel() * tensors[name].dtype.itemsize
        places[name] = [start, end]
    for name, tensor in tensors.items():
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": places[name]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with _replacing(path) as file:
        _write_all(file, _LENGTH.pack(len(text)) + text)
        for name in names:
            values = tensors[name].numpy().ravel()
            if tensors[name].dtype is dtypes.bfloat16:
                values = (values.view(np.uint32) >> 16).astype(np.uint16)
            _write_all(file, values.view(np.uint8))


def _write_all(file: BinaryIO, data: Any) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """Whenever the process or the machine stops, `path` is either as it was or whole."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"{path}: it exists, and is not a regular file")
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{name[:100]}.{os.urandom(4).hex()}{PARTIAL}")
    try:
        # Unbuffered, or a loader's worker that is forked meanwhile would get a copy of the buffer to flush.
        with open(partial, "xb", buffering=0) as file:
            _inherit_access(file.fileno(), target)
            yield file
            with hs.expect_wait("flushing a checkpoint to disk", _FLUSH_SECONDS):
                os.fsync(file.fileno())
        os.replace(partial, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    with contextlib.suppress(OSError), hs.expect_wait("flushing a checkpoint to disk", _FLUSH_SECONDS):
        descriptor = os.open(folder, os.O_RDONLY)  # not every file system can flush a folder
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _inherit_access(descriptor: int, replaced: str) -> None:
    """Before anything is written, so that private weights are never readable by others."""
    with contextlib.suppress(FileNotFoundError):
        old = os.stat(replaced)
        for owner in (old.st_uid, -1):  # only root may give a file away, and some file systems have no owners or modes
            with contextlib.suppress(OSError):
                os.fchown(descriptor, owner, old.st_gid)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


class _Entry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: DType
    shape: tuple[int, ...]


def read(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the metadata. The whole header is checked before any tensor is allocated."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{path}: it is not a regular file")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            header = _read_header(file, size)
            metadata = header.pop(METADATA, None) or {}
            if not isinstance(metadata, dict):
                raise ValueError("its metadata is not a JSON object")
            entries = sorted((_entry(name, fields) for name, fields in header.items()), key=lambda entry: entry[:2])
            _check_places(entries, file.tell(), size)
            tensors = {entry.name: _read_tensor(file, entry) for entry in entries}
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return {name: tensors[name] for name in header}, metadata


def _read_header(file: BinaryIO, size: int) -> dict[str, Any]:
    start = file.read(_LENGTH.size + 1)
    if len(start) <= _LENGTH.size:
        raise ValueError(f"it is truncated at byte {size}, before its header")
    if not start.endswith(b"{"):
        if start.startswith((b"PK\x03\x04", b"\x80")):
            raise ValueError(
                "it is a pickle or a zip, as torch.save writes, and hangsafe unpickles nothing. "
                "Convert it once with hs.save(torch.load(PATH, map_location='cpu', weights_only=True), NEW_PATH)"
            )
        start += file.read(_SHOWN_BYTES - len(start))  # enough to know a web page or a Git LFS pointer by
        raise ValueError(f"it is not a safetensors file: no header starts at byte 8, and it begins {start!r}")
    (length,) = _LENGTH.unpack_from(start)
    if length > min(_LONGEST_HEADER, size - _LENGTH.size):
        raise ValueError(f"it claims a header of {length} bytes and ends at byte {size}: it is truncated or damaged")
    file.seek(_LENGTH.size)
    try:
        return json.loads(file.read(length))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header is damaged: {error}") from None


def _entry(name: str, fields: Any) -> _Entry:
    try:
        kind, shape, (start, end) = str(fields["dtype"]), tuple(fields["shape"]), fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the header's entry for {name!r} is damaged") from None
    if kind not in _TYPES:
        raise ValueError(f"{name!r} has the type {kind}, expected one of {', '.join(_TYPES)}")
    if any(type(number) is not int or number < 0 for number in (*shape, start, end)):
        raise ValueError(f"the header's entry for {name!r} is damaged")
    if math.prod(shape) * _TYPES[kind].itemsize != end - start:
        raise ValueError(f"{name!r} claims the shape {shape} of {kind}, but has {end - start} bytes")
    return _Entry(start, end, name, _TYPES[kind], shape)


def _check_places(entries: list[_Entry], base: int, size: int) -> None:
    end = 0
    for entry in entries:
        if entry.start != end:
            raise ValueError(f"{entry.name!r} starts at byte {base + entry.start}, expected {base + end}")
        end = entry.end
        if base + end > size:
            raise ValueError(f"it is truncated at byte {size}, in {entry.name!r}, which ends at byte {base + end}")
    if base + end != size:
        raise ValueError(f"its last tensor ends at byte {base + end}, but it has {size} bytes")


def _read_tensor(file: Any, entry: _Entry) -> Tensor:
    data = np.empty(entry.end - entry.start, np.uint8)
    if file.readinto(data.data) != len(data):
        raise ValueError(f"it was truncated in {entry.name!r} while it was being read")
    if entry.dtype is dtypes.bfloat16:
        widened = data.view(np.uint16).astype(np.uint32) << 16
        return hs.tensor(widened.view(np.float32).reshape(entry.shape), dtypes.bfloat16)
    return hs.tensor(data.view(entry.dtype.host).reshape(entry.shape))
