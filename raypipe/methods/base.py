"""The base class of training methods, and the types and helpers that they use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import torch
from torch import Tensor

from raypipe.config import Config
from raypipe.data.labels.schema import IGNORE_INDEX
from raypipe.methods.losses import compute_dice_ce_loss, compute_instance_target_loss
from raypipe.models.spec import ModelOutputs

Teacher = Callable[[Tensor], ModelOutputs]  # maps images (B, C, H, W) to float32 logits


class Student(Protocol):
    def __call__(self, images: Tensor, perturb: Callable[[Tensor], Tensor] | None = None) -> ModelOutputs:
        """Compute logits. `perturb` is applied to each encoder feature map, if the network has an encoder."""


@dataclass(frozen=True)
class Batch:
    """A batch of crops on the training device, after geometric and before photometric augmentation.

    Args:
        images: Normalised images (B, C, H, W).
        target: Class indices (B, H, W), with the ignore index (255) at pixels without a label.
        weight: Per-pixel loss weights (B, H, W) of pseudo-labels, or None for uniform weights.
        instance_targets: Auxiliary instance targets (B, 2, H, W) in [0, 1], or None if there are none.
    """

    images: Tensor
    target: Tensor
    weight: Tensor | None = None
    instance_targets: Tensor | None = None


@dataclass
class Method(ABC):
    """Base class of training methods. The trainer creates one instance per stage.

    A subclass implements `losses`, overrides the class attributes that apply, and is registered in `METHODS`.

    Args:
        student: The forward pass of the network that is being trained.
        teacher: The forward pass of the student's exponential moving average, without gradients.
        config: The run's settings.
        all_reduce_sum: Sums a tensor over all workers, differentiably.
        retention_counts: Accumulated retention counts, from a method that generates its pseudo-labels online.

    Attributes:
        pool: The content of the second batch: nothing, unlabelled crops, or crops with the latest pseudo-labels.
        uses_labels: Whether the first batch has labelled crops. Otherwise it is empty.
        settings: The config keys under `teacher` and `pseudo_labels` that `losses` reads, for `tune`.
        relative_step_cost: The duration of a step relative to a supervised step, for estimating the validation time.
    """

    student: Student
    teacher: Teacher
    config: Config
    all_reduce_sum: Callable[[Tensor], Tensor]
    retention_counts: Tensor | None = None

    pool: ClassVar[Literal["unused", "unlabeled", "pseudo-labeled"]] = "unused"
    uses_labels: ClassVar[bool] = True
    settings: ClassVar[tuple[str, ...]] = ()
    relative_step_cost: ClassVar[float] = 1

    @abstractmethod
    def losses(self, labeled: Batch, pool: Batch) -> dict[str, Tensor]:
        """Compute the losses of one training step.

        Args:
            labeled: Crops of the labelled images. Empty if `uses_labels` is False.
            pool: Crops of the unlabelled images, as the class attribute `pool` selects. Empty if that is "unused".

        Returns:
            Scalar losses by name. Their sum is minimised, and each is logged as `loss/<name>`.
        """

    def loss(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        """Compute the supervised loss: Dice and cross-entropy on the classes and on any instance targets.

        Args:
            outputs: The student's logits for the images of `batch`.
            batch: The labels or pseudo-labels, with their weights.

        Returns:
            A scalar.
        """
        class_loss = compute_dice_ce_loss(outputs["classes"], batch.target, self.all_reduce_sum, batch.weight)
        if batch.instance_targets is None:
            return class_loss
        pixel_weight = (batch.target != IGNORE_INDEX) * (1.0 if batch.weight is None else batch.weight)
        return class_loss + compute_instance_target_loss(
            outputs["cues"], batch.instance_targets, self.all_reduce_sum, pixel_weight
        )


def split(outputs: ModelOutputs, count: int) -> tuple[ModelOutputs, ModelOutputs]:
    """Split a network's outputs along the batch dimension, after one forward pass on two concatenated batches.

    Args:
        outputs: Logits by output name.
        count: Number of images in the first batch.

    Returns:
        The outputs for the first `count` images, and those for the remaining images.
    """
    first_outputs = {name: logits[:count] for name, logits in outputs.items()}
    remaining_outputs = {name: logits[count:] for name, logits in outputs.items()}
    return first_outputs, remaining_outputs


def compute_probabilities(outputs: ModelOutputs) -> Tensor:
    """Concatenate the softmax of the class logits and the sigmoid of any instance logits along the channels."""
    class_probabilities = outputs["classes"].softmax(1)
    if "cues" not in outputs:
        return class_probabilities
    return torch.cat([class_probabilities, outputs["cues"].sigmoid()], dim=1)
