"""Decodes images and masks, whatever their colour mode, and refuses damaged ones by name."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from hangsafe._base.checks import option
from hangsafe.data.datasets import Path

EXTENSIONS = frozenset(".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm".split())
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# More than each format's compression can reach. It is only asked of images that are large enough to hurt.
_MOST_PIXELS_PER_BYTE = {
    **dict.fromkeys(("PPM", "TIFF raw"), 8),
    **dict.fromkeys(("JPEG", "MPO", "TIFF packbits"), 1024),
    **dict.fromkeys(("PNG", "BMP", "GIF", "TIFF tiff_adobe_deflate", "TIFF tiff_deflate"), 10_000),
    "TIFF tiff_lzw": 25_000,
}
_HARMLESS_PIXELS = 1 << 24
_UNWRITTEN = bytes(16)
_END_OF_JPEG = b"\xff\xd9"

Image.init()  # now, because a worker forked while another thread imports a plug-in would wait for that for ever


def read_file(path: Path) -> bytes:
    # Opening a FIFO would wait for a writer.
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{os.fspath(path)}: it is not a regular file")
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def check_decoder(owner: str, decoder: str) -> None:
    option(owner, "decoder", decoder, ("pillow", "opencv"))
    if decoder == "opencv":
        try:
            import cv2  # noqa: F401
        except ImportError as error:
            raise ImportError(f"{owner}: decoder='opencv' needs `pip install opencv-python-headless`") from error


def read_image(path: Path, decoder: str = "pillow") -> Image.Image:
    """The file as an 8-bit RGB Pillow image."""
    check_decoder("read_image", decoder)
    return decode_image(read_file(os.path.expanduser(path)), os.fspath(path), decoder)


def decode_image(data: bytes, source: str, decoder: str) -> Image.Image:
    with _opened(data, source) as image:
        if decoder == "opencv" and (decoded := _by_opencv(data, image)) is not None:
            return decoded
        image.load()
        return _as_rgb(image)


def read_mask(path: Path) -> Image.Image:
    """An image of one channel that holds class numbers: a palette's indices, not its colours."""
    with _opened(read_file(path), os.fspath(path)) as image:
        values: np.ndarray[Any, Any] = np.asarray(image)
    expected = "a mask must hold class numbers, as grey levels or a palette"
    if values.ndim == 3:
        colours = values[..., : 1 if image.mode in ("LA", "PA") else 3]
        if (colours != colours[..., :1]).any():
            raise ValueError(f"{os.fspath(path)}: it is in colour, but {expected}")
        values = values[..., 0]
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise ValueError(f"{os.fspath(path)}: not all of its values are whole numbers, but {expected}")
    return Image.fromarray(values.astype(np.uint8 if values.itemsize == 1 else np.int32))


@contextlib.contextmanager
def _opened(data: bytes, source: str) -> Iterator[Image.Image]:
    """An image of which only the header has been read. Errors in the block are given the source's name."""
    stream = io.BytesIO(data)
    try:
        image = Image.open(stream, formats=_FORMATS)
        coding = f"TIFF {image.info.get('compression')}" if image.format == "TIFF" else image.format or ""
        pixels, density = image.width * image.height, _MOST_PIXELS_PER_BYTE.get(coding)
        if density and pixels > max(_HARMLESS_PIXELS, density * len(data)):
            raise ValueError(f"its header claims {image.width} x {image.height} pixels, too many for its size")
        # An interrupted copy can leave zeros for the rest of a file, and the decoder takes them for pixels.
        if coding in ("JPEG", "MPO") and data.endswith(_UNWRITTEN) and data.find(_END_OF_JPEG, stream.tell()) < 0:
            stream.seek(len(data.rstrip(b"\0")))
            raise ValueError("it is truncated, and the rest is zeros")
        yield image
    except UnidentifiedImageError:
        # The start gives away a web page, a Git LFS pointer or another format under an image's name.
        start = f", but with {data[:32]!r}" if data else ""
        raise ValueError(
            f"{source}: its {len(data)} bytes do not start with the whole header of an image{start}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plug-ins raise many types for damaged files
        place = f"byte {min(stream.tell(), len(data))} of {len(data)}"
        raise ValueError(f"{source}: cannot decode the image, at {place}: {error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its pixels are floats, signed or of 32 bits, so they have no known range")
    if image.mode.startswith("I"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert("RGB")


def _by_opencv(data: bytes, header: Image.Image) -> Image.Image | None:
    """None leaves the file to Pillow. OpenCV would fill in a truncated JPEG, and differs on the rarer modes."""
    import cv2

    whole = header.format == "PNG" or (header.format == "JPEG" and data.endswith(_END_OF_JPEG))
    if not whole or header.mode not in ("RGB", "L"):
        return None
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    return None if pixels is None else Image.frombytes("RGB", header.size, pixels.data, "raw", "BGR")
