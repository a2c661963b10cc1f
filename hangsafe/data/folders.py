"""Data sets that are folders of image files."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hangsafe.data.datasets import Dataset, Path, Transform
from hangsafe.data.images import EXTENSIONS, check_decoder, decode_image, read_file, read_mask

_LITTER = ("__MACOSX", "@eaDir", "__pycache__", "lost+found", "$RECYCLE.BIN")
_UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef")


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _LITTER]
    # macOS spells accents in two characters, and class numbers must not depend on where a copy was made.
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def _image_files(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    unreadable = []
    for entry in _entries(folder):
        extension = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            yield from _image_files(entry.path, (*above, real))
        elif extension in EXTENSIONS:
            yield entry.path
        elif extension in _UNREADABLE:
            unreadable.append(entry.path)
    if unreadable:
        warnings.warn(f"left out {_some(unreadable)}: convert such images to JPEG or PNG", stacklevel=2)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class ImageFolder(Dataset):
    """(image, class number) from `root/CLASS/.../FILE`. Classes are numbered in the order of their names."""

    def __init__(
        self,
        root: Path,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        decoder: str = "pillow",
    ) -> None:
        check_decoder("ImageFolder", decoder)
        self.root = os.path.expanduser(root)
        self.transform, self.target_transform, self._decoder = transform, target_transform, decoder
        folders = [entry for entry in _entries(self.root) if entry.is_dir()]
        if not folders:
            raise FileNotFoundError(f"{self.root}: it has no folders, expected one of images for each class")
        self.classes = [entry.name for entry in folders]
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        above = (os.path.realpath(self.root),)
        self.samples = [
            (path, number) for number, entry in enumerate(folders) for path in _image_files(entry.path, above)
        ]
        self.targets = [number for _, number in self.samples]
        found = set(self.targets)
        if empty := [entry.path for number, entry in enumerate(folders) if number not in found]:
            raise FileNotFoundError(f"found no images in {_some(empty)}; each folder there counts as a class")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        image = decode_image(read_file(path), path, self._decoder)
        return (
            self.transform(image) if self.transform else image,
            self.target_transform(label) if self.target_transform else label,
        )

    def _source(self, index: int) -> str:
        return self.samples[index][0]


class ImageMaskPairs(Dataset):
    """(image, mask) from two folders, paired by path without the extension. `transform` takes and returns both."""

    def __init__(
        self,
        images: Path,
        masks: Path,
        transform: Transform | None = None,
        *,
        names: Iterable[str] | None = None,
        image_suffix: str = "",
        mask_suffix: str = "",
        decoder: str = "pillow",
    ) -> None:
        check_decoder("ImageMaskPairs", decoder)
        if isinstance(names, (str, os.PathLike)):
            raise TypeError(f"ImageMaskPairs: got names={names!r}, expected a list of names, such as a file's lines")
        self.transform, self._decoder = transform, decoder
        image_paths, mask_paths = _by_name(images, image_suffix), _by_name(masks, mask_suffix)
        if names is None:
            wanted = sorted(image_paths.keys() | mask_paths.keys())
        else:
            wanted = [unicodedata.normalize("NFC", name.strip()) for name in names if name.strip()]
        for what, folder, paths in (("image", images, image_paths), ("mask", masks, mask_paths)):
            if missing := [name for name in wanted if name not in paths]:
                raise FileNotFoundError(
                    f"{os.fspath(folder)}: found no {what} for {_some(missing)}. "
                    f"Pass names= to use only some files, or {what}_suffix= if theirs end differently"
                )
        self.samples = [(image_paths[name], mask_paths[name]) for name in wanted]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image_path, mask_path = self.samples[index]
        image, mask = decode_image(read_file(image_path), image_path, self._decoder), read_mask(mask_path)
        if image.size != mask.size:
            raise ValueError(f"{mask_path}: its size is {mask.size}, but that of {image_path} is {image.size}")
        if self.transform:
            image, mask = self.transform(image, mask)
        return image, np.asarray(mask).astype(np.int64)

    def _source(self, index: int) -> str:
        return self.samples[index][0]


def _by_name(folder: Path, suffix: str) -> dict[str, str]:
    root = os.path.expanduser(folder)
    paths: dict[str, str] = {}
    for path in _image_files(root):
        stem = unicodedata.normalize("NFC", os.path.splitext(os.path.relpath(path, root))[0])
        if stem.endswith(suffix) and (other := paths.setdefault(stem.removesuffix(suffix), path)) != path:
            raise ValueError(f"{other} and {path} have the same name, so they cannot be paired")
    if not paths:
        raise FileNotFoundError(f"{root}: found no images" + (f" whose names end in {suffix!r}" if suffix else ""))
    return paths
