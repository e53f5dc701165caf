"""Instance measurements, against known shapes and scikit-image."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from skimage.measure import label, regionprops_table
from support import draw_discs, make_texture

from raypipe.data.labels import schema
from raypipe.metrics.shapes import measure_instances
from raypipe.metrics.sizes import compute_size_statistics

SUBPIXEL_OFFSETS = st.floats(0, 1)


def measure_single_instance(mask):
    mask = mask.astype(np.uint8)
    return {name: values[0] for name, values in measure_instances(mask, mask).items()}


@given(st.floats(10.2, 60), SUBPIXEL_OFFSETS, SUBPIXEL_OFFSETS)
def test_a_disc_of_at_least_twenty_pixels_in_diameter_is_measured_within_two_percent(radius, offset_y, offset_x):
    center_y = 64 + offset_y
    center_x = 64 + offset_x
    actual = measure_single_instance(draw_discs((130, 130), (center_y, center_x, radius)))
    for name in ("equivalent_diameter", "feret_max", "feret_min"):
        assert actual[name] == pytest.approx(2 * radius, rel=0.02)
    assert actual["perimeter"] == pytest.approx(2 * math.pi * radius, rel=0.02)
    assert 0.99 < actual["circularity"] <= 1
    assert (actual["centroid_y"], actual["centroid_x"]) == pytest.approx((center_y, center_x), abs=0.2)


@given(st.integers(1, 80), st.integers(8, 80))
def test_an_axis_aligned_rectangle_is_measured_exactly(height, width):
    actual = measure_single_instance(np.pad(np.ones((height, width)), 2))
    expected = {
        "area": height * width,
        "feret_max": math.hypot(height, width),
        "feret_min": min(height, width),
        "perimeter": 2 * (height + width),
        "aspect_ratio": max(height, width) / min(height, width),
        "border": False,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


@given(st.floats(24, 80), st.floats(24, 80), st.floats(0.1, 0.7), SUBPIXEL_OFFSETS)
def test_a_rotated_rectangle_is_measured_within_two_percent(height, width, angle, offset):
    y, x = np.indices((130, 130)) - 64 - offset
    rotated_x = x * math.cos(angle) + y * math.sin(angle)
    rotated_y = y * math.cos(angle) - x * math.sin(angle)
    actual = measure_single_instance((abs(rotated_x) < width / 2) & (abs(rotated_y) < height / 2))
    expected = {"area": height * width, "feret_max": math.hypot(height, width), "feret_min": min(height, width)}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=0.02)


@given(st.integers(0, 1000), st.sampled_from([2**24, 500]))
def test_measurements_of_irregular_instances_match_scikit_image(seed, strip_pixels):
    instance_ids = label(make_texture(seed, (96, 128)) // 64, background=1) * 1000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "MAX_STRIP_PIXELS", strip_pixels)
        actual = measure_instances(instance_ids, (instance_ids > 0).astype(np.uint8))
    properties = ("label", "area", "centroid", "perimeter_crofton", "solidity", "bbox")
    expected = regionprops_table(instance_ids // 1000, properties=properties)
    assert np.array_equal(actual["object"], 1000 * expected["label"])
    assert np.array_equal(actual["area"], expected["area"])
    assert actual["centroid_x"] == pytest.approx(expected["centroid-1"] + 0.5)
    touches_border = (
        (expected["bbox-0"] == 0) | (expected["bbox-1"] == 0) | (expected["bbox-2"] == 96) | (expected["bbox-3"] == 128)
    )
    assert np.array_equal(actual["border"], touches_border)

    is_concave = (expected["solidity"] < 0.75) & (expected["area"] > 60)
    assert is_concave.any()
    assert actual["perimeter"][is_concave] == pytest.approx(expected["perimeter_crofton"][is_concave])
    expected_feret_max = [
        pdist(np.argwhere(instance_ids == instance_id)).max() + 0.5 for instance_id in actual["object"][is_concave]
    ]
    assert actual["feret_max"][is_concave] == pytest.approx(expected_feret_max)

    assert (actual["feret_min"] <= actual["feret_max"]).all()
    assert (actual["feret_min"] > 0).all()
    assert (actual["circularity"] <= 1).all()
    assert all(np.isfinite(values).all() for values in actual.values())


def test_an_empty_mask_gives_empty_columns():
    empty_mask = np.zeros((5, 5), np.uint8)
    assert {len(values) for values in measure_instances(empty_mask, empty_mask).values()} == {0}


def test_size_statistics_equal_a_hand_calculation():
    """The squared diameters are 1, 4, 9 and 16, so the diameters up to 3 account for 47% of the area."""
    expected = {
        "d10": 1.3,
        "d50": 2.5,
        "d90": 3.7,
        "d10_area": 2,
        "d50_area": 4,
        "d90_area": 4,
        "sauter_mean": 100 / 30,
    }
    assert compute_size_statistics(np.array([3.0, 1, 4, 2])) == pytest.approx(expected)
