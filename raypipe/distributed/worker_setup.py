"""Checks and settings that every kind of Ray worker needs before it starts."""

import os

import torch

from raypipe.data.datasets.manifest import Manifest
from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.errors import AccessDeniedError
from raypipe.storage import filesystem, s3
from raypipe.utils.device import require_cuda_device

# Ray runs a worker's code on a secondary thread, whose own glibc arena would unmap large blocks despite
# `configure_malloc`.
MALLOC_ENV_VARS = {"MALLOC_ARENA_MAX": "1"}


def get_usable_core_count() -> int:
    """A node may declare more CPUs than it has, and more threads than cores are very slow."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def select_worker_device(device_type: str) -> torch.device:
    """The device that Ray reserved for this process, from `WorkerResources.device`."""
    if device_type == "gpu":
        return require_cuda_device()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves the node's GPUs visible to a worker that reserved none
    return torch.device("cpu")


def validate_storage_access(uri: str) -> None:
    """Raise `AccessDeniedError` unless this worker can access the file `uri`, which the driver can."""
    s3.enable_outage_retries()
    if not filesystem.is_file(uri):
        raise AccessDeniedError(
            f"A worker cannot read {uri}. Keep the data and the output on S3, or on a disk that all nodes share."
        )


def validate_dataset_access(manifest: Manifest) -> None:
    file_uri, _ = parse_frame_uri(manifest.filter_by_split("train")[0].uri)
    validate_storage_access(file_uri)
