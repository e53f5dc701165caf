"""Temporal consistency of the masks of a video, measured without labels (Prokopov et al. 2025)."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import TypedDict

import cv2
import numpy as np

# Maps two 8-bit greyscale images to the (x, y) displacement (H, W, 2) of each pixel from the first to the second.
FlowEstimator = Callable[[np.ndarray, np.ndarray], np.ndarray]
MIN_INTENSITY_CHANGE = 3  # grey levels out of 255
MIN_FLOW_MAGNITUDE = 0.5  # pixels; the flow of a static region has no direction
OUT_OF_FRAME_VALUE = 2  # in a warped binary mask


@dataclass(frozen=True)
class SegmentedFrame:
    """A video frame with its instances and its markers (the highlights that indicate instances)."""

    grayscale_image: np.ndarray  # the greyscale frame
    white_level: float  # the intensity of white in that frame
    instance_ids: np.ndarray  # instance ids
    marker_coordinates: np.ndarray  # the row and column of each marker's centre, as (2, N)


@dataclass(frozen=True)
class TemporalConsistency:
    """The metrics of one pair of frames."""

    mask_iou: float  # IoU of the two foreground masks
    warped_mask_iou: float  # the same after warping the previous mask by the optical flow
    flow_similarity: float | None  # mean cosine similarity of the frames' and the masks' flow; None without motion
    moving_marker_count: int  # moving markers
    covered_marker_count: int  # moving markers inside an instance
    exclusive_marker_count: int  # moving markers inside an instance that contains no other marker


class TemporalConsistencySummary(TypedDict):
    """The metrics over all pairs of frames, with the keys that `stability` returns."""

    temporal_consistency: float
    warped_temporal_consistency: float
    optical_flow_similarity: float | None
    object_recall: float | None  # fraction of the moving markers that are inside an instance
    markers_with_own_object: float | None  # fraction that are the only marker in their instance
    markers: int  # count of moving markers
    pairs: int  # count of frame pairs


def compare_frames(
    previous: SegmentedFrame, current: SegmentedFrame, estimate_flow: FlowEstimator
) -> TemporalConsistency:
    """Compute the temporal consistency of two consecutive frames of the same size."""
    previous_mask = (previous.instance_ids > 0).view(np.uint8)
    current_mask = (current.instance_ids > 0).view(np.uint8)
    intensity_scale = 255 / max(previous.white_level, current.white_level)
    previous_image = cv2.convertScaleAbs(previous.grayscale_image, alpha=intensity_scale)
    current_image = cv2.convertScaleAbs(current.grayscale_image, alpha=intensity_scale)

    # Backward flow gives every pixel of the current frame a source in the previous one, so the warp has no holes.
    image_flow = estimate_flow(current_image, previous_image)
    rows, columns = np.indices(current_mask.shape, np.float32)
    source_x = image_flow[..., 0] + columns
    source_y = image_flow[..., 1] + rows
    warped_mask = cv2.remap(previous_mask, source_x, source_y, cv2.INTER_NEAREST, borderValue=OUT_OF_FRAME_VALUE)
    valid_mask = warped_mask != OUT_OF_FRAME_VALUE  # pixels that entered from outside the frame cannot be compared

    mask_flow = estimate_flow(255 * current_mask, 255 * previous_mask)
    image_flow_magnitude = np.linalg.norm(image_flow, axis=2)
    mask_flow_magnitude = np.linalg.norm(mask_flow, axis=2)
    cosine_similarity = (image_flow * mask_flow).sum(2) / np.maximum(image_flow_magnitude * mask_flow_magnitude, 1e-6)
    motion_mask = image_flow_magnitude >= MIN_FLOW_MAGNITUDE

    marker_instance_ids = current.instance_ids[*current.marker_coordinates].astype(np.int64)
    is_moving = cv2.absdiff(current_image, previous_image)[*current.marker_coordinates] > MIN_INTENSITY_CHANGE
    is_covered = marker_instance_ids > 0
    is_only_marker = is_covered & (np.bincount(marker_instance_ids)[marker_instance_ids] == 1)
    return TemporalConsistency(
        mask_iou=_compute_iou(previous_mask, current_mask),
        warped_mask_iou=_compute_iou(warped_mask[valid_mask], current_mask[valid_mask]),
        flow_similarity=float(cosine_similarity[motion_mask].mean()) if motion_mask.any() else None,
        moving_marker_count=int(is_moving.sum()),
        covered_marker_count=int(is_covered[is_moving].sum()),
        exclusive_marker_count=int(is_only_marker[is_moving].sum()),
    )


def aggregate_temporal_consistency(pairs: list[TemporalConsistency]) -> TemporalConsistencySummary:
    """Average the IoUs and the flow similarity over frame pairs. The marker fractions use the summed counts."""
    marker_count = sum(pair.moving_marker_count for pair in pairs)
    flow_similarities = [pair.flow_similarity for pair in pairs if pair.flow_similarity is not None]
    return {
        "temporal_consistency": fmean(pair.mask_iou for pair in pairs),
        "warped_temporal_consistency": fmean(pair.warped_mask_iou for pair in pairs),
        "optical_flow_similarity": fmean(flow_similarities) if flow_similarities else None,
        "object_recall": sum(pair.covered_marker_count for pair in pairs) / marker_count if marker_count else None,
        "markers_with_own_object": sum(pair.exclusive_marker_count for pair in pairs) / marker_count
        if marker_count
        else None,
        "markers": marker_count,
        "pairs": len(pairs),
    }


def _compute_iou(first_mask: np.ndarray, second_mask: np.ndarray) -> float:
    union = np.count_nonzero(first_mask | second_mask)
    return float(np.count_nonzero(first_mask & second_mask) / union) if union else 1.0
