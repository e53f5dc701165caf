"""Instance segmentation from training to evaluation."""

import numpy as np
from skimage.measure import label
from support import TINY_SETTINGS, make_texture, save_image
from support.instance_masks import create_touching_discs

import raypipe
from raypipe.data.labels.instance_targets import compute_instance_targets


def test_a_trained_model_separates_touching_instances(tmp_path):
    for seed in range(10):
        instance_ids = create_touching_discs(seed, image_size=120)
        directory = tmp_path / ("data" if seed < 8 else "test")
        distance_transform = compute_instance_targets(instance_ids)[..., 0]
        intensity = (60 + 100 * (instance_ids > 0) + 0.2 * distance_transform).astype(np.uint8)
        save_image(directory / f"images/{seed}.png", intensity + make_texture(seed, instance_ids.shape) // 8)
        is_unlabeled = 4 <= seed < 8
        if not is_unlabeled:
            save_image(directory / f"masks/{seed}.png", instance_ids)
    overrides = {**TINY_SETTINGS, "data.label_kind": "objects"}
    raypipe.train(tmp_path / "data", tmp_path / "run", steps=150, local=True, set=overrides)
    scores = raypipe.evaluate(tmp_path / "run", tmp_path / "test")
    assert label(instance_ids > 0).max() < instance_ids.max() / 2  # connected components alone would fail
    assert scores["object_f1"] > 0.9
    assert abs(scores["d50_error"]) < 0.05
