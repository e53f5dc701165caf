"""The `measure` command: object measurements from existing masks. It imports neither torch nor Ray."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched

from raypipe.config import Overrides, load_config
from raypipe.data.images.calibration import parse_pixel_size
from raypipe.errors import ImageDecodeError
from raypipe.inference.instances import label_class_components
from raypipe.metrics.shapes import measure_instances
from raypipe.report.writer import write_results
from raypipe.results.mask_sets import MaskSet, get_mask_reader_count, load_mask_set
from raypipe.results.output_directory import OutputDirectory
from raypipe.results.records import ImageRecord, count_class_pixels
from raypipe.results.summary import ResultSummary
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri
from raypipe.utils.progress import ItemProgressBar
from raypipe.visualization.overlay import Overlay, render_overlay

MASKS_PER_BATCH = 256


def measure(masks: PathOrUri, out: PathOrUri, *, pixel_size: str | None = None, set: Overrides = ()) -> ResultSummary:
    """Measure the objects in masks, and write tables and a report.

    Args:
        masks: A mask, a directory of masks, a labelled dataset, or the output directory of `predict`.
        out: The output directory.
        pixel_size: The size of a pixel with its unit, such as `"0.5um"`. It overrides each file's calibration.
        set: Configuration overrides, such as `{"data.label_kind": "objects"}`.

    Returns:
        The content of `summary.json`, as a dict. Unreadable masks are listed under `skipped`.

    Raises:
        InputError: If an argument is invalid, no mask can be read, or `out` contains tables that raypipe did not write.
    """
    output_directory = OutputDirectory(filesystem.resolve_output_uri(out))
    pixel_size_override = None if pixel_size is None else parse_pixel_size(pixel_size)
    output_directory.validate_for_tables()
    data_config = load_config("auto", {"data.blank_masks": "background"}).with_overrides(set).data
    mask_set = load_mask_set(filesystem.resolve_uri(masks), data_config)

    def render_example(record: ImageRecord) -> Overlay:
        item = mask_set.items[record.name]
        return render_overlay(item.read_display_pixels(record.height), mask_set.classes, mask=item.load_labels())

    records = _measure_masks(mask_set, pixel_size_override)
    return write_results(output_directory, records, mask_set.classes, mask_set.skip_reasons, render_example)


def _measure_masks(mask_set: MaskSet, pixel_size_override: float | None) -> Iterator[ImageRecord]:
    reader_count = get_mask_reader_count(item.pixel_count for item in mask_set.items.values())
    with (
        ThreadPoolExecutor(reader_count) as executor,
        closing(ItemProgressBar("measuring", len(mask_set.items))) as progress_bar,
    ):
        for batch_names in batched(mask_set.items, MASKS_PER_BATCH):
            for record in executor.map(partial(_measure_mask, mask_set, pixel_size_override), batch_names):
                progress_bar.advance(1)
                if record:
                    yield record


def _measure_mask(mask_set: MaskSet, pixel_size_override: float | None, name: str) -> ImageRecord | None:
    """Return the mask's record. If the mask is unreadable, append to `mask_set.skip_reasons` and return None."""
    item = mask_set.items[name]
    try:
        class_indices, instance_ids = item.load_labels()
    except ImageDecodeError as error:
        mask_set.skip_reasons.append(str(error))
        return None
    if instance_ids is None:
        instance_ids = label_class_components(class_indices, mask_set.classes)
    height, width = class_indices.shape
    return ImageRecord(
        name=name,
        source=item.source_uri,
        height=height,
        width=width,
        class_pixels=count_class_pixels(class_indices, len(mask_set.classes)),
        objects=measure_instances(instance_ids, class_indices),
        pixel_size=pixel_size_override or item.pixel_size,
        seconds=item.timestamp_seconds,
    )
