"""Merge the instance masks of SAM and the watershed into one id map, and erode that into a binary mask."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.ndimage import find_objects

MIN_INSTANCE_PIXELS = 4
MIN_VISIBLE_FRACTION = 0.25  # a mask that smaller masks cover more of is a duplicate of them


@dataclass(frozen=True)
class InstanceMask:
    """The binary mask of one instance, cropped to a box whose origin in the image is (`top`, `left`)."""

    top: int
    left: int
    mask: np.ndarray
    predicted_iou: float = 1  # SAM's own estimate

    @property
    def slices(self) -> tuple[slice, slice]:
        height, width = self.mask.shape
        return np.s_[self.top : self.top + height, self.left : self.left + width]


def merge_instance_masks(
    shape: tuple[int, ...], instances: list[InstanceMask], secondary_instances: list[InstanceMask]
) -> np.ndarray:
    """Return an id map of `shape` in which every instance is one connected component.

    Where `instances` overlap, the smaller one takes precedence. `secondary_instances` get only unassigned pixels.
    """
    instance_ids = np.zeros(shape, np.int32)
    instance_count = 0
    filled_instances = sorted(map(fill_largest_component, instances), key=lambda instance: instance.mask.sum())
    for instance in [*filled_instances, *secondary_instances]:
        visible_mask = _select_largest_component(instance.mask & (instance_ids[instance.slices] == 0))
        if visible_mask.sum() >= max(MIN_INSTANCE_PIXELS, MIN_VISIBLE_FRACTION * instance.mask.sum()):
            instance_count += 1
            instance_ids[instance.slices][visible_mask] = instance_count
    return instance_ids


def fill_largest_component(instance: InstanceMask) -> InstanceMask:
    """Keep only the largest connected component, and fill its holes: SAM often omits a highlight."""
    component = _select_largest_component(instance.mask).view(np.uint8)
    contours, _ = cv2.findContours(component, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled_mask = cv2.drawContours(np.zeros_like(component), contours, -1, 1, cv2.FILLED)
    return replace(instance, mask=filled_mask.view(bool))


def extract_instance_masks(instance_ids: np.ndarray) -> dict[int, InstanceMask]:
    """Split an id map into one cropped mask per id."""
    return {
        instance_id: InstanceMask(slices[0].start, slices[1].start, instance_ids[slices] == instance_id)
        for instance_id, slices in enumerate(find_objects(instance_ids), 1)
        if slices
    }


def erode_instances(instance_ids: np.ndarray, erosion_fraction: float) -> np.ndarray:
    """Return a binary mask in which no two instances touch.

    Each instance is eroded by `erosion_fraction` of the maximum of its distance transform, and by at least one pixel.
    """
    eroded_mask = np.zeros(instance_ids.shape, np.uint8)
    for instance_id, instance in extract_instance_masks(instance_ids).items():
        # The margin stops at the image border, which is no boundary, because the object may continue beyond it.
        rows, columns = (slice(max(0, axis_slice.start - 1), axis_slice.stop + 1) for axis_slice in instance.slices)
        mask = instance_ids[rows, columns] == instance_id
        distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5).clip(max=max(instance_ids.shape))
        eroded_mask[rows, columns] |= distance > max(erosion_fraction * distance.max(), 1)
    return eroded_mask


def _select_largest_component(mask: np.ndarray) -> np.ndarray:
    label_count, component_ids, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    if label_count <= 2:  # the background and at most one component
        return mask
    largest_id = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
    return component_ids == largest_id
