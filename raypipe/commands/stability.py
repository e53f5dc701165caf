"""The `stability` command: the temporal consistency of a video's masks. It needs no Ray, and torch only for RAFT."""

import logging
import os
from contextlib import closing
from typing import TypedDict

import numpy as np

from raypipe.config import Overrides, load_config
from raypipe.data.datasets.listing import list_images
from raypipe.data.datasets.pairing import ImageIndex
from raypipe.data.images.io import read_image
from raypipe.data.images.multiframe import parse_frame_name
from raypipe.data.images.preprocessing import estimate_white_level
from raypipe.data.labels.naming import get_natural_sort_key, strip_extension
from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass
from raypipe.errors import ImageDecodeError, InputError
from raypipe.inference.instances import label_class_components
from raypipe.metrics.flow import compute_dis_flow, load_raft_estimator
from raypipe.metrics.stability import SegmentedFrame, aggregate_temporal_consistency, compare_frames
from raypipe.results.mask_sets import MaskItem, MaskSet, load_mask_set
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo, PathOrUri
from raypipe.utils.formatting import format_count, format_item_list
from raypipe.utils.progress import ItemProgressBar
from raypipe.weak.markers import convert_to_grayscale, find_markers

logger = logging.getLogger(__name__)

MAX_FLOW_PIXELS = 2**24
MAX_CACHED_SEQUENCES = 4  # the frames of several sequences may be interleaved when sorted by name


class StabilityScores(TypedDict):
    temporal_consistency: float  # mean IoU of consecutive masks
    warped_temporal_consistency: float  # the same after motion compensation
    optical_flow_similarity: float | None  # mean cosine between the flow of the frames and that of the masks
    object_recall: float | None  # fraction of the moving markers that lie in an object
    markers_with_own_object: float | None  # fraction of them that share their object with no other marker
    markers: int  # number of moving markers
    pairs: int  # number of frame pairs
    frame_step: int  # median frame interval within a pair
    flow: str  # name of the optical flow method
    skipped: list[str]  # an error message for each skipped frame


def stability(
    video: PathOrUri, masks: PathOrUri, *, raft: PathOrUri | None = None, set: Overrides = ()
) -> StabilityScores:
    """Score a video's masks without ground truth, by comparing each frame that has a mask with the previous one.

    Args:
        video: A video, or a directory of videos or frames.
        masks: The output directory of `predict` or `weak-label`, or a directory of masks named after the frames.
        raft: A file of torchvision RAFT weights, for the optical flow. By default, OpenCV's DIS is used.
        set: Configuration overrides, such as `{"data.crop_bottom": 60}`.

    Returns:
        A dict with the keys of `StabilityScores`.

    Raises:
        InputError: If masks and frames do not match in name or size, or no two frames of one video have masks.
    """
    data_config = load_config("auto", {"data.blank_masks": "background"}).with_overrides(set).data
    frame_files = sorted(
        list_images(filesystem.resolve_uri(video)).values(), key=lambda file: get_natural_sort_key(file.path)
    )
    mask_set = load_mask_set(filesystem.resolve_uri(masks), data_config)
    estimate_flow = load_raft_estimator(os.fspath(raft)) if raft else compute_dis_flow
    masks_by_uri = _match_masks_to_frames(frame_files, mask_set)
    skip_reasons = mask_set.skip_reasons
    pair_scores = []
    frame_intervals = []
    previous_frames: dict[str, tuple[int, SegmentedFrame]] = {}  # frame number and frame, by sequence
    with closing(ItemProgressBar("comparing", len(masks_by_uri))) as progress_bar:
        for file_index, file in enumerate(frame_files):
            if file.uri not in masks_by_uri:
                continue
            progress_bar.advance(1)
            sequence_name, frame_number = _get_sequence_and_frame_number(file, file_index)
            try:
                frame = _load_frame(file.uri, masks_by_uri[file.uri], mask_set.classes, data_config.crop_bottom)
            except ImageDecodeError as error:
                skip_reasons.append(str(error))
                continue
            if sequence_name in previous_frames:
                previous_number, previous_frame = previous_frames[sequence_name]
                if previous_frame.instance_ids.shape == frame.instance_ids.shape:
                    frame_intervals.append(frame_number - previous_number)
                    pair_scores.append(compare_frames(previous_frame, frame, estimate_flow))
            previous_frames = dict(list(previous_frames.items())[-MAX_CACHED_SEQUENCES:])
            previous_frames[sequence_name] = (frame_number, frame)
    if skip_reasons:
        logger.warning("%s", format_item_list(f"Skipped {format_count(len(skip_reasons), 'frame')}", skip_reasons))
    if not pair_scores:
        raise InputError(f"Stability needs the masks of two frames of one video, and {masks} has no such pair.")
    frame_step = int(np.median(frame_intervals))
    if frame_step > 1:
        logger.warning(
            "The masks are %d frames apart. Compare these scores only with others of the same interval.", frame_step
        )
    scores = aggregate_temporal_consistency(pair_scores)
    return StabilityScores(
        temporal_consistency=scores["temporal_consistency"],
        warped_temporal_consistency=scores["warped_temporal_consistency"],
        optical_flow_similarity=scores["optical_flow_similarity"],
        object_recall=scores["object_recall"],
        markers_with_own_object=scores["markers_with_own_object"],
        markers=scores["markers"],
        pairs=scores["pairs"],
        frame_step=frame_step,
        flow="RAFT" if raft else "OpenCV DIS",
        skipped=skip_reasons,
    )


def _get_sequence_and_frame_number(file: FileInfo, file_index: int) -> tuple[str, int]:
    """Return the sequence name and frame number of `NAME_000123.EXT`, or else the directory and `file_index`."""
    name, dot, extension = file.path.rpartition(".")
    video_name, frame_number = parse_frame_name(name)
    if frame_number is not None:
        return f"{video_name}{dot}{extension}", frame_number
    return file.path.rpartition("/")[0], file_index


def _match_masks_to_frames(frame_files: list[FileInfo], mask_set: MaskSet) -> dict[str, MaskItem]:
    image_index = ImageIndex(frame_files)
    masks_by_uri: dict[str, MaskItem] = {}
    for name, item in mask_set.items.items():
        candidates = image_index.find_frames([name])
        if not candidates:
            continue
        if len(candidates) > 1 or candidates[0].uri in masks_by_uri:
            raise InputError(
                f"Masks and frames do not match one to one, as for {name}. Specify one video and its masks."
            )
        masks_by_uri[candidates[0].uri] = item
    if not masks_by_uri:
        raise InputError(
            f"No mask name matches a frame. The frames have names like {strip_extension(frame_files[0].path)}, "
            f"and the masks like {next(iter(mask_set.items))}."
        )
    return masks_by_uri


def _load_frame(uri: str, item: MaskItem, classes: tuple[LabelClass, ...], crop_bottom: int) -> SegmentedFrame:
    if item.pixel_count > MAX_FLOW_PIXELS:
        raise InputError(
            f"The mask of {uri} has {item.pixel_count:,} pixels, and the limit for optical flow is {MAX_FLOW_PIXELS:,}."
        )
    image = read_image(uri, crop_bottom)
    class_indices, instance_ids = item.load_labels()
    height, width = image.pixels.shape[:2]
    mask_height, mask_width = class_indices.shape
    if mask_width != width or mask_height not in (height, height + image.info_bar_rows):
        message = f"{uri} is {width}x{height}, and its mask {mask_width}x{mask_height}."
        if mask_width == width and mask_height < height:
            message += f" If the rest is an information bar, add --set data.crop_bottom={height - mask_height}"
        raise InputError(message)
    if instance_ids is None:
        instance_ids = label_class_components(np.where(class_indices == IGNORE_INDEX, 0, class_indices), classes)
    marker_coordinates = find_markers(image.pixels).centers.astype(int).T[::-1]  # rows, then columns
    return SegmentedFrame(
        convert_to_grayscale(image.pixels),
        estimate_white_level(image.pixels),
        instance_ids[:height],
        marker_coordinates,
    )
