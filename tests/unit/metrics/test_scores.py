"""Semantic segmentation metrics, against scikit-learn, scikit-image and hand calculations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from skimage.measure import label
from skimage.metrics import variation_of_information
from sklearn.metrics import adjusted_rand_score, f1_score, jaccard_score

from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass
from raypipe.metrics.scores import ScoreSummary, aggregate_metrics, score_image


def create_classes(class_count):
    return tuple(LabelClass(id=index, name=f"c{index}", value=index) for index in range(class_count))


def create_block_mask(rng, class_count):
    return rng.integers(class_count, size=(6, 7), dtype=np.uint8).repeat(3, axis=0).repeat(2, axis=1)


@given(st.integers(0, 10_000), st.integers(2, 5))
def test_scores_match_scikit_learn_and_scikit_image(seed, class_count):
    rng = np.random.default_rng(seed)
    mask_pairs = [
        (create_block_mask(rng, class_count), np.roll(create_block_mask(rng, class_count), 1)) for _ in range(3)
    ]
    image_scores = [score_image(true_mask, predicted_mask, class_count) for true_mask, predicted_mask in mask_pairs]
    scores = aggregate_metrics(image_scores, create_classes(class_count))

    true_pixels = np.concatenate([true_mask.ravel() for true_mask, _ in mask_pairs])
    predicted_pixels = np.concatenate([predicted_mask.ravel() for _, predicted_mask in mask_pairs])
    expected_ious = jaccard_score(true_pixels, predicted_pixels, labels=np.unique(true_pixels), average=None)
    expected_dice = f1_score(true_pixels, predicted_pixels, labels=np.unique(true_pixels), average=None)
    assert [class_score["iou"] for class_score in scores["classes"]] == pytest.approx(expected_ious)
    assert scores["miou"] == pytest.approx(expected_ious.mean())
    assert scores["dice"] == pytest.approx(expected_dice.mean())

    expected_per_image = {"jaccard": [], "ari": [], "vi": []}
    for true_mask, predicted_mask in mask_pairs:
        true_segments = label(true_mask, connectivity=1)
        predicted_segments = label(predicted_mask, connectivity=1)
        expected_per_image["jaccard"].append(jaccard_score(true_mask.ravel() > 0, predicted_mask.ravel() > 0))
        expected_per_image["ari"].append(adjusted_rand_score(true_segments.ravel(), predicted_segments.ravel()))
        expected_per_image["vi"].append(variation_of_information(true_segments, predicted_segments).sum())
    for metric_name, expected_values in expected_per_image.items():
        assert scores[metric_name] == pytest.approx(np.mean(expected_values))


def test_two_empty_masks_have_perfect_scores():
    score = score_image(np.zeros((4, 4), np.uint8), np.zeros((4, 4), np.uint8), 2)
    assert (score.jaccard, score.ari, score.vi) == (1, 1, 0)


def test_ignored_pixels_do_not_affect_scores():
    true_mask = np.array([[0, 1, IGNORE_INDEX, IGNORE_INDEX]], np.uint8)
    predicted_mask = np.array([[0, 1, 1, 0]], np.uint8)
    scores = aggregate_metrics([score_image(true_mask, predicted_mask, 2)], create_classes(2))
    assert (scores["miou"], scores["jaccard"], scores["ari"], scores["vi"]) == (1, 1, 1, 0)
    assert score_image(np.full((1, 4), IGNORE_INDEX, np.uint8), predicted_mask, 2) is None


def test_an_absent_class_is_listed_and_excluded_from_the_mean():
    true_mask = np.array([[0, 0, 1, 1]], np.uint8)
    predicted_mask = np.array([[0, 2, 1, 1]], np.uint8)
    scores = aggregate_metrics([score_image(true_mask, predicted_mask, 3)], create_classes(3))
    assert scores["miou"] == 0.75
    assert scores["absent"] == ["c2"]


@pytest.mark.parametrize("with_instances", [False, True])
def test_pydantic_validation_preserves_the_keys_values_and_order_of_a_summary(with_instances):
    mask = np.pad(np.ones((3, 3), np.uint8), 2)
    image_score = score_image(mask, mask, 2, (mask, mask) if with_instances else None)
    scores = aggregate_metrics([image_score], create_classes(2))
    assert list(TypeAdapter(ScoreSummary).validate_python(scores).items()) == list(scores.items())
