"""Label, measure and save a batch of frames. A batch is one unit of work, in the calling process or on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from raypipe.config import Config
from raypipe.data.images.contrast import convert_to_uint8
from raypipe.data.images.io import read_image
from raypipe.data.images.multiframe import get_frame_time_seconds
from raypipe.errors import ImageDecodeError
from raypipe.metrics.shapes import measure_instances
from raypipe.results.records import ImageRecord, count_class_pixels
from raypipe.utils.device import DeviceContext, configure_malloc
from raypipe.weak.detectors import Detector
from raypipe.weak.markers import find_markers, run_watershed
from raypipe.weak.merge import erode_instances, extract_instance_masks, merge_instance_masks
from raypipe.weak.output_directory import WeakLabelDirectory
from raypipe.weak.proposals import segment_from_markers
from raypipe.weak.sam import SamPredictor


@dataclass(frozen=True)
class LabelingTask:
    name: str
    uri: str
    pixel_digest: str
    boxes: np.ndarray | None  # the user's boxes; None if the frame has no annotation


@dataclass(frozen=True)
class LabelingModels:
    """The models that segment a frame. Without SAM, only the watershed is used."""

    sam: SamPredictor | None
    detector: Detector | None
    add_small_objects: bool  # whether the watershed adds the small objects that SAM's masks do not cover

    def move_to_device(self) -> None:
        if self.sam:
            self.sam.move_to_device(DeviceContext.create())
        if self.detector:
            self.detector.place(DeviceContext.create())

    def segment_instances(self, pixels: np.ndarray, boxes: np.ndarray | None) -> np.ndarray:
        """Return the instance ids, before erosion. Without `boxes`, the detector or else the markers prompt SAM."""
        shape = pixels.shape[:2]
        if self.sam is None:
            basins = extract_instance_masks(run_watershed(find_markers(pixels)))
            return merge_instance_masks(shape, [], list(basins.values()))
        rgb = convert_to_rgb(pixels)
        if boxes is None and self.detector:
            boxes = self.detector(rgb)
            boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= 1).all(1)]
        if boxes is not None and not self.add_small_objects:
            return merge_instance_masks(shape, self.sam(rgb, boxes), [])
        markers = find_markers(pixels)
        sam_masks = segment_from_markers(self.sam, rgb, markers) if boxes is None else self.sam(rgb, boxes)
        instance_ids = merge_instance_masks(shape, sam_masks, [])
        if not self.add_small_objects:
            return instance_ids
        basins = extract_instance_masks(run_watershed(markers))
        uncovered_marker_ids = np.flatnonzero(markers.is_small & (markers.sample_at_centers(instance_ids) == 0)) + 1
        small_masks = [basins[marker_id] for marker_id in uncovered_marker_ids.tolist() if marker_id in basins]
        return merge_instance_masks(shape, sam_masks, small_masks)


@dataclass(frozen=True)
class WeakLabelWorker:
    """Labels batches of frames, and writes their images, masks and records."""

    models: LabelingModels
    output_directory: WeakLabelDirectory
    config: Config
    pixel_size: float | None  # in micrometres; overrides each file's calibration
    settings_digest: str

    def __post_init__(self) -> None:
        configure_malloc()
        self.models.move_to_device()

    def __call__(self, tasks: list[LabelingTask], on_progress: Callable[[int], None] = lambda count: None) -> list[str]:
        """Process `tasks`, store their records as one shard, and return an error message for each skipped frame."""
        records = []
        skip_reasons = []
        for task in tasks:
            try:
                records.append(self._label_frame(task))
            except ImageDecodeError as error:
                skip_reasons.append(str(error))
            on_progress(1)
        self.output_directory.record_store.add_records(records)
        return skip_reasons

    def _label_frame(self, task: LabelingTask) -> ImageRecord:
        image = read_image(task.uri, self.config.data.crop_bottom)
        instance_ids = self.models.segment_instances(image.pixels, task.boxes)
        class_indices = (instance_ids > 0).view(np.uint8)
        pixel_size = self.pixel_size or (image.pixel_size.micrometres if image.pixel_size else None)
        bar_padding = ((0, image.info_bar_rows), (0, 0))
        self.output_directory.write_image(task.name, task.uri, image)
        self.output_directory.write_instance_ids(task.name, np.pad(instance_ids, bar_padding), pixel_size)
        eroded_mask = erode_instances(instance_ids, self.config.weak.narrowing)
        self.output_directory.write_mask(task.name, np.pad(eroded_mask, bar_padding), write_csv=False)
        return ImageRecord(
            name=task.name,
            source=task.uri,
            height=instance_ids.shape[0],
            width=instance_ids.shape[1],
            class_pixels=count_class_pixels(class_indices, class_count=2),
            objects=measure_instances(instance_ids, class_indices),
            pixel_size=pixel_size,
            seconds=get_frame_time_seconds(task.uri),
            model=self.settings_digest,
            stamp=task.pixel_digest,
        )


def convert_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Return the uint8 RGB input of SAM and the detectors, which is the same for an image at any bit depth."""
    image = convert_to_uint8(pixels)
    return image if image.ndim == 3 else np.dstack([image] * 3)
