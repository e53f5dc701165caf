"""Write the tables, the summary and the report of `predict`, `measure` or `weak-label`."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import chain

from raypipe.data.labels.schema import LabelClass
from raypipe.errors import ImageDecodeError, InputError
from raypipe.report.pages import render_results_page
from raypipe.report.text import format_result_summary
from raypipe.results.output_directory import SUMMARY_FILENAME, OutputDirectory
from raypipe.results.records import ImageRecord
from raypipe.results.summary import ResultSummary, SummaryAccumulator
from raypipe.results.tables import ResultTableWriter, calibrate_measurements
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_count, format_item_list
from raypipe.visualization.overlay import Overlay

logger = logging.getLogger(__name__)


def write_results(
    output_directory: OutputDirectory,
    records: Iterable[ImageRecord],
    classes: tuple[LabelClass, ...],
    skip_reasons: list[str],
    render_example: Callable[[ImageRecord], Overlay],
    weak_labels: bool = False,
) -> ResultSummary:
    """Stream `records` into the tables, then write `summary.json` and `report.html`.

    Args:
        output_directory: The directory to write to.
        records: One record per image. Iterating over it may append to `skip_reasons`.
        classes: The classes that the records' class indices refer to.
        skip_reasons: An error message for each skipped image.
        render_example: Returns the overlay of an image that the report shows.
        weak_labels: Whether to mark the objects as weak labels.

    Returns:
        The content of `summary.json`.

    Raises:
        InputError: If `records` is empty.
    """
    record_iterator = iter(records)
    first_record = next(record_iterator, None)
    if first_record is None:
        raise InputError(format_item_list("No image could be used", skip_reasons))
    accumulator = SummaryAccumulator(classes)
    with ExitStack() as exit_stack:
        table_writer = ResultTableWriter(output_directory.uri, classes, exit_stack)
        for record in chain([first_record], record_iterator):
            measurements = calibrate_measurements(record)
            image_row = table_writer.add_record(record, measurements)
            accumulator.add_record(record, measurements, image_row)
        table_writer.finalize()
        summary = accumulator.build_summary(skip_reasons, weak_labels)
        # Written before the tables are committed, because it identifies them as raypipe's output.
        output_directory.write_json(SUMMARY_FILENAME, summary)

    examples = []
    for sort_key, record in accumulator.get_examples():
        with suppress(ImageDecodeError):  # the image was moved after it was measured
            examples.append((sort_key, record, render_example(record)))
    filesystem.write_bytes(f"{output_directory.uri}/report.html", render_results_page(summary, accumulator, examples))
    if skip_reasons:
        logger.warning(
            "%s", format_item_list(f"Skipped {format_count(len(skip_reasons), 'image')}", summary["skipped"])
        )
    logger.info("%s\nThe tables and report.html are in %s", format_result_summary(summary), output_directory.uri)
    return summary
