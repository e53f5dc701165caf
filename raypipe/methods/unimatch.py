"""UniMatch V2 (Yang et al.): two strong views of an unlabelled image learn the pseudo-labels of its weak view."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.methods.augment import STRONG_AUGMENTATION_FACTOR, apply_photometric_augmentation, sample_cutmix_masks
from raypipe.methods.base import Batch, Method, split
from raypipe.methods.losses import compute_instance_target_loss
from raypipe.methods.thresholds import compute_class_thresholds, compute_confidence_histogram, count_retained_pixels

CROSS_ENTROPY_IGNORE_INDEX = -100
STRONG_VIEW_COUNT = 2
CUTMIX_PROBABILITY = 0.5


class UniMatch(Method):
    pool = "unlabeled"
    settings = ("pseudo_labels.threshold", "pseudo_labels.keep_at_least", "pseudo_labels.weight")

    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        labeled_count = len(labeled.images)
        augment_config = self.config.augment
        teacher_outputs = self.teacher(pool.images)
        cutmix_masks = [sample_cutmix_masks(pool.images, CUTMIX_PROBABILITY)[:, None] for _ in range(STRONG_VIEW_COUNT)]

        def apply_cutmix(views: list[Tensor]) -> Tensor:
            """Fill each box from the previous image in the batch, and concatenate the views."""
            mixed_views = [
                torch.where(mask, view.roll(1, dims=0), view) for mask, view in zip(cutmix_masks, views, strict=True)
            ]
            return torch.cat(mixed_views)

        strong_images = apply_cutmix(
            [
                apply_photometric_augmentation(pool.images, augment_config, STRONG_AUGMENTATION_FACTOR)
                for _ in range(STRONG_VIEW_COUNT)
            ]
        )
        images = torch.cat([apply_photometric_augmentation(labeled.images, augment_config), strong_images])
        outputs = self.student(images, partial(drop_complementary_channels, labeled_count=labeled_count))
        labeled_outputs, unlabeled_outputs = split(outputs, labeled_count)

        pseudo_labels = self._compute_pseudo_labels(teacher_outputs["classes"].softmax(1))[:, None]
        target = apply_cutmix([pseudo_labels] * STRONG_VIEW_COUNT)[:, 0]
        pixel_losses = F.cross_entropy(
            unlabeled_outputs["classes"], target, ignore_index=CROSS_ENTROPY_IGNORE_INDEX, reduction="none"
        )
        unlabeled_loss = pixel_losses.mean() / 2
        if "cues" in teacher_outputs:
            instance_targets = apply_cutmix([teacher_outputs["cues"].sigmoid()] * STRONG_VIEW_COUNT)
            unlabeled_loss = unlabeled_loss + compute_instance_target_loss(
                unlabeled_outputs["cues"], instance_targets, self.all_reduce_sum, target != CROSS_ENTROPY_IGNORE_INDEX
            )
        return {
            "labeled": self.loss(labeled_outputs, labeled),
            "pseudo_labeled": self.config.pseudo_labels.weight * unlabeled_loss,
        }

    def _compute_pseudo_labels(self, probabilities: Tensor) -> Tensor:
        """Return class indices, with the ignore index below the class's threshold, and update the retention counts."""
        confidence, class_indices = (255 * probabilities).max(1)
        confidence = confidence.nan_to_num().round()
        histogram = self.all_reduce_sum(compute_confidence_histogram(class_indices, confidence, probabilities.shape[1]))
        thresholds = compute_class_thresholds(histogram, self.config.pseudo_labels)
        batch_retention_counts = count_retained_pixels(histogram, thresholds)
        if self.retention_counts is None:
            self.retention_counts = batch_retention_counts
        else:
            self.retention_counts.add_(batch_retention_counts)
        return torch.where(confidence >= thresholds[class_indices], class_indices, CROSS_ENTROPY_IGNORE_INDEX)


def drop_complementary_channels(features: Tensor, labeled_count: int) -> Tensor:
    """Apply complementary channel dropout to the two strong views.

    The batch holds `labeled_count` images, which are left unchanged, then all first views, then all second views.
    With probability 0.5 for each pair of views, one keeps exactly the channels that the other drops.
    """
    pair_count = (len(features) - labeled_count) // 2
    channel_count = features.shape[1]
    channel_signs = features.new_empty(pair_count, channel_count).bernoulli_() * 2 - 1
    channel_signs *= features.new_empty(pair_count, 1).bernoulli_()
    channel_scales = torch.cat([features.new_ones(labeled_count, channel_count), 1 + channel_signs, 1 - channel_signs])
    return features * channel_scales[..., None, None]
