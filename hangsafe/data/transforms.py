"""Crop, resize, flip and normalise, with torchvision's names.

Each takes a Pillow image, in a data set, or a batch tensor of shape (N, C, H, W) on any device. On a tensor nothing
waits for the GPU, so it can be part of a captured step. Given masks as well, each returns both, changed alike.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

import hangsafe as hs
from hangsafe._base import capturing
from hangsafe._base.checks import keywords, option, type_name
from hangsafe._tensor.tensor import Tensor
from hangsafe.data import randomness
from hangsafe.data.datasets import Transform, check_transforms
from hangsafe.nn import functional as F

__all__ = [
    "Compose",
    "Resize",
    "RandomScale",
    "CenterCrop",
    "RandomCrop",
    "RandomResizedCrop",
    "RandomHorizontalFlip",
    "Normalize",
    "ToTensor",
]

Size = int | Sequence[int]
Fill = int | Sequence[int]
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}
_CROP_TRIES = 10
_BYTE_SCALE_STD = 10  # no spread of values from 0 to 1 comes near it

if not TYPE_CHECKING:  # a type checker would take every name for valid

    def __getattr__(name: str) -> Any:
        advice = "use torchvision's, or any function, in a data set"
        if name in ("PILToTensor", "ToImage", "ToDtype"):
            advice = "leave it out, because the loader makes tensors of images and Normalize divides bytes by 255"
        raise AttributeError(f"hs.data.transforms has no {name!r}: {advice}")


class Compose:
    def __init__(self, transforms: Sequence[Transform]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"Compose: got {type_name(transforms)}, expected a list of transforms")
        self.transforms = list(transforms)
        check_transforms("Compose", *self.transforms)

    def __call__(self, image: Any, mask: Any = None) -> Any:
        for transform in self.transforms:
            image, mask = (transform(image), None) if mask is None else transform(image, mask)
        return image if mask is None else (image, mask)


class _Geometric:
    """A subclass makes its choices once, in `_choose`, and applies them to the image and to the mask."""

    def __call__(self, image: Any, mask: Any = None) -> Any:
        name = type(self).__name__
        if isinstance(image, Tensor):
            capturing.depends_on(self, *vars(self))
            if image.ndim != 4 or (mask is not None and mask.shape != image.shape[:1] + image.shape[2:]):
                got = image.shape if mask is None else f"{image.shape} and {mask.shape}"
                raise ValueError(f"{name}: got {got}, expected images (N, C, H, W) and any masks (N, H, W)")
        elif not isinstance(image, Image.Image):
            raise TypeError(f"{name}: got {type_name(image)}, expected a Pillow image or a batch tensor")
        elif mask is not None and not isinstance(mask, Image.Image):
            raise TypeError(f"{name}: got {type_name(mask)} as the mask of a Pillow image, expected a Pillow image")
        elif mask is not None and mask.size != image.size:
            raise ValueError(f"{name}: got an image of size {image.size} and a mask of {mask.size}, expected one size")
        choice = self._choose(image)
        if mask is None:
            return self._apply(image, choice, False)
        if isinstance(mask, Tensor):
            return self._apply(image, choice, False), self._apply(mask.unsqueeze(1), choice, True).squeeze(1)
        return self._apply(image, choice, False), self._apply(mask, choice, True)

    def _choose(self, image: Any) -> Any:
        return None

    def _apply(self, image: Any, choice: Any, is_mask: bool) -> Any:
        raise NotImplementedError

    def _only_pillow(self, image: Any) -> None:
        if isinstance(image, Tensor):
            raise TypeError(f"{type(self).__name__}: got a tensor, but it takes single images: give it to the data set")


def _pair(owner: object, size: Size) -> tuple[int, int]:
    try:
        height, width = map(operator.index, size if isinstance(size, Sequence) else (size, size))
        if height > 0 and width > 0:
            return height, width
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{type(owner).__name__}: got size={size!r}, expected a positive int, or a height and a width")


def _range(owner: object, name: str, bounds: Sequence[float]) -> tuple[float, float]:
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1]:
        raise ValueError(f"{type(owner).__name__}: got {name}={bounds!r}, expected (low, high) with 0 < low <= high")
    return bounds[0], bounds[1]


def _size_of(image: Any) -> tuple[int, int]:
    return (image.shape[2], image.shape[3]) if isinstance(image, Tensor) else (image.height, image.width)


def _resized(image: Any, size: tuple[int, int], interpolation: str, is_mask: bool) -> Any:
    if not isinstance(image, Tensor):
        return image.resize(size[::-1], _FILTERS["nearest" if is_mask else interpolation])
    if is_mask or interpolation == "nearest":
        for axis, length in enumerate(size, start=2):  # by pixels' centres, as Pillow and bilinear sampling go
            centres = (2 * hs.arange(length, device=image.device) + 1) * image.shape[axis] // (2 * length)
            image = image.index_select(axis, centres)
        return image
    if image.is_floating_point():
        return F.interpolate(image, size=size, mode=interpolation)
    return F.interpolate(image.float(), size=size, mode=interpolation).round().to(image.dtype)


def _padded(image: Any, rows: int, columns: int, fill: Fill) -> Any:
    if not rows and not columns:
        return image
    if isinstance(image, Tensor):
        if isinstance(fill, Sequence):
            raise TypeError(f"got fill={fill!r} for a batch, expected one number: only single images take a colour")
        return F.pad(image, (columns, columns, rows, rows), value=fill)
    bands = len(image.getbands())
    colour = tuple(fill) if isinstance(fill, Sequence) else (fill,) * bands
    if len(colour) != bands:
        raise ValueError(f"got fill={fill!r} for an image of mode {image.mode}, expected 1 or {bands} numbers")
    if bands == 1 and image.mode != "F" and not 0 <= colour[0] <= 255:  # a mask, with a fill such as -100
        image = Image.fromarray(np.asarray(image).astype(np.int32))  # `convert` would look up a palette's colours
    size = image.width + 2 * columns, image.height + 2 * rows
    canvas = Image.new(image.mode, size, colour[0] if bands == 1 else colour)
    if image.mode == "P" and (palette := image.getpalette()):
        canvas.putpalette(palette)
    canvas.paste(image, (columns, rows))
    return canvas


class Resize(_Geometric):
    """To a height and a width, or so that the shorter side is `size`."""

    @keywords
    def __init__(self, size: Size, interpolation: str = "bilinear") -> None:
        option("Resize", "interpolation", interpolation, _FILTERS)
        self._size, self._keeps_shape = _pair(self, size), not isinstance(size, Sequence)
        self._interpolation = interpolation

    def _apply(self, image: Any, choice: None, is_mask: bool) -> Any:
        size = self._size
        if self._keeps_shape:
            height, width = _size_of(image)
            size = height * size[0] // min(height, width), width * size[0] // min(height, width)
        return _resized(image, size, self._interpolation, is_mask)


class RandomScale(_Geometric):
    """Resizes by a factor between `low` and `high`."""

    @keywords
    def __init__(self, low: float = 0.5, high: float = 2.0) -> None:
        self._factors = _range(self, "factors", (low, high))

    def _choose(self, image: Any) -> tuple[int, int]:
        self._only_pillow(image)
        factor = randomness.generator().uniform(*self._factors)
        return max(round(image.height * factor), 1), max(round(image.width * factor), 1)

    def _apply(self, image: Any, choice: tuple[int, int], is_mask: bool) -> Any:
        return _resized(image, choice, "bilinear", is_mask)


class _Crop(_Geometric):
    """An image that is too small is padded first: with `fill`, and its mask with `mask_fill`."""

    def __init__(self, size: Size, padding: int, fill: Fill, mask_fill: int) -> None:
        if not isinstance(padding, int) or padding < 0:
            raise ValueError(f"{type(self).__name__}: got padding={padding!r}, expected an int that is 0 or more")
        self._size, self._padding, self._fills = _pair(self, size), padding, (fill, mask_fill)

    def _margins(self, image: Any) -> list[int]:
        return [max(self._padding, wanted - has) for wanted, has in zip(self._size, _size_of(image), strict=True)]

    def _slack(self, image: Any) -> list[int]:
        sides = zip(_size_of(image), self._margins(image), self._size, strict=True)
        return [has + 2 * margin - wanted for has, margin, wanted in sides]

    def _apply(self, image: Any, choice: Any, is_mask: bool) -> Any:
        (top, left), (height, width), (rows, columns) = choice, self._size, self._margins(image)
        image = _padded(image, rows, columns, self._fills[is_mask])
        if not isinstance(image, Tensor):
            return image.crop((left, top, left + width, top + height))
        if not isinstance(top, Tensor):
            return image[:, :, top : top + height, left : left + width]
        count, channels, _, padded_width = image.shape
        down = top + hs.arange(height, device=image.device).reshape(1, height, 1)
        across = left + hs.arange(width, device=image.device).reshape(1, 1, width)
        places = (down * padded_width + across).reshape(count, height * width, 1).expand(-1, -1, channels)
        pixels = image.permute(0, 2, 3, 1).flatten(1, 2).gather(1, places)
        return pixels.reshape(count, height, width, channels).permute(0, 3, 1, 2)


class CenterCrop(_Crop):
    @keywords
    def __init__(self, size: Size, *, fill: Fill = 0, mask_fill: int = 255) -> None:
        super().__init__(size, 0, fill, mask_fill)

    def _choose(self, image: Any) -> list[int]:
        return [round(slack / 2) for slack in self._slack(image)]


class RandomCrop(_Crop):
    """Each image of a batch gets its own place."""

    @keywords
    def __init__(self, size: Size, padding: int = 0, *, fill: Fill = 0, mask_fill: int = 255) -> None:
        super().__init__(size, padding, fill, mask_fill)

    def _choose(self, image: Any) -> list[Any]:
        if isinstance(image, Tensor):
            return [hs.randint(0, slack + 1, (len(image), 1, 1), device=image.device) for slack in self._slack(image)]
        return [randomness.generator().randint(0, slack) for slack in self._slack(image)]


class RandomResizedCrop(_Geometric):
    """A part with a share `scale` of the area and a width to height `ratio`, resized to `size`."""

    @keywords
    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
    ) -> None:
        option("RandomResizedCrop", "interpolation", interpolation, _FILTERS)
        self._size, self._interpolation = _pair(self, size), interpolation
        self._scale, self._ratio = _range(self, "scale", scale), _range(self, "ratio", ratio)

    def _choose(self, image: Any) -> tuple[int, int, int, int]:
        self._only_pillow(image)
        random = randomness.generator()
        narrowest, widest = self._ratio
        for _ in range(_CROP_TRIES):
            area = image.width * image.height * random.uniform(*self._scale)
            ratio = math.exp(random.uniform(math.log(narrowest), math.log(widest)))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= image.width and 0 < height <= image.height:
                left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
                return left, top, left + width, top + height
        width = min(image.width, math.ceil(image.height * widest))
        height = min(image.height, math.ceil(image.width / narrowest))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return left, top, left + width, top + height

    def _apply(self, image: Any, choice: tuple[int, int, int, int], is_mask: bool) -> Any:
        return image.resize(self._size[::-1], _FILTERS["nearest" if is_mask else self._interpolation], box=choice)


class RandomHorizontalFlip(_Geometric):
    @keywords
    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"RandomHorizontalFlip: got p={p!r}, expected a probability from 0 to 1")
        self.p = p

    def _choose(self, image: Any) -> Any:
        if isinstance(image, Tensor):
            return hs.rand(len(image), 1, 1, 1, device=image.device) < self.p
        return randomness.generator().random() < self.p

    def _apply(self, image: Any, choice: Any, is_mask: bool) -> Any:
        if isinstance(image, Tensor):
            pixels = image.permute(0, 2, 3, 1)  # so that the result is channels-last
            return hs.where(choice, pixels.flip(2), pixels).permute(0, 3, 1, 2)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if choice else image


class ToTensor:
    """An image or an (H, W, C) array as a (C, H, W) tensor, with bytes divided by 255."""

    def __call__(self, image: Any, mask: Any = None) -> Any:
        if not isinstance(image, (Image.Image, np.ndarray)):
            raise TypeError(f"ToTensor: got {type_name(image)}, expected a Pillow image or an array")
        values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        if values.dtype in (np.uint8, np.bool_):
            values = values.astype(np.float32) / (255 if values.dtype == np.uint8 else 1)
        result = hs.tensor(np.ascontiguousarray(values))
        return result if mask is None else (result, mask)


class Normalize:
    """(x - mean) / std for each channel, in float32. Bytes are divided by 255 first, so it needs no ToTensor."""

    @keywords
    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self._mean, self._std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (mean, std))
        if len(self._mean) != len(self._std) or not (self._std > 0).all():
            raise ValueError(f"Normalize: got mean={mean} and std={std}, expected as many of each, and std above 0")
        self._on_devices: dict[Any, list[Tensor]] = {}

    def __call__(self, image: Any, mask: Any = None) -> Any:
        if isinstance(image, Image.Image):
            image = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        elif not isinstance(image, (Tensor, np.ndarray)):
            raise TypeError(f"Normalize: got {type_name(image)}, expected a Pillow image, an array or an hs.Tensor")
        if image.ndim < 3 or len(self._mean) not in (1, image.shape[-3]):
            raise ValueError(f"Normalize: got shape {image.shape}, expected (..., {len(self._mean)}, H, W)")
        if isinstance(image, Tensor):
            key = image.device, image.dtype is hs.uint8
            capturing.repeat(lambda: self._upload(key))  # which runs it outside a captured step
            scale, shift = self._on_devices[key]
            result = image.float() * scale + shift
        else:
            host_scale, host_shift = self._terms(image.dtype == np.uint8)
            result = image.astype(np.float32) * host_scale + host_shift
        return result if mask is None else (result, mask)

    def _terms(self, are_bytes: bool) -> list[Any]:
        if are_bytes and (self._mean.max() > 1 or self._std.max() > _BYTE_SCALE_STD):
            raise ValueError(
                f"Normalize: got a mean up to {self._mean.max():g} and a std up to {self._std.max():g} for bytes, "
                "expected them on a scale of 0 to 1: divide both by 255"
            )
        return [1 / (self._std * (255 if are_bytes else 1)), -self._mean / self._std]

    def _upload(self, key: tuple[hs.device, bool]) -> None:
        if key not in self._on_devices:
            self._on_devices.setdefault(key, [hs.tensor(term, device=key[0]) for term in self._terms(key[1])])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_on_devices": {}}
