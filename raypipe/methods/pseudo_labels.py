"""The student of a self-training round: trained on ground truth and on confident pseudo-labels with RUCS weights."""

import torch
from torch import Tensor

from raypipe.methods.augment import STRONG_AUGMENTATION_FACTOR, apply_photometric_augmentation
from raypipe.methods.base import Batch, Method, split


class PseudoLabels(Method):
    pool = "pseudo-labeled"
    settings = ("pseudo_labels.weight",)

    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        labeled_images = apply_photometric_augmentation(labeled.images, self.config.augment)
        pseudo_labeled_images = apply_photometric_augmentation(
            pool.images, self.config.augment, STRONG_AUGMENTATION_FACTOR
        )
        outputs = self.student(torch.cat([labeled_images, pseudo_labeled_images]))
        labeled_outputs, pseudo_labeled_outputs = split(outputs, len(labeled_images))
        return {
            "labeled": self.loss(labeled_outputs, labeled),
            "pseudo_labeled": self.config.pseudo_labels.weight * self.loss(pseudo_labeled_outputs, pool),
        }
