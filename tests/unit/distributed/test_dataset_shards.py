"""When the labelled images are sharded."""

from dataclasses import replace

import pytest

from raypipe.data.datasets.manifest import Sample
from raypipe.distributed.dataset_shards import should_shard_labeled

COMMON = Sample("a.png", 1, "", "train", "a", mask_uri="mask.png", class_pixels=[9, 9, 0])
RARE = replace(COMMON, class_pixels=[9, 9, 1])
WEAK = replace(COMMON, weak=True)


@pytest.mark.parametrize(
    ("samples", "worker_count", "expected"),
    [
        ([COMMON] * 64, 2, True),
        ([COMMON] * 63, 2, False),
        ([COMMON] * 64, 1, False),
        ([replace(COMMON, fold=1)] * 64, 2, False),
        ([COMMON] * 64 + [RARE] * 15, 2, False),
        ([COMMON] * 64 + [RARE] * 16, 2, True),
        ([WEAK] * 64, 2, True),
        ([WEAK] * 64 + [COMMON] * 15, 2, False),
    ],
)
def test_labeled_images_are_sharded_only_if_every_shard_is_representative(samples, worker_count, expected):
    assert should_shard_labeled(samples, worker_count) == expected
