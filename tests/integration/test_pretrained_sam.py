"""Weak labels from the pretrained SAM. The tests are skipped if its weights are not cached."""

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from scipy.ndimage import find_objects
from support.froth import (
    IMAGE_SHAPE,
    compute_bounding_boxes,
    compute_box_recall,
    generate_bubbles,
    render_froth,
    render_instance_ids,
)

from raypipe.config import WeakLabelConfig
from raypipe.metrics.matching import match_instances
from raypipe.utils.device import DeviceContext
from raypipe.weak.labeler import LabelingModels
from raypipe.weak.sam import load_sam

LARGE_IMAGE_SHAPE = (384, 480)


@pytest.fixture(scope="module")
def pretrained_sam():
    if not isinstance(try_to_load_from_cache(WeakLabelConfig().sam, "model.safetensors"), str):
        pytest.skip("SAM's weights are not cached; `make test` downloads them")
    sam = load_sam(WeakLabelConfig().sam)
    sam.move_to_device(DeviceContext.create())
    return sam


def test_pretrained_sam_segments_approximate_boxes_and_watershed_adds_small_bubbles(pretrained_sam):
    circles = generate_bubbles(1, LARGE_IMAGE_SHAPE)
    large_circles = circles[circles[:, 2] > 10]
    ground_truth_ids = render_instance_ids(circles, LARGE_IMAGE_SHAPE)
    jittered_boxes = compute_bounding_boxes(large_circles) + np.random.default_rng(0).uniform(
        -2, 2, (len(large_circles), 4)
    )
    models = LabelingModels(pretrained_sam, detector=None, add_small_objects=True)
    instance_ids = models.segment_instances(render_froth(circles, LARGE_IMAGE_SHAPE)[..., None], jittered_boxes)
    for ground_truth_id, (row, column, _) in enumerate(large_circles.astype(int), 1):
        expected_mask = ground_truth_ids == ground_truth_id
        predicted_mask = instance_ids == instance_ids[row, column]
        assert (expected_mask & predicted_mask).sum() / (expected_mask | predicted_mask).sum() > 0.85
    assert len(find_objects(instance_ids)) == len(circles)
    assert compute_box_recall(circles, instance_ids) > 0.8


def test_pretrained_sam_segments_whole_bubbles_without_boxes(pretrained_sam):
    circles = generate_bubbles(2, IMAGE_SHAPE)
    models = LabelingModels(pretrained_sam, detector=None, add_small_objects=True)
    instance_ids = models.segment_instances(render_froth(circles)[..., None], None)
    score = match_instances(render_instance_ids(circles), instance_ids, np.ones(IMAGE_SHAPE, bool))
    object_f1 = 2 * score.matched / (score.true + score.predicted)
    assert object_f1 > 0.8
