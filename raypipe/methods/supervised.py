"""Supervised training on the labelled images alone."""

from torch import Tensor

from raypipe.methods.augment import apply_photometric_augmentation
from raypipe.methods.base import Batch, Method


class Supervised(Method):
    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        outputs = self.student(apply_photometric_augmentation(labeled.images, self.config.augment))
        return {"labeled": self.loss(outputs, labeled)}
