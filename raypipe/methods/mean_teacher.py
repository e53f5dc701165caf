"""Mean Teacher (Tarvainen and Valpola 2017): consistency with the student's moving average on unlabelled images."""

import torch
from torch import Tensor

from raypipe.methods.augment import add_noise, apply_photometric_augmentation
from raypipe.methods.base import Batch, Method, compute_probabilities, split


class MeanTeacher(Method):
    pool = "unlabeled"
    settings = ("teacher.noise",)
    relative_step_cost = 2

    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        images = torch.cat([labeled.images, pool.images])
        teacher_probabilities = compute_probabilities(self.teacher(add_noise(pool.images, self.config.teacher.noise)))
        outputs = self.student(apply_photometric_augmentation(images, self.config.augment))
        labeled_outputs, unlabeled_outputs = split(outputs, len(labeled.images))
        return {
            "labeled": self.loss(labeled_outputs, labeled),
            "consistency": (compute_probabilities(unlabeled_outputs) - teacher_probabilities).square().mean(),
        }
