"""The `predict` command: resumable batch inference, with object measurements and a report."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial

from raypipe.commands.validation import validate_worker_count
from raypipe.data.datasets.listing import list_images, remove_non_utf8_names
from raypipe.data.images.calibration import parse_pixel_size_override
from raypipe.data.images.io import read_image
from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.distributed.dispatch import run_batches
from raypipe.errors import InputError
from raypipe.inference.predictor import PredictionOptions, PredictionTask, Predictor
from raypipe.models.serialization import ModelArtifact, read_model_artifact
from raypipe.report.writer import write_results
from raypipe.results.output_directory import METADATA_FILENAME, OutputDirectory
from raypipe.results.records import ImageRecord
from raypipe.results.summary import ResultSummary
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo, PathOrUri
from raypipe.utils.formatting import format_count
from raypipe.visualization.overlay import Overlay, crop_for_display, render_overlay

logger = logging.getLogger(__name__)

# A crash loses one batch per worker.
MAX_BATCH_SIZE = 64
MAX_BATCH_BYTES = 2**26
MIN_BATCH_SIZE = 4
TARGET_BATCH_COUNT = 16
MAX_COLLISION_CHECKS = 100


class PredictionSummary(ResultSummary):
    predicted: int  # the number of images that this call predicted


def predict(
    run: PathOrUri,
    images: PathOrUri,
    out: PathOrUri,
    *,
    pixel_size: str | None = None,
    every: int = 1,
    tta: bool = False,
    csv: bool = False,
    workers: int | None = None,
    local: bool = False,
) -> PredictionSummary:
    """Segment images, and write masks, instance id maps, tables and a report.

    Images that an earlier call finished with the same model and options are not predicted again.

    Args:
        run: A run directory, a model directory or a model registry.
        images: An image, a multi-page file, a video, or a directory of them.
        out: The output directory.
        pixel_size: The size of a pixel with its unit, such as `"0.5um"`. It overrides each file's calibration.
        every: The frame stride for videos.
        tta: Whether to use test-time augmentation.
        csv: Whether to also write each mask as a CSV file of class ids.
        workers: The number of Ray actors. By default, it depends on the number of images and on the hardware.
        local: Whether to run in this process, without Ray.

    Returns:
        The content of `summary.json` as a dict, plus `predicted`: the number of images that this call predicted.
        Unreadable images are listed under `skipped`.

    Raises:
        InputError: If an argument is invalid, no image can be read, or the outputs would overwrite other files.
    """
    validate_worker_count(workers, local)
    output_directory = OutputDirectory(filesystem.resolve_output_uri(out))
    options = PredictionOptions(parse_pixel_size_override(pixel_size), tta=tta, write_csv=csv)
    images_uri = filesystem.resolve_uri(images)
    if output_directory.is_image_output(images_uri):
        raise InputError(f"{images} is in a directory that the masks would be written to. Choose another --out.")
    files = list_images(images_uri, every)
    skip_reasons = remove_non_utf8_names(files)
    model = read_model_artifact(run)
    classes = model.metadata.labels.classes
    has_instances = model.metadata.network.cues > 0
    output_directory.initialize_for_predictions(classes, has_instances, model.digest)

    tasks, stale_outputs = _prepare_tasks(files, output_directory, model, options)
    if len(tasks) < len(files):
        logger.info("%s already done.", format_count(len(files) - len(tasks), "image"))
    task_errors: list[str] = []
    if tasks:
        worker_factory = partial(Predictor, model, output_directory, options)
        sentinel_uri = f"{output_directory.uri}/{METADATA_FILENAME}"
        batches = list(_batch_prediction_tasks(tasks, files))
        task_errors = run_batches(worker_factory, batches, "predicting", sentinel_uri, workers, local)

    def render_example(record: ImageRecord) -> Overlay:
        pixels = crop_for_display(read_image(record.source, model.metadata.preparation.crop_bottom).pixels)
        labels = output_directory.read_prediction(record.name, (record.height, record.width), classes, has_instances)
        return render_overlay(pixels, classes, mask=labels)

    records = output_directory.record_store.read_records(files)
    summary = write_results(output_directory, records, classes, skip_reasons + task_errors, render_example)
    if task_errors and stale_outputs:
        unreadable_names = stale_outputs.keys() - output_directory.record_store.read_index().keys()
        filesystem.remove_obsolete_files([uri for name in unreadable_names for uri in stale_outputs[name]])
    return {**summary, "predicted": len(tasks) - len(task_errors)}


def _prepare_tasks(
    files: dict[str, FileInfo], output_directory: OutputDirectory, model: ModelArtifact, options: PredictionOptions
) -> tuple[list[PredictionTask], dict[str, set[str]]]:
    """Return the pending tasks and, by image name, the URIs of the stale outputs that they will overwrite.

    Stale records and tables are deleted here, so that they cannot appear current after a crash.
    """
    index = output_directory.record_store.read_index()
    existing_uris = output_directory.list_image_outputs()
    tasks = []
    stale_outputs: dict[str, set[str]] = {}
    obsolete_uris: list[str] = []
    for name, file in files.items():
        cache_key = _compute_cache_key(file, model, options)
        optional_outputs = {
            output_directory.get_instance_ids_uri(name): model.metadata.network.cues > 0,
            output_directory.get_csv_mask_uri(name): options.write_csv,
        }
        required_uris = {uri for uri, is_enabled in optional_outputs.items() if is_enabled}
        required_uris.add(output_directory.get_mask_uri(name))
        stored_cache_keys = {entry.cache_key for entry in index.get(name, [])}
        if required_uris <= existing_uris and stored_cache_keys == {cache_key}:
            continue
        tasks.append(PredictionTask(name, file.uri, cache_key))
        if name in index:
            stale_outputs[name] = required_uris & existing_uris
            obsolete_uris += (optional_outputs.keys() - required_uris) & existing_uris
    _check_name_collisions({index[name][0].source_uri: files[name] for name in stale_outputs}, output_directory)

    other_names = index.keys() - files.keys()
    if tasks:
        source_uris = {file.uri for file in files.values()}
        previous_names = {name for name in other_names if index[name][0].source_uri in source_uris}
        stale_names = stale_outputs.keys() | previous_names
        output_directory.remove_aggregate_files()
        shard_uris = {entry.shard_uri for name in stale_names for entry in index[name]}
        output_directory.record_store.delete_records(stale_names, shard_uris)
        filesystem.remove_files(obsolete_uris)
    if other_names:
        logger.warning(
            "The masks of %s remain in %s, and are excluded from its tables.",
            format_count(len(other_names), "other image"),
            output_directory.uri,
        )
    return tasks, stale_outputs


def _compute_cache_key(file: FileInfo, model: ModelArtifact, options: PredictionOptions) -> str:
    # Records store this key, so any change to the `repr` invalidates every finished prediction.
    settings = (model.digest, options.pixel_size, options.tta)
    return hashlib.sha256(repr((settings, file.uri, file.size, file.etag)).encode()).hexdigest()[:24]


def _check_name_collisions(files_by_previous_uri: dict[str, FileInfo], output_directory: OutputDirectory) -> None:
    """Raise `InputError` if a mask would be replaced by that of a different image with the same name.

    Cameras reuse file names. An image that was only moved or copied is not a collision.
    """
    changed_sources = [(uri, file) for uri, file in files_by_previous_uri.items() if uri != file.uri]
    for previous_uri, file in changed_sources[:MAX_COLLISION_CHECKS]:
        previous_file_uri, _ = parse_frame_uri(previous_uri)
        if filesystem.is_file(previous_file_uri) and filesystem.get_file_info(previous_file_uri).size != file.size:
            raise InputError(
                f"{output_directory.uri} contains the mask of {previous_file_uri}, which that of {file.uri} "
                "would replace. Choose another --out, or specify a directory that contains both images."
            )


def _batch_prediction_tasks(tasks: list[PredictionTask], files: dict[str, FileInfo]) -> Iterator[list[PredictionTask]]:
    batch_size = min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, len(tasks) // TARGET_BATCH_COUNT))
    frame_counts = Counter(parse_frame_uri(task.uri)[0] for task in tasks)
    batch: list[PredictionTask] = []
    batch_bytes = 0
    for task in tasks:
        file_uri, _ = parse_frame_uri(task.uri)
        batch.append(task)
        batch_bytes += files[task.name].size // frame_counts[file_uri]
        if len(batch) == batch_size or batch_bytes > MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
