"""Measure all instances of an image at once, in pixels.

The computation uses a run-length encoding of the rows, because there are far fewer runs than pixels.
"""

import math

import cv2
import numpy as np

from raypipe.data.labels.schema import split_into_strips
from raypipe.metrics.feret import compute_feret_diameters

MeasurementColumns = dict[str, np.ndarray]  # table columns by name, with one entry per instance

# The exponent of length in each column's unit, for unit conversion.
LENGTH_EXPONENTS = {
    "area": 2,
    "equivalent_diameter": 1,
    "feret_max": 1,
    "feret_min": 1,
    "perimeter": 1,
    "circularity": 0,
    "aspect_ratio": 0,
    "centroid_x": 1,
    "centroid_y": 1,
}


def measure_instances(instance_ids: np.ndarray, class_indices: np.ndarray) -> MeasurementColumns:
    """Measure every instance with an id above 0. The origin is the image's top left corner.

    Returns:
        The columns `object` (the instance id), `class_index`, the size and shape measurements, and `border` (whether
        the instance touches the image border).
    """
    height, width = instance_ids.shape
    run_ids, run_rows, first_columns, last_columns = _encode_runs(instance_ids)
    first_run_indices = np.flatnonzero(np.diff(run_ids, prepend=0))
    unique_ids = run_ids[first_run_indices]
    run_counts = np.diff(first_run_indices, append=len(run_ids))
    run_lengths = (last_columns - first_columns + 1).astype(float)
    run_centers = (first_columns + last_columns) / 2

    def sum_per_instance(run_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(run_values, first_run_indices)

    areas = sum_per_instance(run_lengths)
    centroid_x = sum_per_instance(run_lengths * run_centers) / areas
    centroid_y = sum_per_instance(run_lengths * run_rows) / areas
    offset_x = run_centers - centroid_x.repeat(run_counts)
    offset_y = run_rows - centroid_y.repeat(run_counts)
    # Pixels count as unit squares and not as points, so that a line has a non-zero width.
    variance_x = sum_per_instance(run_lengths * (offset_x**2 + run_lengths**2 / 12)) / areas
    variance_y = sum_per_instance(run_lengths * (offset_y**2 + 1 / 12)) / areas
    covariance_xy = sum_per_instance(run_lengths * offset_x * offset_y) / areas
    covariances = np.stack([variance_x, covariance_xy, covariance_xy, variance_y], axis=1).reshape(-1, 2, 2)
    eigenvalues = np.linalg.eigvalsh(covariances)

    run_endpoints = np.stack([first_columns, run_rows, last_columns, run_rows], axis=1).reshape(-1, 2)
    endpoints_by_instance = np.split(run_endpoints, 2 * first_run_indices)[1:]
    hulls = [cv2.convexHull(endpoints)[:, 0] for endpoints in endpoints_by_instance]
    centroids = np.column_stack([centroid_x, centroid_y])
    feret_max, feret_min, fitted_perimeters = compute_feret_diameters(hulls, areas, centroids, covariances)
    crofton_perimeters = _compute_crofton_perimeters(instance_ids, unique_ids, run_counts)
    perimeters = np.where(np.isnan(fitted_perimeters), crofton_perimeters, fitted_perimeters)
    run_touches_border = (run_rows == 0) | (run_rows == height - 1) | (first_columns == 0) | (last_columns == width - 1)
    return {
        "object": unique_ids.astype(np.int64),
        "class_index": class_indices[run_rows[first_run_indices], first_columns[first_run_indices]],
        "area": areas,
        "equivalent_diameter": compute_equivalent_diameter(areas),
        "feret_max": feret_max,
        "feret_min": feret_min,
        "perimeter": perimeters,
        "circularity": np.minimum(1, 4 * math.pi * areas / perimeters**2),
        "aspect_ratio": np.sqrt(eigenvalues[:, 1] / eigenvalues[:, 0]),
        "centroid_x": centroid_x + 0.5,
        "centroid_y": centroid_y + 0.5,
        "border": np.logical_or.reduceat(run_touches_border, first_run_indices),
    }


def compute_equivalent_diameter(area: np.ndarray) -> np.ndarray:
    """Return the diameter of the circle with the same area."""
    return 2 * np.sqrt(area / math.pi)


def _encode_runs(instance_ids: np.ndarray) -> list[np.ndarray]:
    """Return the instance id, row, first column and last column of each foreground run, sorted by id."""
    width = instance_ids.shape[1]
    runs_by_band = []
    for band in split_into_strips(instance_ids.shape):
        band_ids = instance_ids[band]
        is_run_start = np.ones(band_ids.shape, bool)
        np.not_equal(band_ids[:, 1:], band_ids[:, :-1], out=is_run_start[:, 1:])
        run_starts = np.flatnonzero(is_run_start)
        run_ids = band_ids.ravel()[run_starts]
        run_lengths = np.diff(run_starts, append=band_ids.size)
        is_foreground = run_ids > 0
        rows, first_columns = np.divmod(run_starts[is_foreground], width)
        last_columns = first_columns + run_lengths[is_foreground] - 1
        coordinates = [values.astype(np.int32) for values in (rows + band.start, first_columns, last_columns)]
        runs_by_band.append([run_ids[is_foreground], *coordinates])
    run_fields = [np.concatenate(field_by_band) for field_by_band in zip(*runs_by_band, strict=True)]
    sort_order = np.argsort(run_fields[0], kind="stable")
    return [field[sort_order] for field in run_fields]


def _compute_crofton_perimeters(instance_ids: np.ndarray, unique_ids: np.ndarray, run_counts: np.ndarray) -> np.ndarray:
    """Apply Crofton's formula to the intercept counts of lines in four directions. The perimeter includes holes."""
    weighted_intercepts = run_counts.astype(float)  # each run is one horizontal intercept
    diagonal_spacing = math.sqrt(0.5)
    for band in split_into_strips(instance_ids.shape):
        band_ids = instance_ids[band]
        band_height, width = band_ids.shape
        pad_top = 1 if band.start == 0 else 0
        previous_rows = instance_ids[max(0, band.start - 1) : band.start + band_height - 1]
        previous_rows = np.pad(previous_rows, ((pad_top, 0), (1, 1)))
        # The shifts select the upper left, upper and upper right neighbour.
        for shift, line_spacing in enumerate((diagonal_spacing, 1, diagonal_spacing)):
            intercept_ids = band_ids[band_ids != previous_rows[:, shift : shift + width]]
            instance_indices = np.searchsorted(unique_ids, intercept_ids[intercept_ids > 0])
            weighted_intercepts += line_spacing * np.bincount(instance_indices, minlength=len(unique_ids))
    return math.pi / 4 * weighted_intercepts
