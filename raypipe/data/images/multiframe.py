"""Multi-frame files: TIFF stacks and videos.

A page or frame has the URI `FILE::INDEX`, and the image name `STEM_000010`.
"""

import hashlib
import json
import math
import os
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from filelock import FileLock

from raypipe.errors import AccessDeniedError, ImageDecodeError, InputError, StorageError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo
from raypipe.storage.s3_reader import ObjectReader

TIFF_SUFFIXES = (".tif", ".tiff")
VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
MAX_PAGES = 20_000
MAX_FRAMES = 1_000_000
MAX_FRAMES_WITHOUT_SEEK = 30  # decoding this many frames is faster than seeking
FRAME_INDEX_DIGITS = 6
FRAME_SUFFIX_PATTERN = rf"_\d{{{FRAME_INDEX_DIGITS}}}"  # matches what `format_frame_name` appends

_FRAME_NAME_PATTERN = re.compile(f"(.*)({FRAME_SUFFIX_PATTERN})", re.DOTALL)
_FRAME_URI_PATTERN = re.compile(r"(.*)::(\d+)", re.DOTALL)
_video_cache = threading.local()


@dataclass(frozen=True)
class PageIndex:
    """The pages of one version of a TIFF file. The field names are the keys of its cache file."""

    version: str
    offsets: list[int]  # of each page's image file directory (IFD)
    full_pages: list[int]  # indices of the full-resolution pages


def is_video(uri: str) -> bool:
    return uri.lower().endswith(VIDEO_SUFFIXES)


def is_multiframe_format(uri: str) -> bool:
    return uri.lower().endswith(TIFF_SUFFIXES + VIDEO_SUFFIXES)


def parse_frame_uri(uri: str) -> tuple[str, int | None]:
    """Split `FILE::INDEX` into the file's URI and the frame index. Any other URI has the index None."""
    match = _FRAME_URI_PATTERN.fullmatch(uri)
    if match and is_multiframe_format(match[1]):
        return match[1], int(match[2])
    return uri, None


def format_frame_name(file_stem: str, frame_index: int) -> str:
    """Return the image name of a video frame or TIFF page, such as `stack_000010`."""
    return f"{file_stem}_{frame_index:0{FRAME_INDEX_DIGITS}}"


def parse_frame_name(name: str) -> tuple[str, int | None]:
    """Invert `format_frame_name`. A name without a frame suffix has the index None."""
    if match := _FRAME_NAME_PATTERN.fullmatch(name):
        return match[1], int(match[2].removeprefix("_"))
    return name, None


def list_frames(uri: str) -> list[str]:
    """Return the URI of each image in a file, reading only its headers. For a single image, return `[uri]`."""
    if not is_multiframe_format(uri):
        return [uri]
    with translate_decode_errors(uri):
        if is_video(uri):
            frame_count = int(_get_video_capture(uri).get(cv2.CAP_PROP_FRAME_COUNT))
            if not 0 < frame_count <= MAX_FRAMES:
                raise ValueError(f"it reports {frame_count:,} frames, and a video may have 1 to {MAX_FRAMES:,}")
            return [f"{uri}::{index}" for index in range(frame_count)]
        with filesystem.open_file(uri) as file, tifffile.TiffFile(file) as tiff:
            if isinstance(file, ObjectReader) and tiff.pages.is_multipage:
                page_indices = _load_page_index(file, tiff).full_pages
            else:
                page_indices = list_full_resolution_pages(tiff)
    return [f"{uri}::{index}" for index in page_indices] if len(page_indices) > 1 else [uri]


def expand_frames(
    files: list[FileInfo], files_to_expand: list[FileInfo] | None = None, max_frames: int = MAX_FRAMES
) -> list[FileInfo]:
    """Replace stacks and videos in `files` with their frames, whose paths are like `NAME_000010.EXT`.

    Args:
        files: Image files of any format.
        files_to_expand: The subset of `files` to open, by default all.
        max_frames: The limit for each file. A file with more frames is subsampled with a constant stride.
    """

    def expand_file(file: FileInfo) -> list[FileInfo]:
        try:
            frame_uris = list_frames(file.uri)
        except ImageDecodeError:
            return [file]  # the error is reported when the file is decoded
        if frame_uris == [file.uri]:
            return [file]
        stride = math.ceil(len(frame_uris) / max_frames)
        file_stem, dot, extension = file.path.rpartition(".")
        frames = []
        for frame_uri in frame_uris[::stride]:
            _, frame_index = parse_frame_uri(frame_uri)
            frame_name = format_frame_name(file_stem, frame_index or 0)
            frames.append(replace(file, uri=frame_uri, path=f"{frame_name}{dot}{extension}"))
        return frames

    candidate_files = files if files_to_expand is None else files_to_expand
    multiframe_files = [file for file in candidate_files if is_multiframe_format(file.uri)]
    with ThreadPoolExecutor(filesystem.MAX_READER_THREADS) as executor:
        frames_by_file = dict(zip(multiframe_files, executor.map(expand_file, multiframe_files), strict=True))
    return [frame for file in files for frame in frames_by_file.get(file, [file])]


def list_full_resolution_pages(tiff: tifffile.TiffFile) -> list[int]:
    """Return the indices of the pages that are not marked as reduced and exceed a quarter of the maximum width."""
    return _build_page_index(tiff).full_pages


def read_page(file: BinaryIO, tiff: tifffile.TiffFile, index: int) -> tifffile.TiffPage:
    """Return page `index` of `tiff`, which was opened from `file`."""
    if index == 0 or not isinstance(file, ObjectReader):
        return tiff.pages[index].aspage()
    tiff.filehandle.seek(_load_page_index(file, tiff).offsets[index])
    return tifffile.TiffPage(tiff, index)


def _build_page_index(tiff: tifffile.TiffFile, version: str = "") -> PageIndex:
    offsets = []
    widths_by_index = {}
    for index, page in enumerate(tiff.pages):
        if index == MAX_PAGES:
            raise ValueError(f"it has more than {MAX_PAGES:,} pages, which is the limit")
        header = page.aspage()
        offsets.append(header.offset)
        if not header.is_reduced or index == 0:
            widths_by_index[index] = header.imagewidth
    if not widths_by_index:
        raise ValueError("it contains no image")
    max_width = max(widths_by_index.values())
    full_resolution_indices = [index for index, width in widths_by_index.items() if 4 * width > max_width]
    return PageIndex(version, offsets, full_resolution_indices)


def _load_page_index(file: ObjectReader, tiff: tifffile.TiffFile) -> PageIndex:
    """Return the index of a stack on S3, from a cache in the temporary directory that a user's processes share.

    TIFF pages form a linked list, so building the index reads every page's header. The lock lets one process do that
    for each version of the object while the others wait.
    """
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    cache_directory = Path(gettempdir(), f"raypipe-tiff-index-{user_id}")
    cache_directory.mkdir(mode=0o700, exist_ok=True)
    cache_path = cache_directory / f"{hashlib.sha256(file.name.encode()).hexdigest()}.json"
    version = f"{file.etag}:{file.size}"
    with FileLock(cache_path.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            page_index = PageIndex(**json.loads(cache_path.read_bytes()))
            if page_index.version == version:
                return page_index
        page_index = _build_page_index(tiff, version)
        filesystem.write_bytes(str(cache_path), json.dumps(asdict(page_index)).encode())
    return page_index


def read_video_frame(uri: str, index: int) -> np.ndarray:
    """Decode frame `index` of the video at `uri`, as RGB."""
    capture = _get_video_capture(uri)
    frames_to_skip = index - int(capture.get(cv2.CAP_PROP_POS_FRAMES))
    if 0 <= frames_to_skip <= MAX_FRAMES_WITHOUT_SEEK:
        for _ in range(frames_to_skip):
            capture.grab()
    else:
        capture.set(cv2.CAP_PROP_POS_FRAMES, index)
    is_decoded, frame = capture.read()
    if not is_decoded:
        raise ValueError("the frame cannot be decoded")
    return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def get_frame_time_seconds(uri: str) -> float | None:
    """Return a video frame's timestamp, computed from the frame rate. Return None for any other image."""
    file_uri, frame_index = parse_frame_uri(uri)
    if not is_video(file_uri):
        return None
    frame_rate = _get_video_capture(file_uri).get(cv2.CAP_PROP_FPS)
    return (frame_index or 0) / frame_rate if frame_rate > 0 else None


@contextmanager
def translate_decode_errors(uri: str) -> Iterator[None]:
    """Convert a codec's exceptions into an `ImageDecodeError` that names `uri`. Storage failures propagate."""
    try:
        yield
    except AccessDeniedError as error:
        raise ImageDecodeError(str(error)) from None
    except (InputError, StorageError):
        raise
    except FileNotFoundError:
        raise ImageDecodeError(f"{uri} is missing") from None
    except Exception as error:  # each codec has its own exception types
        raise ImageDecodeError(f"{uri} cannot be read: {error}") from None


@lru_cache(maxsize=64)
def _get_etag(uri: str, time_seconds: int) -> str:
    """Return a cached ETag. `time_seconds` is in the cache key, so decoding frames costs one HEAD request a second."""
    return filesystem.get_file_info(uri).etag


def _get_video_capture(uri: str) -> cv2.VideoCapture:
    """Return an open video. Each thread caches its last one, because frames are mostly read sequentially."""
    version = _get_etag(uri, int(time.monotonic())) if filesystem.is_s3(uri) else os.stat(uri).st_mtime_ns
    cache_key = (uri, version)
    if getattr(_video_cache, "key", None) != cache_key:
        # OpenCV reads a local path itself, which is faster than calling back into a Python file.
        source: Any = filesystem.open_file(uri) if filesystem.is_s3(uri) else uri
        capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, [])
        if not capture.isOpened():
            raise ValueError("it is not a video that can be decoded")
        _video_cache.capture = capture
        _video_cache.source = source  # keeps the file object alive
        _video_cache.key = cache_key
    return _video_cache.capture
