"""Decoding of the pages of a TIFF stack."""

import numpy as np
import pytest
from PIL import Image
from support import make_texture, save_image

from raypipe.data.images.io import decode_image


@pytest.mark.parametrize(
    ("mode", "compression"), [("P", "tiff_lzw"), ("PA", "raw"), ("CMYK", "tiff_lzw"), ("YCbCr", "jpeg"), ("LAB", "raw")]
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_page_in_another_colour_space_decodes_like_a_single_image(tmp_path, mode, compression, orientation):
    images = [Image.fromarray(np.dstack([make_texture(seed + channel) for channel in range(3)])) for seed in (0, 3)]
    first, second = (image.convert(mode) for image in images)
    options = {"compression": compression, "tiffinfo": {274: orientation}}
    single = save_image(tmp_path / "single.tif", second, **options)
    stack = save_image(tmp_path / "stack.tif", first, save_all=True, append_images=[second], **options)
    for as_stored in (False, True):
        actual = decode_image(f"{stack}::1", as_stored)
        expected = decode_image(single, as_stored)
        assert np.array_equal(actual.pixels, expected.pixels)
        assert np.array_equal(actual.palette, expected.palette)
