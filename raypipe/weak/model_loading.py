"""Load SAM, load or train a detector, and decide whether the watershed should add small objects."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from raypipe.config import Config
from raypipe.data.images.io import read_image
from raypipe.errors import ImageDecodeError, InputError
from raypipe.storage import filesystem
from raypipe.utils.device import DeviceContext
from raypipe.utils.formatting import format_count
from raypipe.utils.progress import ItemProgressBar
from raypipe.utils.sampling import sample_evenly
from raypipe.weak.boxes import BoxSet
from raypipe.weak.detectors import DEFAULT_DETECTOR, DETECTORS, Detector, load_detector
from raypipe.weak.fcos import Example
from raypipe.weak.labeler import LabelingModels, LabelingTask, convert_to_rgb
from raypipe.weak.markers import compute_highlight_fraction, find_markers
from raypipe.weak.output_directory import WeakLabelDirectory
from raypipe.weak.sam import load_sam

logger = logging.getLogger(__name__)

MAX_TRAINING_IMAGES = 500
MAX_TRAINING_PIXELS = 2**28
HIGHLIGHT_SAMPLE_SIZE = 12  # in images
MIN_HIGHLIGHT_FRACTION = 0.5


def load_labeling_models(
    config: Config,
    tasks: list[LabelingTask],
    box_set: BoxSet,
    detector_name_or_path: str | None,
    output_directory: WeakLabelDirectory,
    settings_digest: str,
) -> LabelingModels:
    """Return the models that `tasks` need.

    Args:
        config: The command's settings.
        tasks: The frames that remain to be labelled.
        box_set: The user's boxes, which may be empty. A detector is trained on them if any task has no boxes.
        detector_name_or_path: The value of `--detector`: a key of `DETECTORS`, or a trained detector's file.
        output_directory: Where a trained detector is cached, so that a repeated command reuses it.
        settings_digest: Part of the cached detector's key.
    """
    if config.weak.sam == "none":
        return LabelingModels(sam=None, detector=None, add_small_objects=True)
    sam = load_sam(config.weak.sam)
    detector = None
    if detector_name_or_path and detector_name_or_path not in DETECTORS:
        detector = load_detector(filesystem.resolve_uri(detector_name_or_path))
    elif box_set.by_image_uri and any(task.boxes is None for task in tasks):
        detector_name = detector_name_or_path or DEFAULT_DETECTOR
        detector = _load_or_train_detector(detector_name, box_set, config, output_directory, settings_digest)
    add_small_objects = config.weak.small_objects
    if add_small_objects == "auto":
        has_boxes = bool(box_set.by_image_uri or detector)
        add_small_objects = not has_boxes or _has_highlights(tasks, box_set, detector, config.data.crop_bottom)
    return LabelingModels(sam, detector, add_small_objects)


def _load_or_train_detector(
    name: str, box_set: BoxSet, config: Config, output_directory: WeakLabelDirectory, settings_digest: str
) -> Detector:
    detector_class = DETECTORS[name]
    image_filenames = [image_uri.rpartition("/")[2] for image_uri in box_set.by_image_uri]
    cache_key = hashlib.sha256(repr([settings_digest, *image_filenames]).encode()).hexdigest()[:8]
    detector_uri = f"{output_directory.uri}/detector-{cache_key}{detector_class.suffix}"
    if not filesystem.is_file(detector_uri):
        examples = _load_training_examples(box_set, config.data.crop_bottom)
        box_count = sum(len(boxes) for _, boxes in examples)
        if not box_count:
            raise InputError("No box lies within an image that can be read, so no detector can be trained.")
        logger.info(
            "Training a detector on %s boxes in %s, for the images without boxes.",
            f"{box_count:,}",
            format_count(len(examples), "image"),
        )
        with closing(ItemProgressBar("training the detector", config.weak.detector_steps)) as progress_bar:
            content = detector_class.train(name, examples, config, progress_bar.advance)
        output_directory.update_pending_names()
        filesystem.write_bytes(detector_uri, content)
        logger.info("To use the detector on other images: --detector %s", detector_uri)
    return load_detector(detector_uri, detector_class)


def _load_training_examples(box_set: BoxSet, crop_bottom: int) -> list[Example]:
    """Load as many annotated images as fit in `MAX_TRAINING_PIXELS`, estimated from the first readable one."""
    first_example = next(_read_annotated_images(box_set, MAX_TRAINING_IMAGES, crop_bottom), None)
    image_count = 1
    if first_example:
        height, width = first_example[0].shape[:2]
        image_count = max(1, min(MAX_TRAINING_IMAGES, MAX_TRAINING_PIXELS // (height * width)))
    return [
        (convert_to_rgb(pixels), boxes) for pixels, boxes in _read_annotated_images(box_set, image_count, crop_bottom)
    ]


def _has_highlights(tasks: list[LabelingTask], box_set: BoxSet, detector: Detector | None, crop_bottom: int) -> bool:
    """Return whether most objects have a highlight. If not, a bright spot outside the boxes is no object either."""
    examples = _read_annotated_images(box_set, HIGHLIGHT_SAMPLE_SIZE, crop_bottom)
    if detector and not box_set.by_image_uri:
        detector.place(DeviceContext.create())
        images = (read_image(task.uri, crop_bottom).pixels for task in sample_evenly(tasks, HIGHLIGHT_SAMPLE_SIZE))
        examples = ((pixels, detector(convert_to_rgb(pixels))) for pixels in images)
    fractions = [compute_highlight_fraction(find_markers(pixels), boxes) for pixels, boxes in examples if len(boxes)]
    mean_fraction = float(np.mean(fractions or [0]))
    has_highlights = mean_fraction >= MIN_HIGHLIGHT_FRACTION
    decision = "adds the small objects outside them" if has_highlights else "is not used"
    logger.info(
        "%.0f%% of the boxes contain a highlight, so the watershed %s (weak.small_objects).",
        100 * mean_fraction,
        decision,
    )
    return has_highlights


def _read_annotated_images(
    box_set: BoxSet, max_count: int, crop_bottom: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the pixels and boxes of evenly spaced annotated images, skipping unreadable ones."""
    for image_boxes in sample_evenly(list(box_set.by_image_uri.values()), max_count):
        with suppress(ImageDecodeError):
            image = read_image(image_boxes.image_uri, crop_bottom)
            height, width = image.pixels.shape[:2]
            boxes, _ = image_boxes.compute_boxes((height, width), image.info_bar_rows)
            yield image.pixels, boxes
