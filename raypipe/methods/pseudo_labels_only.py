"""Training on pseudo-labels alone, as in the first stage of the wheat paper."""

from torch import Tensor

from raypipe.methods.augment import apply_photometric_augmentation
from raypipe.methods.base import Batch, Method


class PseudoLabelsOnly(Method):
    pool = "pseudo-labeled"
    uses_labels = False

    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        outputs = self.student(apply_photometric_augmentation(pool.images, self.config.augment))
        return {"pseudo_labeled": self.loss(outputs, pool)}
