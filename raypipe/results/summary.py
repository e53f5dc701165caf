"""Aggregate the records of all images into `summary.json`. Sizes in different units are never combined."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NotRequired, TypedDict, cast

import numpy as np

from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.data.labels.schema import LabelClass
from raypipe.metrics.shapes import MeasurementColumns
from raypipe.metrics.sizes import compute_size_statistics
from raypipe.results.records import ImageRecord
from raypipe.results.tables import ImageRow, get_interior_diameters, get_length_unit

EXAMPLES_PER_EXTREME = 3
MAX_TIME_SERIES = 6
TIME_SERIES_COLUMNS = ("frame", "seconds", "count", "d50", "sauter_mean")


class ClassAreaFraction(TypedDict):
    id: int
    name: str
    fraction: float


# The diameter statistics of one class in one unit; None if it has no interior object. `class` is a Python keyword.
SizeSummary = TypedDict(
    "SizeSummary",
    {
        "class": str,
        "unit": str,
        "count": int,
        "count_at_border": int,
        "d10": float | None,
        "d50": float | None,
        "d90": float | None,
        "d10_area": float | None,
        "d50_area": float | None,
        "d90_area": float | None,
        "sauter_mean": float | None,
    },
)


class ResultSummary(TypedDict):
    """The content of `summary.json`, apart from its `format_version`."""

    images: int
    objects: int
    units: dict[str, int]  # image count by length unit
    classes: list[ClassAreaFraction]
    sizes: list[SizeSummary]
    weak_labels: NotRequired[bool]
    skipped: list[str]  # an error message for each skipped image


class SummaryAccumulator:
    """Accumulates counts, diameters, time series and example images, one record at a time."""

    def __init__(self, classes: tuple[LabelClass, ...]) -> None:
        self.classes = classes
        self.time_series: dict[tuple[str, str], list[ImageRow]] = {}  # by video URI and unit
        self._image_counts: Counter[str] = Counter()  # by unit
        self._class_pixels = np.zeros(len(classes), np.int64)
        self._object_counts: Counter[tuple[int, str]] = Counter()  # by class index and unit, like `_diameters`
        self._diameters: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
        self._examples: list[tuple[float, ImageRecord]] = []

    def add_record(self, record: ImageRecord, measurements: MeasurementColumns, image_row: ImageRow) -> None:
        """Add an image, with its calibrated `measurements` and its row of the image table."""
        unit = get_length_unit(record)
        self._image_counts[unit] += 1
        self._class_pixels += record.class_pixels
        class_indices, object_counts = np.unique(measurements["class_index"], return_counts=True)
        for class_index, object_count in zip(class_indices.tolist(), object_counts.tolist(), strict=True):
            self._object_counts[class_index, unit] += object_count
            diameters = get_interior_diameters(measurements, class_index)
            self._diameters[class_index, unit].append(diameters.astype(np.float32))

        video_uri, frame_index = parse_frame_uri(record.source)
        series_key = (video_uri, unit)
        if frame_index is not None and (series_key in self.time_series or len(self.time_series) < MAX_TIME_SERIES):
            self.time_series.setdefault(series_key, []).append({name: image_row[name] for name in TIME_SERIES_COLUMNS})

        sort_key = len(measurements["object"]) if record.confidence is None else record.confidence
        self._examples.append((sort_key, replace(record, objects={})))
        self._examples.sort(key=lambda example: example[0])
        del self._examples[EXAMPLES_PER_EXTREME:-EXAMPLES_PER_EXTREME]

    def get_examples(self) -> list[tuple[float, ImageRecord]]:
        """Return the images with the lowest and highest confidence (or else object count), in ascending order."""
        return self._examples

    def get_diameters(self) -> dict[tuple[int, str], np.ndarray]:
        """Return the diameters of the objects that touch no image border, by class index and unit."""
        return {key: np.concatenate(self._diameters[key]) for key in sorted(self._diameters)}

    def build_summary(self, skip_reasons: list[str], weak_labels: bool) -> ResultSummary:
        area_fractions = self._class_pixels / max(1, int(self._class_pixels.sum()))
        summary = ResultSummary(
            images=self._image_counts.total(),
            objects=self._object_counts.total(),
            units=dict(self._image_counts),
            classes=[
                {"id": label_class.id, "name": label_class.name, "fraction": fraction}
                for label_class, fraction in zip(self.classes, area_fractions.tolist(), strict=True)
            ],
            sizes=[
                self._build_size_summary(class_index, unit, diameters)
                for (class_index, unit), diameters in self.get_diameters().items()
            ],
            skipped=sorted(skip_reasons),
        )
        if weak_labels:
            summary["weak_labels"] = True
        return summary

    def _build_size_summary(self, class_index: int, unit: str, diameters: np.ndarray) -> SizeSummary:
        object_count = self._object_counts[class_index, unit]
        size_summary = {
            "class": self.classes[class_index].name,
            "unit": unit,
            "count": object_count,
            "count_at_border": object_count - len(diameters),
            **compute_size_statistics(diameters),
        }
        return cast(SizeSummary, size_summary)
