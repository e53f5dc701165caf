"""Instance separation from instance targets, and instance metrics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label
from support import draw_discs, make_texture
from support.instance_masks import create_touching_discs

from raypipe.data.labels.instance_targets import (
    InstancePostprocessingConfig,
    compute_instance_targets,
    fit_instance_postprocessing,
)
from raypipe.data.labels.schema import LabelClass
from raypipe.inference import instances
from raypipe.inference.instances import InstanceSeparator, label_class_components
from raypipe.metrics.matching import aggregate_instance_metrics, match_instances

CLASSES = tuple(LabelClass(id=class_id, name=str(class_id), value=class_id) for class_id in range(3))
ALWAYS_SPLIT_CONFIG = InstancePostprocessingConfig(least_contact=0, speck_areas=(0, 0, 0))


def separate_instances(
    true_ids, config=ALWAYS_SPLIT_CONFIG, instance_targets=None, probability=255, strip_height=1000, output_mask=None
):
    """Run the separator on a prediction that is derived from `true_ids`."""
    class_indices = (true_ids > 0).astype(np.uint8)
    if instance_targets is None:
        instance_targets = compute_instance_targets(true_ids)
    predictions = np.dstack([class_indices, class_indices * np.uint8(probability), instance_targets])
    separator = InstanceSeparator(true_ids.shape, CLASSES, config)
    for top in range(0, len(true_ids), strip_height):
        separator.add_rows(predictions[top : top + strip_height])
    return separator.compute_instance_ids(class_indices if output_mask is None else output_mask)


def is_same_partition(first_ids, second_ids):
    unique_pair_count = np.unique([first_ids.ravel(), second_ids.ravel()], axis=1).shape[1]
    return len(np.unique(first_ids)) == len(np.unique(second_ids)) == unique_pair_count


def compute_sorted_areas(instance_ids):
    return np.sort(np.bincount(instance_ids.ravel())[1:])


@given(st.integers(0, 1000))
def test_exact_instance_targets_recover_touching_instances_with_their_full_area(seed):
    true_ids = create_touching_discs(seed)
    predicted_ids = separate_instances(true_ids)
    assert np.array_equal(predicted_ids > 0, true_ids > 0)
    assert aggregate_instance_metrics([match_instances(true_ids, predicted_ids, true_ids >= 0)])["object_f1"] == 1
    assert compute_sorted_areas(predicted_ids) == pytest.approx(compute_sorted_areas(true_ids), rel=0.08)


@given(st.integers(0, 1000), st.integers(1, 100))
def test_instances_across_band_boundaries_are_counted_once(seed, strip_height):
    true_ids = create_touching_discs(seed)
    class_indices = make_texture(seed, (160, 64)) // 86
    single_band_ids = separate_instances(true_ids)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instances, "BAND_PIXELS", 1)
        patch.setattr(instances, "BAND_CONTEXT_ROWS", 24)
        multi_band_ids = separate_instances(true_ids, strip_height=strip_height)
        component_ids = label_class_components(class_indices, CLASSES)
    matched_count = match_instances(single_band_ids, multi_band_ids, true_ids >= 0).matched
    assert matched_count == single_band_ids.max() == multi_band_ids.max()
    assert is_same_partition(component_ids, label(class_indices, connectivity=2))


def test_instance_ids_stay_unique_beyond_the_uint16_range():
    class_indices = np.zeros((600, 600), np.uint8)
    class_indices[::2, ::2] = 1
    assert len(np.unique(label_class_components(class_indices, CLASSES))) == 1 + 300**2


def test_a_constriction_is_split_unless_training_instances_have_constrictions():
    two_instance_ids = draw_discs((60, 100), (30, 30, 20), (30, 69, 20))
    one_instance_ids = (two_instance_ids > 0).astype(np.uint16)
    class_indices = one_instance_ids
    two_instance_config = fit_instance_postprocessing([(class_indices, two_instance_ids)], 3)
    one_instance_config = fit_instance_postprocessing([(class_indices, one_instance_ids)], 3)
    assert separate_instances(one_instance_ids, two_instance_config).max() == 2
    assert separate_instances(one_instance_ids, one_instance_config).max() == 1
    assert separate_instances(two_instance_ids, one_instance_config).max() == 2


def test_only_instances_that_are_small_and_have_low_confidence_are_removed():
    true_ids = draw_discs((40, 80), (20, 20, 4), (20, 55, 15))
    config = InstancePostprocessingConfig(least_contact=0, speck_areas=(0, 100, 0))
    assert separate_instances(true_ids, config).max() == 2
    for low_confidence_kwargs in ({"probability": 150}, {"instance_targets": np.zeros((40, 80, 2), np.uint8)}):
        output_mask = (true_ids > 0).astype(np.uint8)
        predicted_ids = separate_instances(true_ids, config, output_mask=output_mask, **low_confidence_kwargs)
        assert np.array_equal(predicted_ids, true_ids == 2)
        assert np.array_equal(output_mask, true_ids == 2)


def test_low_resolution_instances_are_upsampled_to_cover_the_full_resolution_mask():
    circles = np.array([(30, 30, 20), (30, 66, 20)])
    expected_ids = draw_discs((180, 300), *(3 * circles))
    predicted_ids = separate_instances(draw_discs((60, 100), *circles), output_mask=(expected_ids > 0).astype(np.uint8))
    assert np.array_equal(predicted_ids > 0, expected_ids > 0)
    assert (predicted_ids == expected_ids).mean() > 0.995


def test_instance_scores_equal_a_hand_calculation():
    true_ids = np.zeros((12, 40), int)
    predicted_ids = np.zeros((12, 40), int)
    valid_mask = np.ones((12, 40), bool)
    true_ids[2:6, 2:6] = 1
    predicted_ids[2:6, 2:5] = 7  # IoU 3/4
    true_ids[2:6, 10:14] = 2
    predicted_ids[2:6, 10:12] = 1  # IoU 1/2, which does not exceed the threshold
    predicted_ids[0:3, 20:23] = 2  # a false positive on the image border
    predicted_ids[5:8, 30:33] = 3  # in the ignored region
    valid_mask[:, 28:] = False
    scores = aggregate_instance_metrics([match_instances(true_ids, predicted_ids, valid_mask)])
    assert scores["objects"] == {"true": 2, "predicted": 3, "matched": 1}
    assert scores["object_f1"] == pytest.approx(2 / 5)
    assert scores["d50_error"] == pytest.approx((12**0.5 + 8**0.5) / 2 / 4 - 1, abs=1e-3)
