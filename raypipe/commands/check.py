"""The `check` command: summarise and validate a dataset without training."""

import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypedDict
from uuid import uuid4

import numpy as np

from raypipe.config import DataConfig, Overrides, load_config
from raypipe.data.datasets.inspection import SampleInfo
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import DatasetScan, scan_dataset
from raypipe.data.datasets.splits import build_manifest
from raypipe.data.images.calibration import PixelSize
from raypipe.data.images.io import read_image
from raypipe.data.images.near_duplicates import compute_fingerprint, find_duplicates, stack_fingerprints
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import LabelSchema
from raypipe.errors import ImageDecodeError, InputError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo, PathOrUri
from raypipe.utils.formatting import format_count
from raypipe.utils.sampling import sample_evenly
from raypipe.visualization.contact_sheet import render_contact_sheet

MAX_DECODED_UNLABELED_IMAGES = 1000
MAX_MEASURED_IMAGES = 100
MAX_MEASURED_CROP_SIZE = 4096
MAX_CONTACT_SHEET_IMAGES = 24


class ClassSummary(TypedDict):
    id: int
    name: str
    value: str  # mask value or colour
    pixels: int  # pixel count
    share: float  # fraction of the labelled pixels


class ObjectSizeSummary(TypedDict):
    images: int  # number of images measured
    objects: int  # number of objects in them
    d10: float  # percentiles of the equivalent diameter, in pixels
    d50: float
    d90: float


class PixelSizeSummary(TypedDict):
    micrometres: float
    source: str  # the metadata format that it was read from
    images: int  # number of images with this pixel size and source


class CheckResult(TypedDict):
    """The result of `check`. The keys are those of `raypipe check --json`."""

    images: int
    labeled: int
    weak: int
    unlabeled: int
    unlabeled_opened: int
    formats: list[str]
    label_kind: str
    classes: list[ClassSummary]
    object_sizes: ObjectSizeSummary | None
    pixel_sizes: list[PixelSizeSummary]
    problems: list[dict[str, object]]
    contact_sheet: str | None


@dataclass
class _UnlabeledScan:
    pixel_sizes: list[PixelSize | None]
    issues: list[DatasetIssue] = field(default_factory=list)


def check(
    data: PathOrUri | None = None,
    *,
    images: PathOrUri | None = None,
    masks: PathOrUri | None = None,
    unlabeled: PathOrUri | None = None,
    sheet: PathOrUri | None = None,
    set: Overrides = (),
) -> dict[str, Any]:
    """Summarise a dataset and list its problems, without raising an exception for them.

    Args:
        data: The dataset directory, as a local path or an `s3://` URI. Optional if `images` is given.
        images: The image directory, if it is not in `data`.
        masks: The directory of masks or annotations, or one annotation file, if it is not in `data`.
        unlabeled: A directory of unlabelled images, if it is not in `data`.
        sheet: The `.png` file for a contact sheet of labels over images. By default, a temporary file.
        set: Configuration overrides, as `key=value` strings or a mapping. Only the `data` section has an effect.

    Returns:
        The image counts `images`, `labeled`, `weak`, `unlabeled` and `unlabeled_opened`; `formats`, `label_kind`,
        `classes`, `object_sizes` and `pixel_sizes`; the URI `contact_sheet`, or None if no label could be drawn; and
        `problems`, each with `level`, `kind`, `files` and `message`. `train` stops on problems of level "error".

    Raises:
        InputError: `set` is invalid, or `sheet` is not a `.png` file outside the dataset.
    """
    data_config = load_config("auto", set).data
    try:
        sources = DatasetUris.from_paths(data, images, masks, unlabeled)
        dataset = scan_dataset(sources, data_config)
    except InputError as error:
        dataset = DatasetScan(issues=[DatasetIssue("no-access", str(error).rstrip("."))])
    sheet_uri = filesystem.resolve_uri(sheet or f"{tempfile.gettempdir()}/raypipe-check-{uuid4().hex[:8]}.png")
    if sheet and (not sheet_uri.lower().endswith(".png") or (dataset.labeled and sources.contains(sheet_uri))):
        raise InputError(f"--sheet {sheet} must be a .png file outside the dataset.")

    unlabeled_scan = _scan_unlabeled_images(dataset, data_config)
    schema = dataset.schema
    valid_samples = [sample for sample in dataset.labeled if schema.classes and sample.shape == sample.mask_shape]
    non_blank_samples = [sample for sample in valid_samples if not sample.is_blank(schema)]
    sheet_samples = sample_evenly(non_blank_samples or valid_samples, MAX_CONTACT_SHEET_IMAGES)
    if sheet_samples:
        filesystem.write_bytes(sheet_uri, render_contact_sheet(sheet_samples, schema, data_config.crop_bottom))
    pixel_sizes = [sample.pixel_size for sample in dataset.labeled] + unlabeled_scan.pixel_sizes
    result = CheckResult(
        images=dataset.labeled_count + len(dataset.unlabeled),
        labeled=dataset.labeled_count,
        weak=sum(sample.pair.is_weak for sample in dataset.labeled),
        unlabeled=len(dataset.unlabeled),
        unlabeled_opened=min(MAX_DECODED_UNLABELED_IMAGES, len(dataset.unlabeled)),
        formats=sorted(dataset.formats),
        label_kind=schema.label_kind,
        classes=_summarize_classes(dataset),
        object_sizes=_summarize_object_sizes(sample_evenly(valid_samples, MAX_MEASURED_IMAGES), schema),
        pixel_sizes=_summarize_pixel_sizes(pixel_sizes),
        problems=[issue.to_dict() for issue in (*dataset.issues, *unlabeled_scan.issues)],
        contact_sheet=sheet_uri if sheet_samples else None,
    )
    return dict(result)


def _scan_unlabeled_images(dataset: DatasetScan, data_config: DataConfig) -> _UnlabeledScan:
    """Decode an evenly spaced subset of the unlabelled images, and report those that training would skip."""
    has_training_samples = any(not sample.pair.is_validation for sample in dataset.labeled)
    has_errors = any(issue.level == "error" for issue in dataset.issues)
    validation_samples = []
    if has_training_samples and not has_errors:
        validation_samples = build_manifest(dataset, data_config.held_out).filter_by_split("held-out", "val")
    validation_vectors = stack_fingerprints(sample.fingerprint or b"" for sample in validation_samples)
    decoding_errors = {}
    duplicate_uris = []

    def scan_image(file: FileInfo) -> PixelSize | None:
        try:
            image = read_image(file.uri, data_config.crop_bottom)
        except ImageDecodeError as error:
            decoding_errors[file.uri] = str(error)
            return None
        if find_duplicates(compute_fingerprint(image.pixels), validation_vectors).any():
            duplicate_uris.append(file.uri)
        return image.pixel_size

    with ThreadPoolExecutor(filesystem.get_reader_count(dataset.unlabeled)) as executor:
        result = _UnlabeledScan(
            list(executor.map(scan_image, sample_evenly(dataset.unlabeled, MAX_DECODED_UNLABELED_IMAGES)))
        )
    hint = "Training skips them."
    if decoding_errors:
        title = f"{format_count(len(decoding_errors), 'unlabelled image')} cannot be read"
        details = dict(sorted(decoding_errors.items()))
        result.issues.append(DatasetIssue("damaged-unlabeled", title, details, hint, "warning"))
    if duplicate_uris:
        title = f"{format_count(len(duplicate_uris), 'unlabelled image')} with a duplicate among the validation images"
        result.issues.append(DatasetIssue("held-out-in-pool", title, sorted(duplicate_uris), hint, "warning"))
    return result


def _summarize_classes(dataset: DatasetScan) -> list[ClassSummary]:
    pixel_counts = dataset.count_class_pixels()
    total_pixel_count = max(1, pixel_counts.sum())
    return [
        ClassSummary(
            id=label_class.id,
            name=label_class.name,
            value=dataset.schema.format_mask_value(label_class),
            pixels=pixel_count,
            share=pixel_count / total_pixel_count,
        )
        for label_class, pixel_count in zip(dataset.schema.classes, pixel_counts.tolist(), strict=True)
    ]


def _summarize_object_sizes(samples: list[SampleInfo], schema: LabelSchema) -> ObjectSizeSummary | None:
    """Measure the instances, or for class masks the connected components. Return None if there are none."""
    areas = []
    for sample in samples:
        mask = read_mask(sample.mask_source).crop_to_height(sample.shape[0])
        cropped_mask = mask.select_pixels(np.s_[:MAX_MEASURED_CROP_SIZE, :MAX_MEASURED_CROP_SIZE])
        areas.append(np.bincount(schema.to_instance_ids(cropped_mask).ravel())[1:])
    diameters = 2 * np.sqrt(np.concatenate([[], *areas]) / np.pi)
    if not len(diameters):
        return None
    d10, d50, d90 = np.percentile(diameters, [10, 50, 90]).tolist()
    return ObjectSizeSummary(images=len(samples), objects=len(diameters), d10=d10, d50=d50, d90=d90)


def _summarize_pixel_sizes(pixel_sizes: list[PixelSize | None]) -> list[PixelSizeSummary]:
    image_counts = Counter(
        (float(f"{pixel_size.micrometres:.5g}"), pixel_size.source) for pixel_size in pixel_sizes if pixel_size
    )
    return [
        PixelSizeSummary(micrometres=micrometers, source=source, images=image_count)
        for (micrometers, source), image_count in sorted(image_counts.items())
    ]
