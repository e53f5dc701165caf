"""Supervised losses for class labels and instance targets."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.data.labels.schema import IGNORE_INDEX

BATCH_AND_SPATIAL_DIMS = (0, 2, 3)


def compute_dice_ce_loss(
    logits: Tensor, target: Tensor, all_reduce_sum: Callable[[Tensor], Tensor], weight: Tensor | None = None
) -> Tensor:
    """Compute the mean over pixels of `weight` * (Dice loss + cross-entropy) / 2. Ignored pixels contribute zero.

    Dice is computed over the global batch, so the result does not depend on the number of workers.
    """
    valid_mask = (target != IGNORE_INDEX).float()
    class_indices = torch.arange(logits.shape[1], device=logits.device)
    one_hot = (target[:, None] == class_indices[:, None, None]).float()
    log_probabilities = logits.log_softmax(1)
    probabilities = log_probabilities.exp() * valid_mask[:, None]
    local_intersection = (probabilities * one_hot).sum(BATCH_AND_SPATIAL_DIMS)
    local_cardinality = (probabilities + one_hot).sum(BATCH_AND_SPATIAL_DIMS)
    intersection, cardinality = all_reduce_sum(torch.stack([local_intersection, local_cardinality]))
    dice_loss = 1 - ((2 * intersection + 1) / (cardinality + 1)).mean()

    weight = valid_mask if weight is None else valid_mask * weight
    cross_entropy = -((log_probabilities * one_hot).sum(1) * weight).mean()
    weight_sum = all_reduce_sum(weight.sum())
    pixel_count = all_reduce_sum(weight.new_full((), weight.numel()))
    return (dice_loss * weight_sum / pixel_count + cross_entropy) / 2


def compute_instance_target_loss(
    logits: Tensor, targets: Tensor, all_reduce_sum: Callable[[Tensor], Tensor], weight: Tensor
) -> Tensor:
    """Compute (Dice loss + binary cross-entropy) / 2 for soft `targets` in [0, 1], with pixel weights (B, H, W).

    Dice has squared terms in its denominator, so that the loss is minimal where the prediction equals the target.
    """
    weight = weight[:, None]
    probabilities = logits.sigmoid()
    products = probabilities * targets
    squares = probabilities.square() + targets.square()
    local_intersection = (products * weight).sum(BATCH_AND_SPATIAL_DIMS)
    local_cardinality = (squares * weight).sum(BATCH_AND_SPATIAL_DIMS)
    intersection, cardinality = all_reduce_sum(torch.stack([local_intersection, local_cardinality]))
    cross_entropy = (F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weight).mean()
    dice_loss = (1 - (2 * intersection + 1) / (cardinality + 1)).mean()
    return (dice_loss + cross_entropy) / 2
