import gzip
import io
import os
import pickle
import re
import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from hangsafe import data

with_each_decoder = pytest.mark.parametrize("decoder", ["pillow", "opencv"])
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))


def saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def with_palette(indices):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette([9, 9, 9, 200, 100, 50, *[0] * 762])
    return image


def raises_naming(path, pattern, kind=ValueError):
    return pytest.raises(kind, match=f"{re.escape(str(path))}.*{pattern}")


@with_each_decoder
@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("a.JPG", Image.new("RGB", (5, 4), (200, 100, 50)), {}, (200, 100, 50)),
        ("grey.jpeg", Image.new("L", (5, 4), 77), {}, (77, 77, 77)),
        ("cmyk.jpg", Image.new("CMYK", (5, 4), (55, 155, 205, 0)), {}, (200, 100, 50)),
        ("png inside.jpg", Image.new("RGB", (5, 4), (200, 100, 50)), {"format": "PNG"}, (200, 100, 50)),
        ("palette.png", with_palette(np.ones((4, 5))), {"transparency": b"\0\x80"}, (200, 100, 50)),
        ("palette.gif", with_palette(np.ones((4, 5))), {}, (200, 100, 50)),
        ("alpha.png", Image.new("RGBA", (5, 4), (200, 100, 50, 128)), {}, (200, 100, 50)),
        ("grey alpha.png", Image.new("LA", (5, 4), (77, 128)), {}, (77, 77, 77)),
        ("16.png", Image.new("I;16", (5, 4), 77 * 257), {}, (77, 77, 77)),
        ("16.TIF", Image.new("I;16B", (5, 4), 77 * 256), {}, (77, 77, 77)),
        ("bits.bmp", Image.new("1", (5, 4), 1), {}, (255, 255, 255)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, image, options, colour, decoder):
    saved(image, tmp_path / "crème brûlée" / name, **options)
    ((pixels, label),) = data.DataLoader(data.ImageFolder(tmp_path, decoder=decoder))
    assert (pixels.shape, label.item()) == ((1, 3, 4, 5), 0)
    np.testing.assert_allclose(pixels.numpy()[0, :, 2, 2].astype(int), colour, atol=2)


def test_a_folder_ignores_litter_and_loops(tmp_path):
    wanted = [saved(NOISE, tmp_path / name) for name in ("b c/1.png", "b c/deep/2.jpg", "é/3.png")]
    for name in (
        ".DS_Store",
        "b c/._1.png",
        "b c/Thumbs.db",
        "notes.txt",
        "__MACOSX/x.png",
        ".ipynb_checkpoints/x.png",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"litter")
    (tmp_path / "é/loop").symlink_to(tmp_path)
    folder = data.ImageFolder(tmp_path)
    assert (folder.classes, folder.samples) == (["b c", "é"], list(zip(map(str, wanted), [0, 0, 1], strict=True)))

    (tmp_path / "é/phone.HEIC").touch()
    os.mkfifo(tmp_path / "é/pipe.png")
    with (
        pytest.warns(UserWarning, match="phone.HEIC"),
        pytest.raises(ValueError, match="pipe.png: it is not a regular"),
    ):
        data.ImageFolder(tmp_path)[3]


@with_each_decoder
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "cut.bmp", "cut.tif", "cut.webp"])
def test_a_truncated_image_is_named(tmp_path, name, decoder):
    path = saved(NOISE, tmp_path / name)
    whole = path.read_bytes()
    for size in (0, 5, 30, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with raises_naming(path, f"(of|its) {size}"):
            data.read_image(path, decoder)


@with_each_decoder
@pytest.mark.parametrize("side", [9000, 2**31 - 1])
def test_an_absurd_image_header_is_refused(tmp_path, side, decoder):
    path = saved(Image.new("RGB", (1, 1)), tmp_path / "bomb.png")
    whole = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
    path.write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    with raises_naming(path, "pixels"):
        data.read_image(path, decoder)


def test_masks_hold_class_numbers_in_every_mode(tmp_path):
    classes = np.uint8([[0, 1], [255, 1]])
    masks = [with_palette(classes), Image.fromarray(classes), Image.fromarray(classes).convert("RGBA")]
    masks.append(Image.fromarray(classes.astype(np.uint16)))
    for number, mask in enumerate(masks):
        saved(Image.new("L", (2, 2)), tmp_path / f"images/cafe\u0301 {number}.JPG")
        saved(mask, tmp_path / f"masks/caf\xe9 {number}_mask.png")
    folders = tmp_path / "images", tmp_path / "masks"
    pairs = data.ImageMaskPairs(*folders, data.transforms.Resize(4), mask_suffix="_mask")
    ((images, labels),) = data.DataLoader(pairs, 4)
    assert images.shape == (4, 3, 4, 4)
    np.testing.assert_array_equal(labels.numpy()[:, ::2, ::2], np.int64([classes] * 4), strict=True)

    saved(NOISE, tmp_path / "images/odd.png")
    with pytest.raises(FileNotFoundError, match="no mask for odd"):
        data.ImageMaskPairs(*folders, mask_suffix="_mask")
    for mask, problem in [(NOISE, "in colour"), (masks[0], r"size is \(2, 2\)")]:
        with raises_naming(saved(mask, tmp_path / "masks/odd.png"), problem):
            data.ImageMaskPairs(*folders, names=["odd\r\n"])[0]


def test_a_split_keeps_the_class_numbers_of_another(tmp_path):
    for name in ("train/a", "train/b", "train/\xe9", "val/e\u0301"):
        saved(NOISE, tmp_path / name / "1.png")
    (tmp_path / "val/a").mkdir()
    classes = data.ImageFolder(tmp_path / "train").classes
    assert data.ImageFolder(tmp_path / "val", classes=classes).targets == [2]
    with pytest.raises(ValueError, match="train/b, but the classes are"):
        data.ImageFolder(tmp_path / "train", classes=["a", "\xe9"])
    with pytest.warns(UserWarning, match="train, val count as classes"):
        data.ImageFolder(tmp_path)


def test_a_class_behind_a_broken_link_is_not_left_out(tmp_path):
    saved(NOISE, tmp_path / "b/1.png")
    (tmp_path / "a").symlink_to(tmp_path / "unmounted")
    with raises_naming(tmp_path / "a", "link to .*unmounted", FileNotFoundError):
        data.ImageFolder(tmp_path)


@with_each_decoder
def test_a_jpeg_whose_end_was_never_written_is_named(tmp_path, decoder):
    path = saved(NOISE, tmp_path / "a.jpg")
    whole = path.read_bytes()
    path.write_bytes(whole + bytes(100))  # padding after a whole image is harmless
    assert data.read_image(path, decoder).size == NOISE.size
    kept = whole[:1000].rstrip(b"\0")
    path.write_bytes(kept.ljust(3 * len(whole), b"\0"))
    with raises_naming(path, f"at byte {len(kept)} .*truncated"):
        data.read_image(path, decoder)


@pytest.mark.parametrize(("name", "places"), [("a.gif", (6, 8)), ("a.tif", (18, 30))])
def test_an_absurd_size_is_refused_in_other_formats(tmp_path, name, places):
    path = saved(NOISE, tmp_path / name)
    content = bytearray(path.read_bytes())
    for place in places:
        struct.pack_into("<H", content, place, 9000)
    path.write_bytes(content)
    with raises_naming(path, "claims 9000 x 9000"):
        data.read_image(path)


def test_what_is_no_picture_is_explained(tmp_path):
    (tmp_path / "a.jpg").write_text("<!DOCTYPE html><title>404</title>")
    with raises_naming(tmp_path / "a.jpg", "DOCTYPE html"):
        data.read_image(tmp_path / "a.jpg")
    with raises_naming(saved(Image.new("I", (2, 2), 200), tmp_path / "a.tif"), "no known range"):
        data.read_image(tmp_path / "a.tif")


def test_a_mask_of_floats_must_be_whole(tmp_path):
    saved(Image.new("L", (1, 1)), tmp_path / "images/a.png")
    path = saved(Image.new("F", (1, 1), 3), tmp_path / "masks/a.tif")
    pairs = data.ImageMaskPairs(tmp_path / "images", tmp_path / "masks")
    assert pairs[0][1].tolist() == [[3]]
    with raises_naming(saved(Image.new("F", (1, 1), 0.9), path), "whole numbers"):
        pairs[0]


@pytest.mark.parametrize(("ending", "suffix"), [("_seg.png", "_seg"), ("_seg.PNG", "_seg.png"), (".png", ".png")])
def test_images_and_masks_may_share_a_folder(tmp_path, ending, suffix):
    wanted = [(saved(NOISE, tmp_path / f"{n}.jpg"), saved(NOISE, tmp_path / f"{n}{ending}")) for n in (1, 2)]
    wanted = [tuple(map(str, pair)) for pair in wanted]
    for names in (None, ["\ufeff1\r\n", "2.jpg\r\n", "\r\n"], [1, 2]):
        assert data.ImageMaskPairs(tmp_path, tmp_path, names=names, mask_suffix=suffix).samples == wanted
    with pytest.raises(ValueError, match="tell them apart with a mask_suffix"):
        data.ImageMaskPairs(tmp_path, tmp_path)


def test_slips_in_arguments_are_named(tmp_path):
    resize = data.transforms.Resize(4)
    with pytest.raises(TypeError, match="Did you mean 'transform'"):
        data.ImageFolder(tmp_path, transforms=resize)
    with pytest.raises(TypeError, match="join several with transforms.Compose"):
        data.ImageFolder(tmp_path, [resize])
    with pytest.raises(TypeError, match="train=Resize"):
        data.MNIST(tmp_path, resize)
    with pytest.raises(TypeError, match="train='test'"):
        data.CIFAR10(tmp_path, "test")
    with pytest.raises(TypeError, match="got bools"):
        data.Subset(range(2), [False, True])


def idx_bytes(values, code=8):
    return struct.pack(f">xxBB{values.ndim}I", code, values.ndim, *values.shape) + values.tobytes()


def test_idx_files_gzipped_or_not(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx_bytes(np.uint8([7, 2])))
    for transform in (None, lambda image: image):
        ((pixels, labels),) = data.DataLoader(data.MNIST(tmp_path, False, transform), 2)
        assert (pixels.tolist(), labels.tolist()) == (images[:, None].tolist(), [7, 2])
    (tmp_path / "floats.gz").write_bytes(idx_bytes(np.array([1.5, -2], ">f4"), 0x0D))
    assert data.read_idx(tmp_path / "floats.gz").tolist() == [1.5, -2]


def test_idx_files_are_found_where_torchvision_puts_them(tmp_path):
    def download(name):
        (tmp_path / name / "raw").mkdir(parents=True)
        (tmp_path / name / "raw/train-images-idx3-ubyte").write_bytes(idx_bytes(np.zeros((1, 2, 2), np.uint8)))
        (tmp_path / name / "raw/train-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8([7])))

    download("FashionMNIST")
    assert data.MNIST(tmp_path).targets.tolist() == [7]
    download("MNIST")
    with raises_naming(tmp_path, "pass one"):
        data.MNIST(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_damaged_idx_file_is_named(tmp_path, pack):
    path, whole = tmp_path / "file", idx_bytes(np.arange(24, dtype=np.uint8).reshape(4, 6))
    absurd = pack(whole[:4] + b"\xff" * 8 + whole[12:])
    for damaged in [absurd, pack(whole + b"x"), *[pack(whole)[:size] for size in range(len(pack(whole)))]]:
        path.write_bytes(damaged)
        with raises_naming(path, "at byte"):
            data.read_idx(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize("protocol", [None, 2, 4])
def test_cifar10_in_every_form(tmp_path, protocol, archived):
    planes = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
    if protocol is None:
        name, content = "cifar-10-batches-bin/test_batch.bin", np.c_[np.uint8([9, 0, 4]), planes].tobytes()
    else:
        batch = {b"batch_label": Trap(), b"labels": [9, 0, 4], b"data": planes, b"filenames": [b"a", b"b", b"c"]}
        name, content = "cifar-10-batches-py/test_batch", pickle.dumps(batch, protocol)
    path = tmp_path / ("cifar-10-python.tar.gz" if archived else name)
    path.parent.mkdir(exist_ok=True)
    if archived:
        with tarfile.open(path, "w:gz") as archive:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    else:
        path.write_bytes(content)
    ((images, labels),) = data.DataLoader(data.CIFAR10(tmp_path, train=False), 3)
    assert (images.tolist(), labels.tolist()) == (planes.reshape(3, 3, 32, 32).tolist(), [9, 0, 4])

    path.write_bytes(path.read_bytes()[:5000])
    with raises_naming(path, "(byte|test_batch|start)"):
        data.CIFAR10(tmp_path, train=False)
