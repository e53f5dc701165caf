"""Option validation and start-up summaries that several commands share. Does not import torch."""

from dataclasses import asdict
from typing import Any

from raypipe.config import Config, iter_config_keys
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.datasets.scan import DatasetScan
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri
from raypipe.storage.output_checks import validate_not_file
from raypipe.utils.formatting import format_count


def validate_worker_count(worker_count: int | None, local: bool) -> None:
    if worker_count is not None and (worker_count < 1 or (local and worker_count > 1)):
        raise InputError("--workers must be 1 or more, and 1 with --local, which runs in a single process.")


def resolve_output_directory(output_path: PathOrUri | None, sources: DatasetUris, option_name: str = "--out") -> str:
    """Resolve an output directory, which must be outside the dataset. `option_name` is used in error messages."""
    if output_path is None:
        raise InputError(f"Specify an output directory with {option_name}.")
    uri = filesystem.resolve_output_uri(output_path)
    if sources.contains(uri):
        raise InputError(
            f"{option_name} {uri} is among the data files, which are never written to. Choose a separate directory."
        )
    validate_not_file(uri, option_name)
    return uri


def build_run_spec(config: Config, sources: DatasetUris) -> dict[str, Any]:
    """Return the flat run specification that is stored as `request` in `run.json` and compared on resume.

    It has the dataset URIs and every configuration key, but not the output directory or the worker resources.
    """
    return {**asdict(sources), **{key: config.get_value(key) for key in iter_config_keys()}}


def format_dataset_summary(dataset: DatasetScan, manifest: Manifest) -> str:
    """Format the split sizes, classes and warnings of a dataset for the console."""
    pixel_counts = dataset.count_class_pixels()
    class_fractions = pixel_counts / max(1, pixel_counts.sum())
    classes_text = ", ".join(
        f"{label_class.id} {label_class.name} ({fraction:.1%})"
        for label_class, fraction in zip(dataset.schema.classes, class_fractions, strict=True)
    )
    formats_text = " and ".join(sorted(dataset.formats))
    training_count = len(manifest.filter_by_split("train"))
    validation_count = len(manifest.filter_by_split("held-out", "val"))
    unlabeled_count = len(manifest.filter_by_split("unlabeled"))
    lines = [
        f"Images: {training_count:,} training, {validation_count:,} validation, {unlabeled_count:,} unlabelled.",
        f"Labels: {formats_text}, read as {dataset.schema.label_kind} (data.label_kind). Classes: {classes_text}.",
    ]
    if weak_count := sum(sample.weak for sample in manifest.samples):
        lines.append(f"Weak labels: {weak_count:,} of {len(dataset.labeled):,}.")
    if any(sample.fold for sample in manifest.samples):
        lines.append("Each fold uses its part of the training images for validation.")
    elif not validation_count:
        lines.append(
            "There are no validation images (too few distinct labelled images, or data.held_out), so there will be no "
            "score."
        )
    if excluded_count := sum(sample.mask_uri is None for sample in manifest.filter_by_split("excluded")):
        lines.append(f"Excluded {format_count(excluded_count, 'unlabelled image')} from validation videos or groups.")
    lines += [f"Warning: {issue}" for issue in dataset.issues]
    return "\n".join(lines)
