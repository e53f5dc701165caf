"""Time the RUCS step on the plain U-Net: a float32 loop, then `raypipe train` without Ray and with it.

python benchmarks/step.py TASK/data
python benchmarks/step.py TASK/data --default-network    the default recipe's steps, without Ray and with it
"""

import argparse
import tempfile

from measure import print_row, time_training
from plain import InMemoryDataset, time_rucs_step

EXECUTION_OPTIONS = {"raypipe --local": ["--local"], "raypipe on Ray": ["--workers", 1]}


def time_temporary_run(data_directory, *options):
    with tempfile.TemporaryDirectory() as directory:
        return time_training(data_directory, f"{directory}/run", *options)


def benchmark_default_network(data_directory, step_count):
    rates = []
    for name, options in EXECUTION_OPTIONS.items():
        metrics = time_temporary_run(data_directory, "--steps", step_count, *options)
        stages = [stage for stage in metrics["stages"] if stage.get("seconds_per_step")]
        rate = metrics["steps"] / sum(stage["steps"] * stage["seconds_per_step"] for stage in stages)
        rates.append(rate)
        cost_metrics = {key: metrics[key] for key in ("first_step_seconds", "wall_seconds", "peak_gb", "precision")}
        print_row(loop=name, steps_per_second=rate, fraction_of_local=rate / rates[0], **cost_metrics)


def benchmark_rucs(data_directory, step_count):
    baseline_seconds = time_rucs_step(InMemoryDataset(data_directory, include_unlabeled=True), max(3, step_count // 10))
    print_row(loop="plain float32", seconds_per_step=baseline_seconds)
    recipe_options = ["--recipe", "rucs", "--steps", step_count, "--set", "model.boundary_enhancement=false"]
    for name, options in EXECUTION_OPTIONS.items():
        metrics = time_temporary_run(data_directory, *recipe_options, *options, "--set", "data.held_out=0")
        seconds = metrics["stages"][0]["seconds_per_step"]
        costs = {key: metrics[key] for key in ("first_step_seconds", "peak_gb", "precision")}
        print_row(loop=name, seconds_per_step=seconds, speed_up=baseline_seconds / seconds, **costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a directory with images/ and masks/")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--default-network", action="store_true")
    arguments = parser.parse_args()
    run_benchmark = benchmark_default_network if arguments.default_network else benchmark_rucs
    run_benchmark(arguments.data, arguments.steps)


if __name__ == "__main__":
    main()
