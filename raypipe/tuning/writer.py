"""Write the result files of a complete sweep."""

import json
from typing import Any

import yaml

from raypipe.config import Config
from raypipe.report.pages import render_sweep_page
from raypipe.results.tables import write_csv
from raypipe.storage import filesystem
from raypipe.storage.versioned_json import write_versioned_json
from raypipe.tuning.analysis import TrialRow, summarize_sweep
from raypipe.tuning.record import FORMAT_VERSION, SweepDirectory, SweepRecord, Trial
from raypipe.tuning.space import EMA_KEYS, SearchSpace
from raypipe.tuning.summary_text import format_summary_text


def write_results(directory: SweepDirectory, record: SweepRecord, best_trial: Trial, config: Config) -> dict[str, Any]:
    """Write the results, remove the checkpoints, and return the content of `summary.json`.

    `config` is the base of `best.yaml`: the user's settings, without the sweep's budget.
    """
    summary = summarize_sweep(record, best_trial)
    summary_text = format_summary_text(record, best_trial, summary)
    content = {"format_version": FORMAT_VERSION, **summary.to_dict(), "verdict": summary_text}
    winner = record.get_search_trials()[summary.best.trial - 1]
    recipe = _format_recipe(config.with_overrides(winner.values), record.space, summary_text)
    filesystem.write_bytes(f"{directory.uri}/best.yaml", recipe.encode())
    write_csv(f"{directory.uri}/trials.csv", _build_columns(summary.trials, record.space))
    log_scale_by_key = {key: domain.log for key, domain in record.space.search.items() if not domain.choices}
    filesystem.write_bytes(f"{directory.uri}/report.html", render_sweep_page(content, log_scale_by_key, EMA_KEYS))
    write_versioned_json(directory.summary_uri, content)  # last, because it marks the sweep as complete
    filesystem.remove_directory(directory.checkpoint_directory)
    return content


def format_parameter(value: Any) -> str:
    """Return a setting's value as text, without rounding."""
    return value if isinstance(value, str) else json.dumps(value)


def _format_recipe(config: Config, space: SearchSpace, summary_text: str) -> str:
    """Return a self-contained recipe. Settings that are `auto` in `config` stay `auto`."""
    settings = config.model_dump(mode="json", exclude_defaults=True)
    for key in space.search:
        section, _, name = key.partition(".")
        settings[section] = (
            {**settings.get(section, {}), name: config.get_value(key)} if name else config.get_value(key)
        )
    comments = [*summary_text.split(". "), "raypipe train DATA --out RUN --recipe best.yaml"]
    return "".join(f"# {line.rstrip('.')}\n" for line in comments) + yaml.safe_dump(settings, sort_keys=False)


def _build_columns(rows: list[TrialRow], space: SearchSpace) -> dict[str, list[Any]]:
    row_dicts = [row.to_dict() for row in rows]
    columns = {name: [row[name] for row in row_dicts] for name in row_dicts[0]}
    for key in space.search:
        columns[key] = [None if value is None else format_parameter(value) for value in columns[key]]
    return columns
