"""Compute the layout of line and scatter charts, which `templates/parts.html` renders as SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

# The plot area, in an SVG view box of 520 by 272.
PLOT_LEFT = 56
PLOT_RIGHT = 508
PLOT_TOP = 10
PLOT_BOTTOM = 230
MAX_POINTS_PER_SERIES = 300
SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # safe for colour blindness

Ticks = list[tuple[float, str]]  # SVG coordinate and label


@dataclass(frozen=True)
class Series:
    name: str
    color: str
    points: list[tuple[float, float]]  # in SVG coordinates


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: list[Series]
    x_ticks: Ticks
    y_ticks: Ticks
    vertical_lines: Ticks = field(default_factory=list)
    connect_points: bool = True  # False for a scatter chart
    plot_bounds: tuple[int, int, int, int] = (PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM)


def build_line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    vertical_lines: Mapping[str, float] | None = None,
    log_x: bool = False,
) -> Chart | None:
    """Lay out a chart. A series is averaged in equal bins if it exceeds `MAX_POINTS_PER_SERIES`.

    Args:
        title: The chart's title.
        x_label: The label of the x axis.
        series: The x and y values of each series, by name.
        vertical_lines: The x value of each labelled vertical line, by label.
        log_x: Whether the x axis is logarithmic.

    Returns:
        The chart, or None if no series has a finite point.
    """
    points_by_name = {}
    for name, (x_values, y_values) in series.items():
        points = _downsample_points(x_values, y_values)
        if len(points):
            points_by_name[name] = points
    if not points_by_name:
        return None
    all_x, all_y = np.concatenate(list(points_by_name.values())).T
    compute_x_ticks = _compute_log_ticks if log_x else _compute_linear_ticks
    x_tick_values = compute_x_ticks(all_x.min(), all_x.max())
    y_tick_values = _compute_linear_ticks(all_y.min(), all_y.max())
    transform_x = math.log if log_x else float
    x_limits = [transform_x(x_tick_values[0]), transform_x(x_tick_values[-1])]
    y_limits = [y_tick_values[0], y_tick_values[-1]]

    def to_svg_x(value: float) -> float:
        return round(float(np.interp(transform_x(value), x_limits, [PLOT_LEFT, PLOT_RIGHT])), 1)

    def to_svg_y(value: float) -> float:
        return round(float(np.interp(value, y_limits, [PLOT_BOTTOM, PLOT_TOP])), 1)

    return Chart(
        title=title,
        x_label=x_label,
        series=[
            Series(name, SERIES_COLORS[index % len(SERIES_COLORS)], [(to_svg_x(x), to_svg_y(y)) for x, y in points])
            for index, (name, points) in enumerate(points_by_name.items())
        ],
        x_ticks=[(to_svg_x(value), f"{value:,.6g}") for value in x_tick_values],
        y_ticks=[(to_svg_y(value), f"{value:,.6g}") for value in y_tick_values],
        vertical_lines=[(to_svg_x(x), label) for label, x in (vertical_lines or {}).items()],
    )


def _downsample_points(x_values: ArrayLike, y_values: ArrayLike) -> np.ndarray:
    points = np.array([x_values, y_values], float).T
    points = points[np.isfinite(points).all(1)]
    if len(points) <= MAX_POINTS_PER_SERIES:
        return points
    return np.array([bin_points.mean(0) for bin_points in np.array_split(points, MAX_POINTS_PER_SERIES)])


def _compute_linear_ticks(minimum: float, maximum: float) -> list[float]:
    """Return evenly spaced round values that cover the range from `minimum` to `maximum`."""
    min_step = max((maximum - minimum) / 5, abs(maximum) / 1000) or 1
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = magnitude * next(factor for factor in (1, 2, 5, 10, 20) if factor * magnitude >= min_step)
    first_index = math.floor(minimum / step + 1e-9)
    last_index = max(first_index + 1, math.ceil(maximum / step - 1e-9))
    return [step * index for index in range(first_index, last_index + 1)]


def _compute_log_ticks(minimum: float, maximum: float) -> list[float]:
    factors = (1, 2, 5) if maximum < 500 * minimum else (1,)
    exponents = range(math.floor(math.log10(minimum)) - 1, math.ceil(math.log10(maximum)) + 2)
    candidates = [factor * 10.0**exponent for exponent in exponents for factor in factors]
    first_index = sum(value <= minimum for value in candidates) - 1
    last_index = sum(value <= maximum for value in candidates)
    return candidates[first_index : last_index + 1]
