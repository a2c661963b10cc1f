"""Data sets that fit in memory: CIFAR-10, and the IDX files of MNIST and its relatives."""

from __future__ import annotations

import gzip
import math
import os
import pathlib
import pickletools
import struct
import tarfile
import zlib
from typing import Any

import numpy as np
from PIL import Image

from hangsafe._base.checks import keywords, type_name
from hangsafe.data.collate import channels_first
from hangsafe.data.datasets import Dataset, Path, Transform, check_transforms
from hangsafe.data.images import read_file

Values = np.ndarray[Any, Any]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_TORCHVISION_FOLDERS = ("MNIST", "FashionMNIST", "KMNIST")
_GZIP_MAGIC = b"\x1f\x8b"
_BEST_GZIP_RATIO = 1032
_CHUNK = 1 << 20
_CIFAR_PIXELS = 3 * 32 * 32
_LARGEST_CIFAR_BATCH = 1 << 28


class _InMemory(Dataset):
    """`data` is uint8, (N, H, W) or (N, H, W, C). A transform is given a Pillow image."""

    def __init__(
        self, data: Values, targets: Values, transform: Transform | None, target_transform: Transform | None
    ) -> None:
        check_transforms(type(self).__name__, transform, target_transform)
        self.data, self.targets = data, targets.astype(np.int64)
        self.transform, self.target_transform = transform, target_transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = Image.fromarray(self.data[index]), int(self.targets[index])
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(label) if self.target_transform else label,
        )

    def _batch(self, indices: Values) -> Any:
        if self.transform or self.target_transform:
            return None
        return [channels_first(self.data[indices]), np.asarray(self.targets)[indices]]


def _is_training(owner: str, train: bool) -> bool:
    if train not in (True, False):  # "test", or a transform in ImageFolder's place for it, would count as true
        got = repr(train) if isinstance(train, str) else type_name(train)
        raise TypeError(f"{owner}: got train={got}, expected True or False")
    return train


def _find(root: Path, folders: tuple[str, ...], names: list[str]) -> pathlib.Path | None:
    paths = (pathlib.Path(root).expanduser() / folder / name for folder in ("", *folders) for name in names)
    return next((path for path in paths if path.is_file()), None)


def read_idx(path: Path) -> Values:
    """The array in an IDX file, gzipped or not."""
    with open(os.path.expanduser(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        zipped = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        try:
            if zipped:
                return _parse_idx(gzip.GzipFile(fileobj=file), size * _BEST_GZIP_RATIO)
            return _parse_idx(file, size)
        except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
            place = f" (at byte {file.tell()} of {size})"
            raise ValueError(f"{os.fspath(path)}: {error}{place}") from None


def _parse_idx(file: Any, most_bytes: int) -> Values:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError("it does not start as an IDX file does")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError("it is truncated in its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_IDX_TYPES[magic[2]])
    expected = math.prod(shape) * dtype.itemsize
    if expected > most_bytes:
        raise ValueError(f"its header claims the shape {shape}, more than it can hold: it is truncated or damaged")
    data = bytearray()  # grows only by what is really there
    while len(data) <= expected and (chunk := file.read(_CHUNK)):
        data += chunk
    if len(data) != expected:
        fault = "is truncated" if len(data) < expected else "goes on"
        raise ValueError(f"it {fault} after {min(len(data), expected)} bytes of data; the shape {shape} has {expected}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


class MNIST(_InMemory):
    """The four IDX files of MNIST, Fashion-MNIST or KMNIST."""

    @keywords
    def __init__(
        self,
        root: Path,
        train: bool = True,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        download: bool = False,
    ) -> None:
        """`download` is accepted for torchvision's sake. Files that are missing are an error all the same."""
        part = "train" if _is_training("MNIST", train) else "t10k"
        image_path, label_path = _find_idx(root, f"{part}-images", 3), _find_idx(root, f"{part}-labels", 1)
        images, labels = read_idx(image_path), read_idx(label_path)
        if images.ndim != 3 or images.dtype != np.uint8 or labels.shape != images.shape[:1]:
            raise ValueError(
                f"{image_path} holds {images.dtype} of shape {images.shape} and {label_path} has the shape "
                f"{labels.shape}, expected images of bytes with one label each"
            )
        super().__init__(images, labels, transform, target_transform)


def _find_idx(root: Path, stem: str, rank: int) -> pathlib.Path:
    names = [f"{stem}{joint}idx{rank}-ubyte{ending}" for joint in "-." for ending in ("", ".gz")]
    # Some unzippers make a folder with the file's name.
    path = _find(root, ("raw", names[0]), names)
    if path is None:  # torchvision puts them in ROOT/FashionMNIST/raw
        found = [each for folder in _TORCHVISION_FOLDERS if (each := _find(root, (f"{folder}/raw",), names))]
        if len(found) > 1:
            raise ValueError(f"{os.fspath(root)}: it holds both {found[0].parent} and {found[1].parent}: pass one")
        path = next(iter(found), None)
    if path is None:
        raise FileNotFoundError(f"{os.fspath(root)}: found neither {names[0]} nor {names[1]}. Nothing is downloaded")
    return path


class CIFAR10(_InMemory):
    """The binary or the Python version, as a folder or as the archive that was downloaded."""

    classes = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

    @keywords
    def __init__(
        self,
        root: Path,
        train: bool = True,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        download: bool = False,
    ) -> None:
        """`download` is accepted for torchvision's sake. Files that are missing are an error all the same."""
        names = [f"data_batch_{number}" for number in range(1, 6)] if _is_training("CIFAR10", train) else ["test_batch"]
        batches = [_parse_cifar(source, data) for source, data in _cifar_files(root, names)]
        planes = np.concatenate([pixels for pixels, _ in batches]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([labels for _, labels in batches])
        super().__init__(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels, transform, target_transform)


def _cifar_files(root: Path, names: list[str]) -> list[tuple[str, bytes]]:
    root = os.path.expanduser(root)
    paths = [_find(root, ("cifar-10-batches-bin", "cifar-10-batches-py"), [f"{name}.bin", name]) for name in names]
    if all(paths):
        return [(str(path), read_file(path)) for path in paths if path]
    archive = root if os.path.isfile(root) else _find(root, (), ["cifar-10-binary.tar.gz", "cifar-10-python.tar.gz"])
    if archive is None:
        missing = names[paths.index(None)]
        raise FileNotFoundError(f"{root}: found neither {missing}.bin, {missing} nor an archive of CIFAR-10")
    found = _read_archive(archive, names)
    if absent := [name for name in names if name not in found]:
        raise FileNotFoundError(f"{archive}: it holds no {absent[0]}, so it is truncated or is not CIFAR-10")
    return [found[name] for name in names]


def _read_archive(archive: Path, names: list[str]) -> dict[str, tuple[str, bytes]]:
    found = {}
    place = "its start"
    try:
        with tarfile.open(archive) as members:
            for member in members:
                place, name = member.name, os.path.basename(member.name).removesuffix(".bin")
                if member.size > _LARGEST_CIFAR_BATCH:
                    raise ValueError(f"its header claims {member.size} bytes")
                if name in names and (file := members.extractfile(member)):
                    found[name] = f"{archive}, {member.name}", file.read()
    except (EOFError, ValueError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{archive}: cannot read it, at {place}: {error}") from None
    return found


def _parse_cifar(source: str, data: bytes) -> tuple[Values, Values]:
    if source.endswith(".bin"):
        count, left = divmod(len(data), 1 + _CIFAR_PIXELS)
        if left or not count:
            raise ValueError(f"{source}: it is truncated at byte {len(data)}, in image {count}")
        rows = np.frombuffer(data, np.uint8).reshape(count, -1)
        pixels, labels = rows[:, 1:], rows[:, 0]
    else:
        pixels, labels = _scan_pickle(source, data)
    if (wrong := np.flatnonzero(labels > 9)).size:
        raise ValueError(f"{source}: image {wrong[0]} has the label {labels[wrong[0]]}, expected 0 to 9")
    return pixels, labels


def _scan_pickle(source: str, data: bytes) -> tuple[Values, Values]:
    """Picks the labels and the longest string out of a pickle's instructions. Loading it could run any code."""
    labels, pixels, last_text, position = [], b"", b"", None
    try:
        for instruction, value, position in pickletools.genops(data):  # noqa: B007
            if isinstance(value, (str, bytes, bytearray)):
                last_text = value.encode("latin-1", "replace") if isinstance(value, str) else bytes(value)
                pixels = max(pixels, last_text, key=len)
            elif last_text == b"labels" and instruction.name == "BININT1":
                labels.append(value)
    except ValueError as error:
        raise ValueError(f"{source}: it is truncated or damaged after byte {position or 0}: {error}") from None
    if not labels or len(pixels) != len(labels) * _CIFAR_PIXELS:
        raise ValueError(f"{source}: it has {len(labels)} labels and {len(pixels)} pixel bytes, so it is not CIFAR-10")
    return np.frombuffer(pixels, np.uint8).reshape(len(labels), -1), np.array(labels)
