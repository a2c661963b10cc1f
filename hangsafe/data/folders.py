"""Data sets that are folders of image files."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from hangsafe._base.checks import keywords
from hangsafe.data.datasets import Dataset, Path, Transform, check_transforms
from hangsafe.data.images import EXTENSIONS, check_decoder, decode_image, read_file, read_mask

_LITTER = ("__MACOSX", "@eaDir", "__pycache__", "lost+found", "$RECYCLE.BIN")
_UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".nef")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def _composed(name: str) -> str:
    """macOS spells accents in two characters, and nothing may depend on where a copy was made."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _LITTER]
    for entry in kept:
        # One with no extension stood for a folder, whose images or class would be left out unnoticed.
        if entry.is_symlink() and not os.path.splitext(entry.name)[1] and not os.path.exists(entry.path):
            raise FileNotFoundError(f"{entry.path}: it is a link to {os.readlink(entry.path)}, which is not there")
    return sorted(kept, key=lambda entry: _composed(entry.name))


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
    """(image, class number) from `root/CLASS/.../FILE`. Classes are numbered by name, or in the order of `classes`."""

    @keywords
    def __init__(
        self,
        root: Path,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        classes: Iterable[str] | None = None,
        decoder: str = "pillow",
    ) -> None:
        check_decoder("ImageFolder", decoder)
        check_transforms("ImageFolder", transform, target_transform)
        self.root = os.path.expanduser(root)
        self.transform, self.target_transform, self._decoder = transform, target_transform, decoder
        folders = [entry for entry in _entries(self.root) if entry.is_dir()]
        if not folders:
            raise FileNotFoundError(f"{self.root}: it has no folders, expected one of images for each class")
        self.classes = [entry.name for entry in folders] if classes is None else _names("classes", classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        numbers = {_composed(name): number for name, number in self.class_to_idx.items()}
        if unknown := [entry.path for entry in folders if _composed(entry.name) not in numbers]:
            raise ValueError(f"ImageFolder: found {_some(unknown)}, but the classes are {_some(self.classes)}")
        if classes is None and len(folders) > 1 and {name.lower() for name in self.classes} <= _SPLITS:
            warnings.warn(
                f"{self.root}: its folders {_some(self.classes)} count as classes. If they are splits, pass one",
                stacklevel=3,
            )

        above = (os.path.realpath(self.root),)
        files = {entry: list(_image_files(entry.path, above)) for entry in folders}
        empty = [entry.path for entry in folders if not files[entry]]
        if empty and (classes is None or len(empty) == len(folders)):
            raise FileNotFoundError(f"found no images in {_some(empty)}; each folder there counts as a class")
        self.samples: list[tuple[str, int]] = []
        for entry, paths in files.items():
            number = numbers[_composed(entry.name)]
            self.samples += [(path, number) for path in paths]
        self.targets = [number for _, number in self.samples]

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

    @keywords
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
        check_transforms("ImageMaskPairs", transform)
        self.transform, self._decoder = transform, decoder
        image_files, mask_files = _ending_in(images, image_suffix), _ending_in(masks, mask_suffix)
        # In a shared folder, a file that fits both suffixes goes to the longer.
        if os.path.samefile(os.path.expanduser(images), os.path.expanduser(masks)):
            if image_suffix == mask_suffix:
                raise ValueError(
                    f"{os.fspath(images)}: it holds both images and masks, so tell them apart with a mask_suffix= "
                    "such as '_mask' or '.png'"
                )
            masks_first = len(mask_suffix) >= len(image_suffix)
            for file in image_files.keys() & mask_files.keys():
                del (image_files if masks_first else mask_files)[file]
        image_paths, mask_paths = _by_name(images, image_files), _by_name(masks, mask_files)
        if names is None:
            wanted = sorted(image_paths.keys() | mask_paths.keys())
        else:
            wanted = _listed(_names("names", names), image_paths, image_files)
        for what, folder, paths in (("image", images, image_paths), ("mask", masks, mask_paths)):
            if missing := [name for name in wanted if name not in paths]:
                raise FileNotFoundError(
                    f"{os.fspath(folder)}: found no {what} for {_some(missing)}. Pass names= to use only some files, "
                    "or image_suffix= and mask_suffix= if images and masks end differently"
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


def _names(argument: str, given: Iterable[str]) -> list[str]:
    if isinstance(given, (str, os.PathLike)):
        raise TypeError(f"got {argument}={given!r}, expected a list of names, such as a file's lines")
    if not (names := [str(name) for name in given]):
        raise ValueError(f"got no {argument}, expected at least one")
    return names


def _listed(lines: list[str], known: Container[str], files: dict[str, str]) -> list[str]:
    """A split's file may start with a byte order mark, and may give the images' whole file names."""
    by_file = {_composed(file): name for file, name in files.items()}
    names = [_composed(line.removeprefix("\ufeff").strip()) for line in lines]
    return [name if name in known else by_file.get(name, name) for name in names if name]


def _ending_in(folder: Path, suffix: str) -> dict[str, str]:
    """The name that each file is paired by, under its path within the folder. The suffix may include the extension."""
    root, names = os.path.expanduser(folder), {}
    ending, extension = _composed(suffix), ""
    head, dot, tail = ending.rpartition(".")
    if (dot + tail).lower() in EXTENSIONS:
        ending, extension = head, (dot + tail).lower()
    for path in _image_files(root):
        file = os.path.relpath(path, root)
        stem, its_extension = os.path.splitext(_composed(file))
        if stem.endswith(ending) and extension in ("", its_extension.lower()):
            names[file] = stem.removesuffix(ending)
    if not names:
        raise FileNotFoundError(f"{root}: found no images" + (f" whose names end in {suffix!r}" if suffix else ""))
    return names


def _by_name(folder: Path, names: dict[str, str]) -> dict[str, str]:
    root = os.path.expanduser(folder)
    paths: dict[str, str] = {}
    for file, name in names.items():
        path = os.path.join(root, file)
        if (other := paths.setdefault(name, path)) != path:
            raise ValueError(f"{other} and {path} have the same name: choose one with a suffix such as '.png'")
    return paths
