"""Divide a stage's global batch between the ranks."""

import math
from dataclasses import dataclass

from raypipe.methods.base import Method
from raypipe.models import get_min_batch_size
from raypipe.training.plan import Plan, Stage


@dataclass(frozen=True)
class BatchSizes:
    """One rank's batch sizes. The size of a batch that the method does not use is 0."""

    labeled: int
    unlabeled: int
    global_ratio: float  # actual over planned global batch size, for the batch by which epochs are counted


def compute_batch_sizes(
    plan: Plan, stage: Stage, method: type[Method], world_size: int, needs_two_crops: bool
) -> BatchSizes:
    """Divide the planned batch sizes by `world_size`, rounding up to at least the network's minimum."""
    train_config = plan.config.train
    planned_labeled = stage.scale_batch_size(int(train_config.batch)) if method.uses_labels else 0
    planned_unlabeled = stage.scale_batch_size(int(train_config.unlabeled_batch)) if method.pool != "unused" else 0
    min_size = get_min_batch_size(plan.card.network.architecture, stage.scale_crop_size(int(train_config.crop)))
    if needs_two_crops and not (planned_labeled and planned_unlabeled):  # two batches share one forward pass
        min_size = max(min_size, 2)

    def compute_local_size(planned_size: int) -> int:
        return max(min_size, math.ceil(planned_size / world_size)) if planned_size else 0

    epoch_batch_size = planned_unlabeled or planned_labeled
    return BatchSizes(
        labeled=compute_local_size(planned_labeled),
        unlabeled=compute_local_size(planned_unlabeled),
        global_ratio=world_size * compute_local_size(epoch_batch_size) / epoch_batch_size,
    )
