"""Stream records into the object table and the image table, as CSV and, for large tables, also as Parquet."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.data.labels.schema import LabelClass
from raypipe.metrics.shapes import LENGTH_EXPONENTS, MeasurementColumns
from raypipe.metrics.sizes import SIZE_STATISTIC_NAMES, compute_size_statistics
from raypipe.results.records import ImageRecord
from raypipe.storage import filesystem

MIN_PARQUET_ROWS = 100_000
MAX_BUFFERED_ROWS = 20_000
IMAGE_ROW_WEIGHT = 10  # the number of object rows that one image row counts as in the buffer
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
FLOAT_COLUMN_PREFIXES = ("seconds", "pixel_size", "confidence", "fraction_", *SIZE_STATISTIC_NAMES)

ImageRow = dict[str, str | float | None]  # the column names depend on the class names


def get_length_unit(record: ImageRecord) -> str:
    return "um" if record.pixel_size else "px"


def calibrate_measurements(record: ImageRecord) -> MeasurementColumns:
    """Return the record's object measurements in the unit of `get_length_unit`."""
    scale = record.pixel_size or 1
    scaled_columns = {
        name: record.objects[name] * scale**exponent for name, exponent in LENGTH_EXPONENTS.items() if exponent
    }
    return record.objects | scaled_columns


def get_interior_diameters(measurements: MeasurementColumns, class_index: int | None = None) -> np.ndarray:
    """Return the equivalent diameters of one class or of all. Objects at the image border have no known size."""
    is_selected = ~measurements["border"]
    if class_index is not None:
        is_selected &= measurements["class_index"] == class_index
    return measurements["equivalent_diameter"][is_selected]


class ResultTableWriter:
    """Writes `objects.csv` and `images.csv`. The files are committed when `exit_stack` closes without an error."""

    def __init__(self, directory: str, classes: tuple[LabelClass, ...], exit_stack: ExitStack) -> None:
        # Class names become part of column names, which must be unique.
        name_counts = Counter(["area", "at_border", *(label_class.name for label_class in classes)])
        self._class_names = [
            label_class.name if name_counts[label_class.name] == 1 else f"{label_class.name} {label_class.id}"
            for label_class in classes
        ]
        self._class_ids = np.array([label_class.id for label_class in classes], np.int64)
        foreground_indices = [index for index, label_class in enumerate(classes) if label_class.id]
        self._column_suffixes: dict[int | None, str] = {None: ""}  # by class index; None selects all classes
        if len(foreground_indices) > 1:
            self._column_suffixes |= {index: f"_{self._class_names[index]}" for index in foreground_indices}
        self._object_writer = _TableWriter(f"{directory}/objects", exit_stack)
        self._image_writer = _TableWriter(f"{directory}/images", exit_stack)
        self._buffer: list[tuple[ImageRow, MeasurementColumns]] = []
        self._buffered_row_count = 0

    def add_record(self, record: ImageRecord, measurements: MeasurementColumns) -> ImageRow:
        """Buffer an image with its calibrated `measurements`, and return its row of the image table."""
        if self._buffered_row_count >= MAX_BUFFERED_ROWS:
            self._flush_buffer()
        row: ImageRow = {
            "image": record.name,
            "source": record.source,
            "frame": parse_frame_uri(record.source)[1],
            "seconds": record.seconds,
            "width": record.width,
            "height": record.height,
            "unit": get_length_unit(record),
            "pixel_size": record.pixel_size,
            "confidence": record.confidence,
            "count_at_border": int(measurements["border"].sum()),
        }
        for class_index, suffix in self._column_suffixes.items():
            if class_index is None:
                object_count = len(measurements["object"])
            else:
                object_count = int((measurements["class_index"] == class_index).sum())
            statistics = {
                "count": object_count,
                **compute_size_statistics(get_interior_diameters(measurements, class_index)),
            }
            row |= {name + suffix: value for name, value in statistics.items()}
        valid_pixel_count = sum(record.class_pixels)
        for class_name, pixel_count in zip(self._class_names, record.class_pixels, strict=True):
            row[f"fraction_{class_name}"] = pixel_count / valid_pixel_count if valid_pixel_count else None
        self._buffer.append((row, measurements))
        self._buffered_row_count += IMAGE_ROW_WEIGHT + len(measurements["object"])
        return row

    def finalize(self) -> None:
        self._flush_buffer()
        self._object_writer.remove_stale_parquet()
        self._image_writer.remove_stale_parquet()

    def _flush_buffer(self) -> None:
        rows, measurements_per_image = zip(*self._buffer, strict=True)
        self._buffer = []
        self._buffered_row_count = 0
        image_columns = {}
        for name in rows[0]:
            column_type = pa.float64() if name.startswith(FLOAT_COLUMN_PREFIXES) else None
            image_columns[name] = pa.array([row[name] for row in rows], column_type)
        image_columns["frame"] = image_columns["frame"].cast(pa.int64())
        self._image_writer.append_rows(image_columns)

        object_columns = {
            name: np.concatenate([measurements[name] for measurements in measurements_per_image])
            for name in measurements_per_image[0]
        }
        object_counts = [len(measurements["object"]) for measurements in measurements_per_image]
        image_indices = np.repeat(np.arange(len(rows)), object_counts)
        self._object_writer.append_rows(
            {
                "image": image_columns["image"].take(image_indices),
                "object": object_columns["object"],
                "class": pa.array(self._class_names).take(object_columns["class_index"]),
                "class_id": self._class_ids[object_columns["class_index"]],
                **{name: object_columns[name] for name in (*LENGTH_EXPONENTS, "border")},
                "unit": image_columns["unit"].take(image_indices),
            }
        )


def write_csv(uri: str, columns: Mapping[str, object]) -> None:
    """Atomically write `columns`, which maps names to sequences of equal length, as a CSV file."""
    with ExitStack() as exit_stack:
        _TableWriter(uri.removesuffix(".csv"), exit_stack).append_rows(columns)


class _TableWriter:
    """Writes a CSV file, and also a Parquet file once there are `MIN_PARQUET_ROWS` rows."""

    def __init__(self, uri_stem: str, exit_stack: ExitStack) -> None:
        self._parquet_uri = f"{uri_stem}.parquet"
        self._exit_stack = exit_stack
        temporary_path = exit_stack.enter_context(filesystem.atomic_write(f"{uri_stem}.csv"))
        self._csv_file = exit_stack.enter_context(temporary_path.open("wb"))
        self._parquet_writer: pq.ParquetWriter | None = None
        self._pending_tables: list[pa.Table] = []

    def append_rows(self, columns: Mapping[str, object]) -> None:
        table = pa.table(dict(columns))
        csv_table = pa.table([_format_csv_column(column) for column in table.columns], table.column_names)
        options = pyarrow.csv.WriteOptions(include_header=self._csv_file.tell() == 0)
        pyarrow.csv.write_csv(csv_table, self._csv_file, options)
        self._pending_tables.append(table)
        if self._parquet_writer is None and sum(map(len, self._pending_tables)) >= MIN_PARQUET_ROWS:
            temporary_path = self._exit_stack.enter_context(filesystem.atomic_write(self._parquet_uri))
            self._parquet_writer = self._exit_stack.enter_context(pq.ParquetWriter(temporary_path, table.schema))
        if self._parquet_writer:
            self._parquet_writer.write_table(pa.concat_tables(self._pending_tables))
            self._pending_tables = []

    def remove_stale_parquet(self) -> None:
        """Remove the Parquet file of an earlier, larger run if this run writes none."""
        if self._parquet_writer is None and filesystem.is_file(self._parquet_uri):
            filesystem.remove_obsolete_files([self._parquet_uri])


def _format_csv_column(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """Round floats to seven significant digits, and escape strings that a spreadsheet would run as a formula."""
    if pa.types.is_floating(column.type):
        return column.cast(pa.float32())
    if not pa.types.is_string(column.type):
        return column
    encoded_column = column.combine_chunks().dictionary_encode()
    escaped_values = [
        f"'{value}" if value.lstrip(" ").startswith(FORMULA_PREFIXES) else value
        for value in encoded_column.dictionary.to_pylist()
    ]
    return pa.array(escaped_values, pa.string()).take(encoded_column.indices)
