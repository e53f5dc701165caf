"""Test-time augmentation: the mean of the logits over flips, 90-degree rotations and two more scales of each tile."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.inference.tiles import TILE_SIZE_MULTIPLE
from raypipe.models.spec import ModelOutputs

TTA_SCALES = (0.75, 1.25)
Transform = Callable[[Tensor], Tensor]


def predict_with_tta(predict: Callable[[Tensor], ModelOutputs], tiles: Tensor) -> ModelOutputs:
    """Average `predict` over all views. They run sequentially, so only one view's activations are in memory."""
    logit_sums = predict(tiles)
    view_count = 1
    for transform, inverse_transform in _iterate_transforms(tiles.shape[2], tiles.shape[3]):
        for name, logits in predict(transform(tiles)).items():
            logit_sums[name] += inverse_transform(logits)
        view_count += 1
    return {name: logit_sum.div_(view_count) for name, logit_sum in logit_sums.items()}


def get_tta_tile_size(tile_size: int) -> int:
    """Return the tile size at which the largest view needs no more memory than an unaugmented tile of `tile_size`."""
    return max(2 * TILE_SIZE_MULTIPLE, int(tile_size / max(TTA_SCALES)) // TILE_SIZE_MULTIPLE * TILE_SIZE_MULTIPLE)


def _iterate_transforms(height: int, width: int) -> Iterator[tuple[Transform, Transform]]:
    """Yield each transform with its inverse."""

    def create_resize(scale: float) -> Transform:
        output_shape = [
            TILE_SIZE_MULTIPLE * max(1, round(size * scale / TILE_SIZE_MULTIPLE)) for size in (height, width)
        ]
        return partial(F.interpolate, size=output_shape, mode="bilinear")

    for dim in (2, 3):
        flip = partial(torch.flip, dims=(dim,))
        yield flip, flip
    for rotation in (1, 2, 3):
        yield partial(torch.rot90, k=rotation, dims=(2, 3)), partial(torch.rot90, k=-rotation, dims=(2, 3))
    for scale in TTA_SCALES:
        yield create_resize(scale), create_resize(1)
