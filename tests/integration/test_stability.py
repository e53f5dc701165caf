"""The `stability` command and its temporal consistency metrics."""

import json
import sys

import numpy as np
import pytest
import torch
from support import run_command, save_image, write_video
from support.froth import generate_bubbles, render_froth, render_instance_ids
from torchvision.models.optical_flow import raft_small

import raypipe
from raypipe import InputError
from raypipe.metrics.stability import SegmentedFrame, compare_frames

FRAME_SHAPE = (192, 256)
DISPLACEMENT_PER_FRAME = np.array([2, 5, 0])  # of a circle's row, column and radius
CIRCLES_PER_FRAME = [generate_bubbles(0, (176, 230)) + frame_index * DISPLACEMENT_PER_FRAME for frame_index in range(4)]


@pytest.fixture
def video_path(tmp_path):
    return write_video(tmp_path / "cell.avi", [render_froth(circles, FRAME_SHAPE) for circles in CIRCLES_PER_FRAME])


def write_masks(directory, masks, name_template="cell_{:06}"):
    for frame_index, mask in enumerate(masks):
        save_image(directory / f"{name_template.format(frame_index)}.png", mask)
    return directory


def test_frame_pair_scores_match_a_hand_calculation():
    previous_ids = np.zeros((10, 20), np.int32)
    previous_ids[:, 2:8] = 1
    previous_ids[0, 16] = 2
    current_ids = np.zeros((10, 20), np.int32)
    current_ids[:, 5:11] = 1
    current_ids[0, 19] = 2
    # Rows, then columns: two markers in instance 1, one in instance 2, and two in the background.
    marker_coordinates = np.array([[5, 6, 0, 9, 9], [6, 7, 19, 15, 0]])
    grayscale = np.full((10, 20), 9, np.uint8)
    grayscale[9, 0] = 3  # the last marker changes by only three grey levels, so it does not count as moving
    flow_vectors = iter([(-3, 0), (-3, -4)])
    result = compare_frames(
        SegmentedFrame(np.zeros_like(grayscale), 255, previous_ids, marker_coordinates),
        SegmentedFrame(grayscale, 255, current_ids, marker_coordinates),
        lambda *_: np.full((10, 20, 2), next(flow_vectors), np.float32),
    )
    assert result.mask_iou == 30 / 92
    assert result.warped_mask_iou == 1
    assert result.flow_similarity == pytest.approx(3 / 5)
    assert (result.moving_marker_count, result.covered_marker_count, result.exclusive_marker_count) == (4, 3, 1)


def test_ground_truth_masks_are_consistent_after_warping_and_flickering_masks_are_not(video_path, tmp_path):
    ground_truth = [render_instance_ids(circles, FRAME_SHAPE) for circles in CIRCLES_PER_FRAME]
    masks_directory = write_masks(tmp_path / "objects", ground_truth)
    result = run_command(sys.executable, "-m", "raypipe", "stability", video_path, masks_directory, "--json")
    scores = json.loads(result.stdout)
    assert scores["temporal_consistency"] < 0.7
    assert scores["warped_temporal_consistency"] > 0.9
    assert scores["optical_flow_similarity"] > 0.9
    assert min(scores["object_recall"], scores["markers_with_own_object"]) > 0.95
    assert (scores["pairs"], scores["frame_step"]) == (3, 1)

    flickering_masks = [
        255 * ((instance_ids > 0) & (instance_ids % 2 == frame_index % 2)).astype(np.uint8)
        for frame_index, instance_ids in enumerate(ground_truth)
    ]
    flickering_scores = raypipe.stability(video_path, write_masks(tmp_path / "flicker", flickering_masks, "frame_{}"))
    assert flickering_scores["warped_temporal_consistency"] < 0.1
    assert flickering_scores["object_recall"] == pytest.approx(0.5, abs=0.1)


def test_all_foreground_mask_scores_zero_for_markers_with_own_object(video_path, tmp_path):
    masks_directory = write_masks(tmp_path / "masks", [np.full(FRAME_SHAPE, 255, np.uint8)] * 4)
    scores = raypipe.stability(video_path, masks_directory)
    assert (scores["temporal_consistency"], scores["object_recall"], scores["markers_with_own_object"]) == (1, 1, 0)


def test_outputs_of_weak_label_and_predict_are_accepted(video_path, trained_run, tmp_path):
    raypipe.weak_label(video_path, tmp_path / "weak", every=2, set={"weak.sam": "none"})
    scores = raypipe.stability(video_path, tmp_path / "weak")
    assert (scores["pairs"], scores["frame_step"], scores["markers_with_own_object"]) == (1, 2, 1)
    assert raypipe.stability(tmp_path / "weak/images", tmp_path / "weak") == scores
    raypipe.predict(trained_run, video_path, tmp_path / "predicted")
    assert raypipe.stability(video_path, tmp_path / "predicted")["pairs"] == 3


def test_raft_is_loaded_from_a_torchvision_checkpoint(video_path, tmp_path):
    ground_truth = [render_instance_ids(circles, FRAME_SHAPE) for circles in CIRCLES_PER_FRAME[:2]]
    masks_directory = write_masks(tmp_path / "objects", ground_truth)
    torch.save(raft_small().state_dict(), tmp_path / "raft.pth")
    raft_scores = raypipe.stability(video_path, masks_directory, raft=tmp_path / "raft.pth")
    dis_scores = raypipe.stability(video_path, masks_directory)
    assert raft_scores["flow"] == "RAFT"
    assert raft_scores["temporal_consistency"] == dis_scores["temporal_consistency"]
    assert raft_scores["warped_temporal_consistency"] != dis_scores["warped_temporal_consistency"]
    with pytest.raises(InputError, match="does not hold torchvision's RAFT"):
        raypipe.stability(video_path, masks_directory, raft=tmp_path / "missing.pth")


@pytest.mark.parametrize(
    ("mask_count", "shape", "name_template", "expected_message"),
    [
        (1, FRAME_SHAPE, "cell_{:06}", "two frames"),
        (2, FRAME_SHAPE, "other_{:06}", "No mask name matches a frame"),
        (2, (96, 128), "cell_{:06}", "is 256x192, and its mask 128x96"),
    ],
)
def test_mismatched_masks_raise_input_error(video_path, tmp_path, mask_count, shape, name_template, expected_message):
    masks_directory = write_masks(tmp_path / "masks", [np.tri(*shape, dtype=np.uint8)] * mask_count, name_template)
    with pytest.raises(InputError, match=expected_message):
        raypipe.stability(video_path, masks_directory)
