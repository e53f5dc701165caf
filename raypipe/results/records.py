"""The measurements of one image, and the Parquet store of them that lets an interrupted command resume."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.metrics.shapes import MeasurementColumns
from raypipe.storage import filesystem

SHARD_CACHE_SIZE = 64


@dataclass(frozen=True)
class ImageRecord:
    """The measurements of one image. The field names are stored, as the Parquet columns of `.records/`."""

    name: str
    source: str  # the image's URI
    height: int  # without the information bar
    width: int
    class_pixels: list[int]  # pixel count by class index
    objects: MeasurementColumns  # per-instance measurements, in pixels
    pixel_size: float | None = None  # in micrometres
    seconds: float | None = None  # timestamp of a video frame
    confidence: float | None = None
    model: str = ""  # digest of the model, or of the weak-labelling settings
    stamp: str = ""  # cache key: changes whenever the result could


_IMAGE_LEVEL_FIELDS = [field.name for field in fields(ImageRecord) if field.name != "objects"]


class IndexEntry(NamedTuple):
    cache_key: str
    source_uri: str
    shard_uri: str


@dataclass(frozen=True)
class RecordStore:
    """A directory of Parquet shards. One worker writes each shard atomically, after the masks that it describes."""

    directory: str

    def add_records(self, records: list[ImageRecord]) -> None:
        """Write `records` as one new shard."""
        if not records:
            return
        columns = {name: [getattr(record, name) for record in records] for name in _IMAGE_LEVEL_FIELDS}
        for name in records[0].objects:
            columns[f"objects/{name}"] = [record.objects[name] for record in records]
        _write_shard(f"{self.directory}/{uuid4().hex}.parquet", pa.table(columns))

    def read_index(self) -> dict[str, list[IndexEntry]]:
        """Return the entries of each image name. Concurrent commands can leave several entries for one name."""
        shard_uris = [file.uri for file in filesystem.list_files(self.directory)]
        index = defaultdict(list)
        with ThreadPoolExecutor(filesystem.MAX_READER_THREADS) as executor:
            for entries in executor.map(_read_index_entries, shard_uris):
                for name, entry in entries:
                    index[name].append(entry)
        return dict(index)

    def delete_records(self, names: set[str], shard_uris: set[str]) -> None:
        """Delete the records of `names` from the shards `shard_uris`, and remove any shard that becomes empty."""
        for shard_uri in shard_uris:
            table = _read_shard(shard_uri)
            remaining_rows = table.filter([name not in names for name in table["name"].to_pylist()])
            if len(remaining_rows):
                _write_shard(shard_uri, remaining_rows)
            else:
                filesystem.remove_files([shard_uri])

    def replace_records(self, records: list[ImageRecord]) -> None:
        """Replace the records of the same names. New ones are written first, so that a crash loses no name."""
        if not records:
            return
        index = self.read_index()
        self.add_records(records)
        names = {record.name for record in records}
        self.delete_records(names, {entry.shard_uri for name in names for entry in index[name]})

    def read_records(self, names: Iterable[str]) -> Iterator[ImageRecord]:
        """Return a lazy iterator over the records of `names`, in that order. Names without a record are skipped."""
        index = self.read_index()
        load_cached_records = lru_cache(SHARD_CACHE_SIZE)(_load_shard_records)
        return (load_cached_records(index[name][0].shard_uri)[name] for name in names if name in index)


def count_class_pixels(class_indices: np.ndarray, class_count: int) -> list[int]:
    # In chunks, because `bincount` converts its input to eight bytes per pixel.
    rows_per_chunk = max(1, 2**20 // class_indices.shape[1])
    chunk_counts = [
        np.bincount(class_indices[top : top + rows_per_chunk].ravel(), minlength=256)
        for top in range(0, len(class_indices), rows_per_chunk)
    ]
    return np.sum(chunk_counts, axis=0)[:class_count].tolist()


def _load_shard_records(shard_uri: str) -> dict[str, ImageRecord]:
    table = _read_shard(shard_uri)
    object_columns = {name.partition("/")[2]: table[name] for name in table.column_names if "/" in name}
    records = {}
    for row_index, row in enumerate(table.select(_IMAGE_LEVEL_FIELDS).to_pylist()):
        measurements = {
            name: column[row_index].values.to_numpy(zero_copy_only=False) for name, column in object_columns.items()
        }
        records[row["name"]] = ImageRecord(**row, objects=measurements)
    return records


def _read_index_entries(shard_uri: str) -> list[tuple[str, IndexEntry]]:
    try:
        rows = _read_shard(shard_uri, ["name", "stamp", "source"]).to_pylist()
    except (pa.ArrowInvalid, FileNotFoundError):  # truncated by a power failure: its images are processed again
        return []
    return [(row["name"], IndexEntry(row["stamp"], row["source"], shard_uri)) for row in rows]


def _read_shard(shard_uri: str, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(filesystem.read_bytes(shard_uri))).read(columns, use_threads=False)


def _write_shard(shard_uri: str, table: pa.Table) -> None:
    with filesystem.atomic_write(shard_uri) as temporary_path:
        pq.write_table(table, temporary_path)
