"""Process batches of images, in this process or on a cluster. Ray is imported only for the latter."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from raypipe.distributed.worker_factory import WorkerFactory
from raypipe.utils.progress import ItemProgressBar

MAX_DRIVER_IMAGE_COUNT = 16  # on a running cluster, starting actors takes longer than so few images
# A local cluster takes half a minute to start, which only a long run on several devices makes up for.
MIN_LOCAL_CLUSTER_IMAGE_COUNT = 1000
MIN_LOCAL_CLUSTER_CORE_COUNT = 16


def run_batches(
    create_worker: WorkerFactory,
    batches: Sequence[list[Any]],
    progress_label: str,
    sentinel_uri: str,
    worker_count: int | None,
    local: bool,
    cost_per_image: int = 1,
) -> list[str]:
    """Process all batches, and return an error message for each skipped image.

    Args:
        create_worker: Called once in each process that processes batches.
        batches: Lists of tasks, one task for each image.
        progress_label: A verb for the progress bar, such as "predicting".
        sentinel_uri: A file of the output directory that every worker must be able to read.
        worker_count: The number of Ray actors. None uses Ray only if that is expected to be faster.
        local: Never use Ray.
        cost_per_image: The work for one image, relative to one prediction.
    """
    image_count = sum(map(len, batches))
    with closing(ItemProgressBar(progress_label, image_count)) as progress_bar:
        advance = progress_bar.advance
        if not local and (worker_count or _should_use_ray(cost_per_image * image_count)):
            from raypipe.distributed.actor_pool import run_on_actors

            return run_on_actors(create_worker, batches, progress_label, sentinel_uri, worker_count, advance)
        process_batch = create_worker()
        return [message for batch in batches for message in process_batch(batch, advance)]


def _should_use_ray(image_count: int) -> bool:
    address = os.environ.get("RAY_ADDRESS")
    ray = sys.modules.get("ray")
    if (address and "://" not in address) or (ray and ray.is_initialized()):
        return image_count > MAX_DRIVER_IMAGE_COUNT
    if image_count < MIN_LOCAL_CLUSTER_IMAGE_COUNT or address:
        return False
    gpu_count = torch.cuda.device_count()
    return gpu_count > 1 or (not gpu_count and torch.get_num_threads() >= MIN_LOCAL_CLUSTER_CORE_COUNT)
