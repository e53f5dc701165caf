"""Identify samples by content, to find those that are new since a version. Touched or re-copied files are not new."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

from raypipe.data.datasets.layout import LABEL_DIRECTORY_NAMES, DatasetUris, discover_dataset_files
from raypipe.data.datasets.manifest import Manifest, Sample, SplitName
from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.data.labels.metadata import CLASS_LIST_FILES
from raypipe.data.labels.schema import LabelSchema
from raypipe.errors import InputError
from raypipe.model_store.registry import NewImageCounts
from raypipe.storage import filesystem

COMPRESSED_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".mp4", ".m4v", ".mkv", ".mov", ".webm")
TRAINING_SPLITS: tuple[SplitName, ...] = ("train", "unlabeled")
# Must remain a plain tuple: its repr is hashed into digests that are stored in the registry.
SampleKey = tuple[object, ...]


def compute_digest(items: Iterable[object]) -> str:
    """Return an order-independent hash of the reprs of `items`."""
    return hashlib.sha256("\n".join(sorted(map(ascii, items))).encode()).hexdigest()[:24]


def compute_listing_digest(sources: DatasetUris) -> str:
    """Return a hash that changes when a dataset file is added, removed or written. No image is opened."""
    layout = discover_dataset_files(sources)
    files = list(layout.unlabeled)
    metadata_directories = set(layout.metadata_directories)
    for split in filter(None, (layout.training, layout.validation)):
        files += [*split.images, *split.masks, *split.instance_masks]
        files += [*split.annotation_files, *split.extra_annotation_files]
        parent_directory, _, directory_name = (split.label_uri or "").rpartition("/")
        if directory_name.lower() in LABEL_DIRECTORY_NAMES:
            metadata_directories.add(parent_directory)
    for directory in metadata_directories:
        files += _list_metadata_files(directory)
    return compute_digest([*((file.uri, file.size, file.etag) for file in files), *layout.validation_names])


def compute_content_digest(manifest: Manifest) -> str:
    """Return a hash of the labelled and unlabelled training samples."""
    return compute_digest(collect_sample_keys(manifest, TRAINING_SPLITS))


def get_sample_key(sample: Sample) -> SampleKey:
    """Identify a labelled image by its pixel digests. An unlabelled one is not decoded, so file metadata is used."""
    if sample.mask_uri:
        return sample.digest, sample.mask_digest, sample.weak
    file_uri, frame_index = parse_frame_uri(sample.uri)
    # A local file's ETag is its modification time. Use it only where different content is likely to have the same size.
    is_identified_by_size = not filesystem.is_s3(file_uri) and file_uri.lower().endswith(COMPRESSED_SUFFIXES)
    etag = None if is_identified_by_size else sample.etag
    # Which frames of a video are listed depends on the number of videos, so all frames have the key of their file.
    name = sample.name if frame_index is None else sample.name[:-7]
    return name, sample.size, etag


def collect_sample_keys(
    manifest: Manifest | None, splits: tuple[SplitName, ...] = get_args(SplitName)
) -> set[SampleKey]:
    return set(map(get_sample_key, manifest.filter_by_split(*splits))) if manifest else set()


def mark_new_samples(manifest: Manifest, previous_manifest: Manifest | None) -> Manifest:
    """Set `Sample.new` on the samples that `previous_manifest` lacks, or that moved from validation to training."""
    previous_training_keys = collect_sample_keys(previous_manifest, TRAINING_SPLITS)
    all_previous_keys = collect_sample_keys(previous_manifest)
    samples = []
    for sample in manifest.samples:
        previous_keys = previous_training_keys if sample.role in TRAINING_SPLITS else all_previous_keys
        samples.append(sample if get_sample_key(sample) in previous_keys else replace(sample, new=True))
    return replace(manifest, samples=samples)


def count_new_images(manifest: Manifest) -> NewImageCounts:
    """Count the new samples that training can use."""
    new_splits = [sample.role for sample in manifest.samples if sample.new]
    return NewImageCounts(labeled=new_splits.count("train"), unlabeled=new_splits.count("unlabeled"))


def validate_label_compatibility(
    schema: LabelSchema, crop_bottom: int, model_metadata: dict[str, Any], missing_classes: Sequence[str] = ()
) -> None:
    """Raise `InputError` if a candidate's scores would not be comparable with those of the current model.

    Args:
        schema: The candidate's label schema.
        crop_bottom: The candidate's `data.crop_bottom`.
        model_metadata: The parsed `model.json` of the current model.
        missing_classes: The current model's classes that no longer occur in any label.
    """
    model_schema = LabelSchema.model_validate(model_metadata["labels"])
    model_crop_bottom = model_metadata["preparation"]["crop_bottom"]
    if crop_bottom != model_crop_bottom:
        raise InputError(
            f"The registry's evaluation set has data.crop_bottom={model_crop_bottom}, and its images would not be "
            f"recognised with {crop_bottom}. Keep that value, or start a new registry."
        )
    if missing_classes or not schema.is_equivalent_to(model_schema):
        raise InputError(
            "The classes have changed, so the scores of versions could not be compared.\n"
            f"  The labels are of {schema.label_kind}: {_format_classes(schema, missing_classes)}\n"
            f"  The current model's are of {model_schema.label_kind}: {_format_classes(model_schema)}\n"
            "Correct the labels, or start a new registry for the new classes."
        )


def _format_classes(schema: LabelSchema, excluded_names: Sequence[str] = ()) -> str:
    return ", ".join(
        f"{label_class.name} ({schema.format_mask_value(label_class)})"
        for label_class in schema.classes
        if label_class.name not in excluded_names
    )


def _list_metadata_files(directory: str) -> list[filesystem.FileInfo]:
    files, _ = filesystem.list_directory(directory)
    return [file for file in files if file.path in (*CLASS_LIST_FILES, "dataset.json")]
