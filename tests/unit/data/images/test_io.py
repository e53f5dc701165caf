"""Image decoding: colour modes, EXIF orientation, bit depth and truncated files."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps
from support import make_texture, save_image

from raypipe.data.images.io import read_image
from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.labels.masks import MaskSource, read_mask
from raypipe.errors import ImageDecodeError

GRAY_IMAGE = make_texture(0)
RGB_IMAGE = np.dstack([make_texture(seed) for seed in range(3)])


def read_pixels(path):
    return read_image(str(path)).pixels


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGB", "png"),
        ("RGBA", "png"),
        ("RGB", "bmp"),
        ("RGB", "webp"),
        ("RGBA", "tif"),
        ("CMYK", "tif"),
        ("P", "png"),
        ("P", "tif"),
    ],
)
def test_color_modes_decode_to_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(RGB_IMAGE).convert(mode)
    path = save_image(tmp_path / f"a.{suffix}", image, lossless=True)
    assert np.array_equal(read_pixels(path), image.convert("RGB"))


@pytest.mark.parametrize(("mode", "suffix"), [("L", "png"), ("LA", "png"), ("1", "png"), ("1", "tif"), ("L", "tif")])
def test_grayscale_modes_decode_to_one_channel(tmp_path, mode, suffix):
    image = Image.fromarray(GRAY_IMAGE).convert(mode)
    path = save_image(tmp_path / f"a.{suffix}", image)
    assert np.array_equal(read_pixels(path), np.atleast_3d(image.convert("L")))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"a.{suffix}", GRAY_IMAGE, exif=exif)
    with open(path, "rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(read_pixels(path)[..., 0], expected)
    assert np.array_equal(read_mask(MaskSource(path)).values, expected)


def test_16bit_rgb_images_keep_their_bit_depth(tmp_path):
    expected = RGB_IMAGE.astype(np.uint16) * 16 + 3
    cv2.imwrite(str(tmp_path / "a.png"), expected[..., ::-1])
    tifffile.imwrite(
        tmp_path / "b.tif", np.moveaxis(expected, 2, 0), byteorder=">", photometric="rgb", planarconfig="separate"
    )
    assert np.array_equal(read_pixels(tmp_path / "a.png"), expected)
    assert np.array_equal(read_pixels(tmp_path / "b.tif"), expected)


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(GRAY_IMAGE.astype(np.uint16) * 257, id="16-bit"),
        pytest.param(GRAY_IMAGE.astype(np.uint16) * 16, id="12-bit"),
        pytest.param(GRAY_IMAGE / np.float32(255), id="float"),
    ],
)
def test_normalized_input_is_independent_of_bit_depth(tmp_path, pixels):
    preprocessing = PreprocessingConfig(channels=1, scale=1)
    tifffile.imwrite(tmp_path / "converted.tif", pixels)
    reference = preprocessing.read_and_preprocess(save_image(tmp_path / "reference.png", GRAY_IMAGE))
    converted = preprocessing.read_and_preprocess(str(tmp_path / "converted.tif"))
    assert np.allclose(reference.normalize(reference.pixels), converted.normalize(converted.pixels), atol=1e-4)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.6])
def test_truncated_file_error_names_the_file(tmp_path, suffix, retained_fraction):
    path = tmp_path / f"truncated.{suffix}"
    save_image(path, RGB_IMAGE)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(ImageDecodeError, match=f"truncated.{suffix}"):
        read_pixels(path)
