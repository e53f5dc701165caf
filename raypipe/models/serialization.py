"""Save and load a model directory: safetensors weights, and JSON metadata with all else that prediction needs."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.labels.instance_targets import InstancePostprocessingConfig
from raypipe.data.labels.schema import LabelSchema
from raypipe.errors import InputError
from raypipe.model_store.locator import (
    FORMAT_VERSION,
    TRAINING_FINGERPRINTS_FILE_NAME,
    read_model_metadata,
    resolve_model_directory,
)
from raypipe.models import build_network
from raypipe.models.spec import Network, NetworkSpec
from raypipe.storage import filesystem


class ModelMetadata(BaseModel, frozen=True):
    """The content of `model.json`. The field names are stored keys, and part of the model's digest."""

    format_version: int = FORMAT_VERSION
    network: NetworkSpec
    preparation: PreprocessingConfig  # image preprocessing
    labels: LabelSchema  # label schema
    tile: int  # tile size for sliding-window inference, in pixels
    # Instance post-processing, for a network that predicts instance targets.
    separation: InstancePostprocessingConfig | None = None
    provenance: dict[str, Any] = {}


@dataclass(frozen=True)
class ModelArtifact:
    """A model directory's content in memory, which can be sent to workers that have no access to the directory."""

    directory: str
    metadata: ModelMetadata
    weights: bytes  # the state dict in safetensors format

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and of all metadata that affects predictions."""
        hasher = hashlib.sha256(self.weights)
        hasher.update(self.metadata.model_dump_json(exclude={"provenance"}).encode())
        return hasher.hexdigest()[:24]

    def load_network(self) -> Network:
        """Build the network on the CPU, load the weights and switch it to evaluation mode."""
        with _translate_load_errors(self.directory):
            network = build_network(self.metadata.network)
            network.load_state_dict(deserialize_state_dict(self.weights))
        return network.eval()


def serialize_state_dict(state_dict: dict[str, Tensor]) -> bytes:
    """Serialise a state dict on any device to safetensors format."""
    return safetensors.torch.save({key: tensor.detach().cpu().contiguous() for key, tensor in state_dict.items()})


def deserialize_state_dict(serialized: bytes) -> dict[str, Tensor]:
    """Deserialise safetensors bytes to a state dict on the CPU."""
    return safetensors.torch.load(serialized)


def save_model(directory: str, metadata: ModelMetadata, weights: bytes, training_fingerprints: list[bytes]) -> None:
    """Write a model directory.

    `training_fingerprints` identify the labelled training images, so that evaluation can exclude their duplicates.
    """
    filesystem.write_bytes(
        f"{directory}/{TRAINING_FINGERPRINTS_FILE_NAME}", b"".join(training_fingerprints), durable=True
    )
    filesystem.write_bytes(f"{directory}/weights.safetensors", weights, durable=True)
    # Written last, because its presence marks the directory as complete.
    filesystem.write_bytes(f"{directory}/model.json", metadata.model_dump_json(indent=2).encode(), durable=True)


def read_model_artifact(uri: filesystem.PathOrUri) -> ModelArtifact:
    """Read a model directory, the model of a run, or a registry's current model, without building the network."""
    directory = resolve_model_directory(uri)
    with _translate_load_errors(directory):
        raw_metadata = read_model_metadata(directory)
        weights = filesystem.read_bytes(f"{directory}/weights.safetensors")
        safetensors.deserialize(weights)  # rejects corrupt weights before the caller deletes any earlier results
        return ModelArtifact(directory, ModelMetadata.model_validate(raw_metadata), weights)


def load_model(uri: filesystem.PathOrUri) -> tuple[ModelMetadata, Network]:
    """Return the metadata and the network of the model at `uri`."""
    artifact = read_model_artifact(uri)
    return artifact.metadata, artifact.load_network()


@contextmanager
def _translate_load_errors(directory: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RuntimeError, FileNotFoundError, safetensors.SafetensorError) as error:
        raise InputError(f"The model in {directory} is damaged; copy it again. ({str(error)[:200]})") from None
