"""Export a network to ONNX, with metadata that describes its preprocessing and post-processing."""

import json
import logging
import warnings
from importlib.util import find_spec
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from raypipe.data.images.preprocessing import CLAHE_CLIP_LIMIT, CLAHE_GRID_SIZE, CONTRAST_FLOOR, IMAGENET_MEAN_STD
from raypipe.data.labels.instance_targets import (
    INSTANCE_TARGET_NAMES,
    MIN_SEED_AREA,
    SEED_CONTACT_THRESHOLD,
    SEED_DISTANCE_THRESHOLD,
)
from raypipe.errors import InputError
from raypipe.inference.instances import MIN_SMALL_INSTANCE_PROBABILITY
from raypipe.inference.tiles import TILE_OVERLAP, TILE_SIZE_MULTIPLE
from raypipe.models import get_architecture_class
from raypipe.models.serialization import ModelMetadata
from raypipe.models.spec import ModelOutputs, Network

FORMAT_VERSION = 1
OPSET_VERSION = 18
INSTANCE_POSTPROCESSING_CONSTANTS = {
    "core_depth_above": SEED_DISTANCE_THRESHOLD,
    "core_contact_below": SEED_CONTACT_THRESHOLD,
    "least_core_pixels": MIN_SEED_AREA,
    "speck_probability_above": MIN_SMALL_INSTANCE_PROBABILITY,
}
RELATIVE_TOLERANCE = 0.01  # as a fraction of the range of the logits
NORMALIZATION_FORMULAS = {
    "per-image": "(x - mean) / (std + contrast_floor * abs(mean)), over all values of the resized image",
    "imagenet": "(x / white - {}) / {}, with their means unless it is RGB".format(*IMAGENET_MEAN_STD.tolist()),
}


class OnnxInputMetadata(TypedDict):
    """The graph's input and its preprocessing."""

    name: str
    layout: str
    channels: int
    crop_bottom: int
    pixel_size_um: float | None
    scale: float
    clahe: dict[str, Any] | None
    normalisation: str
    normalise: str  # the normalisation formula
    contrast_floor: float
    side_multiple: int | None  # of the input's height and width; None if the graph takes exactly one tile
    tile: int  # tile size
    tile_overlap: int


class OnnxClassMetadata(TypedDict):
    id: int
    name: str


class OnnxMetadata(TypedDict):
    """The JSON that is stored in and next to an exported model."""

    format_version: int
    input: OnnxInputMetadata
    classes: list[OnnxClassMetadata]
    cues: list[str]  # names of the instance targets
    separation: dict[str, Any] | None  # thresholds of the instance post-processing


def check_onnx_dependencies() -> None:
    """Raise `InputError` unless the optional packages for export are installed."""
    missing_packages = [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]
    if missing_packages:
        raise InputError(
            f"Exporting needs {', '.join(missing_packages)}. Install them with: pip install 'raypipe[onnx]'"
        )


def build_onnx_metadata(metadata: ModelMetadata) -> OnnxMetadata:
    """Describe the preprocessing and post-processing that `predict` applies around the network."""
    preprocessing = metadata.preparation
    postprocessing = None
    if metadata.separation:
        postprocessing = metadata.separation.model_dump() | INSTANCE_POSTPROCESSING_CONSTANTS
    return {
        "format_version": FORMAT_VERSION,
        "input": {
            "name": "images",
            "layout": "float32 (batch, channels, height, width); colour is RGB",
            "channels": preprocessing.channels,
            "crop_bottom": preprocessing.crop_bottom,
            "pixel_size_um": preprocessing.pixel_size,
            "scale": preprocessing.scale,
            "clahe": {"clip_limit": CLAHE_CLIP_LIMIT, "grid": CLAHE_GRID_SIZE} if preprocessing.clahe else None,
            "normalisation": preprocessing.normalisation,
            "normalise": NORMALIZATION_FORMULAS[preprocessing.normalisation],
            "contrast_floor": CONTRAST_FLOOR,
            "side_multiple": TILE_SIZE_MULTIPLE if _supports_dynamic_shapes(metadata) else None,
            "tile": metadata.tile,
            "tile_overlap": TILE_OVERLAP,
        },
        "classes": [{"id": label_class.id, "name": label_class.name} for label_class in metadata.labels.classes],
        "cues": list(INSTANCE_TARGET_NAMES[: metadata.network.cues]),
        "separation": postprocessing,
    }


def convert_to_onnx(metadata: ModelMetadata, network: Network) -> bytes:
    """Serialise `network` as an ONNX model, and verify it against torch on an input that was not traced.

    If the architecture supports dynamic shapes, the graph takes any batch size, and any height and width that are
    multiples of 32. Otherwise it takes one tile.

    Raises:
        RuntimeError: The outputs of ONNX Runtime and torch differ by more than `RELATIVE_TOLERANCE`.
    """

    def create_random_images(batch_size: int, height: int, width: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randn(batch_size, metadata.network.channels, height, width, generator=generator)

    dynamic_shapes: tuple[dict[int, Any]] | None
    if _supports_dynamic_shapes(metadata):
        trace_images = create_random_images(2, 4 * TILE_SIZE_MULTIPLE, 5 * TILE_SIZE_MULTIPLE)
        verification_images = create_random_images(1, 3 * TILE_SIZE_MULTIPLE, 7 * TILE_SIZE_MULTIPLE)
        batch_dim = torch.export.Dim("batch", min=1, max=1024)
        height_dim = TILE_SIZE_MULTIPLE * torch.export.Dim("rows", min=1, max=1024)
        width_dim = TILE_SIZE_MULTIPLE * torch.export.Dim("columns", min=1, max=1024)
        dynamic_shapes = ({0: batch_dim, 2: height_dim, 3: width_dim},)
    else:
        trace_images = create_random_images(1, metadata.tile, metadata.tile)
        verification_images = trace_images.flip(2)
        dynamic_shapes = None
    with torch.no_grad():
        expected_outputs = network(verification_images)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            network,
            (trace_images,),
            dynamic_shapes=dynamic_shapes,
            input_names=["images"],
            output_names=list(expected_outputs),
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    model_proto = program.model_proto
    for node in model_proto.graph.node:
        del node.metadata_props[:]  # they hold stack traces with local paths
    model_proto.metadata_props.add(key="raypipe", value=json.dumps(build_onnx_metadata(metadata)))
    serialized_model = model_proto.SerializeToString()
    _verify_outputs(serialized_model, verification_images, expected_outputs)
    return serialized_model


def _verify_outputs(serialized_model: bytes, images: Tensor, expected_outputs: ModelOutputs) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(serialized_model, providers=["CPUExecutionProvider"])
    actual_outputs = session.run(None, {"images": images.numpy()})
    for (name, expected), actual in zip(expected_outputs.items(), actual_outputs, strict=True):
        max_error = np.abs(actual - expected.numpy()).max()
        if not max_error <= RELATIVE_TOLERANCE * np.ptp(expected.numpy()):  # negated, so that NaN fails too
            raise RuntimeError(f"ONNX Runtime and torch disagree on the output {name!r}, so nothing was written.")


def _supports_dynamic_shapes(metadata: ModelMetadata) -> bool:
    return get_architecture_class(metadata.network.architecture).supports_dynamic_onnx_shapes
