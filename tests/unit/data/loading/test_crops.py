from dataclasses import replace
from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_texture, save_image

from raypipe.config import AugmentConfig
from raypipe.data.images.near_duplicates import compute_fingerprint, stack_fingerprints
from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.labels.masks import MaskSource
from raypipe.data.labels.schema import LabelClass, LabelSchema
from raypipe.data.loading.crops import CropExtractor, CropSource
from raypipe.data.loading.sampler import CropBatchSampler
from raypipe.utils.prefetch import map_with_prefetch

LABEL_SCHEMA = LabelSchema(kind="classes", classes=tuple(LabelClass(id=i, name=str(i), value=i) for i in range(2)))


def create_extractor(scale=1, validation_images=(), **augment_options):
    fingerprints = stack_fingerprints(compute_fingerprint(image[..., None]) for image in validation_images)
    return CropExtractor(
        PreprocessingConfig(channels=1, scale=scale),
        LABEL_SCHEMA,
        AugmentConfig(**augment_options),
        64,
        0,
        fingerprints,
    )


def write_labeled_source(directory, mask):
    image = save_image(directory / "image.png", mask * 200 + 20)
    return CropSource(
        image, "", MaskSource(save_image(directory / "mask.png", mask)), class_pixels=tuple(np.bincount(mask.ravel()))
    )


@given(st.integers(20, 200), st.integers(20, 200), st.sampled_from([0.5, 1, 1.5]), st.integers(0, 100))
def test_image_and_target_stay_aligned_at_any_size(tmp_path_factory, height, width, scale, seed):
    rows, columns = np.indices((height, width))
    source = write_labeled_source(tmp_path_factory.mktemp("pair"), ((rows // 15 + columns // 17) % 2).astype(np.uint8))
    batch = create_extractor(scale).extract_crops({source: [None, 0, 1]}, seed)
    assert batch["image"].shape == batch["target_channels"].shape == (3, 64, 64, 1)
    assert ((batch["image"] > 0) == batch["target_channels"]).mean() > 0.9


def test_without_zoom_or_free_rotation_crops_are_exact_copies(tmp_path):
    source = write_labeled_source(tmp_path, (make_texture(0, (128, 128)) > 128).astype(np.uint8))
    batch = create_extractor(tilt=0, zoom=1).extract_crops({source: [None] * 20}, 0)
    assert len(np.unique(batch["image"])) == 2
    assert np.array_equal(batch["image"] > 0, batch["target_channels"])


def test_a_rare_class_is_oversampled(tmp_path):
    mask = np.zeros((600, 600), np.uint8)
    mask[400:408, 100:108] = 1
    sources = [write_labeled_source(tmp_path, mask)]
    hit_rates = [
        next(
            CropBatchSampler(map_with_prefetch).iter_batches(
                create_extractor(rare_classes=probability), sources, [], 200, [0]
            )
        )["target_channels"]
        .any((1, 2, 3))
        .mean()
        for probability in (0, 0.5)
    ]
    assert hit_rates[0] < 0.06
    assert 0.35 < hit_rates[1] < 0.6


def test_corrupt_images_and_duplicates_of_validation_images_are_skipped(tmp_path):
    (tmp_path / "broken.png").write_bytes(b"\x89PNG")
    paths = [
        str(tmp_path / "broken.png"),
        save_image(tmp_path / "copy.jpg", make_texture(1)),
        save_image(tmp_path / "good.png", make_texture(2)),
    ]
    sampler = CropBatchSampler(map_with_prefetch)
    batches = sampler.iter_batches(
        create_extractor(validation_images=[make_texture(1)]), [CropSource(path, "") for path in paths], [], 100, [0]
    )
    for batch in islice(batches, 8):
        assert batch["uri"].tolist() == [paths[2]] * 100
    assert sampler.skipped_images.keys() == set(paths[:2])


def test_threaded_reading_gives_the_same_crops_and_tiles(tmp_path):
    (tmp_path / "3.png").write_bytes(b"\x89PNG")
    paths = [
        save_image(tmp_path / f"{index}.png", make_texture(index)) if index != 3 else str(tmp_path / "3.png")
        for index in range(9)
    ]
    target_classes_by_source = {CropSource(path, ""): [None, None] for path in paths}
    serial_extractor = create_extractor()
    threaded_extractor = replace(create_extractor(), reader_count=4)
    np.testing.assert_equal(
        threaded_extractor.extract_crops(target_classes_by_source, 0),
        serial_extractor.extract_crops(target_classes_by_source, 0),
    )
    np.testing.assert_equal(
        threaded_extractor.extract_tiles([*target_classes_by_source], 0),
        serial_extractor.extract_tiles([*target_classes_by_source], 0),
    )


def test_pseudo_labels_generated_at_another_scale_are_aligned(tmp_path):
    image = make_texture(0, (96, 96))
    foreground_mask = (
        np.asarray(Image.fromarray(image).resize((192, 192), Image.Resampling.BILINEAR))[20:180, 32:] > 128
    ).astype(np.uint8)
    labels = save_image(tmp_path / "labels.png", np.concatenate([foreground_mask] * 3))
    source = CropSource(save_image(tmp_path / "a.png", image), "", None, labels, (20, 32, 160, 160), scale=2)
    batch = create_extractor(tilt=0, zoom=1).extract_crops({source: [None] * 8}, 0)
    assert ((batch["image"][..., 0] > 0) == batch["target_channels"][..., 0]).mean() > 0.85
