"""The `suggest` command: active learning, which selects uncertain and diverse images to label next."""

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import TypedDict

import numpy as np

from raypipe.config import DataConfig
from raypipe.data.datasets.layout import DatasetUris, discover_dataset_files
from raypipe.data.datasets.listing import assign_output_names, list_images, remove_non_utf8_names
from raypipe.data.datasets.pairing import match_images_and_labels
from raypipe.data.datasets.scan import scan_dataset
from raypipe.data.images.calibration import PixelSize, parse_pixel_size_override
from raypipe.data.images.io import copy_image, read_image
from raypipe.data.images.near_duplicates import compute_fingerprint, find_duplicates, stack_fingerprints
from raypipe.data.images.preprocessing import PreprocessedImage, PreprocessingConfig
from raypipe.errors import ImageDecodeError, InputError
from raypipe.inference.segmenter import Segmenter, load
from raypipe.inference.selection import compute_uncertainty_and_embedding, select_samples
from raypipe.model_store.locator import load_training_fingerprints
from raypipe.results.prelabels import PRELABEL_EXPORTERS, Prelabel, extract_polygons
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo, PathOrUri
from raypipe.storage.output_checks import validate_empty_directory
from raypipe.utils.device import configure_malloc
from raypipe.utils.formatting import format_count, format_item_list
from raypipe.utils.prefetch import PrefetchIterator
from raypipe.utils.progress import ItemProgressBar
from raypipe.utils.sampling import sample_evenly

logger = logging.getLogger(__name__)

MAX_CANDIDATES = 5000  # selection compares all pairs of candidates
MAX_LABELED_REFERENCES = 200


class Suggestion(TypedDict):
    image: str  # the image's name
    source: str  # its URI
    uncertainty: float


def suggest(
    run: PathOrUri,
    images: PathOrUri,
    n: int = 10,
    *,
    out: PathOrUri | None = None,
    format: str = "labelme",
    candidates: int = 500,
    pixel_size: str | None = None,
) -> list[Suggestion]:
    """Select the unlabelled images that are most useful to label: uncertain, and unlike each other and the labelled.

    Args:
        run: A run directory, a model directory or a model registry.
        images: A dataset, a directory of images, or a video. Labelled images and training images are never selected.
        n: The number of images to select.
        out: A new or empty directory, which gets copies of the selected images with pre-labels.
        format: The format of the pre-labels: `"labelme"` or `"cvat"`.
        candidates: The number of unlabelled images to score, sampled evenly from all of them.
        pixel_size: The size of a pixel with its unit, such as `"0.5um"`. It overrides each file's calibration.

    Returns:
        A dict of `image`, `source` and `uncertainty` for each selected image, the most useful first.

    Raises:
        InputError: If an argument is invalid, `out` is not empty, or there is no readable unlabelled image.
    """
    if not 1 <= n <= candidates <= MAX_CANDIDATES:
        raise InputError(f"-n must be from 1 to --candidates, which must be at most {MAX_CANDIDATES:,}.")
    if format not in PRELABEL_EXPORTERS:
        raise InputError(f"--format takes {' or '.join(PRELABEL_EXPORTERS)}, not {format}.")
    pixel_size_override = parse_pixel_size_override(pixel_size)
    images_uri = filesystem.resolve_uri(images)
    output_uri = filesystem.resolve_output_uri(out) if out else None
    if output_uri:
        validate_empty_directory(output_uri)
        if DatasetUris.from_paths(images_uri).contains(output_uri):
            raise InputError(f"--out {output_uri} must be a new or empty directory, outside the input images.")
    segmenter = load(run)
    training_vectors = stack_fingerprints(load_training_fingerprints(run))
    data_config = DataConfig(**segmenter.metadata.provenance["config"]["data"])
    unlabeled_files, labeled_files = _partition_images(images_uri, data_config)
    skip_reasons = remove_non_utf8_names(unlabeled_files)
    configure_malloc()

    # A labelled image has no name here, because it is only a reference for diversity.
    inputs: list[tuple[str | None, FileInfo]] = []
    inputs += sample_evenly(list(unlabeled_files.items()), candidates)
    inputs += [(None, file) for file in sample_evenly(labeled_files, MAX_LABELED_REFERENCES)]
    candidate_names = []
    uncertainties = []
    candidate_embeddings = []
    labeled_embeddings = []
    input_files = [file for _, file in inputs]
    read_results = PrefetchIterator(
        _read_inputs(input_files, segmenter.metadata.preparation, pixel_size_override), buffer_size=1
    )
    with closing(read_results), closing(ItemProgressBar("scoring", len(inputs))) as progress_bar:
        for (name, _), read_result in zip(inputs, read_results, strict=True):
            progress_bar.advance(1)
            if isinstance(read_result, str):
                skip_reasons.append(read_result)
                continue
            image, image_fingerprint = read_result
            uncertainty, embedding = compute_uncertainty_and_embedding(segmenter, image)
            if not name or find_duplicates(image_fingerprint, training_vectors).any():
                labeled_embeddings.append(embedding)
            else:
                candidate_names.append(name)
                uncertainties.append(uncertainty)
                candidate_embeddings.append(embedding)
    if skip_reasons:
        logger.warning("%s", format_item_list(f"Skipped {format_count(len(skip_reasons), 'image')}", skip_reasons))
    if not candidate_names:
        raise InputError(
            f"No image in {images_uri} is both readable and unlabelled. Specify a directory of new images."
        )

    reference_embeddings = np.reshape(labeled_embeddings, (-1, len(candidate_embeddings[0])))
    selected_indices = select_samples(np.array(uncertainties), np.array(candidate_embeddings), reference_embeddings, n)
    suggestions = []
    for index in selected_indices:
        name = candidate_names[index]
        suggestions.append(Suggestion(image=name, source=unlabeled_files[name].uri, uncertainty=uncertainties[index]))
    if output_uri:
        _write_prelabels(output_uri, suggestions, segmenter, pixel_size_override, format)
    logger.info("Selected %d of %s scored.", len(suggestions), format_count(len(candidate_names), "unlabelled image"))
    if output_uri:
        logger.info("The images and their pre-labels are in %s", output_uri)
    else:
        logger.info("Add --out DIR for pre-labels to correct.")
    return suggestions


def _partition_images(uri: str, data_config: DataConfig) -> tuple[dict[str, FileInfo], list[FileInfo]]:
    """Return the unlabelled images by name, and the labelled images that are not validation images."""
    if filesystem.is_file(uri):
        return list_images(uri), []
    if data_config.blank_masks == "unlabeled":  # only this setting requires decoding the masks
        dataset = scan_dataset(DatasetUris.from_paths(uri), data_config)
        labeled_files = [sample.pair.image for sample in dataset.labeled if not sample.pair.is_validation]
        return assign_output_names(dataset.unlabeled), labeled_files
    pairing = match_images_and_labels(discover_dataset_files(DatasetUris.from_paths(uri)))
    return assign_output_names(pairing.unlabeled), [pair.image for pair in pairing.pairs if not pair.is_validation]


def _read_inputs(
    files: list[FileInfo], preprocessing_config: PreprocessingConfig, pixel_size: PixelSize | None
) -> Iterator[tuple[PreprocessedImage, bytes] | str]:
    """Yield each file's preprocessed image and fingerprint, or an error message."""
    for file in files:
        try:
            image = read_image(file.uri, preprocessing_config.crop_bottom)
            yield preprocessing_config.preprocess(image, file.uri, pixel_size), compute_fingerprint(image.pixels)
        except ImageDecodeError as error:
            yield str(error)


def _write_prelabels(
    output_uri: str, suggestions: list[Suggestion], segmenter: Segmenter, pixel_size: PixelSize | None, format_name: str
) -> None:
    prelabels = []
    for suggestion in suggestions:
        name = suggestion["image"]
        extension = copy_image(suggestion["source"], f"{output_uri}/images/{name}")
        image = segmenter.metadata.preparation.read_and_preprocess(suggestion["source"], pixel_size)
        prediction = segmenter.segment_image(image)
        instance_ids = prediction.get_instance_ids(segmenter.classes)
        polygons = extract_polygons(prediction.class_indices, instance_ids, segmenter.classes)
        shape = (image.original_shape[0] + image.info_bar_rows, image.original_shape[1])
        prelabels.append(Prelabel(f"{name}.{extension}", shape, polygons))
    for path, content in PRELABEL_EXPORTERS[format_name](prelabels, segmenter.classes):
        filesystem.write_bytes(f"{output_uri}/{path}", content)
