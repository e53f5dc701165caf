"""Auxiliary targets that a network learns, in addition to classes, to separate touching instances.

`depth` is a normalised distance transform: it rises from an instance's boundary to 1 at its innermost pixel.
`contact` marks the boundary between two touching instances. Both are scalar fields, so rotating or flipping an image
moves their values without changing them.
"""

import cv2
import numpy as np
from pydantic import BaseModel

INSTANCE_TARGET_NAMES = ("depth", "contact")  # the channel names that an ONNX export records
CONTACT_RADIUS = 2  # pixels
SEED_DISTANCE_THRESHOLD = 0.4  # a watershed seed's normalised distance is above this
SEED_CONTACT_THRESHOLD = 0.25  # and its contact probability is below this
MIN_SEED_AREA = 3  # pixels
MAX_CONTACT_THRESHOLD = 0.15
SMALL_AREA_PERCENTILE = 25
MAX_SMALL_AREA = 256  # pixels


class InstancePostprocessingConfig(BaseModel, frozen=True):
    """Thresholds, fitted to the labels, for converting predicted instance targets to instances.

    The field names are keys of `model.json`.
    """

    # Contact threshold: two seeds in one component are separate instances if the watershed line between them has at
    # least this mean contact probability.
    least_contact: float
    # Small-component area of each class, at the model's input scale. A smaller instance needs a high confidence.
    speck_areas: tuple[float, ...]


def compute_instance_targets(instance_ids: np.ndarray) -> np.ndarray:
    """Compute the (H, W, 2) uint8 distance and contact targets, scaled to 0-255, from an instance id map.

    The image border does not count as a boundary, because an instance may continue beyond it.
    """
    foreground = instance_ids > 0
    float_ids = instance_ids.astype(np.float32)

    neighbor_kernel = _make_disk_kernel(1)
    interior = foreground & (cv2.dilate(float_ids, neighbor_kernel) == cv2.erode(float_ids, neighbor_kernel))
    distance = np.minimum(cv2.distanceTransform(interior.view(np.uint8), cv2.DIST_L2, 5), max(instance_ids.shape)) + 1
    max_distances = np.ones(instance_ids.max() + 1, np.float32)
    np.maximum.at(max_distances, instance_ids[interior], distance[interior])
    distance_target = (255 * distance / max_distances[instance_ids]).round().astype(np.uint8)

    contact_kernel = _make_disk_kernel(CONTACT_RADIUS)
    max_neighbor_ids = cv2.dilate(float_ids, contact_kernel)
    min_neighbor_ids = cv2.erode(np.where(foreground, float_ids, np.float32(np.inf)), contact_kernel)
    contact_target = (max_neighbor_ids != min_neighbor_ids) * np.uint8(255)
    return np.dstack([distance_target, contact_target]) * foreground[..., None]


def compute_seed_mask(instance_targets: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Return the boolean mask of watershed seeds: foreground pixels with a high distance and a low contact value."""
    distance = instance_targets[..., 0]
    contact = instance_targets[..., 1]
    return foreground & (distance > int(255 * SEED_DISTANCE_THRESHOLD)) & (contact < int(255 * SEED_CONTACT_THRESHOLD))


def label_seeds(seed_mask: np.ndarray) -> np.ndarray:
    """Label the 4-connected components of `seed_mask`, and set those below the minimum seed area to 0."""
    _, seed_ids, statistics, _ = cv2.connectedComponentsWithStats(seed_mask.view(np.uint8), connectivity=4)
    has_min_area = statistics[:, cv2.CC_STAT_AREA] >= MIN_SEED_AREA
    return np.where(has_min_area.take(seed_ids.astype(np.intp)), seed_ids, 0)


def fit_instance_postprocessing(
    labels: list[tuple[np.ndarray, np.ndarray]], class_count: int
) -> InstancePostprocessingConfig:
    """Fit the post-processing thresholds to pairs of class indices and instance ids at the model's input scale.

    A constriction between two seeds is either the boundary of two instances or part of one non-convex instance. The
    more often it is the latter in `labels`, the higher the contact probability that a split requires.
    """
    touching_count = 0
    multi_seed_count = 0
    areas_by_class: list[list[int]] = [[] for _ in range(class_count)]
    for class_indices, instance_ids in labels:
        foreground = instance_ids > 0
        instance_targets = compute_instance_targets(instance_ids)
        seed_ids = label_seeds(compute_seed_mask(instance_targets, foreground))
        instance_id_by_seed = np.zeros(seed_ids.max() + 1, np.int64)
        instance_id_by_seed[seed_ids] = instance_ids
        instance_id_by_seed[0] = 0
        multi_seed_count += int((np.bincount(instance_id_by_seed)[1:] > 1).sum())
        touching_count += len(np.unique(instance_ids[instance_targets[..., 1] > 0]))
        _, first_pixel_indices, areas = np.unique(instance_ids[foreground], return_index=True, return_counts=True)
        for class_index, area in zip(class_indices[foreground][first_pixel_indices], areas, strict=True):
            areas_by_class[class_index].append(area)
    return InstancePostprocessingConfig(
        least_contact=round(MAX_CONTACT_THRESHOLD * multi_seed_count / max(1, multi_seed_count + touching_count), 3),
        speck_areas=tuple(
            min(MAX_SMALL_AREA, np.percentile(class_areas or [0], SMALL_AREA_PERCENTILE))
            for class_areas in areas_by_class
        ),
    )


def _make_disk_kernel(radius: int) -> np.ndarray:
    """OpenCV's elliptical kernel is not symmetric under rotation, and scikit-image's `disk` is slow to import."""
    return (np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius).astype(np.uint8)
