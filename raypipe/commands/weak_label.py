"""The `weak-label` command: a training dataset from approximate boxes, or from no annotation at all."""

import hashlib
import logging
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import batched

from raypipe.commands.validation import validate_worker_count
from raypipe.config import Config, Overrides, load_config
from raypipe.data.datasets.listing import list_images, remove_non_utf8_names
from raypipe.data.images.calibration import parse_pixel_size
from raypipe.data.images.io import read_image
from raypipe.distributed.dispatch import run_batches
from raypipe.errors import ImageDecodeError, InputError
from raypipe.report.writer import write_results
from raypipe.results.records import ImageRecord
from raypipe.results.summary import ResultSummary
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo, PathOrUri
from raypipe.utils.formatting import format_count, format_item_list
from raypipe.utils.progress import ItemProgressBar
from raypipe.utils.sampling import sample_evenly
from raypipe.visualization.contact_sheet import THUMBNAIL_SIZE, render_thumbnail_grid
from raypipe.visualization.overlay import DEFAULT_OVERLAY_SIZE, Overlay, render_overlay
from raypipe.weak.boxes import BoxSet, read_boxes
from raypipe.weak.detectors import DEFAULT_DETECTOR, DETECTORS
from raypipe.weak.frame_filter import FrameInfo, filter_frames
from raypipe.weak.labeler import LabelingTask, WeakLabelWorker
from raypipe.weak.model_loading import load_labeling_models
from raypipe.weak.output_directory import CONTACT_SHEET_FILENAME, STATE_FILENAME, WeakLabelDirectory

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 16  # a crash loses one batch per worker
TARGET_BATCH_COUNT = 8
RELATIVE_FRAME_COST = 10  # the time to label a frame, relative to that of one prediction
CONTACT_SHEET_IMAGE_COUNT = 12


class WeakLabelSummary(ResultSummary):
    labeled: int  # the number of frames that this call labelled


def weak_label(
    images: PathOrUri,
    out: PathOrUri,
    *,
    boxes: PathOrUri | None = None,
    detector: PathOrUri | None = None,
    every: int = 1,
    pixel_size: str | None = None,
    workers: int | None = None,
    local: bool = False,
    set: Overrides = (),
) -> WeakLabelSummary:
    """Generate instance masks, and write them as a dataset that `train` accepts, with tables and a report.

    Frames that an earlier call finished are never overwritten.

    Args:
        images: An image, a multi-page file, a video, or a directory of them.
        out: The output directory, which must neither contain `images` nor be inside it.
        boxes: An annotation file, or a directory of them, with approximate boxes for some or all frames. Without
            boxes or a detector, objects are located by their highlights.
        detector: For frames without boxes: the name of a detector to train on `boxes` (`"fcos"` by default, or
            `"yolov8n"` to `"yolov8x"`), or the file of a trained detector.
        every: The frame stride for videos.
        pixel_size: The size of a pixel with its unit, such as `"0.5um"`. It overrides each file's calibration.
        workers: The number of Ray actors. By default, it depends on the number of frames and on the hardware.
        local: Whether to run in this process, without Ray.
        set: Configuration overrides, such as `{"weak.sam": "none"}`.

    Returns:
        The content of `summary.json` as a dict, plus `labeled`: the number of frames that this call labelled.
        Unreadable frames and duplicates are listed under `skipped`.

    Raises:
        InputError: If an argument or an annotation is invalid, a model cannot be loaded, no image can be read, or the
            outputs would overwrite existing labels or other files.
    """
    config = load_config("auto", set)
    detector_name_or_path = None if detector is None else str(detector)
    validate_worker_count(workers, local)
    pixel_size_override = None if pixel_size is None else parse_pixel_size(pixel_size)
    if detector_name_or_path in DETECTORS and boxes is None:
        raise InputError(
            f"--detector {detector_name_or_path} is trained on your boxes. "
            "Add --boxes, or specify a trained detector's file."
        )
    if config.weak.sam == "none" and (boxes or detector_name_or_path):
        raise InputError("Boxes need SAM to become masks. Remove weak.sam=none, or --boxes and --detector.")
    images_uri = filesystem.resolve_uri(images)
    output_directory = WeakLabelDirectory(filesystem.resolve_output_uri(out))
    if filesystem.contains_uri(output_directory.uri, images_uri) or filesystem.contains_uri(
        images_uri, output_directory.uri
    ):
        raise InputError(
            f"One of {images_uri} and --out {output_directory.uri} is inside the other. Choose a separate directory."
        )
    files = list_images(images_uri, every)
    skip_reasons = remove_non_utf8_names(files)
    output_directory.validate_for_labeling(files)
    box_set = BoxSet({})
    if boxes is not None:
        all_files = files if every == 1 else list_images(images_uri)
        box_set = read_boxes(filesystem.resolve_uri(boxes), list(all_files.values()), config.data.blank_masks)

    with closing(ItemProgressBar("checking frames", len(files))) as progress_bar:
        frames, frame_errors = filter_frames(files, config.data.crop_bottom, box_set.by_image_uri, progress_bar.advance)
    skip_reasons += frame_errors
    if not frames:
        raise InputError(format_item_list("No image could be used", skip_reasons))
    output_directory.delete_orphaned_records()
    settings_digest = _compute_settings_digest(config, box_set, detector_name_or_path)
    finished_records = _read_finished_records(output_directory, frames, settings_digest)
    finished_names = {record.name for record in finished_records}
    pending_frames = {name: frame_info for name, frame_info in frames.items() if name not in finished_names}
    tasks = _build_tasks(pending_frames, files, box_set)
    if pixel_size_override:
        recalibrated_records = [
            replace(record, pixel_size=pixel_size_override)
            for record in finished_records
            if record.pixel_size != pixel_size_override
        ]
        output_directory.record_store.replace_records(recalibrated_records)
    if finished_records:
        logger.info("%s already done.", format_count(len(finished_records), "image"))

    task_errors: list[str] = []
    if tasks:
        models = load_labeling_models(config, tasks, box_set, detector_name_or_path, output_directory, settings_digest)
        output_directory.update_pending_names(task.name for task in tasks)
        output_directory.remove_aggregate_files()
        output_directory.update_dataset_metadata({task.name: task.uri for task in tasks}, box_set.class_name)
        batch_size = min(MAX_BATCH_SIZE, 1 + len(tasks) // TARGET_BATCH_COUNT)
        batches = [list(batch) for batch in batched(tasks, batch_size)]
        worker_factory = partial(
            WeakLabelWorker, models, output_directory, config, pixel_size_override, settings_digest
        )
        sentinel_uri = f"{output_directory.uri}/{STATE_FILENAME}"
        task_errors = run_batches(
            worker_factory, batches, "labelling", sentinel_uri, workers, local, RELATIVE_FRAME_COST
        )
    output_directory.update_pending_names()
    summary = _write_reports(output_directory, skip_reasons + task_errors)
    return {**summary, "labeled": len(tasks) - len(task_errors)}


def _compute_settings_digest(config: Config, box_set: BoxSet, detector_name_or_path: str | None) -> str:
    """Return a digest of everything that the labels depend on, except the images."""
    detector_key = detector_name_or_path or DEFAULT_DETECTOR
    if detector_key not in DETECTORS and filesystem.is_file(filesystem.resolve_uri(detector_key)):
        detector_key = hashlib.sha256(filesystem.read_bytes(filesystem.resolve_uri(detector_key))).hexdigest()
    # Records store this digest, so any change to the `repr` makes the command reject its own earlier output.
    settings = (
        config.weak.model_dump(),
        config.data.crop_bottom,
        config.data.blank_masks,
        config.model.pretrained,
        config.model.weights,
        config.train.seed,
    )
    return hashlib.sha256(repr((settings, box_set.digest, detector_key)).encode()).hexdigest()[:24]


def _read_finished_records(
    output_directory: WeakLabelDirectory, frames: dict[str, FrameInfo], settings_digest: str
) -> list[ImageRecord]:
    """Return the existing records of `frames`, or raise `InputError` if any has other settings or other pixels."""
    records = list(output_directory.record_store.read_records(frames))
    output_directory.validate_no_stale_labels(
        [record.name for record in records if record.model != settings_digest], "made with other boxes or settings"
    )
    output_directory.validate_no_stale_labels(
        [record.name for record in records if record.stamp != frames[record.name].digest], "for different images"
    )
    return records


def _build_tasks(frames: dict[str, FrameInfo], files: dict[str, FileInfo], box_set: BoxSet) -> list[LabelingTask]:
    tasks = []
    invalid_box_counts: dict[str, int] = {}
    valid_box_count = 0
    for name, frame_info in frames.items():
        boxes = None
        if image_boxes := box_set.by_image_uri.get(files[name].uri):
            boxes, invalid_box_counts[name] = image_boxes.compute_boxes(frame_info.shape, frame_info.bar_row_count)
            valid_box_count += len(boxes)
        tasks.append(LabelingTask(name, files[name].uri, frame_info.digest, boxes))
    if error_lines := [f"{count:,} in {name}" for name, count in invalid_box_counts.items() if count]:
        title = "Boxes lie outside their image, or have no area"
        if sum(invalid_box_counts.values()) > valid_box_count:
            raise InputError(
                format_item_list(title, error_lines, "They may have been drawn on images of another size.")
            )
        logger.warning("%s", format_item_list(f"Warning: {title}", error_lines, "They are ignored."))
    return tasks


def _write_reports(output_directory: WeakLabelDirectory, skip_reasons: list[str]) -> ResultSummary:
    """Write the tables, the report and the contact sheet for all labels, including those of earlier commands."""
    record_store = output_directory.record_store
    names = sorted(record_store.read_index())
    classes = output_directory.read_classes()

    def render_example(record: ImageRecord, size: int = DEFAULT_OVERLAY_SIZE) -> Overlay:
        pixels = read_image(record.source).pixels[: record.height]
        return render_overlay(pixels, classes, size, mask=output_directory.read_labels(record.name, record.height))

    records = record_store.read_records(names)
    summary = write_results(output_directory, records, classes, skip_reasons, render_example, weak_labels=True)
    thumbnails = []
    for record in record_store.read_records(sample_evenly(names, CONTACT_SHEET_IMAGE_COUNT)):
        with suppress(ImageDecodeError):  # the image was moved after an earlier command
            thumbnails.append((record.name, render_example(record, THUMBNAIL_SIZE).composite_layers()))
    if thumbnails:
        contact_sheet_uri = f"{output_directory.uri}/{CONTACT_SHEET_FILENAME}"
        filesystem.write_bytes(contact_sheet_uri, render_thumbnail_grid(thumbnails, classes))
        logger.info("These are weak labels. Review %s before you train on them.", contact_sheet_uri)
        logger.info(
            "Training reads objects/, not masks/: correct a label there, or add an annotation file beside its image."
        )
    return summary
