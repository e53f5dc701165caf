"""Time a sweep, then run each of its trials at full length, to measure what early stopping saved and missed.

python benchmarks/sweep.py TASK OUT --space joint --trials 8 --minutes 8

The shared stages are the same in every trial, so the second part runs them once and counts their time for each trial.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

from measure import print_row, time_command

from raypipe.config import load_config
from raypipe.data.datasets.layout import DatasetUris
from raypipe.data.datasets.scan import scan_and_validate_dataset
from raypipe.training.runner import run_locally
from raypipe.tuning.record import SweepDirectory, SweepRecord, Trial
from raypipe.tuning.trial_spec import TrialSpecBuilder, run_trial


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("out", type=Path, help="a new directory")
    arguments, tune_options = parser.parse_known_args()
    data_directory = arguments.task / "data"
    output_directory = arguments.out.resolve()
    sweep_directory = SweepDirectory(f"{output_directory}/sweep")

    wall_seconds, summary = time_command("tune", data_directory, "--out", sweep_directory.uri, *tune_options)
    record = SweepRecord.model_validate_json(Path(sweep_directory.record_uri).read_text())
    results = [result for trial in record.trials for result in trial.outcomes.values()]
    print_row(wall_seconds=wall_seconds, trials=len(summary["trials"]), runs=len(results), verdict=summary["verdict"])
    print_row(
        mean_overhead=fmean(result.seconds - result.busy_seconds for result in results[1:]),
        seconds_outside_runs=wall_seconds - sum(result.seconds for result in results),
    )

    config = load_config(record.space.recipe, {"train.refit": False})
    manifest = sweep_directory.load_manifest()
    scan_result = scan_and_validate_dataset(DatasetUris.from_paths(data_directory), config.data)
    spec_builder = TrialSpecBuilder(record, SweepDirectory(f"{output_directory}/full"), config, scan_result, manifest)
    run_job = partial(run_locally, core_count=record.hardware.cores, event_callback=lambda _: None)
    shared_seconds = (
        run_trial(spec_builder.build_spec(Trial(number=0)), manifest, run_job).seconds if record.shared else 0
    )
    full_seconds = 0
    full_scores = {}
    for trial in record.get_search_trials():
        full_spec = spec_builder.build_spec(trial.model_copy(update={"rung": record.top_rung}))
        full_result = run_trial(full_spec, manifest, run_job)
        full_seconds += shared_seconds + full_result.seconds
        full_scores[trial.number] = record.get_score(full_result)
        first_score = record.get_score(trial.outcomes[0])
        print_row(trial=trial.number, **trial.values, first_score=first_score, full_score=full_scores[trial.number])
    print_row(full_seconds=full_seconds, cost_fraction=wall_seconds / full_seconds, seed_noise=summary["seed_noise"])
    print_row(best_full_score=max(full_scores.values()), winner_full_score=full_scores[summary["best"]["trial"]])


if __name__ == "__main__":
    main()
