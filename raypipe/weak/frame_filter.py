"""Decode every frame once, and filter out unreadable frames and duplicates."""

from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, chain

import numpy as np

from raypipe.data.images.io import compute_pixel_digest, compute_scaled_shape, read_image, resize_image
from raypipe.errors import ImageDecodeError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo

MAX_IMAGE_PIXELS = 2**26
THUMBNAIL_SCALE = 1 / 8  # averages out compression noise
# The largest difference between the thumbnails of duplicates, as a fraction of their value range. A codec changes a
# repeated frame by less.
MAX_DUPLICATE_DIFFERENCE = 0.03
FRAMES_PER_CHUNK = 32  # one thread decodes consecutive frames, which avoids seeking


@dataclass(frozen=True)
class FrameInfo:
    shape: tuple[int, int]  # without the information bar
    bar_row_count: int
    digest: str  # of the pixels


def filter_frames(
    files: dict[str, FileInfo], crop_bottom: int, annotated_uris: Container[str], on_progress: Callable[[int], None]
) -> tuple[dict[str, FrameInfo], list[str]]:
    """Return the usable frames by name, and a message for each of the others.

    A duplicate is an exact copy of any earlier frame, or nearly identical to the last frame that was retained.
    A duplicate in `annotated_uris` is retained if its original is not annotated.
    """

    def inspect_chunk(names: tuple[str, ...]) -> list[tuple[FrameInfo, np.ndarray] | str]:
        return [_inspect_frame(files[name].uri, crop_bottom) for name in names]

    retained_frames: dict[str, FrameInfo] = {}
    skip_reasons: list[str] = []
    uris_by_digest: dict[str, str] = {}
    previous_uri = ""
    previous_thumbnail = np.zeros(0)
    reader_count = filesystem.get_reader_count(files.values())
    with ThreadPoolExecutor(reader_count) as executor:
        for batch_names in batched(files, FRAMES_PER_CHUNK * reader_count):
            results = chain.from_iterable(executor.map(inspect_chunk, batched(batch_names, FRAMES_PER_CHUNK)))
            for name, result in zip(batch_names, results, strict=True):
                if isinstance(result, str):
                    skip_reasons.append(result)
                    continue
                frame_info, thumbnail = result
                uri = files[name].uri
                original_uri = uris_by_digest.get(frame_info.digest)
                if not original_uri and _is_near_duplicate(previous_thumbnail, thumbnail):
                    original_uri = previous_uri
                if original_uri and (uri not in annotated_uris or original_uri in annotated_uris):
                    skip_reasons.append(f"{uri} is a duplicate of {original_uri}")
                    continue
                retained_frames[name] = frame_info
                uris_by_digest[frame_info.digest] = uri
                previous_uri = uri
                previous_thumbnail = thumbnail
            on_progress(len(batch_names))
    return retained_frames, skip_reasons


def _inspect_frame(uri: str, crop_bottom: int) -> tuple[FrameInfo, np.ndarray] | str:
    """Return the frame's metadata and its greyscale thumbnail, or an error message."""
    try:
        image = read_image(uri, crop_bottom)
    except ImageDecodeError as error:
        return str(error)
    height, width, channel_count = image.pixels.shape
    if height * width > MAX_IMAGE_PIXELS:
        return (
            f"{uri} is {width}x{height}, and the limit for weak labels is {MAX_IMAGE_PIXELS:,} pixels; "
            "split it into tiles"
        )
    thumbnail = resize_image(image.pixels, compute_scaled_shape((height, width), THUMBNAIL_SCALE))
    frame_info = FrameInfo((height, width), image.info_bar_rows, compute_pixel_digest(image.pixels))
    return frame_info, thumbnail.sum(2, dtype=np.float32) / channel_count


def _is_near_duplicate(previous_thumbnail: np.ndarray, thumbnail: np.ndarray) -> bool:
    if previous_thumbnail.shape != thumbnail.shape:
        return False
    return bool(np.abs(thumbnail - previous_thumbnail).max() <= MAX_DUPLICATE_DIFFERENCE * np.ptp(thumbnail))
