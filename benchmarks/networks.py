"""Train every network on the demo's images, and time SegFormer's step beside a plain transformers loop.

python benchmarks/networks.py OUT
"""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import print_row
from plain import CROP_SIZE, DEVICE, InMemoryDataset
from transformers import SegformerForSemanticSegmentation

import raypipe
from raypipe.data.datasets.synthetic import write_dataset
from raypipe.models import ARCHITECTURES
from raypipe.models.mit import build_mit_config

STEP_COUNT = 100
BASELINE_ENCODERS = {"mit-b0": (256, 20), "mit-b4": (768, 4)}  # decoder channels and baseline step count
BATCH_SIZE = 4


def time_baseline_step(dataset, encoder):
    config = build_mit_config(encoder, dataset.channel_count)
    config.num_labels = len(dataset.schema.classes)
    (config.decoder_hidden_size, step_count) = BASELINE_ENCODERS[encoder]
    network = SegformerForSemanticSegmentation(config).to(DEVICE).train()
    optimizer = torch.optim.AdamW(network.parameters(), lr=6e-5)
    step_end_times = []
    for _ in range(step_count + 1):
        images, target = dataset.sample_labeled_crops(BATCH_SIZE)
        loss = F.cross_entropy(F.interpolate(network(images).logits, CROP_SIZE, mode="bilinear"), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        step_end_times.append(time.perf_counter())
    return (step_end_times[-1] - step_end_times[0]) / step_count


def time_raypipe_step(output_directory, name, step_count, **model_options):
    settings = {f"model.{key}": value for key, value in {"pretrained": False, **model_options}.items()}
    size_settings = {
        "train.crop": CROP_SIZE if model_options.get("encoder") in BASELINE_ENCODERS else 128,
        "train.batch": BATCH_SIZE,
        "data.scale": 1,
    }
    options = {
        "recipe": "supervised",
        "steps": step_count,
        "local": True,
        "set": {**settings, **size_settings, "data.held_out": 0},
    }
    return raypipe.train(output_directory / "data", output_directory / name, **options)["stages"][0]["seconds_per_step"]


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True)
    write_dataset(f"{output_directory}/data", labeled_count=8, unlabeled_count=0)
    write_dataset(f"{output_directory}/test", labeled_count=8, unlabeled_count=0, seed=1)
    # The baseline runs first, because raypipe reconfigures malloc for the whole process.
    baseline_seconds = {
        encoder: time_baseline_step(InMemoryDataset(output_directory / "data"), encoder)
        for encoder in BASELINE_ENCODERS
    }
    for encoder in BASELINE_ENCODERS:
        raypipe_seconds = time_raypipe_step(
            output_directory, encoder, STEP_COUNT, architecture="segformer", encoder=encoder
        )
        print_row(
            network=f"segformer {encoder}", plain_seconds=baseline_seconds[encoder], raypipe_seconds=raypipe_seconds
        )
    for name in ARCHITECTURES:
        seconds = time_raypipe_step(output_directory, name, STEP_COUNT, architecture=name)
        scores = raypipe.evaluate(output_directory / name, output_directory / "test")
        print_row(network=name, seconds_a_step=seconds, jaccard=scores["jaccard"], object_f1=scores["object_f1"])


if __name__ == "__main__":
    main()
