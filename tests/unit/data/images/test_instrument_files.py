"""Microscope metadata, TIFF stacks and videos."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from support import make_texture, save_image, write_video

from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.data.images import multiframe
from raypipe.data.images.calibration import PixelSize, parse_pixel_size
from raypipe.data.images.io import encode_png, read_image

GRAY_IMAGE = make_texture(0)
FEI_METADATA_TAG = 34682
ZEISS_METADATA_TAG = 34118


def write_fei_tiff(path, pixels, pixel_size_meters, info_bar_rows=0):
    height, width = pixels.shape
    metadata = f"[Scan]\r\nPixelWidth={pixel_size_meters}\r\n[Image]\r\nResolutionX={width}\r\nResolutionY={height}\r\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    padded_pixels = np.pad(pixels, ((0, info_bar_rows), (0, 0)))
    tifffile.imwrite(path, padded_pixels, extratags=[(FEI_METADATA_TAG, "s", 0, metadata, True)])
    return str(path)


def make_zeiss_options(*lines):
    return {"extratags": [(ZEISS_METADATA_TAG, 1, 0, "\r\n".join(lines).encode(), True)]}


@pytest.mark.parametrize(
    ("tiff_options", "expected"),
    [
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}, PixelSize(0.25, "ImageJ")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u00B5m"}}, PixelSize(0.25, "ImageJ")),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "pixel"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}}, PixelSize(0.5, "OME")),
        ({"ome": True, "metadata": {"PhysicalSizeX": 2}}, PixelSize(2, "OME")),
        # The tag refers to a width of 1024 pixels and the image has 64, so its pixels are 16 times as large.
        (make_zeiss_options("AP_PIXEL_SIZE", "Pixel Size = 125.0 nm"), PixelSize(2, "Zeiss")),
        (
            make_zeiss_options(
                "AP_PIXEL_SIZE", "Pixel Size = 1 nm", "AP_IMAGE_PIXEL_SIZE", "Image Pixel Size = 250.0 nm"
            ),
            PixelSize(0.25, "Zeiss"),
        ),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
    ],
)
def test_pixel_size_is_read_from_tiff_metadata(tmp_path, tiff_options, expected):
    tifffile.imwrite(tmp_path / "a.tif", GRAY_IMAGE, **tiff_options)
    assert read_image(str(tmp_path / "a.tif")).pixel_size == expected


def test_fei_information_bar_is_cropped(tmp_path):
    image = read_image(write_fei_tiff(tmp_path / "a.tif", GRAY_IMAGE, 2e-6, info_bar_rows=7))
    assert np.array_equal(image.pixels[..., 0], GRAY_IMAGE)
    assert image.pixel_size == PixelSize(2, "FEI")
    assert image.info_bar_rows == 7


@pytest.mark.parametrize("text", ["0.5um", "0.5 \u00b5m", ".5 \u03bcm", "5e2nm"])
def test_pixel_size_is_parsed_to_micrometers(text):
    assert parse_pixel_size(text) == 0.5


@pytest.mark.parametrize(
    ("text", "expected_hint"),
    [("0,5um", "a point for decimals"), ("0.5", "a unit"), ("0um", "above zero"), ("2 px", "a unit")],
)
def test_invalid_pixel_size_error_gives_a_hint(text, expected_hint):
    with pytest.raises(InputError, match=expected_hint):
        parse_pixel_size(text)


def test_tiff_pages_are_paired_with_mask_pages_and_thumbnails_are_skipped(tmp_path):
    pages = np.stack([make_texture(seed) for seed in range(2)])
    (tmp_path / "images").mkdir()
    (tmp_path / "masks").mkdir()
    with tifffile.TiffWriter(tmp_path / "images/stack.tif") as tiff:
        for page in pages:
            tiff.write(page)
        tiff.write(pages[0, ::2, ::2], subfiletype=1)
        tiff.write(pages[0, ::8, ::8])
    tifffile.imwrite(tmp_path / "masks/stack_mask.tif", (pages > 128).astype(np.uint8))
    dataset_scan = scan_and_validate_dataset(DatasetUris.from_paths(tmp_path), DataConfig())
    assert [sample.pair.name for sample in dataset_scan.labeled] == ["stack_000000", "stack_000001"]
    assert dataset_scan.unlabeled == []
    assert np.array_equal(read_image(dataset_scan.labeled[1].pair.image.uri).pixels[..., 0], pages[1])
    assert dataset_scan.count_class_pixels()[1] == (pages > 128).sum()


@pytest.mark.parametrize("suffix", ["avi", "mp4"])
def test_video_frames_support_random_access(tmp_path, suffix):
    frame_uris = multiframe.list_frames(
        write_video(tmp_path / f"v.{suffix}", [make_texture(seed) for seed in range(80)])
    )
    assert len(frame_uris) == 80
    for index in (70, 3, 4, 20, 79, 0):
        assert np.abs(read_image(frame_uris[index]).pixels[..., 1] - make_texture(index).astype(int)).mean() < 10


def test_labeled_and_unlabeled_frames_of_a_video_stay_in_one_split(tmp_path):
    for video_index in range(2):
        frames = [make_texture(10 * video_index + frame_index) for frame_index in range(5)]
        write_video(tmp_path / f"images/{video_index}.avi", frames)
        for frame_index in range(3):
            save_image(tmp_path / f"masks/{video_index}_{frame_index:06}.png", GRAY_IMAGE > 128)
    samples = build_manifest(scan_and_validate_dataset(DatasetUris.from_paths(tmp_path), DataConfig()), "auto").samples
    splits_by_video = [[sample.role for sample in samples if sample.name.startswith(prefix)] for prefix in ("0", "1")]
    assert sorted(splits_by_video) == [["held-out"] * 3 + ["excluded"] * 2, ["train"] * 3 + ["unlabeled"] * 2]


def test_image_above_the_pixel_limit_is_rejected_from_its_header(tmp_path):
    content = bytearray(encode_png(GRAY_IMAGE))
    content[16:24] = struct.pack(">II", 40_000, 40_000)  # the width and height in the IHDR chunk
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="40000x40000, and the limit"):
        read_image(str(tmp_path / "a.png"))


def test_tiff_above_the_page_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(multiframe, "MAX_PAGES", 4)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY_IMAGE] * 5))
    with pytest.raises(InputError, match="more than 4 pages"):
        multiframe.list_frames(str(tmp_path / "a.tif"))
