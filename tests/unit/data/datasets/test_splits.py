"""The assignment of samples to folds."""

import numpy as np
import pytest
from support import make_texture, save_image, write_image_mask_pairs, write_video

from raypipe import InputError
from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.data.datasets.splits import build_manifest


def build_fold_manifest(data_directory, fold_count):
    return build_manifest(
        scan_and_validate_dataset(DatasetUris.from_paths(data_directory), DataConfig()), "auto", fold_count=fold_count
    )


def test_a_video_is_in_one_fold_with_its_unlabeled_frames(tmp_path):
    mask = (make_texture(0) > 128).astype(np.uint8)
    write_image_mask_pairs(tmp_path, [mask] * 2)
    write_video(tmp_path / "images/clip.avi", [make_texture(seed) for seed in range(10, 14)])
    save_image(tmp_path / "masks/clip_000000.png", mask)
    save_image(tmp_path / "masks/clip_000002.png", mask)
    manifest = build_fold_manifest(tmp_path, 2)
    first_splits, second_splits = (
        {sample.name: sample.role for sample in manifest.select_fold(fold).samples} for fold in (1, 2)
    )
    assert [first_splits[f"clip_00000{index}"] for index in range(4)] == ["held-out", "excluded"] * 2
    assert (first_splits["0"], second_splits["0"], second_splits["1"], second_splits["clip_000001"]) == (
        "train",
        "held-out",
        "held-out",
        "unlabeled",
    )
    with pytest.raises(InputError, match="Use --folds 3 or fewer"):
        build_fold_manifest(tmp_path, 4)
