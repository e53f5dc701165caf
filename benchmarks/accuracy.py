"""Train each recipe for the same wall time, and score it on a separate test set.

python benchmarks/accuracy.py TASK OUT --minutes 5 --recipes auto supervised smp

TASK holds data/ and test/, each with images/ and masks/. `smp` is the baseline, whose minutes are training time
alone. Any other option is forwarded to `raypipe train`.
"""

import argparse
from itertools import product
from pathlib import Path

from measure import print_row, time_training
from plain import InMemoryDataset, train_smp_unet

import raypipe
from raypipe.metrics.scores import aggregate_metrics, score_image

METRIC_KEYS = "miou", "jaccard", "ari", "vi", "object_f1", "d50_error", "d50_error_per_image"
COST_KEYS = "steps", "wall_seconds", "first_step_seconds", "longest_gap_seconds", "peak_gb"


def evaluate_baseline(task_directory, minutes, seed):
    train_dataset = InMemoryDataset(task_directory / "data")
    test_dataset = InMemoryDataset(task_directory / "test", reference=train_dataset)
    predict = train_smp_unet(train_dataset, minutes, seed)
    classes = train_dataset.schema.classes
    samples = zip(test_dataset.images, test_dataset.targets, strict=True)
    image_scores = [score_image(target.numpy(), predict(image), len(classes)) for image, target in samples]
    return aggregate_metrics(image_scores, classes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("out", type=Path, help="a new directory for the runs")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--recipes", nargs="+", default=["auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments, forwarded_options = parser.parse_known_args()
    arguments.out.mkdir(parents=True)

    for recipe, seed in product(arguments.recipes, arguments.seeds):
        if recipe == "smp":
            cost_metrics = {}
            scores = evaluate_baseline(arguments.task, arguments.minutes, seed)
        else:
            run_directory = arguments.out / f"{Path(recipe).stem}-{seed}"
            options = ["--recipe", recipe, "--seed", seed, "--minutes", arguments.minutes, *forwarded_options]
            run_metrics = time_training(arguments.task / "data", run_directory, *options)
            cost_metrics = {key: run_metrics[key] for key in COST_KEYS}
            cost_metrics["best_stage"] = run_metrics["delivered"]["best_stage"]
            scores = raypipe.evaluate(run_directory, arguments.task / "test")
        metric_values = {key: scores[key] for key in METRIC_KEYS if key in scores}
        metric_values["iou"] = [round(row["iou"], 3) for row in scores["classes"]]
        print_row(
            task=arguments.task.name,
            recipe=recipe,
            minutes=arguments.minutes,
            seed=seed,
            **metric_values,
            **cost_metrics,
        )


if __name__ == "__main__":
    main()
