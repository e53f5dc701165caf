"""Predict, measure and save a batch of images. A batch is one unit of work, in the calling process or on a cluster."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from raypipe.data.images.calibration import PixelSize
from raypipe.data.images.multiframe import get_frame_time_seconds
from raypipe.data.images.preprocessing import PreprocessedImage
from raypipe.errors import ImageDecodeError
from raypipe.inference.segmenter import Segmentation, Segmenter
from raypipe.metrics.shapes import measure_instances
from raypipe.models.serialization import ModelArtifact
from raypipe.results.output_directory import OutputDirectory
from raypipe.results.records import ImageRecord, count_class_pixels
from raypipe.utils.device import configure_malloc

MAX_PIPELINED_PIXELS = 2**25  # to bound memory, no other image is read or written while a larger one is processed
WRITER_THREAD_COUNT = 4  # one GPU predicts faster than one core measures and compresses


@dataclass(frozen=True)
class PredictionTask:
    name: str
    uri: str
    cache_key: str


@dataclass(frozen=True)
class PredictionOptions:
    pixel_size: PixelSize | None = None  # overrides each file's calibration
    tta: bool = False  # test-time augmentation
    write_csv: bool = False


class Predictor:
    """Runs a model on batches of images, overlapping decoding, the forward pass and writing."""

    def __init__(self, model: ModelArtifact, output_directory: OutputDirectory, options: PredictionOptions) -> None:
        configure_malloc(retain_all_blocks=False)
        self.segmenter = Segmenter.from_artifact(model, options.tta)
        self.model_digest = model.digest
        self.output_directory = output_directory
        self.options = options

    def __call__(
        self, tasks: list[PredictionTask], on_progress: Callable[[int], None] = lambda count: None
    ) -> list[str]:
        """Process `tasks`, store their records as one shard, and return an error message for each skipped image."""
        skip_reasons: list[str] = []
        write_futures: list[Future[ImageRecord]] = []
        with ThreadPoolExecutor(1) as read_executor, ThreadPoolExecutor(WRITER_THREAD_COUNT) as write_executor:
            read_future = None
            for task, next_task in zip(tasks, [*tasks[1:], None], strict=True):
                if read_future is None:
                    read_future = read_executor.submit(self._read_input, task)
                read_result = read_future.result()
                read_future = None
                if isinstance(read_result, str):
                    skip_reasons.append(read_result)
                    on_progress(1)
                    continue
                image, timestamp_seconds = read_result
                pixel_count = max(image.pixels.size, image.original_shape[0] * image.original_shape[1])
                is_oversized = pixel_count > MAX_PIPELINED_PIXELS
                if next_task and not is_oversized:
                    read_future = read_executor.submit(self._read_input, next_task)
                postprocess = self.segmenter.run_forward_pass(image)
                # An empty crop keeps the metadata, so the pixels can be freed before postprocessing.
                image = image.crop(0, 0, 0, 0)
                del read_result
                write_futures.append(
                    write_executor.submit(self._write_outputs, task, image, timestamp_seconds, postprocess)
                )
                del postprocess
                if is_oversized:
                    write_futures[-1].result()
                elif len(write_futures) > WRITER_THREAD_COUNT:
                    write_futures[-WRITER_THREAD_COUNT - 1].result()
                on_progress(1)
        self.output_directory.record_store.add_records([future.result() for future in write_futures])
        return skip_reasons

    def _read_input(self, task: PredictionTask) -> tuple[PreprocessedImage, float | None] | str:
        """Return the preprocessed image and its timestamp in seconds, or an error message."""
        try:
            return self.segmenter.metadata.preparation.read_and_preprocess(
                task.uri, self.options.pixel_size
            ), get_frame_time_seconds(task.uri)
        except ImageDecodeError as error:
            return str(error)

    def _write_outputs(
        self,
        task: PredictionTask,
        image: PreprocessedImage,
        timestamp_seconds: float | None,
        postprocess: Callable[[], Segmentation],
    ) -> ImageRecord:
        prediction = postprocess()
        classes = self.segmenter.classes
        self.output_directory.write_mask(
            task.name, image.pad_info_bar(self.segmenter.to_class_ids(prediction)), self.options.write_csv
        )
        if prediction.instance_ids is not None:
            self.output_directory.write_instance_ids(
                task.name, image.pad_info_bar(prediction.instance_ids), image.pixel_size
            )
        instance_ids = prediction.get_instance_ids(classes)
        return ImageRecord(
            name=task.name,
            source=task.uri,
            height=image.original_shape[0],
            width=image.original_shape[1],
            class_pixels=count_class_pixels(prediction.class_indices, len(classes)),
            objects=measure_instances(instance_ids, prediction.class_indices),
            pixel_size=image.pixel_size,
            seconds=timestamp_seconds,
            confidence=prediction.confidence,
            model=self.model_digest,
            stamp=task.cache_key,
        )
