"""Sliding-window inference, strip resizing and test-time augmentation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from raypipe.errors import Failure
from raypipe.inference.tiles import resize_strips, run_sliding_window
from raypipe.inference.tta import get_tta_tile_size, predict_with_tta

IMAGE_SIZES = st.integers(1, 330)


def predict_tiled(predict, pixels, tile_size):
    strips = list(run_sliding_window(predict, pixels, lambda rows: rows, tile_size, torch.device("cpu")))
    return {name: torch.cat([strip[name] for strip in strips], dim=1) for name in strips[0]}


@given(IMAGE_SIZES, IMAGE_SIZES, st.sampled_from([64, 96, 256]))
def test_tiling_a_pixelwise_network_is_exact_at_any_size(height, width, tile_size):
    def predict_pixelwise(images):
        return {"identity": images, "sum": images.sum(1, keepdim=True)}

    pixels = np.random.default_rng(0).random((height, width, 2), np.float32)
    outputs = predict_tiled(predict_pixelwise, pixels, tile_size)
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    torch.testing.assert_close(outputs, {"identity": image, "sum": image.sum(0, keepdim=True)})


def test_out_of_memory_reduces_the_batch_size_and_fails_only_for_a_single_tile():
    def create_memory_limited_model(max_batch_size):
        def predict(images):
            if len(images) > max_batch_size:
                raise torch.OutOfMemoryError
            return {"identity": images}

        return predict

    pixels = np.random.default_rng(0).random((100, 500, 1), np.float32)
    outputs = predict_tiled(create_memory_limited_model(max_batch_size=2), pixels, 64)
    torch.testing.assert_close(outputs["identity"], torch.from_numpy(pixels).permute(2, 0, 1))
    with pytest.raises(Failure, match="ran out of memory"):
        predict_tiled(create_memory_limited_model(max_batch_size=0), pixels, 64)


def test_blending_suppresses_artifacts_at_tile_edges():
    """Zero padding lowers a 5x5 mean filter's output by 40% at the edge of each tile."""

    def apply_mean_filter(images):
        return {"mean": F.avg_pool2d(images, kernel_size=5, stride=1, padding=2)}

    outputs = predict_tiled(apply_mean_filter, np.ones((300, 300, 1), np.float32), 96)
    assert outputs["mean"][0, 2:-2, 2:-2].min() > 0.995


@given(IMAGE_SIZES, IMAGE_SIZES, IMAGE_SIZES, IMAGE_SIZES, st.integers(1, 100))
def test_resizing_strips_equals_resizing_the_whole_image(height, width, output_height, output_width, strip_height):
    image = torch.rand(2, height, width, generator=torch.Generator().manual_seed(0))
    output_shape = (output_height, output_width)
    resized_strips = resize_strips(iter(image.split(strip_height, dim=1)), height, output_shape)
    expected = F.interpolate(image[None], output_shape, mode="bilinear")[0]
    torch.testing.assert_close(torch.cat(list(resized_strips), dim=1), expected, atol=1e-4, rtol=0)


def test_tta_views_are_aligned_and_no_larger_than_an_unaugmented_tile():
    view_pixel_counts = []

    def predict_identity(images):
        view_pixel_counts.append(images[0].numel())
        return {"classes": images.clone()}

    tile_size = get_tta_tile_size(384)
    gradient_image = (torch.arange(tile_size)[:, None] + 3.0 * torch.arange(tile_size - 32))[None, None]
    outputs = predict_with_tta(predict_identity, gradient_image)
    torch.testing.assert_close(outputs["classes"], gradient_image, atol=0.5, rtol=0)
    assert len(view_pixel_counts) == 8
    assert max(view_pixel_counts) <= 384**2
