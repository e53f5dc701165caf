"""Segment without annotations: prompt SAM with several boxes around each marker, and keep the best-scoring mask."""

import math

import numpy as np

from raypipe.weak.markers import Markers
from raypipe.weak.merge import InstanceMask, fill_largest_component
from raypipe.weak.sam import SamPredictor

PROMPT_MARGINS = (1, 2.5, 4, 6)  # around a marker's bounding box, in marker radii
# These terms adjust SAM's predicted IoU, which is as high for a large highlight as for the bubble around it.
AREA_WEIGHT = 0.05  # per unit of log area; only for large markers
OTHER_MARKER_PENALTY = 0.2  # times the area of the other markers in the mask, relative to that of its own marker
MAX_OTHER_MARKER_RATIO = 2
MAX_OVERLAP_FRACTION = 0.3  # of a mask, with the instances of larger markers


def segment_from_markers(sam: SamPredictor, rgb: np.ndarray, markers: Markers) -> list[InstanceMask]:
    """Return disjoint instance masks. A marker that lies inside the instance of a larger marker gets none."""
    height, width = markers.image_shape
    radii = markers.radii * (height / len(markers.ids))  # in image pixels
    prompt_boxes = markers.boxes[:, None] + np.multiply.outer(np.outer(radii, PROMPT_MARGINS), [-1, -1, 1, 1])
    proposals = sam(rgb, prompt_boxes.reshape(-1, 4).clip(0, (width, height, width, height)))
    columns, rows = markers.centers.astype(int).T
    marker_area_map = np.zeros(markers.image_shape, np.float32)
    marker_area_map[rows, columns] = radii**2
    is_assigned = np.zeros(markers.image_shape, bool)
    is_small = markers.is_small

    def score_proposal(proposal: InstanceMask, marker_index: int) -> float:
        other_marker_ratio = float(marker_area_map[proposal.slices][proposal.mask].sum() / radii[marker_index] ** 2) - 1
        log_area = 0 if is_small[marker_index] else math.log(proposal.mask.sum())
        penalty = OTHER_MARKER_PENALTY * min(other_marker_ratio, MAX_OTHER_MARKER_RATIO)
        return proposal.predicted_iou + AREA_WEIGHT * log_area - penalty

    instances = []
    for marker_index in np.argsort(-radii, kind="stable").tolist():
        row = rows[marker_index]
        column = columns[marker_index]
        if is_assigned[row, column]:
            continue
        start_index = marker_index * len(PROMPT_MARGINS)
        candidates = [
            proposal
            for proposal in map(fill_largest_component, proposals[start_index : start_index + len(PROMPT_MARGINS)])
            if proposal.mask[row - proposal.top, column - proposal.left]
            and is_assigned[proposal.slices][proposal.mask].mean() <= MAX_OVERLAP_FRACTION
        ]
        if candidates:
            scores = [score_proposal(candidate, marker_index) for candidate in candidates]
            best_proposal = candidates[int(np.argmax(scores))]
            unassigned_mask = best_proposal.mask & ~is_assigned[best_proposal.slices]
            instances.append(InstanceMask(best_proposal.top, best_proposal.left, unassigned_mask))
            is_assigned[best_proposal.slices] |= best_proposal.mask
    return instances
