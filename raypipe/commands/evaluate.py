"""The `evaluate` command: score a trained model on labelled images."""

import logging
from contextlib import closing
from dataclasses import replace

import numpy as np

from raypipe.config import Overrides, load_config, parse_overrides
from raypipe.data.datasets.inspection import SampleInfo
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import IGNORE_INDEX
from raypipe.errors import InputError
from raypipe.inference.segmenter import load
from raypipe.metrics.scores import ScoreSummary, aggregate_metrics
from raypipe.model_store.locator import load_training_fingerprints
from raypipe.storage.filesystem import PathOrUri
from raypipe.utils.device import configure_malloc
from raypipe.utils.formatting import format_count
from raypipe.utils.progress import ItemProgressBar

logger = logging.getLogger(__name__)

INHERITED_DATA_KEYS = ("label_kind", "blank_masks", "crop_bottom")  # they default to their values in training


def evaluate(
    run: PathOrUri,
    data: PathOrUri | None = None,
    *,
    images: PathOrUri | None = None,
    masks: PathOrUri | None = None,
    tta: bool = False,
    set: Overrides = (),
) -> ScoreSummary:
    """Score a model on the labelled images that it was not trained on.

    If the dataset has a validation split (`data/val`), only that is scored. If the model was trained on every image,
    all are scored anyway. Images with weak labels are scored only if no selected image has ground truth.

    Args:
        run: Local path or S3 URI of a run directory, a model directory or a registry.
        data: The dataset directory.
        images: The directory of the images, as an alternative to `data`.
        masks: The masks or annotations of `images`.
        tta: Whether to apply test-time augmentation, which averages eight views of each image.
        set: Overrides of `data` settings, as `key=value` strings or a mapping with dotted keys.

    Returns:
        A dictionary with the keys of `ScoreSummary`. `held_out` is False if the scored images are training images.

    Raises:
        InputError: The model or the dataset is invalid, their classes do not match, or every pixel is ignored.
    """
    segmenter = load(run, tta=tta)
    model_metadata = segmenter.metadata
    training_data_config = model_metadata.provenance["config"]["data"]
    inherited_settings = {f"data.{key}": training_data_config[key] for key in INHERITED_DATA_KEYS}
    data_config = load_config("auto", inherited_settings | parse_overrides(set)).data
    dataset_scan = scan_and_validate_dataset(
        DatasetUris.from_paths(data, images, masks), data_config, model_metadata.labels
    )
    label_schema = dataset_scan.schema
    model_index_by_dataset_index = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
    model_index_by_dataset_index[: len(label_schema.classes)] = label_schema.map_class_indices(model_metadata.labels)

    samples, is_held_out = _select_evaluation_samples(dataset_scan, load_training_fingerprints(run))
    ground_truth_samples = [sample for sample in samples if not sample.pair.is_weak]
    if 0 < len(ground_truth_samples) < len(samples):
        logger.info(
            "Scoring %s with ground truth, and excluding the weak labels.",
            format_count(len(ground_truth_samples), "image"),
        )
        samples = ground_truth_samples
    preprocessing = model_metadata.preparation.model_copy(update={"crop_bottom": data_config.crop_bottom})

    configure_malloc()
    image_scores = []
    with closing(ItemProgressBar("scoring", len(samples))) as progress_bar:
        for sample in samples:
            image = preprocessing.read_and_preprocess(sample.pair.image.uri)
            mask = read_mask(sample.mask_source).crop_to_height(image.original_shape[0])
            true_instance_ids = label_schema.to_instance_ids(mask) if label_schema.label_kind == "objects" else None
            true_class_indices = model_index_by_dataset_index[label_schema.to_class_indices(mask)]
            if image_score := segmenter.evaluate_image(image, true_class_indices, true_instance_ids):
                image_scores.append(replace(image_score, weak=sample.pair.is_weak))
            progress_bar.advance(1)
    if not image_scores:
        raise InputError("The masks contain no labelled pixel to score. Check the ignore value in dataset.json.")
    summary = aggregate_metrics(image_scores, model_metadata.labels.classes)
    summary["held_out"] = is_held_out
    return summary


def _select_evaluation_samples(
    dataset_scan: DatasetScan, training_fingerprints: list[bytes]
) -> tuple[list[SampleInfo], bool]:
    """Return the samples to score, and whether they are disjoint from the model's training images."""
    sample_groups = dataset_scan.group_ids
    training_groups = dataset_scan.find_duplicate_groups(training_fingerprints)
    has_validation_split = any(sample.pair.is_validation for sample in dataset_scan.labeled)
    candidates = [
        (sample, group)
        for sample, group in zip(dataset_scan.labeled, sample_groups, strict=True)
        if sample.pair.is_validation == has_validation_split
    ]
    held_out_samples = [sample for sample, group in candidates if group not in training_groups]
    if not held_out_samples:
        logger.warning(
            "The model was trained on all of these images, so the scores are optimistic. "
            "Its validation scores are under held_out in its metrics.json."
        )
        return [sample for sample, _ in candidates], False
    if excluded_count := len(candidates) - len(held_out_samples):
        logger.info(
            "Excluding %s that the model was trained on, duplicates included.", format_count(excluded_count, "image")
        )
    return held_out_samples, True
