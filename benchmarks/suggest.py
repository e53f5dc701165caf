"""Add five labels chosen by `suggest`, or five at random, and compare the models.

python benchmarks/suggest.py TASK MASKS OUT

MASKS holds withheld labels, as NAME.png, for TASK's unlabelled images. Test images cannot be selected.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from measure import print_row

import raypipe

STEP_COUNT = 400
ADDED_LABEL_COUNT = 5
RANDOM_TRIAL_COUNT = 2


def main():
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    task_directory, masks_directory, output_directory = map(Path, sys.argv[1:])
    excluded_names = {
        path.stem for subdirectory in ("data", "test") for path in (task_directory / subdirectory / "masks").iterdir()
    }
    withheld_names = {path.stem for path in masks_directory.iterdir()} - excluded_names
    image_paths = {path.stem: path for path in sorted((task_directory / "data/images").iterdir())}
    initial_names = [path.stem for path in (task_directory / "data/masks").iterdir()]

    def create_dataset(name, labeled_names, unlabeled_names=()):
        for subdirectory in ("images", "masks"):
            (output_directory / name / subdirectory).mkdir(parents=True)
        for stem in (*labeled_names, *unlabeled_names):
            shutil.copy(image_paths[stem], output_directory / name / "images")
        for stem in labeled_names:
            shutil.copy(
                (task_directory / "data/masks" if stem in initial_names else masks_directory) / f"{stem}.png",
                output_directory / name / "masks",
            )
        return output_directory / name

    def train_and_score(name, added_names, init):
        options = {
            "recipe": "supervised",
            "steps": STEP_COUNT,
            "local": True,
            "init": init,
            "set": {"data.held_out": 0},
        }
        raypipe.train(create_dataset(name, [*initial_names, *added_names]), output_directory / f"{name}-run", **options)
        scores = raypipe.evaluate(output_directory / f"{name}-run", task_directory / "test")
        print_row(labels=name, **{key: scores.get(key) for key in ("images", "jaccard", "vi", "object_f1")})
        return output_directory / f"{name}-run"

    initial_run = train_and_score("first", [], None)
    candidates = [stem for stem in image_paths if stem in withheld_names]
    suggestions = raypipe.suggest(
        initial_run, create_dataset("candidates", initial_names, candidates), ADDED_LABEL_COUNT
    )
    train_and_score("suggested", [row["image"] for row in suggestions], initial_run)
    for seed in range(RANDOM_TRIAL_COUNT):
        train_and_score(
            f"random-{seed}",
            np.random.default_rng(seed).choice(candidates, ADDED_LABEL_COUNT, replace=False),
            initial_run,
        )


if __name__ == "__main__":
    main()
