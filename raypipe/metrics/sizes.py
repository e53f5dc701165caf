"""Size distribution statistics, from the equivalent diameters of instances that do not touch the image border."""

import numpy as np

REPORTED_PERCENTILES = (10, 50, 90)
SIZE_STATISTIC_NAMES = (
    *(f"d{percent}" for percent in REPORTED_PERCENTILES),
    *(f"d{percent}_area" for percent in REPORTED_PERCENTILES),
    "sauter_mean",
)


def compute_size_statistics(diameters: np.ndarray) -> dict[str, float | None]:
    """Compute D10, D50 and D90 by number and by area, and the Sauter mean. All are None if `diameters` is empty."""
    if not len(diameters):
        return dict.fromkeys(SIZE_STATISTIC_NAMES)
    number_weighted, area_weighted = compute_size_percentiles(diameters, np.array(REPORTED_PERCENTILES))
    sauter_mean = np.sum(diameters**3, dtype=float) / np.sum(diameters**2, dtype=float)
    values = (*number_weighted, *area_weighted, sauter_mean)
    return {name: float(value) for name, value in zip(SIZE_STATISTIC_NAMES, values, strict=True)}


def compute_size_percentiles(diameters: np.ndarray, percents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number-weighted and the area-weighted percentiles of `diameters`.

    The first are interpolated. The second are the smallest diameters at which the cumulative area reaches `percents`.
    """
    sorted_diameters = np.sort(diameters)
    instance_count = len(sorted_diameters)
    fractions = percents / 100
    number_weighted = np.interp(fractions * (instance_count - 1), np.arange(instance_count), sorted_diameters)
    cumulative_area = np.cumsum(sorted_diameters**2, dtype=float)
    area_weighted = sorted_diameters[np.searchsorted(cumulative_area, fractions * cumulative_area[-1])]
    return number_weighted, area_weighted
