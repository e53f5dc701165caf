"""Compute the segmentation metrics of one image, and aggregate them over a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NotRequired, TypedDict

import numpy as np

from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass
from raypipe.metrics.matching import (
    DiameterPercentiles,
    InstanceCounts,
    InstanceScore,
    InstanceScoreSummary,
    aggregate_instance_metrics,
    match_instances,
)
from raypipe.metrics.partitions import compare_partitions, label_segments

# A smaller decrease of one class's IoU is within the noise of a small validation set.
CLASS_IOU_TOLERANCE = 0.02


@dataclass(frozen=True)
class ImageScore:
    """The metrics of one image. The field names are stored in checkpoints."""

    confusion: list[list[int]]  # confusion matrix: pixel counts by true class (row) and predicted class (column)
    jaccard: float  # IoU of the foreground, with all its classes merged
    ari: float  # adjusted Rand index
    vi: float  # variation of information, in bits
    objects: InstanceScore | None  # instance metrics, if the ground truth has instances
    weak: bool = False  # whether the reference was a weak label


class ClassScore(TypedDict):
    id: int
    name: str
    iou: float
    dice: float


class ScoreSummary(TypedDict):
    """Metrics over a dataset. The keys are stored in JSON files, in this order, and returned by public functions."""

    images: int  # image count
    against_weak_labels: bool
    miou: float  # mean over `classes`
    dice: float  # mean over `classes`
    jaccard: float  # foreground IoU, mean over images
    ari: float  # adjusted Rand index, mean over images
    vi: float  # variation of information, mean over images
    # The keys of `InstanceScoreSummary`, if the ground truth has instances. A registry omits the percentiles.
    object_f1: NotRequired[float]
    d50_error: NotRequired[float | None]
    d50_error_per_image: NotRequired[float | None]
    objects: NotRequired[InstanceCounts]
    diameter_percentiles: NotRequired[DiameterPercentiles]
    classes: list[ClassScore]  # the classes that occur in the ground truth
    absent: list[str]  # the names of the other classes
    held_out: NotRequired[bool]  # from `evaluate`: whether the images are disjoint from the training images


def score_image(
    true_indices: np.ndarray,
    predicted_indices: np.ndarray,
    class_count: int,
    instance_ids: tuple[np.ndarray, np.ndarray] | None = None,
) -> ImageScore | None:
    """Compare two masks of class indices, and optionally the true and the predicted `instance_ids`.

    Return None if every pixel of `true_indices` is ignored.
    """
    valid_mask = true_indices != IGNORE_INDEX
    if not valid_mask.any():
        return None
    bin_indices = true_indices[valid_mask].astype(np.int32) * class_count + predicted_indices[valid_mask]
    confusion = np.bincount(bin_indices, minlength=class_count**2).reshape(class_count, class_count)
    foreground_union = confusion.sum() - confusion[0, 0]
    foreground_iou = confusion[1:, 1:].sum() / foreground_union if foreground_union else 1.0
    instance_score = match_instances(*instance_ids, valid_mask) if instance_ids else None
    true_segment_ids = label_segments(np.where(valid_mask, true_indices, 0))[valid_mask]
    predicted_segment_ids = label_segments(np.where(valid_mask, predicted_indices, 0))[valid_mask]
    ari, vi = compare_partitions(true_segment_ids, predicted_segment_ids)
    return ImageScore(confusion.tolist(), float(foreground_iou), ari, vi, instance_score)


def aggregate_metrics(image_scores: list[ImageScore], classes: tuple[LabelClass, ...]) -> ScoreSummary:
    """Aggregate per-image scores over a dataset.

    Per-class IoU and Dice are computed from the summed confusion matrix. A class that occurs in no ground-truth mask
    is excluded from their means, and listed under `absent`.
    """
    confusion = np.sum([score.confusion for score in image_scores], axis=0)
    intersections = confusion.diagonal()
    true_pixel_counts = confusion.sum(1)
    cardinalities = true_pixel_counts + confusion.sum(0)
    class_scores: list[ClassScore] = []
    absent_class_names = []
    for index, label_class in enumerate(classes):
        if true_pixel_counts[index]:
            iou = float(intersections[index] / (cardinalities[index] - intersections[index]))
            dice = float(2 * intersections[index] / cardinalities[index])
            class_scores.append({"id": label_class.id, "name": label_class.name, "iou": iou, "dice": dice})
        else:
            absent_class_names.append(label_class.name)

    instance_scores = [score.objects for score in image_scores if score.objects]
    instance_summary: InstanceScoreSummary = aggregate_instance_metrics(instance_scores) if instance_scores else {}
    return {
        "images": len(image_scores),
        "against_weak_labels": any(score.weak for score in image_scores),
        "miou": float(np.mean([class_score["iou"] for class_score in class_scores])),
        "dice": float(np.mean([class_score["dice"] for class_score in class_scores])),
        "jaccard": fmean(score.jaccard for score in image_scores),
        "ari": fmean(score.ari for score in image_scores),
        "vi": fmean(score.vi for score in image_scores),
        **instance_summary,
        "classes": class_scores,
        "absent": absent_class_names,
    }


def get_scalar_metrics(scores: ScoreSummary) -> dict[str, float]:
    """Return the dataset-level metrics that are plotted during training, by key."""
    metrics = {
        "miou": scores["miou"],
        "dice": scores["dice"],
        "jaccard": scores["jaccard"],
        "ari": scores["ari"],
        "vi": scores["vi"],
    }
    if "object_f1" in scores:
        metrics["object_f1"] = scores["object_f1"]
    return metrics


def find_regressed_classes(scores: ScoreSummary, baseline_ious: Sequence[float]) -> list[int]:
    """Return the indices in `scores["classes"]` whose IoU is more than `CLASS_IOU_TOLERANCE` below the baseline's."""
    return [
        index
        for index, (class_score, baseline_iou) in enumerate(zip(scores["classes"], baseline_ious, strict=True))
        if class_score["iou"] < baseline_iou - CLASS_IOU_TOLERANCE
    ]
