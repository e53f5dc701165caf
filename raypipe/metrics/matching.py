"""Match predicted instances to the ground truth, and compute the instance F1 and the error of the median diameter."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from raypipe.metrics.partitions import compute_contingency_table
from raypipe.metrics.shapes import compute_equivalent_diameter

DIAMETER_PERCENTILES = np.arange(0, 101, 5)  # the percentiles at which a size distribution is stored


@dataclass(frozen=True)
class InstanceScore:
    """The instance counts and diameters of one image. The field names are stored in checkpoints."""

    matched: int  # true positives
    true: int  # ground-truth instances
    predicted: int  # predicted instances
    diameters: tuple[list[float], list[float]]  # ground truth and prediction, without instances on the image border


class InstanceCounts(TypedDict):
    true: int
    predicted: int
    matched: int


class DiameterPercentiles(TypedDict):
    """Equivalent diameters in pixels at every fifth percentile, or an empty list if there is no instance."""

    true: list[float]
    predicted: list[float]


class InstanceScoreSummary(TypedDict, total=False):
    """Instance metrics over several images: all keys, or none if the ground truth has no instance labels.

    A D50 error is None without both a true and a predicted diameter.
    """

    object_f1: float
    d50_error: float | None  # signed relative error of the median diameter
    d50_error_per_image: float | None  # median over images of the absolute relative error
    objects: InstanceCounts
    diameter_percentiles: DiameterPercentiles


def match_instances(true_ids: np.ndarray, predicted_ids: np.ndarray, valid_mask: np.ndarray) -> InstanceScore:
    """Match the instances whose IoU within `valid_mask` exceeds 0.5.

    A predicted instance that lies mostly outside `valid_mask` is excluded.
    """
    pair_true_ids, pair_predicted_ids, intersections = compute_contingency_table(
        true_ids[valid_mask], predicted_ids[valid_mask]
    )
    true_areas = np.bincount(pair_true_ids, weights=intersections)
    valid_predicted_areas = np.bincount(pair_predicted_ids, weights=intersections, minlength=predicted_ids.max() + 1)
    predicted_areas = np.bincount(predicted_ids.ravel())
    predicted_areas[2 * valid_predicted_areas < predicted_areas] = 0

    is_candidate = (pair_true_ids > 0) & (pair_predicted_ids > 0) & (predicted_areas[pair_predicted_ids] > 0)
    unions = true_areas[pair_true_ids] + valid_predicted_areas[pair_predicted_ids] - intersections
    is_match = is_candidate & (2 * intersections > unions)
    return InstanceScore(
        matched=int(is_match.sum()),
        true=int(np.count_nonzero(true_areas[1:])),
        predicted=int(np.count_nonzero(predicted_areas[1:])),
        diameters=(
            _compute_interior_diameters(true_ids, true_areas),
            _compute_interior_diameters(predicted_ids, predicted_areas),
        ),
    )


def aggregate_instance_metrics(scores: list[InstanceScore]) -> InstanceScoreSummary:
    """Aggregate per-image scores. F1 and the D50 error are computed over the instances of all images together."""
    matched_count = sum(score.matched for score in scores)
    true_count = sum(score.true for score in scores)
    predicted_count = sum(score.predicted for score in scores)
    total_count = true_count + predicted_count

    true_diameters: list[float] = []
    predicted_diameters: list[float] = []
    absolute_errors = []
    for score in scores:
        image_true_diameters, image_predicted_diameters = score.diameters
        true_diameters.extend(image_true_diameters)
        predicted_diameters.extend(image_predicted_diameters)
        d50_error = _compute_d50_error(image_true_diameters, image_predicted_diameters)
        if d50_error is not None:
            absolute_errors.append(abs(d50_error))
    return {
        "object_f1": 2 * matched_count / total_count if total_count else 1.0,
        "d50_error": _compute_d50_error(true_diameters, predicted_diameters),
        "d50_error_per_image": float(np.median(absolute_errors)) if absolute_errors else None,
        "objects": {"true": true_count, "predicted": predicted_count, "matched": matched_count},
        "diameter_percentiles": {
            "true": _compute_diameter_percentiles(true_diameters),
            "predicted": _compute_diameter_percentiles(predicted_diameters),
        },
    }


def _compute_d50_error(true_diameters: list[float], predicted_diameters: list[float]) -> float | None:
    if not true_diameters or not predicted_diameters:
        return None
    return float(np.median(predicted_diameters) / np.median(true_diameters) - 1)


def _compute_diameter_percentiles(diameters: list[float]) -> list[float]:
    return np.percentile(diameters, DIAMETER_PERCENTILES).round(2).tolist() if diameters else []


def _compute_interior_diameters(instance_ids: np.ndarray, areas: np.ndarray) -> list[float]:
    """Return the equivalent diameters of the instances that do not touch the image border."""
    border_ids = np.concatenate([instance_ids[0], instance_ids[-1], instance_ids[:, 0], instance_ids[:, -1]])
    is_interior = areas > 0
    is_interior[0] = False
    is_interior[border_ids] = False
    return compute_equivalent_diameter(areas[is_interior]).round(3).tolist()
