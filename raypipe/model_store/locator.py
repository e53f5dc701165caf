"""Locate a model directory and read its metadata and training fingerprints, without importing torch."""

from typing import Any

from raypipe.data.datasets.manifest import Sample
from raypipe.data.images.near_duplicates import FINGERPRINT_SIZE, find_duplicates, stack_fingerprints
from raypipe.errors import InputError
from raypipe.model_store.registry import Registry
from raypipe.storage import filesystem
from raypipe.storage.versioned_json import read_versioned_json

FORMAT_VERSION = 1
TRAINING_FINGERPRINTS_FILE_NAME = "fingerprints.bin"
PRE_REFIT_DIRECTORY_NAME = "before-refit"


def resolve_model_directory(uri: filesystem.PathOrUri) -> str:
    """Return the model directory for a model directory, a run directory, or a registry (its current version)."""
    root = filesystem.resolve_uri(uri)
    for directory in (root, f"{root}/model"):
        if filesystem.is_file(f"{directory}/model.json"):
            return directory
    registry = Registry(root)
    if registry.exists():
        return f"{registry.get_version_directory(registry.require_current_version())}/model"
    if filesystem.is_file(f"{root}/run.json"):
        raise InputError(f"The run in {root} has not finished. Repeat its `raypipe train` command to resume it.")
    raise InputError(
        f"There is no model in {root}. "
        "Specify the --out directory of `raypipe train`, its model/ directory, or a registry."
    )


def get_pre_refit_model_uri(run_directory: str) -> str:
    """Return the model of a run or registry version that was not trained on its validation images."""
    pre_refit_uri = f"{run_directory}/{PRE_REFIT_DIRECTORY_NAME}"
    return pre_refit_uri if filesystem.is_file(f"{pre_refit_uri}/model.json") else f"{run_directory}/model"


def load_training_fingerprints(model_uri: filesystem.PathOrUri) -> list[bytes]:
    """Return the fingerprints of the images that the model was trained on."""
    uri = f"{resolve_model_directory(model_uri)}/{TRAINING_FINGERPRINTS_FILE_NAME}"
    if not filesystem.is_file(uri):
        raise InputError(f"{uri} is missing, so the model's training images cannot be identified. Copy that file too.")
    content = filesystem.read_bytes(uri)
    fingerprint_length = FINGERPRINT_SIZE**2
    return [content[offset : offset + fingerprint_length] for offset in range(0, len(content), fingerprint_length)]


def overlaps_training_set(model_uri: str, samples: list[Sample]) -> bool:
    """Return whether the model was trained on a near-duplicate of any of `samples`."""
    training_vectors = stack_fingerprints(load_training_fingerprints(model_uri))
    return any(find_duplicates(sample.fingerprint or b"", training_vectors).any() for sample in samples)


def read_model_metadata(model_uri: filesystem.PathOrUri) -> dict[str, Any]:
    """Return `model.json` as parsed JSON. Its typed form is defined in a module that imports torch."""
    return read_versioned_json(f"{resolve_model_directory(model_uri)}/model.json", FORMAT_VERSION)
