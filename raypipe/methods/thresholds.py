"""Per-class confidence thresholds for pseudo-labels. Confidences are quantised to integers from 0 to 255."""

import math

import torch
from torch import Tensor

from raypipe.config import PseudoLabelConfig

CONFIDENCE_BIN_COUNT = 256


def compute_confidence_histogram(class_indices: Tensor, confidence: Tensor, class_count: int) -> Tensor:
    """Compute a histogram of pixel counts by class and confidence, of shape (class_count, 256)."""
    bin_indices = (class_indices.long() * CONFIDENCE_BIN_COUNT + confidence.long()).ravel()
    histogram = bin_indices.new_zeros(class_count * CONFIDENCE_BIN_COUNT)
    # Unlike `bincount`, `scatter_add_` does not synchronise with the GPU.
    histogram.scatter_add_(0, bin_indices, torch.ones_like(bin_indices))
    return histogram.view(class_count, CONFIDENCE_BIN_COUNT)


def compute_class_thresholds(histogram: Tensor, config: PseudoLabelConfig) -> Tensor:
    """Return the configured thresholds, each lowered until it retains the fraction `keep_at_least` of its class.

    The background passes any threshold easily, so with a single threshold a student would forget the hard classes.
    """
    counts_at_or_above = histogram.flip(1).cumsum(1).flip(1)
    min_retained_counts = config.keep_at_least * counts_at_or_above[:, :1]
    max_thresholds = (counts_at_or_above >= min_retained_counts).sum(1) - 1
    configured_thresholds = config.threshold if isinstance(config.threshold, tuple) else (config.threshold,)
    # Created on the device, so that the step does not wait for a host-to-device copy.
    quantized_thresholds = torch.stack(
        [
            histogram.new_full((), math.ceil(threshold * (CONFIDENCE_BIN_COUNT - 1)))
            for threshold in configured_thresholds
        ]
    )
    return max_thresholds.minimum(quantized_thresholds)


def count_retained_pixels(histogram: Tensor, thresholds: Tensor) -> Tensor:
    """Return one row per class: its pixel count, its retained pixel count, and its threshold times its pixel count.

    The results of several batches can be summed.
    """
    pixel_counts = histogram.sum(1)
    is_retained = torch.arange(CONFIDENCE_BIN_COUNT, device=histogram.device) >= thresholds[:, None]
    retained_counts = (histogram * is_retained).sum(1)
    return torch.stack([pixel_counts, retained_counts, thresholds * pixel_counts], dim=1)
