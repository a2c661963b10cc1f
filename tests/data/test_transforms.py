import random

import numpy as np
import pytest
from PIL import Image

import hangsafe as hs
from hangsafe.data import transforms as T

PIXELS = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
MASK = PIXELS[..., 0]


def batch_of(count, device):
    images = np.tile(PIXELS, (count, 1, 1, 1)).transpose(0, 3, 1, 2)
    return hs.tensor(images, device=device), hs.tensor(np.tile(MASK, (count, 1, 1)), hs.int64, device)


def every_crop_and_flip():
    padded = np.pad(PIXELS, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 6, left : left + 8] for top in range(3) for left in range(3)]
    return {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}


AUGMENT = T.Compose([T.RandomCrop((6, 8), padding=1, mask_fill=0), T.RandomHorizontalFlip()])


def test_images_get_every_crop_and_flip_and_masks_follow():
    random.seed(0)
    pairs = [AUGMENT(Image.fromarray(PIXELS), Image.fromarray(MASK)) for _ in range(300)]
    assert {np.asarray(image).tobytes() for image, _ in pairs} == every_crop_and_flip()
    assert all(np.array_equal(np.asarray(image)[..., 0], mask) for image, mask in pairs)


def test_captured_batches_get_every_crop_and_flip_and_masks_follow(device):
    hs.manual_seed(0)
    step, seen = hs.capture(lambda images, masks: AUGMENT(images, masks)), []
    for _ in range(4):
        images, masks = step(*batch_of(60, device))
        assert images.is_contiguous(memory_format=hs.channels_last)
        assert np.array_equal(images.numpy()[:, 0], masks.numpy())
        seen.append([image.tobytes() for image in images.numpy().transpose(0, 2, 3, 1)])
    assert seen[2] != seen[3]
    assert {image for batch in seen for image in batch} == every_crop_and_flip()


@pytest.mark.parametrize(
    "transform", [T.CenterCrop(4), T.CenterCrop((10, 4)), T.Resize(12), T.Resize((18, 8), "nearest")]
)
def test_a_batch_gives_what_single_images_do(transform, device):
    image, mask = transform(Image.fromarray(PIXELS), Image.fromarray(MASK))
    images, masks = transform(*batch_of(2, device))
    assert images.dtype is hs.uint8
    np.testing.assert_allclose(images.numpy()[1].transpose(1, 2, 0), np.asarray(image, float), atol=1)
    assert np.array_equal(masks.numpy()[1], mask)


@pytest.mark.parametrize("has_palette", [False, True])
@pytest.mark.parametrize("fill", [255, -100])
def test_a_small_image_is_padded_and_its_mask_ignored_there(fill, has_palette):
    mask = Image.fromarray(MASK)
    if has_palette:
        mask.putpalette([7] * 768)
    image, mask = T.CenterCrop(10, mask_fill=fill)(Image.fromarray(PIXELS), mask)
    assert np.array_equal(image, np.pad(PIXELS, ((2, 2), (1, 1), (0, 0))))
    assert np.array_equal(mask, np.pad(MASK.astype(int), ((2, 2), (1, 1)), constant_values=fill))


@pytest.mark.parametrize("transform", [T.RandomResizedCrop(11), T.RandomScale(0.5, 3)])
def test_resizing_a_mask_invents_no_class(transform):
    classes = np.where(MASK % 2, 200, 3).astype(np.uint8)
    for _ in range(20):
        image, mask = transform(Image.fromarray(PIXELS), Image.fromarray(classes))
        assert image.size == mask.size
        assert set(np.unique(mask)) <= {3, 200}


def test_a_resized_crop_of_a_thin_image_has_the_size():
    assert T.RandomResizedCrop((4, 6))(Image.new("RGB", (1, 500))).size == (6, 4)


def test_normalize(device):
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 2)
    expected = ((PIXELS / 255 - mean) / std).transpose(2, 0, 1)
    normalize, (images, _) = T.Normalize(mean, std), batch_of(2, device)
    step = hs.capture(lambda images: normalize(images))
    for result in (normalize(Image.fromarray(PIXELS)), *[step(images)[1] for _ in range(3)], step(images / 255)[0]):
        np.testing.assert_allclose(np.asarray(result), expected, atol=1e-6)


def test_an_image_is_padded_with_a_colour():
    assert T.CenterCrop(10, fill=(124, 116, 104))(Image.fromarray(PIXELS)).getpixel((0, 0)) == (124, 116, 104)


def test_a_mean_on_the_scale_of_bytes_is_not_applied_to_bytes_that_were_divided():
    normalize = T.Normalize((123.68, 116.28, 103.53), (58.4, 57.1, 57.4))
    images, _ = batch_of(1, "cpu")
    for given in (images, Image.fromarray(PIXELS)):
        with pytest.raises(ValueError, match="divide both by 255"):
            normalize(given)
    assert normalize(images.float())[0, 0, 0, 0].item() == pytest.approx(-123.68 / 58.4)


def test_bad_arguments():
    with pytest.raises(AttributeError, match="'ToImage': leave it out"):
        T.ToImage()
    with pytest.raises(TypeError, match=r"expected RandomHorizontalFlip\(\.\.\.\)"):
        T.Compose([T.RandomHorizontalFlip])
    with pytest.raises(TypeError, match="Did you mean 'padding'"):
        T.RandomCrop(4, pading=1)
    with pytest.raises(TypeError, match="ndarray as the mask"):
        T.Resize(4)(Image.fromarray(PIXELS), MASK)
    with pytest.raises(ValueError, match=r"a mask of \(6, 8\)"):
        T.CenterCrop(4)(Image.fromarray(PIXELS), Image.fromarray(MASK.T))
    with pytest.raises(ValueError, match=r"size=0"):
        T.Resize(0)
    with pytest.raises(ValueError, match=r"expected \(\.\.\., 2, H, W\)"):
        T.Normalize((0, 0), (1, 1))(Image.fromarray(PIXELS))
    with pytest.raises(TypeError, match="give it to the data set"):
        T.RandomResizedCrop(4)(batch_of(1, "cpu")[0])
