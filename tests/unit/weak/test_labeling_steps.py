"""The components of weak labelling: marker detection, the watershed, SAM, and mask merging."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label
from support import draw_discs
from support.froth import (
    build_tiny_sam,
    compute_bounding_boxes,
    generate_bubbles,
    render_froth,
    render_instance_ids,
)

from raypipe.data.images.preprocessing import IMAGENET_MEAN_STD
from raypipe.weak.labeler import convert_to_rgb
from raypipe.weak.markers import compute_highlight_fraction, find_markers, run_watershed
from raypipe.weak.merge import InstanceMask, erode_instances, merge_instance_masks
from raypipe.weak.sam import SamPredictor, load_sam

LARGE_IMAGE_SHAPE = (384, 480)


@pytest.mark.parametrize("seed", range(3))
def test_every_bubble_has_one_marker_at_any_bit_depth_exposure_and_resolution(seed):
    circles = generate_bubbles(seed, LARGE_IMAGE_SHAPE)
    image = render_froth(circles, LARGE_IMAGE_SHAPE)
    for pixels, scale in (
        (image, 1),
        (image // 3, 1),
        (image.astype(np.uint16) * 257, 1),
        (np.kron(image, np.ones((3, 3), np.uint8)), 3),
    ):
        markers = find_markers(pixels[..., None])
        ids_at_markers = markers.sample_at_centers(render_instance_ids(scale * circles, pixels.shape))
        assert sorted(ids_at_markers) == list(range(1, len(circles) + 1))


@pytest.mark.parametrize(
    "pixels", [np.zeros((40, 50)), np.full((1, 1), 9), np.random.default_rng(0).normal(99, 6, (200, 300))]
)
def test_empty_frame_has_no_markers_and_no_instances(pixels):
    markers = find_markers(pixels.astype(np.uint8)[..., None])
    assert not len(markers.centers)
    assert not run_watershed(markers).any()


def test_watershed_separates_touching_bubbles_and_excludes_the_background():
    circles = np.array([[100, 100, 14], [100, 127, 14]])
    instance_ids = run_watershed(find_markers(render_froth(circles, LARGE_IMAGE_SHAPE)[..., None]))
    assert len({0, instance_ids[100, 104], instance_ids[100, 123]}) == 3
    assert not instance_ids[:, 200:].any()


def test_highlight_fraction_distinguishes_specular_from_matte_objects():
    circles = generate_bubbles(0, LARGE_IMAGE_SHAPE)
    specular_markers = find_markers(render_froth(circles, LARGE_IMAGE_SHAPE, has_highlights=True)[..., None])
    matte_markers = find_markers(render_froth(circles, LARGE_IMAGE_SHAPE, has_highlights=False)[..., None])
    assert compute_highlight_fraction(specular_markers, compute_bounding_boxes(circles)) > 0.9
    assert compute_highlight_fraction(matte_markers, compute_bounding_boxes(circles)) < 0.1


def test_smaller_mask_takes_precedence_and_secondary_mask_gets_only_unassigned_pixels():
    large_instance = InstanceMask(0, 0, np.ones((10, 10), bool))
    small_instance = InstanceMask(2, 2, np.ones((3, 3), bool))
    secondary_instance = InstanceMask(8, 8, np.ones((6, 6), bool))
    instances = [large_instance, small_instance, large_instance]
    instance_ids = merge_instance_masks((20, 20), instances, [secondary_instance])
    assert np.bincount(instance_ids.ravel())[1:].tolist() == [9, 100 - 9, 36 - 4]


def test_merging_fills_holes_and_keeps_only_the_largest_component():
    mask = np.zeros((10, 10), bool)
    mask[:6, :6] = True
    mask[8:, 8:] = True
    mask[2:4, 2:4] = False
    assert merge_instance_masks((10, 10), [InstanceMask(0, 0, mask)], []).sum() == 36


def test_erosion_by_one_fifth_leaves_a_disc_of_four_fifths_the_radius():
    assert erode_instances(draw_discs((120, 120), (60, 60, 50)), 0.2).sum() == pytest.approx(np.pi * 40**2, rel=0.04)


@given(st.lists(st.tuples(st.integers(0, 48), st.integers(0, 48), st.integers(2, 20)), min_size=1, max_size=8))
def test_merged_instances_are_connected_and_eroded_instances_never_touch(circles):
    instances = [InstanceMask(0, 0, draw_discs((48, 48), circle) > 0) for circle in circles]
    instance_ids = merge_instance_masks((48, 48), instances, [])
    assert label(instance_ids, connectivity=2).max() == instance_ids.max()
    component_ids = label(erode_instances(instance_ids, 0.2), connectivity=1)
    for component_id in range(1, component_ids.max() + 1):
        (instance_id,) = np.unique(instance_ids[component_ids == component_id])
        assert instance_id != 0


def test_box_that_spans_the_whole_embedding_gives_the_same_mask_as_transformers():
    model = build_tiny_sam()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    rgb = convert_to_rgb(render_froth(generate_bubbles(0), (192, 256))[..., None])
    box = [4.0, 6.0, 250.0, 180.0]
    sam = SamPredictor(model)
    (instance,) = sam.decode_masks(sam.compute_embedding(rgb), np.array([box]))

    mean, std = IMAGENET_MEAN_STD
    padded_image = np.pad((rgb / 255 - mean) / std, ((0, 64), (0, 0), (0, 0)))
    model_input = torch.tensor(padded_image, dtype=torch.float32).permute(2, 0, 1)[None]
    with torch.no_grad():
        logits = model(model_input, input_boxes=torch.tensor([[box]]), multimask_output=False).pred_masks[0]
    expected = torch.nn.functional.interpolate(logits, (256, 256), mode="bilinear")[0, 0, :192].numpy() > 0
    assert 0.02 < expected.mean() < 0.98
    assert (instance.mask == expected).mean() > 0.995


def test_small_boxes_in_a_large_image_are_tiled_and_keep_their_coordinates_and_order(stub_sam_settings, monkeypatch):
    sam = load_sam(stub_sam_settings["weak.sam"])
    input_widths = []
    original_compute_embedding = sam.compute_embedding

    def record_and_compute_embedding(rgb):
        input_widths.append(rgb.shape[1])
        return original_compute_embedding(rgb)

    monkeypatch.setattr(sam, original_compute_embedding.__name__, record_and_compute_embedding)
    boxes = np.array([[900.0, 500, 910, 510], [100, 100, 300, 300], [250, 20, 260, 30]])
    instances = sam(np.zeros((600, 1024, 3), np.uint8), boxes)
    origins_and_areas = [(instance.left, instance.top, instance.mask.sum()) for instance in instances]
    assert origins_and_areas == [(898, 498, 196), (70, 70, 260**2), (248, 18, 196)]
    assert len(input_widths) == 3
    assert input_widths[0] == 1024
    assert max(input_widths[1:]) < 300


def test_rgb_conversion_preserves_sparse_dark_objects_on_white():
    image = np.full((400, 400, 1), 255, np.uint8)
    image[100:115, 100:115] = 40
    rgb = convert_to_rgb(image)
    assert rgb[0, 0, 0] == 255
    assert rgb[105, 105, 0] == 0
