"""The wheat paper's ablation, from one run with folds that kept its stages.

raypipe train TASK/data --out RUN --recipe wheat --folds 2 --set train.keep_stages=true ...
python benchmarks/ablation.py RUN TASK
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from measure import print_row
from plain import InMemoryDataset

import raypipe
from raypipe.data.images.io import DecodedImage
from raypipe.metrics.scores import aggregate_metrics


def compute_miou(segmenter, dataset):
    image_scores = []
    for image, target in zip(dataset.images, dataset.targets, strict=True):
        decoded_image = DecodedImage(image.permute(1, 2, 0).contiguous().numpy())
        preprocessed_image = segmenter.metadata.preparation.preprocess(decoded_image)
        image_scores.append(segmenter.evaluate_image(preprocessed_image, target.numpy(), None))
    return aggregate_metrics(image_scores, segmenter.classes)["miou"]


def print_stage_scores(stage_name, ensemble, dataset):
    member_mious = [compute_miou(replace(ensemble, network=member), dataset) for member in ensemble.network.members]
    print_row(stage=stage_name, members=fmean(member_mious), ensemble=compute_miou(ensemble, dataset))


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    run_directory, task_directory = map(Path, sys.argv[1:])
    test_dataset = InMemoryDataset(task_directory / "test", reference=InMemoryDataset(task_directory / "data"))
    stage_directories = sorted(
        (run_directory / "stages").iterdir(), key=lambda path: (path / "model.json").stat().st_mtime
    )
    for directory in stage_directories:
        print_stage_scores(directory.name, raypipe.load(directory), test_dataset)
    last_directory = stage_directories[-1]
    print_stage_scores(f"{last_directory.name} with TTA", raypipe.load(last_directory, tta=True), test_dataset)


if __name__ == "__main__":
    main()
