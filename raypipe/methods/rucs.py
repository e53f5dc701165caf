"""RUCS (Liu et al. 2026): weight each pixel by the agreement of the teacher's predictions under 90-degree rotations."""

from dataclasses import replace

import torch
from torch import Tensor

from raypipe.methods.augment import add_noise, apply_photometric_augmentation
from raypipe.methods.base import Batch, Method, Teacher, compute_probabilities, split

ROTATION_COUNT = 4


def predict_rotated_views(teacher: Teacher, images: Tensor) -> tuple[Tensor, int]:
    """Run the teacher on all 90-degree rotations of square images, as one batch.

    Returns:
        The probabilities (4, B, C, H, W), rotated back to the orientation of `images`, and the number of classes.
        Channels after the classes are instance targets.
    """
    outputs = teacher(torch.cat([images.rot90(rotation, dims=(2, 3)) for rotation in range(ROTATION_COUNT)]))
    rotated_views = compute_probabilities(outputs).chunk(ROTATION_COUNT)
    aligned_views = [view.rot90(-rotation, dims=(2, 3)) for rotation, view in enumerate(rotated_views)]
    return torch.stack(aligned_views), outputs["classes"].shape[1]


def compute_rotation_confidence(views: Tensor, class_count: int, decay: float) -> tuple[Tensor, Tensor]:
    """Average aligned probabilities (V, B, C, H, W) over the views, and compute a confidence for each pixel.

    Returns:
        The mean (B, C, H, W), and weights (B, H, W) of exp(-decay * uncertainty). The uncertainty is the mean KL
        divergence of the views' class probabilities from their mean.
    """
    mean_probabilities = views.mean(0)
    entropy_of_mean = _compute_entropy(mean_probabilities[:, :class_count])
    mean_entropy = _compute_entropy(views[:, :, :class_count]).mean(0)
    # This difference equals the mean KL divergence from the mean.
    uncertainty = (entropy_of_mean - mean_entropy).clamp_(min=0)
    return mean_probabilities, torch.exp(-decay * uncertainty)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-12).log_()).sum(-3)


class Rucs(Method):
    pool = "unlabeled"
    settings = ("teacher.noise", "teacher.confidence_decay")
    relative_step_cost = 4

    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        labeled_count = len(labeled.images)
        images = torch.cat([labeled.images, pool.images])
        views, class_count = predict_rotated_views(self.teacher, add_noise(images, self.config.teacher.noise))
        teacher_probabilities, weight = compute_rotation_confidence(
            views, class_count, self.config.teacher.confidence_decay
        )
        outputs = self.student(apply_photometric_augmentation(images, self.config.augment))
        labeled_outputs, unlabeled_outputs = split(outputs, labeled_count)
        labeled_loss = self.loss(labeled_outputs, replace(labeled, weight=1 + weight[:labeled_count]))
        squared_error = (compute_probabilities(unlabeled_outputs) - teacher_probabilities[labeled_count:]).square()
        return {"labeled": labeled_loss, "consistency": (squared_error * weight[labeled_count:, None]).mean()}
