"""Sliding-window inference. It yields strips of rows, so memory grows with an image's width and not its area."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.models.spec import ModelOutputs
from raypipe.utils.device import run_with_oom_retry

TILE_OVERLAP = 32
TILE_SIZE_MULTIPLE = 32  # tile sizes are multiples of this, so that every encoder's strides divide them
CPU_BATCH_PIXELS = 2**17  # larger batches only evict the activations from the CPU's caches
GPU_BATCH_PIXELS = 2**22


def run_sliding_window(
    predict: Callable[[Tensor], ModelOutputs],
    pixels: np.ndarray,
    normalize: Callable[[np.ndarray], np.ndarray],
    max_tile_size: int,
    device: torch.device,
    max_scale: float = 1,
) -> Iterator[ModelOutputs]:
    """Predict an image in overlapping tiles, and blend the outputs where the tiles overlap.

    Args:
        predict: Maps a batch of tiles (B, C, H, W) to named outputs of the same height and width.
        pixels: The image (H, W, C).
        normalize: Converts some rows of `pixels` to normalised float32.
        max_tile_size: Maximum height and width of a tile.
        device: The device that `predict` runs on.
        max_scale: The largest factor by which `predict` upsamples its input. It reduces the batch size.

    Yields:
        Consecutive strips (C, rows, W) of each output, from top to bottom.
    """
    height, width = pixels.shape[:2]
    tile_tops, tile_height = _compute_tile_layout(height, max_tile_size)
    tile_lefts, tile_width = _compute_tile_layout(width, max_tile_size)
    vertical_weights = _compute_blend_weights(tile_tops, tile_height, device)
    horizontal_weights = _compute_blend_weights(tile_lefts, tile_width, device)
    tile_columns = [slice(left, left + tile_width) for left in tile_lefts]
    batch_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    batch_size = max(1, int(batch_pixels / (tile_height * tile_width * max_scale**2)))

    def predict_tiles(tile_row: Tensor, tile_indices: list[int]) -> ModelOutputs:
        return predict(torch.stack([tile_row[..., tile_columns[index]] for index in tile_indices]))

    overlap_sums: ModelOutputs = {}  # the weighted outputs of the previous row of tiles that overlap the current one
    for top, next_top, vertical_weight in zip(tile_tops, [*tile_tops[1:], height], vertical_weights, strict=True):
        normalized_rows = normalize(pixels[top : top + tile_height])
        pad_bottom = tile_height - len(normalized_rows)
        pad_right = tile_lefts[-1] + tile_width - width
        padding = ((0, pad_bottom), (0, pad_right), (0, 0))
        tile_row = torch.from_numpy(np.pad(normalized_rows, padding, mode="symmetric")).to(device).permute(2, 0, 1)

        weighted_sums: ModelOutputs = {}
        batches = run_with_oom_retry(partial(predict_tiles, tile_row), list(range(len(tile_lefts))), batch_size)
        for tile_indices, outputs in batches:
            for name, batch_output in outputs.items():
                if name not in weighted_sums:
                    weighted_sums[name] = batch_output.new_zeros(batch_output.shape[1], tile_height, tile_row.shape[2])
                for index, tile_output in zip(tile_indices, batch_output, strict=True):
                    blend_weight = vertical_weight[:, None] * horizontal_weights[index]
                    weighted_sums[name][..., tile_columns[index]].addcmul_(tile_output, blend_weight)
        for name, overlap_sum in overlap_sums.items():
            weighted_sums[name][:, : overlap_sum.shape[1]] += overlap_sum

        strip_height = next_top - top
        overlap_sums = {name: weighted_sum[:, strip_height:] for name, weighted_sum in weighted_sums.items()}
        yield {name: weighted_sum[:, :strip_height, :width] for name, weighted_sum in weighted_sums.items()}


def resize_strips(strips: Iterator[Tensor], input_height: int, output_shape: tuple[int, int]) -> Iterator[Tensor]:
    """Resize the strips of a (C, input_height, W) tensor, with the result of resizing the whole tensor bilinearly."""
    output_height, output_width = output_shape
    source_y = ((np.arange(output_height) + 0.5) * input_height / output_height - 0.5).clip(0, input_height - 1)
    upper_rows = source_y.astype(np.int64)
    lower_rows = np.minimum(upper_rows + 1, input_height - 1)
    lower_row_weights = (source_y - upper_rows).astype(np.float32)
    output_start = 0
    received_row_count = 0
    previous_row = None
    for strip in strips:
        if (input_height, strip.shape[2]) == output_shape:
            yield strip
            continue
        received_row_count += strip.shape[1]
        strip = F.interpolate(strip, output_width, mode="linear")
        buffer = strip if previous_row is None else torch.cat([previous_row, strip], dim=1)
        buffer_start_row = received_row_count - buffer.shape[1]
        output_end = int(np.searchsorted(lower_rows, received_row_count))
        if output_end > output_start:
            output_rows = slice(output_start, output_end)
            upper_indices = torch.from_numpy(upper_rows[output_rows] - buffer_start_row).to(strip.device)
            lower_indices = torch.from_numpy(lower_rows[output_rows] - buffer_start_row).to(strip.device)
            weights = torch.from_numpy(lower_row_weights[output_rows]).to(strip.device)
            yield buffer.index_select(1, upper_indices).lerp_(buffer.index_select(1, lower_indices), weights[:, None])
        output_start = output_end
        previous_row = strip[:, -1:]


def _compute_tile_layout(length: int, max_tile_size: int) -> tuple[list[int], int]:
    """Return the offsets and the smallest size of the fewest equal tiles that cover `length` pixels."""
    tile_count = max(1, math.ceil((length - TILE_OVERLAP) / (max_tile_size - TILE_OVERLAP)))
    tile_size = TILE_SIZE_MULTIPLE * math.ceil(
        (length + (tile_count - 1) * TILE_OVERLAP) / tile_count / TILE_SIZE_MULTIPLE
    )
    offsets = np.linspace(0, max(0, length - tile_size), tile_count).round().astype(int).tolist()
    return offsets, tile_size


def _compute_blend_weights(offsets: list[int], tile_size: int, device: torch.device) -> list[Tensor]:
    """Return each tile's weights along one axis. They decrease towards its edges, and sum to 1 at every pixel."""
    positions = torch.arange(tile_size)
    edge_distance = torch.minimum(positions + 0.5, tile_size - positions - 0.5)
    window = edge_distance.clamp(max=TILE_OVERLAP).square()
    window_sum = torch.zeros(offsets[-1] + tile_size)
    for offset in offsets:
        window_sum[offset : offset + tile_size] += window
    return [(window / window_sum[offset : offset + tile_size]).to(device) for offset in offsets]
