"""Render `report.html`: a self-contained page without scripts, whose size hardly depends on the number of images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2
import numpy as np

from raypipe import __version__
from raypipe.config import StageKind
from raypipe.data.labels.schema import LabelClass
from raypipe.metrics.matching import DIAMETER_PERCENTILES
from raypipe.metrics.sizes import compute_size_percentiles
from raypipe.report.text import METRIC_NAMES, format_significant_digits, format_trial_length
from raypipe.results.records import ImageRecord
from raypipe.results.run_summary import RunSummary
from raypipe.results.summary import TIME_SERIES_COLUMNS, ResultSummary, SummaryAccumulator
from raypipe.results.tables import ImageRow
from raypipe.utils.formatting import MAX_LISTED_ITEMS
from raypipe.visualization.charts import Chart, build_line_chart
from raypipe.visualization.overlay import Overlay, encode_data_uri
from raypipe.visualization.palette import PALETTE

MAX_SIZE_DISTRIBUTIONS = 12
MAX_HISTOGRAM_EDGES = 24
MAX_LABELED_STAGES = 12


def render_results_page(
    summary: ResultSummary, accumulator: SummaryAccumulator, examples: list[tuple[float, ImageRecord, Overlay]]
) -> bytes:
    """Render the report of `predict`, `measure` or `weak-label`.

    Args:
        summary: The content of `summary.json`.
        accumulator: The source of the diameters and time series.
        examples: Each example image's confidence (or else object count), record and overlay.
    """
    distribution_charts = []
    for (class_index, unit), diameters in list(accumulator.get_diameters().items())[:MAX_SIZE_DISTRIBUTIONS]:
        if len(diameters):
            distribution_charts += _build_distribution_charts(accumulator.classes[class_index].name, unit, diameters)
    time_series_charts = []
    for (video_uri, unit), rows in accumulator.time_series.items():
        time_series_charts += _build_time_series_charts(video_uri, unit, rows)
    has_confidence = any(record.confidence is not None for _, record, _ in examples)
    captioned_examples = [
        (record.name, f"confidence {sort_key:.2f}" if has_confidence else f"{sort_key:,} objects", example_overlay)
        for sort_key, record, example_overlay in examples
    ]
    return _render_template(
        "results.html",
        summary=summary,
        distribution_charts=distribution_charts,
        time_series_charts=time_series_charts,
        examples=captioned_examples,
        has_confidence=has_confidence,
    )


def render_training_page(
    metrics: RunSummary,
    classes: tuple[LabelClass, ...],
    resolved_settings: Sequence[object],
    examples: list[tuple[str, str, Overlay]],
) -> bytes:
    """Render the report of a training run.

    Args:
        metrics: The content of `metrics.json`.
        classes: The model's classes.
        resolved_settings: The settings of the training plan, each with a `key`, a `value` and a `reason`.
        examples: Each example image's name, caption and overlay.
    """
    training_stages = [
        stage for stage in metrics["stages"] if StageKind.from_method(stage["method"]) is StageKind.TRAINING
    ]
    stage_start_steps = {}
    if len(training_stages) <= MAX_LABELED_STAGES:
        start_step = 0.0
        for stage in training_stages:
            stage_start_steps[stage["name"]] = start_step
            start_step += stage["steps"]

    def build_history_chart(title: str, prefix: str, excluded_suffixes: tuple[str, ...] = ()) -> Chart | None:
        series = {
            name.removeprefix(prefix): ([step for step, _ in points], [value for _, value in points])
            for name, points in metrics["curves"].items()
            if name.startswith(prefix) and not name.endswith(excluded_suffixes)
        }
        labeled_series = {METRIC_NAMES.get(name, name): values for name, values in series.items()}
        return build_line_chart(title, "step", labeled_series, stage_start_steps)

    diameters_by_name: dict[str, list[float]] = {}
    validation_scores = metrics["held_out"]
    if validation_scores and (percentiles := validation_scores.get("diameter_percentiles")):
        diameters_by_name = {"true": percentiles["true"], "predicted": percentiles["predicted"]}
    cumulative_series = {name: (values, DIAMETER_PERCENTILES) for name, values in diameters_by_name.items() if values}
    return _render_template(
        "training.html",
        metrics=metrics,
        supervised_scores=metrics.get("labels_only"),
        is_semi_supervised=any(stage["method"] != "supervised" for stage in training_stages),
        history_charts=[
            build_history_chart("Training loss", "loss/"),
            build_history_chart("Validation scores", "held-out/", ("vi", "dice")),
        ],
        size_chart=build_line_chart("Cumulative size distribution (%)", "diameter (px)", cumulative_series, log_x=True),
        classes=classes,
        resolved_settings=resolved_settings,
        examples=examples,
    )


def render_sweep_page(summary: Mapping[str, Any], log_scale_by_key: dict[str, bool], ema_keys: Sequence[str]) -> bytes:
    """Render the report of a hyperparameter sweep.

    Args:
        summary: The content of the sweep's `summary.json`.
        log_scale_by_key: For each numeric setting, whether it was searched on a logarithmic scale.
        ema_keys: The settings that are EMA decays, which are plotted as 1 - decay.
    """
    metric_name = METRIC_NAMES[summary["metric"]]
    scored_trials = [trial for trial in summary["trials"] if trial["first_score"] is not None]
    charts = [
        _build_parameter_chart(scored_trials, metric_name, key, log_scale, is_ema_decay=key in ema_keys)
        for key, log_scale in log_scale_by_key.items()
    ]
    return _render_template(
        "sweep.html", summary=summary, metric_name=metric_name, charts=charts, format_trial_length=format_trial_length
    )


def _build_parameter_chart(
    trials: Sequence[Mapping[str, Any]], metric_name: str, key: str, log_scale: bool, is_ema_decay: bool
) -> Chart | None:
    """Return a scatter chart of each trial's first score against its value of the setting `key`."""
    series: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in ("trials", "defaults", "best")}
    log_x = log_scale or is_ema_decay
    for trial in trials:
        if not isinstance(trial[key], int | float):
            continue
        x = 1 - trial[key] if is_ema_decay else trial[key]
        if log_x and x == 0:
            continue
        if trial["best"]:
            series_name = "best"
        elif trial["trial"] == 1:
            series_name = "defaults"
        else:
            series_name = "trials"
        x_values, y_values = series[series_name]
        x_values.append(x)
        y_values.append(trial["first_score"])
    x_label = f"1 \N{MINUS SIGN} {key}" if is_ema_decay else key
    chart = build_line_chart(f"{metric_name} by {key}", x_label, series, log_x=log_x)
    return None if chart is None else replace(chart, connect_points=False)


def _build_distribution_charts(class_name: str, unit: str, diameters: np.ndarray) -> list[Chart | None]:
    x_label = f"equivalent diameter ({_format_unit(unit)})"
    percents = np.linspace(0, 100, 101)
    number_percentiles, area_percentiles = compute_size_percentiles(diameters, percents)
    edge_count = min(MAX_HISTOGRAM_EDGES, 3 + len(diameters) // 5)
    bin_edges = np.geomspace(0.95 * number_percentiles[0], 1.05 * number_percentiles[-1], edge_count)

    def build_step_histogram(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bin_totals, _ = np.histogram(diameters, bin_edges, weights=weights.astype(float))
        return bin_edges.repeat(2), np.pad(100 * bin_totals.repeat(2) / bin_totals.sum(), 1)

    histogram_series = {
        "by number": build_step_histogram(np.ones_like(diameters)),
        "by area": build_step_histogram(diameters**2),
    }
    cumulative_series = {"by number": (number_percentiles, percents), "by area": (area_percentiles, percents)}
    return [
        build_line_chart(f"{class_name}: size histogram (%)", x_label, histogram_series, log_x=True),
        build_line_chart(f"{class_name}: cumulative size distribution (%)", x_label, cumulative_series, log_x=True),
    ]


def _build_time_series_charts(video_uri: str, unit: str, rows: list[ImageRow]) -> list[Chart | None]:
    columns = {name: np.array([row[name] for row in rows], float) for name in TIME_SERIES_COLUMNS}
    video_name = video_uri.rpartition("/")[2]
    x_label = "frame" if np.isnan(columns["seconds"]).any() else "seconds"
    x_values = columns[x_label]
    size_series = {"D50": (x_values, columns["d50"]), "Sauter mean": (x_values, columns["sauter_mean"])}
    return [
        build_line_chart(f"{video_name}: size ({_format_unit(unit)})", x_label, size_series),
        build_line_chart(f"{video_name}: objects per frame", x_label, {"count": (x_values, columns["count"])}),
    ]


def _format_unit(unit: str) -> str:
    return unit.replace("um", "\N{MICRO SIGN}m")


def _format_class_color(class_id: int) -> str:
    return f"#{PALETTE[class_id].tobytes().hex()}"


def _render_template(template_name: str, **context: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raypipe.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        encode_data_uri=encode_data_uri,
        format_significant_digits=format_significant_digits,
        format_unit=_format_unit,
        format_integer="{:,}".format,
        format_class_color=_format_class_color,
    )
    environment.globals.update(version=__version__, max_listed_items=MAX_LISTED_ITEMS)
    return environment.get_template(template_name).render(**context).encode(errors="backslashreplace")
