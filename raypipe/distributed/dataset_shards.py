"""Pass the manifest to Ray Train as Ray Data datasets, of which each rank reads only its own shard."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
import ray.train

from raypipe.data.datasets.manifest import Manifest, Sample

MIN_LABELED_SHARD_SIZE = 32
# A rank oversamples rare classes and ground-truth labels within its own shard, so each must occur in every shard.
MIN_IMAGES_PER_CLASS_AND_SHARD = 8
BLOCKS_PER_WORKER = 8  # so that the shards stay about equal after the worker group shrinks


class BlockSplitConfig(ray.train.DataConfig):
    """Split by blocks. Ray's default streaming split drops rows to make the shards equal, which can empty them all."""

    def configure(self, datasets: dict[str, Any], world_size: int, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        splits = {name: dataset.split(world_size) for name, dataset in datasets.items()}
        return [{name: shards[rank].iterator() for name, shards in splits.items()} for rank in range(world_size)]


def create_datasets(manifest: Manifest, worker_count: int) -> tuple[Manifest, dict[str, ray.data.Dataset]]:
    """The part of `manifest` that every rank needs, and datasets of the rest."""
    manifest = replace(manifest, shards_labeled=should_shard_labeled(manifest.filter_by_split("train"), worker_count))
    groups: dict[str, list[Sample]] = {}
    replicated_samples = []
    for sample in manifest.samples:
        if manifest.is_sharded(sample):
            groups.setdefault("labeled" if sample.mask_uri else "unlabeled", []).append(sample)
        else:
            replicated_samples.append(sample)
    datasets = {name: _create_dataset(samples, worker_count) for name, samples in groups.items()}
    return replace(manifest, samples=replicated_samples), datasets


def should_shard_labeled(samples: list[Sample], worker_count: int) -> bool:
    """Whether each shard of these training images would represent all of them."""
    # Validation images are never sharded, and with folds any labelled image may be one.
    if worker_count == 1 or len(samples) < MIN_LABELED_SHARD_SIZE * worker_count or any(s.fold for s in samples):
        return False
    class_image_counts = np.count_nonzero([sample.class_pixels or [] for sample in samples], axis=0).tolist()
    ground_truth_count = sum(not sample.weak for sample in samples)
    min_count = MIN_IMAGES_PER_CLASS_AND_SHARD * worker_count
    return all(count == 0 or count >= min_count for count in [*class_image_counts, ground_truth_count])


def add_rank_shards(manifest: Manifest, dataset_names: list[str]) -> Manifest:
    """`manifest` with this rank's shard of each dataset. All ranks must call this together."""
    samples = list(manifest.samples)
    for name in dataset_names:
        shard: Any = ray.train.get_dataset_shard(name)
        for table in shard.iter_batches(batch_size=4096, batch_format="pyarrow", prefetch_batches=0):
            samples.extend(Sample(**row) for row in table.to_pylist())
    return replace(manifest, samples=samples)


def _create_dataset(samples: list[Sample], worker_count: int) -> ray.data.Dataset:
    # Interleaved, so that each shard gets its part of every directory and video.
    table = pa.Table.from_pylist(
        [vars(sample) for rank in range(worker_count) for sample in samples[rank::worker_count]]
    )
    block_count = min(len(samples), BLOCKS_PER_WORKER * worker_count)
    boundaries = np.linspace(0, len(samples), block_count + 1).round().astype(int)
    return ray.data.from_blocks([table.take(np.arange(start, end)) for start, end in pairwise(boundaries)])
