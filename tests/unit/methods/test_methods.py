"""Losses, confidence weights, thresholds and augmentation of the training methods."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from raypipe.config import AugmentConfig, PseudoLabelConfig, load_config
from raypipe.data.labels.schema import IGNORE_INDEX
from raypipe.methods.augment import apply_photometric_augmentation
from raypipe.methods.base import Batch
from raypipe.methods.losses import compute_dice_ce_loss
from raypipe.methods.rucs import Rucs, compute_rotation_confidence, predict_rotated_views
from raypipe.methods.thresholds import compute_class_thresholds, compute_confidence_histogram, count_retained_pixels
from raypipe.methods.unimatch import drop_complementary_channels


def all_reduce_single_worker(tensor):
    return tensor


def test_rucs_weight_equals_a_hand_calculation():
    foreground_probabilities = torch.tensor([0.9, 0.7, 0.5, 0.3])
    views = torch.stack([foreground_probabilities, 1 - foreground_probabilities], dim=1).view(4, 1, 2, 1, 1)
    mean_probabilities, weight = compute_rotation_confidence(views, class_count=2, decay=3)
    # The mean is (0.6, 0.4). The KL divergence of each view from it is p ln(p/0.6) + (1-p) ln((1-p)/0.4).
    expected_uncertainty = (0.226289 + 0.021601 + 0.020411 + 0.183787) / 4
    assert mean_probabilities.ravel().tolist() == pytest.approx([0.6, 0.4])
    assert weight.item() == pytest.approx(math.exp(-3 * expected_uncertainty), abs=1e-5)


def test_rucs_weight_is_one_for_equal_views_and_one_half_for_opposite_one_hot_views():
    one_hot = torch.tensor([1.0, 0.0]).view(1, 1, 2, 1, 1)
    _, weight = compute_rotation_confidence(one_hot.expand(4, -1, -1, -1, -1), class_count=2, decay=1)
    assert weight.item() == 1
    _, weight = compute_rotation_confidence(
        torch.cat([one_hot, one_hot, 1 - one_hot, 1 - one_hot]), class_count=2, decay=1
    )
    assert weight.item() == pytest.approx(0.5)


@given(st.integers(0, 1000), st.integers(2, 6), st.floats(0, 50))
def test_rucs_weight_matches_torch_kl_divergence(seed, class_count, decay):
    logits = 3 * torch.randn(4, 2, class_count, 3, 3, generator=torch.Generator().manual_seed(seed))
    views = logits.softmax(2)
    divergence = F.kl_div(views.mean(0).log().expand_as(views), views, reduction="none").sum(2).mean(0)
    _, weight = compute_rotation_confidence(views, class_count, decay)
    torch.testing.assert_close(weight, torch.exp(-decay * divergence), atol=1e-4, rtol=0)


def test_rotated_views_run_as_one_batch_and_are_aligned():
    batch_sizes = []

    def predict_pixelwise(images):
        batch_sizes.append(len(images))
        return {"classes": torch.cat([images, -images], dim=1), "cues": images}

    images = torch.randn(3, 1, 8, 8)
    views, class_count = predict_rotated_views(predict_pixelwise, images)
    assert batch_sizes == [12]
    assert class_count == 2
    expected = torch.cat([(2 * images).sigmoid(), (-2 * images).sigmoid(), images.sigmoid()], dim=1)
    torch.testing.assert_close(views, expected.expand_as(views))


def test_rucs_losses_equal_a_hand_calculation():
    """The student predicts (1/2, 1/2) everywhere, and the teacher (3/4, 1/4) at every rotation, so the weight is 1."""

    def create_constant_model(first_class_odds):
        logits = torch.tensor([math.log(first_class_odds), 0.0]).view(1, 2, 1, 1)
        return lambda images: {"classes": logits.expand(len(images), 2, 2, 2)}

    batch = Batch(torch.zeros(1, 1, 2, 2), torch.tensor([[[0, 0], [0, 1]]], dtype=torch.uint8))
    method = Rucs(create_constant_model(1), create_constant_model(3), load_config("rucs"), all_reduce_single_worker)
    losses = method.losses(batch, batch)
    expected_dice_loss = 1 - ((2 * 1.5 + 1) / (2 + 3 + 1) + (2 * 0.5 + 1) / (2 + 1 + 1)) / 2
    assert losses["labeled"].item() == pytest.approx((expected_dice_loss + math.log(2)) / 2 * (1 + 1))
    assert losses["consistency"].item() == pytest.approx(0.25**2)


def test_a_fully_ignored_batch_has_zero_loss_and_gradient():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    target = torch.full((2, 4, 4), IGNORE_INDEX, dtype=torch.uint8)
    loss = compute_dice_ce_loss(logits, target, all_reduce_single_worker)
    loss.backward()
    assert loss.item() == 0
    assert not logits.grad.any()


def test_ignored_pixels_have_zero_gradient():
    logits = torch.randn(1, 2, 4, 4, requires_grad=True)
    target = torch.ones(1, 4, 4, dtype=torch.uint8)
    target[0, :2] = IGNORE_INDEX
    compute_dice_ce_loss(logits, target, all_reduce_single_worker).backward()
    assert not logits.grad[..., :2, :].any()
    assert logits.grad[..., 2:, :].all()


def test_a_low_confidence_class_gets_a_lower_threshold():
    class_indices = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1])
    confidence = torch.tensor([255, 250, 240, 140, 200, 180, 160, 140])
    histogram = compute_confidence_histogram(class_indices, confidence, class_count=2)
    thresholds = compute_class_thresholds(histogram, PseudoLabelConfig(threshold=0.9))
    assert thresholds.tolist() == [230, 180]
    assert count_retained_pixels(histogram, thresholds)[:, :2].tolist() == [[4, 3], [4, 2]]
    assert compute_class_thresholds(histogram, PseudoLabelConfig(threshold=(0.2, 1), keep_at_least=0)).tolist() == [
        51,
        255,
    ]


def test_the_two_strong_views_drop_complementary_channels():
    torch.manual_seed(0)
    features = drop_complementary_channels(torch.ones(2 + 2 * 20, 16, 1, 1), labeled_count=2)
    labeled_features, first_views, second_views = features.split([2, 20, 20])
    assert (labeled_features == 1).all()
    assert (first_views + second_views == 2).all()
    assert 0 < (first_views == 0).any(1).sum() < 20


def test_hue_rotation_preserves_lightness_and_saturation():
    torch.manual_seed(0)
    images = torch.randn(8, 3, 4, 4)
    augmented = apply_photometric_augmentation(
        images, AugmentConfig(contrast=0, brightness=0, cast=0, degrade=0, hue=90)
    )
    assert (augmented - images).abs().mean() > 0.1
    torch.testing.assert_close(augmented.mean(1), images.mean(1))
    torch.testing.assert_close(augmented.std(1), images.std(1))
