"""Image decoding and encoding, and the pixel operations that training and prediction share."""

import hashlib
import math
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image

from raypipe.data.images.calibration import PixelSize, read_info_bar_rows, read_pixel_size
from raypipe.data.images.multiframe import (
    TIFF_SUFFIXES,
    VIDEO_SUFFIXES,
    is_video,
    list_frames,
    list_full_resolution_pages,
    parse_frame_uri,
    read_page,
    read_video_frame,
    translate_decode_errors,
)
from raypipe.errors import ImageDecodeError
from raypipe.storage import filesystem

STILL_IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp", *TIFF_SUFFIXES)
IMAGE_SUFFIXES = (*STILL_IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
MAX_PIXELS = 2**30
Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is too low for a stitched micrograph; MAX_PIXELS replaces it.

# For each EXIF orientation: whether to transpose, the row step and the column step.
_ORIENTATION_TRANSFORMS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
# The bit depth and colour type in the IHDR chunk of 16-bit RGB, greyscale with alpha, and RGBA.
_PNG_16BIT_MULTICHANNEL_TYPES = (b"\x10\x02", b"\x10\x04", b"\x10\x06")


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image and the metadata from its file."""

    pixels: np.ndarray  # (H, W, C) at the native bit depth, with the EXIF orientation applied and without alpha
    pixel_size: PixelSize | None = None
    info_bar_rows: int = 0  # height of the microscope's information bar at the bottom of the image
    palette: np.ndarray | None = None  # (256, 3) colours, if `pixels` holds palette indices


def is_image(file: filesystem.FileInfo) -> bool:
    return file.path.lower().endswith(IMAGE_SUFFIXES)


def read_image(uri: str, crop_bottom: int = 0) -> DecodedImage:
    """Read an image, TIFF page or video frame, and remove its information bar.

    The bar is `crop_bottom` rows high. If that is 0, the file's metadata gives the height.
    """
    image = decode_image(uri)
    full_height = len(image.pixels)
    height = full_height - (crop_bottom or image.info_bar_rows)
    if height < 1:
        raise ImageDecodeError(f"{uri} has {full_height} rows, and data.crop_bottom removes {crop_bottom}")
    return DecodedImage(
        convert_to_pixel_array(image.pixels[:height]), image.pixel_size, full_height - height, image.palette
    )


def decode_image(uri: str, raw_values: bool = False) -> DecodedImage:
    """Decode an image, TIFF page or video frame, including its information bar.

    With `raw_values`, palette indices are not converted to colours, and a min-is-white TIFF is not inverted.
    """
    path, frame_index = parse_frame_uri(uri)
    with translate_decode_errors(uri):
        if is_video(path):
            if frame_index is None:
                list_frames(path)  # raises if the video's frame count is invalid
            return DecodedImage(read_video_frame(path, frame_index or 0))
        # One page of a stack is read with range requests; a whole file takes a single request.
        with BytesIO(filesystem.read_bytes(path)) if frame_index is None else filesystem.open_file(path) as file:
            header = file.read(32)
            file.seek(0)
            if not header:
                raise ImageDecodeError(f"{uri} is empty")
            if header[:2] in (b"II", b"MM"):
                return _decode_tiff(file, frame_index, raw_values)
            if header[1:4] == b"PNG" and header[24:26] in _PNG_16BIT_MULTICHANNEL_TYPES:
                return _decode_16bit_color_png(file)
            return _decode_with_pillow(_open_with_pillow(file), raw_values)


def convert_to_pixel_array(array: np.ndarray) -> np.ndarray:
    """Convert a numeric (H, W) or (H, W, C) array to (H, W, C) in a dtype that OpenCV resamples.

    uint8 and uint16 are kept. Any other dtype becomes float32, with the median in place of non-finite values.
    """
    pixels = np.atleast_3d(array)
    if pixels.dtype not in (np.uint8, np.uint16):
        pixels = pixels.astype(np.float32)
        is_non_finite = ~np.isfinite(pixels)
        if is_non_finite.any():
            pixels[is_non_finite] = 0 if is_non_finite.all() else np.median(pixels[~is_non_finite])
    return pixels


def is_grayscale(pixels: np.ndarray) -> bool:
    """Return whether `pixels` has one channel, or three equal channels."""
    if pixels.shape[2] != 3:
        return pixels.shape[2] == 1
    return np.array_equal(pixels[..., 0], pixels[..., 1]) and np.array_equal(pixels[..., 0], pixels[..., 2])


def compute_pixel_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:24]


def convert_channels(pixels: np.ndarray, channel_count: int, image_name: str) -> np.ndarray:
    """Convert between greyscale and RGB to obtain `channel_count` channels. Any other mismatch is an error."""
    actual_channel_count = pixels.shape[2]
    if actual_channel_count == channel_count:
        return pixels
    if {actual_channel_count, channel_count} != {1, 3}:
        raise ImageDecodeError(f"{image_name} has {actual_channel_count} channels, and the model takes {channel_count}")
    return np.atleast_3d(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if channel_count == 1 else cv2.COLOR_GRAY2RGB))


def compute_scaled_shape(shape: tuple[int, ...], scale: float) -> tuple[int, int]:
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def resize_image(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize to `shape` (height, width), with area interpolation to downsample and bilinear to upsample."""
    if pixels.shape[:2] == shape:
        return pixels
    interpolation = cv2.INTER_AREA if shape[0] < len(pixels) else cv2.INTER_LINEAR
    # Area interpolation supports at most four channels.
    channel_groups = [
        cv2.resize(pixels[..., start : start + 4], shape[::-1], interpolation=interpolation)
        for start in range(0, pixels.shape[2], 4)
    ]
    return np.dstack(channel_groups) if len(channel_groups) > 1 else np.atleast_3d(channel_groups[0])


def encode_png(values: np.ndarray, palette: bytes | None = None) -> bytes:
    image = Image.fromarray(values)
    if palette:
        image.putpalette(palette)
    buffer = BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def encode_image(pixels: np.ndarray) -> tuple[str, bytes]:
    """Encode `pixels` losslessly, and return the file extension and the content.

    Labelling tools prefer PNG, so TIFF is used only for dtypes and channel counts that PNG does not support.
    """
    channel_count = pixels.shape[2]
    if (pixels.dtype, channel_count) in ((np.uint8, 1), (np.uint8, 3), (np.uint16, 1)):
        return "png", encode_png(pixels[..., 0] if channel_count == 1 else pixels)
    buffer = BytesIO()
    photometric = "rgb" if channel_count == 3 else "minisblack"
    tifffile.imwrite(buffer, pixels, photometric=photometric, planarconfig="contig" if channel_count > 1 else None)
    return "tif", buffer.getvalue()


def copy_image(source_uri: str, destination_stem: str, pixels: np.ndarray | None = None) -> str:
    """Copy an image to `destination_stem` plus an extension, and return that extension.

    A whole file is copied byte for byte, with its metadata. A frame or page is encoded as a separate file, from
    `pixels` if the caller has already decoded it.
    """
    _, frame_index = parse_frame_uri(source_uri)
    if frame_index is None:
        extension = source_uri.rpartition(".")[2]
        content = filesystem.read_bytes(source_uri)
    else:
        extension, content = encode_image(decode_image(source_uri).pixels if pixels is None else pixels)
    filesystem.write_bytes(f"{destination_stem}.{extension}", content)
    return extension


def _decode_tiff(file: BinaryIO, page_index: int | None, raw_values: bool) -> DecodedImage:
    with tifffile.TiffFile(file) as tiff:
        is_stack = page_index is not None
        if page_index is None:
            page_index, *other_pages = list_full_resolution_pages(tiff)
            if other_pages:
                raise ValueError(f"it has {1 + len(other_pages)} pages; give it the extension .tif to read each page")
        page = read_page(file, tiff, page_index)
        _validate_image_size(page.imagewidth, page.imagelength * page.imagedepth * math.ceil(page.samplesperpixel / 4))
        photometric = tifffile.PHOTOMETRIC
        if page.photometric in (photometric.MINISBLACK, photometric.MINISWHITE, photometric.RGB):
            image = DecodedImage(
                _read_tiff_pixels(page, invert=page.photometric == photometric.MINISWHITE and not raw_values)
            )
        elif is_stack:
            image = _decode_with_pillow(
                _open_with_pillow(_extract_page(page)), raw_values and page.samplesperpixel == 1
            )
        else:
            file.seek(0)
            pillow_image = _open_with_pillow(file)
            pillow_image.seek(page_index)
            image = _decode_with_pillow(pillow_image, raw_values)
        return DecodedImage(image.pixels, read_pixel_size(tiff, page), read_info_bar_rows(tiff, page), image.palette)


def _extract_page(page: tifffile.TiffPage) -> BinaryIO:
    """`page` as a single-page TIFF. Given a compressed stack, Pillow would read the whole file for each page."""
    is_jpeg = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
    is_decoded_as_rgb = is_jpeg and page.photometric == tifffile.PHOTOMETRIC.YCBCR
    pixels = page.asarray()
    options: dict[str, Any] = {}
    if page.colormap is not None:
        if page.samplesperpixel > 1:  # tifffile does not write a palette with alpha
            pixels = pixels.take(0, page.axes.index("S"))
        # tifffile unpacks indices of 1, 2 or 4 bits, so the palette needs 256 entries.
        options["colormap"] = np.pad(page.colormap, ((0, 0), (0, max(0, 256 - page.colormap.shape[1]))))
    elif page.samplesperpixel > 1:
        options = {"planarconfig": page.planarconfig, "extrasamples": page.extrasamples or None}
    encoded = BytesIO()
    tifffile.imwrite(
        encoded,
        pixels.astype(np.uint8) if pixels.dtype == bool else pixels,
        photometric=tifffile.PHOTOMETRIC.RGB if is_decoded_as_rgb else page.photometric,
        extratags=[(ExifTags.Base.Orientation, "H", 1, page.tags.valueof("Orientation", 1), True)],
        **options,
    )
    encoded.seek(0)
    return encoded


def _read_tiff_pixels(page: tifffile.TiffPage, invert: bool) -> np.ndarray:
    pixels = page.asarray()
    pixels = np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else np.atleast_3d(pixels)
    if invert and pixels.dtype.kind in "bu":
        pixels = ~pixels
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * 255
    alpha_types = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
    if page.extrasamples and page.extrasamples[-1] in alpha_types:
        pixels = pixels[..., :-1]
    return _apply_orientation(pixels, page.tags.valueof("Orientation"))


def _decode_16bit_color_png(file: BinaryIO) -> DecodedImage:
    """Decode with OpenCV, because Pillow would keep only the high byte of each value."""
    _open_with_pillow(file)  # validates the image size before OpenCV allocates the pixels
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if pixels is None:
        raise ValueError("the file is corrupt")
    return DecodedImage(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))


def _decode_with_pillow(image: Image.Image, raw_values: bool) -> DecodedImage:
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    palette = None
    if image.mode == "P" and raw_values:
        colors = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        palette = np.pad(colors, ((0, 256 - len(colors)), (0, 0)))
    elif image.mode not in ("L", "RGB", "I;16"):
        image.info.pop("transparency", None)
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return DecodedImage(_apply_orientation(np.atleast_3d(np.asarray(image)), orientation), palette=palette)


def _open_with_pillow(file: BinaryIO) -> Image.Image:
    try:
        image = Image.open(file, formats=("BMP", "JPEG", "PNG", "TIFF", "WEBP"))
    except Image.UnidentifiedImageError:
        raise ValueError("it is corrupt, or not an image") from None
    _validate_image_size(*image.size)
    return image


def _validate_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it is {width}x{height}, and the limit is {MAX_PIXELS:,} pixels")


def _apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    transpose, row_step, column_step = _ORIENTATION_TRANSFORMS.get(orientation or 1, (False, 1, 1))
    if transpose:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels[::row_step, ::column_step])
