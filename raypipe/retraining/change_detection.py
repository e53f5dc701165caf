"""Compare a dataset with a registry, and decide whether it has changed enough to retrain. Does not import torch."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass

from raypipe.config import Config, DataConfig
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.manifest import Manifest, Sample
from raypipe.data.datasets.scan import DatasetScan, scan_and_validate_dataset
from raypipe.data.datasets.splits import DEFAULT_VALIDATION_FRACTION, build_manifest
from raypipe.data.labels.schema import LabelSchema
from raypipe.errors import AccessDeniedError, InputError
from raypipe.model_store.locator import (
    get_pre_refit_model_uri,
    load_training_fingerprints,
    overlaps_training_set,
    read_model_metadata,
)
from raypipe.model_store.registry import ModelVersion, Registry, RegistryIndex
from raypipe.retraining import changes
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_count

logger = logging.getLogger(__name__)

# The `data` settings that are taken from the current version when they have their default value.
INHERITED_DATA_KEYS = ("label_kind", "blank_masks", "background", "pixel_size", "crop_bottom")


@dataclass(frozen=True)
class RetrainOptions:
    """The user's options for one retraining attempt."""

    sources: DatasetUris
    config: Config
    min_new_images: int  # 0 forces training
    cold_start: bool
    renew_evaluation_set: bool
    init_model_uri: str | None  # used only for the first version


@dataclass(frozen=True)
class DatasetChanges:
    """A dataset that needs retraining, with the inputs of that training run."""

    config: Config  # includes the inherited `data` settings
    dataset: DatasetScan
    manifest: Manifest  # with `Sample.new` set
    listing_digest: str
    init_model_uri: str | None  # None for a cold start


@dataclass(frozen=True)
class SkipDecision:
    """The dataset has not changed enough to retrain."""

    reason: str


def detect_dataset_changes(
    registry: Registry, index: RegistryIndex, options: RetrainOptions
) -> DatasetChanges | SkipDecision:
    """Return the changes to train on, or the reason to skip training.

    The last skip reason is cached in the registry, so that an unchanged dataset is not decoded again.
    """
    listing_digest = changes.compute_listing_digest(options.sources)
    # Ancestors are excluded: data that reverts to an ancestor's state (a restored label) is new to the current version.
    ancestor_numbers = index.get_ancestor_numbers()
    attempted_versions = [
        version
        for version in index.versions
        if version.listing and version.verdict != "outrun" and version.version not in ancestor_numbers
    ]
    matching_versions = [version for version in attempted_versions if version.listing == listing_digest]
    if options.min_new_images and matching_versions:
        return SkipDecision(f"Nothing is new since version {matching_versions[-1].version}")

    cache_uri = f"{registry.uri}/last-look.json"
    cache_key = changes.compute_digest(
        [(listing_digest, index.current, len(index.versions), options.min_new_images, options.config.data)]
    )
    cache_content, _ = filesystem.read_with_etag(cache_uri)
    if cached_reason := json.loads(cache_content or "{}").get(cache_key):
        return SkipDecision(str(cached_reason))

    dataset_changes = _scan_for_changes(registry, index, options, listing_digest)
    manifest = dataset_changes.manifest
    if index.current and options.min_new_images:
        skip_reason = _get_skip_reason(registry, index, attempted_versions, manifest, options.min_new_images)
        if skip_reason:
            with suppress(AccessDeniedError):
                filesystem.write_bytes(cache_uri, json.dumps({cache_key: skip_reason}).encode())
            return SkipDecision(skip_reason)
    _validate_evaluation_set_availability(index, options, manifest)
    return dataset_changes


def _validate_evaluation_set_availability(index: RegistryIndex, options: RetrainOptions, manifest: Manifest) -> None:
    if (options.renew_evaluation_set or not index.held_out) and not manifest.get_validation_samples():
        message = "Versions are compared on an evaluation set, and there is no labelled image to hold out"
        if index.current or options.init_model_uri:
            message += " that the initial model has not been trained on"
        raise InputError(f"{message}. Label a few more, or put some in val/.")
    if index.current and not (index.held_out or options.renew_evaluation_set):
        raise InputError(
            f"Version {index.current} was added without an evaluation set, so the promotion check would use the new "
            "labels. Check them, and then run this once with --renew-held-out."
        )


def _scan_for_changes(
    registry: Registry, index: RegistryIndex, options: RetrainOptions, listing_digest: str
) -> DatasetChanges:
    config = options.config
    current_version = index.get_current_version()
    current_directory = registry.get_version_directory(current_version) if current_version else None
    init_model_uri = get_pre_refit_model_uri(current_directory) if current_directory else options.init_model_uri
    model_metadata = read_model_metadata(init_model_uri) if init_model_uri else {}
    if current_directory:
        defaults = DataConfig()
        default_keys = [key for key in INHERITED_DATA_KEYS if getattr(config.data, key) == getattr(defaults, key)]
        config = config.with_overrides(
            {f"data.{key}": model_metadata["provenance"]["config"]["data"][key] for key in default_keys}
        )
    expected_schema = LabelSchema.model_validate(model_metadata["labels"]) if model_metadata else None
    dataset = scan_and_validate_dataset(options.sources, config.data, expected_schema)
    previous_manifest = None
    if current_directory:
        previous_manifest = Manifest.read_if_exists(current_directory)
        missing_classes = _find_missing_classes(dataset, previous_manifest)
        changes.validate_label_compatibility(dataset.schema, config.data.crop_bottom, model_metadata, missing_classes)

    training_fingerprints = load_training_fingerprints(init_model_uri) if init_model_uri else []
    evaluation_manifest = None
    if index.held_out and not options.renew_evaluation_set:
        evaluation_manifest = Manifest.read_if_exists(f"{registry.uri}/{index.held_out}")
    if evaluation_manifest:
        evaluation_samples = evaluation_manifest.samples
    else:
        evaluation_samples = _select_evaluation_samples(dataset, config, training_fingerprints)

    if current_version:
        # Folds validate on images that the current model was trained on, so they cannot warm-start from it.
        cold_start = options.cold_start or config.train.folds > 1
        if not cold_start and init_model_uri and overlaps_training_set(init_model_uri, evaluation_samples):
            logger.warning(
                "Version %d was trained on the evaluation set, so there is no warm start.", current_version.version
            )
            cold_start = True
        if cold_start:
            init_model_uri = None
            training_fingerprints = []

    manifest = build_manifest(dataset, 0, training_fingerprints, config.train.folds, evaluation_samples)
    if evaluation_manifest:
        changed_keys = changes.collect_sample_keys(evaluation_manifest) - changes.collect_sample_keys(manifest)
        if changed_keys:
            logger.warning(
                "%d of the evaluation set's images or labels were changed or removed in the dataset. "
                "Versions are scored on the registry's copies.",
                len(changed_keys),
            )
    manifest = changes.mark_new_samples(manifest, previous_manifest)
    return DatasetChanges(config, dataset, manifest, listing_digest, init_model_uri)


def _select_evaluation_samples(
    dataset: DatasetScan, config: Config, training_fingerprints: list[bytes]
) -> list[Sample]:
    """Select the permanent evaluation set. It is also required with very few labels and with cross-validation."""
    samples = build_manifest(dataset, config.data.held_out, training_fingerprints).filter_by_split("held-out")
    if not samples and config.data.held_out == "auto":
        return build_manifest(dataset, DEFAULT_VALIDATION_FRACTION, training_fingerprints).filter_by_split("held-out")
    return samples


def _find_missing_classes(dataset: DatasetScan, previous_manifest: Manifest | None) -> list[str]:
    """Return the names of the classes that had pixels in `previous_manifest` and have none in `dataset`."""
    if not previous_manifest or len(previous_manifest.scheme.classes) != len(dataset.schema.classes):
        return []
    counts_by_sample = [sample.class_pixels for sample in previous_manifest.samples if sample.class_pixels]
    counts_by_class = zip(*counts_by_sample, strict=True)
    return [
        label_class.name
        for label_class, pixel_count, previous_counts in zip(
            dataset.schema.classes, dataset.count_class_pixels(), counts_by_class, strict=True
        )
        if any(previous_counts) and not pixel_count
    ]


def _get_skip_reason(
    registry: Registry,
    index: RegistryIndex,
    attempted_versions: list[ModelVersion],
    manifest: Manifest,
    min_new_images: int,
) -> str | None:
    """Return why `manifest` does not justify retraining, or None if it does."""
    new_image_counts = changes.count_new_images(manifest)
    new_count = new_image_counts.labeled + new_image_counts.unlabeled
    if new_count < min_new_images:
        if new_count:
            reason = f"Only {new_count:,} of the {min_new_images:,} images that --min-new asks for are new"
        else:
            reason = "Nothing is new"
        reason += f" since version {index.current}"
        if new_validation_count := sum(sample.new for sample in manifest.samples) - new_count:
            reason += f", but for {format_count(new_validation_count, 'held-out image')}"
        return reason

    content_digest = changes.compute_content_digest(manifest)
    if matching_versions := [version for version in attempted_versions if version.content == content_digest]:
        return f"Version {matching_versions[-1].version} was trained on this data already"

    if attempted_versions and attempted_versions[-1].version != index.current:
        last_candidate = attempted_versions[-1]
        if candidate_manifest := Manifest.read_if_exists(registry.get_version_directory(last_candidate)):
            sample_keys = changes.collect_sample_keys(manifest, changes.TRAINING_SPLITS)
            candidate_keys = changes.collect_sample_keys(candidate_manifest, changes.TRAINING_SPLITS)
            # Removals count as changes here: deleting the files that degraded the last candidate justifies a retry.
            if len(sample_keys ^ candidate_keys) < min_new_images:
                return f"Too little has changed since version {last_candidate.version}"
    return None
