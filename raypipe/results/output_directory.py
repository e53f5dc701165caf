"""The output directory (`--out`) of `predict` and `measure`: its layout, its file formats and overwrite protection."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, cast

import numpy as np
import tifffile

from raypipe.data.images.io import decode_image, encode_png
from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass, split_into_strips
from raypipe.errors import ImageDecodeError
from raypipe.results.records import RecordStore
from raypipe.storage import filesystem
from raypipe.storage.output_checks import find_existing_files, validate_no_conflicts, validate_not_file
from raypipe.storage.versioned_json import read_versioned_json_if_valid, write_versioned_json
from raypipe.visualization.overlay import LabelMaps
from raypipe.visualization.palette import PALETTE

FORMAT_VERSION = 1
METADATA_FILENAME = "predictions.json"
SUMMARY_FILENAME = "summary.json"
IMAGE_OUTPUT_DIRECTORIES = ("masks", "objects", "grids")
# Files that cover all images, and so become outdated when any image changes.
AGGREGATE_FILENAMES = ("objects.csv", "objects.parquet", "images.csv", "images.parquet", "report.html", "summary.json")


class ClassMetadata(TypedDict):
    id: int
    name: str


class PredictionMetadata(TypedDict):
    """The content of `predictions.json`, apart from its `format_version`."""

    classes: list[ClassMetadata]
    objects: bool  # whether instance id maps are written
    model: str  # the model's digest


@dataclass(frozen=True)
class OutputDirectory:
    """A local or S3 directory of per-image masks and instance id maps, with the tables that aggregate them."""

    uri: str

    @property
    def record_store(self) -> RecordStore:
        return RecordStore(f"{self.uri}/.records")

    def get_mask_uri(self, name: str) -> str:
        return f"{self.uri}/masks/{name}.png"

    def get_instance_ids_uri(self, name: str) -> str:
        return f"{self.uri}/objects/{name}.tif"

    def get_csv_mask_uri(self, name: str) -> str:
        return f"{self.uri}/grids/{name}.csv"

    def is_image_output(self, uri: str) -> bool:
        """Return whether `uri` is inside a subdirectory that per-image outputs are written to."""
        return any(filesystem.contains_uri(f"{self.uri}/{name}", uri) for name in IMAGE_OUTPUT_DIRECTORIES)

    def list_image_outputs(self) -> set[str]:
        return {file.uri for name in IMAGE_OUTPUT_DIRECTORIES for file in filesystem.list_files(f"{self.uri}/{name}")}

    def read_metadata(self) -> PredictionMetadata | None:
        """Return the content of `predictions.json`, or None if the directory contains no predictions."""
        return cast(PredictionMetadata | None, self._read_json(METADATA_FILENAME))

    def initialize_for_predictions(
        self, classes: tuple[LabelClass, ...], has_instances: bool, model_digest: str
    ) -> None:
        """Write `predictions.json`, or raise `InputError` if predictions could overwrite the user's files."""
        if self.read_metadata() is None:
            self.validate_for_tables()
            validate_no_conflicts(self.uri, sorted(self.list_image_outputs()))
        metadata = PredictionMetadata(
            classes=[{"id": label_class.id, "name": label_class.name} for label_class in classes],
            objects=has_instances,
            model=model_digest,
        )
        self.write_json(METADATA_FILENAME, metadata)

    def validate_for_tables(self) -> None:
        """Raise `InputError` if the tables or the report would overwrite files that raypipe did not write."""
        validate_not_file(self.uri)
        if not (self.read_metadata() or self._read_json(SUMMARY_FILENAME)):
            validate_no_conflicts(self.uri, find_existing_files(self.uri, (*AGGREGATE_FILENAMES, METADATA_FILENAME)))

    def remove_aggregate_files(self) -> None:
        files, _ = filesystem.list_directory(self.uri)
        filesystem.remove_files([file.uri for file in files if file.path in AGGREGATE_FILENAMES])

    def write_json(self, filename: str, content: Mapping[str, object]) -> None:
        write_versioned_json(f"{self.uri}/{filename}", {"format_version": FORMAT_VERSION, **content})

    def write_mask(self, name: str, class_ids: np.ndarray, write_csv: bool) -> None:
        """Write `class_ids` as a palette PNG and, if `write_csv`, also as a CSV file without a header."""
        filesystem.write_bytes(self.get_mask_uri(name), encode_png(class_ids, PALETTE.tobytes()))
        if not write_csv:
            return
        # A lookup table of NUL-padded cells avoids formatting each pixel in Python.
        cell_bytes = np.array([f"{class_id}," for class_id in range(IGNORE_INDEX + 1)], "S4")
        with filesystem.atomic_write(self.get_csv_mask_uri(name)) as temporary_path, temporary_path.open("wb") as file:
            for row in class_ids:
                line = cell_bytes[row].tobytes().translate(None, b"\0")
                file.write(line.removesuffix(b",") + b"\n")

    def write_instance_ids(self, name: str, instance_ids: np.ndarray, pixel_size: float | None) -> None:
        """Write an instance id map as a TIFF, with `pixel_size` (in micrometres) as an ImageJ calibration."""
        calibration_tags: dict[str, Any] = {}
        if pixel_size:
            calibration_tags = {
                "description": "ImageJ=1.11a\nunit=um\n",
                "resolution": (1 / pixel_size, 1 / pixel_size),
                "resolutionunit": 1,
            }
        dtype = np.uint16 if instance_ids.max() < 2**16 else np.int32
        with filesystem.atomic_write(self.get_instance_ids_uri(name)) as temporary_path:
            tifffile.imwrite(
                temporary_path,
                instance_ids.astype(dtype, copy=False),
                compression="zlib",
                compressionargs={"level": 1},
                metadata=None,
                **calibration_tags,
            )

    def read_prediction(
        self, name: str, shape: tuple[int, int], classes: tuple[LabelClass, ...], has_instances: bool
    ) -> LabelMaps:
        """Return the class indices and any instance ids of a predicted image, without its information bar.

        Raises:
            ImageDecodeError: If a file is damaged, or was edited after the prediction.
        """
        class_id_to_index = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
        class_id_to_index[[label_class.id for label_class in classes]] = range(len(classes))
        class_ids = _read_id_map(self.get_mask_uri(name), shape)
        class_indices = class_id_to_index[class_ids.astype(np.uint8, copy=False)]
        instance_ids = _read_id_map(self.get_instance_ids_uri(name), shape) if has_instances else None
        has_unknown_class = class_indices.max() == IGNORE_INDEX
        if has_unknown_class or (instance_ids is not None and _has_foreground_mismatch(instance_ids, class_indices)):
            raise ImageDecodeError(
                f"{self.get_mask_uri(name)} was edited; measure edited masks in a separate directory"
            )
        return class_indices, instance_ids

    def _read_json(self, filename: str) -> dict[str, Any] | None:
        """Return the parsed file, or None if it is missing or raypipe did not write it."""
        return read_versioned_json_if_valid(f"{self.uri}/{filename}", FORMAT_VERSION)


def _read_id_map(uri: str, shape: tuple[int, int]) -> np.ndarray:
    pixels = decode_image(uri, raw_values=True).pixels[: shape[0]]
    if pixels.shape != (*shape, 1) or pixels.dtype.kind not in "iu":
        raise ImageDecodeError(f"{uri} is no longer a single-channel integer image of its source image's size")
    return pixels[..., 0]


def _has_foreground_mismatch(instance_ids: np.ndarray, class_indices: np.ndarray) -> bool:
    height, width = class_indices.shape
    return any(
        ((instance_ids[rows] > 0) != (class_indices[rows] > 0)).any() for rows in split_into_strips((height, width))
    )
