"""Train on half of a task's images, add the others, and compare a short warm start with a long cold start.

python benchmarks/retraining.py TASK OUT --minutes 3

Any other option is forwarded to `raypipe retrain`.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

from measure import print_row, time_command

import raypipe


def benchmark_retraining(arguments, forwarded_options, name, registry_name, minutes, *options):
    command = (
        "retrain",
        arguments.out / "data",
        "--registry",
        arguments.out / registry_name,
        "--minutes",
        minutes,
        *options,
        *forwarded_options,
    )
    seconds, result = time_command(*command)
    scores = raypipe.evaluate(result["uri"], arguments.task / "test") if result["version"] else {}
    metric_values = {key: scores[key] for key in ("miou", "jaccard", "object_f1") if key in scores}
    print_row(run=name, seconds=seconds, status=result["status"], **metric_values, drift=result.get("drift"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument(
        "--minutes", type=float, default=3, help="of the first and the cold run; the warm one gets a third"
    )
    arguments, forwarded_options = parser.parse_known_args()
    output_directory = arguments.out
    source_directory = arguments.task / "data"

    retrain = partial(benchmark_retraining, arguments, forwarded_options)
    withheld_names = {path.stem for path in sorted((source_directory / "images").iterdir())[1::2]}
    shutil.copytree(
        source_directory,
        output_directory / "data",
        ignore=lambda _, names: [name for name in names if Path(name).stem in withheld_names],
    )
    retrain("first, on half", "warm", arguments.minutes)
    retrain("nothing new", "warm", arguments.minutes)
    shutil.copytree(output_directory / "warm", output_directory / "cold")
    shutil.copytree(source_directory, output_directory / "data", dirs_exist_ok=True)
    retrain("warm", "warm", arguments.minutes / 3)
    retrain("cold", "cold", arguments.minutes, "--cold")


if __name__ == "__main__":
    main()
