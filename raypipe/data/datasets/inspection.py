"""Decode one labelled image and its label, and record their shapes, digests and mask statistics."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raypipe.data.annotations import MALFORMED_FILE_ERRORS, format_annotation_error
from raypipe.data.annotations.drawing import rasterize_shapes
from raypipe.data.datasets.manifest import Sample
from raypipe.data.datasets.pairing import ImageLabelPair
from raypipe.data.images.calibration import PixelSize
from raypipe.data.images.io import compute_pixel_digest, is_grayscale, read_image
from raypipe.data.images.near_duplicates import compute_fingerprint
from raypipe.data.labels.mask_statistics import MaskStatistics, compute_mask_statistics
from raypipe.data.labels.masks import MaskSource, read_mask, serialize_mask
from raypipe.data.labels.schema import LabelSchema
from raypipe.errors import ImageDecodeError, InputError
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_item_list


@dataclass(frozen=True)
class SampleInfo:
    """The properties of a labelled image that validation, splitting and planning need. It holds no image pixels."""

    pair: ImageLabelPair
    mask_source: MaskSource
    shape: tuple[int, ...]  # (height, width) without the information bar
    mask_shape: tuple[int, ...]
    channel_count: int
    pixel_size: PixelSize | None
    image_digest: str
    mask_digest: str
    fingerprint: bytes  # perceptual hash for near-duplicate detection
    mask_statistics: MaskStatistics

    def count_class_pixels(self, schema: LabelSchema) -> np.ndarray:
        return self.mask_statistics.sum_by_class(schema, self.mask_statistics.pixel_counts)

    def compute_class_perimeters(self, schema: LabelSchema) -> np.ndarray:
        return self.mask_statistics.sum_by_class(schema, self.mask_statistics.perimeters)

    def is_blank(self, schema: LabelSchema) -> bool:
        """Return whether the schema has a background class and the mask has no other class."""
        return schema.classes[0].id == 0 and not self.count_class_pixels(schema)[1:].any()

    def get_scale_factor(self, target_pixel_size: float | None) -> float:
        """Return the resize factor that gives the image `target_pixel_size` micrometres per pixel, or 1 if unknown."""
        return self.pixel_size.micrometres / target_pixel_size if target_pixel_size and self.pixel_size else 1


@dataclass(frozen=True)
class InvalidSample:
    """An image or label file that cannot be decoded."""

    uri: str
    reason: str


def inspect_pair(pair: ImageLabelPair, crop_bottom: int, class_ids: dict[str | int, int]) -> SampleInfo | InvalidSample:
    """Decode a pair. An annotation is rasterised with the values that `class_ids` assigns to its labels."""
    try:
        image = read_image(pair.image.uri, crop_bottom)
    except ImageDecodeError as error:
        return InvalidSample(pair.image.uri, str(error))
    height, width = image.pixels.shape[:2]
    uncropped_height = height + image.info_bar_rows
    try:
        rasterized_mask = None
        if pair.annotation:
            annotation_shape = pair.annotation.size or (uncropped_height, width)
            if annotation_shape not in ((uncropped_height, width), (height, width)):
                raise ValueError(
                    f"it was drawn on {annotation_shape[1]}x{annotation_shape[0]} pixels, "
                    f"and {pair.image.uri} is {width}x{uncropped_height}"
                )
            rasterized_mask = serialize_mask(*rasterize_shapes(pair.annotation.shapes, annotation_shape, class_ids))
        instance_mask_uri = pair.instance_mask.uri if pair.instance_mask else None
        mask_source = MaskSource(pair.label.uri, instance_mask_uri, rasterized_mask)
        mask = read_mask(mask_source)
    except ImageDecodeError as error:
        return InvalidSample(pair.label.uri, str(error))
    except MALFORMED_FILE_ERRORS as error:
        return InvalidSample(pair.label.uri, format_annotation_error(f"{pair.label.uri} (for {pair.name})", error))
    if len(mask.values) == uncropped_height:
        mask = mask.crop_to_height(height)
    return SampleInfo(
        pair,
        mask_source,
        shape=(height, width),
        mask_shape=mask.values.shape,
        channel_count=1 if is_grayscale(image.pixels) else image.pixels.shape[2],
        pixel_size=image.pixel_size,
        image_digest=compute_pixel_digest(image.pixels),
        mask_digest=mask.digest,
        fingerprint=compute_fingerprint(image.pixels),
        mask_statistics=compute_mask_statistics(pair.label.uri, mask),
    )


def validate_samples_unchanged(samples: list[Sample], crop_bottom: int) -> None:
    """Raise `InputError` if an image or mask no longer has its manifest digest. Modification times are ignored."""

    def has_changed(sample: Sample) -> bool:
        try:
            pixels = read_image(sample.uri, crop_bottom).pixels
            mask = read_mask(sample.mask_source).crop_to_height(sample.height)
        except ImageDecodeError:
            return True
        # A rasterised mask is stored in the manifest, so it cannot change.
        return compute_pixel_digest(pixels) != sample.digest or (not sample.drawn and mask.digest != sample.mask_digest)

    with ThreadPoolExecutor(filesystem.get_reader_count(samples)) as executor:
        changed_flags = list(executor.map(has_changed, samples))
    changed_names = [sample.name for sample, is_changed in zip(samples, changed_flags, strict=True) if is_changed]
    if changed_names:
        fix = "Restore them to resume, or choose another --out to train on the changed files."
        raise InputError(
            format_item_list("Labelled images or their masks have changed since the run began", changed_names, fix)
        )
