"""The `export` command: write a trained network as an ONNX model."""

import json
import logging

from raypipe.errors import InputError
from raypipe.inference.onnx import OnnxMetadata, build_onnx_metadata, check_onnx_dependencies, convert_to_onnx
from raypipe.models.serialization import load_model
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri

logger = logging.getLogger(__name__)


def export(run: PathOrUri, out: PathOrUri) -> OnnxMetadata:
    """Export a trained network to ONNX, after verifying the graph's output against torch.

    Args:
        run: Local path or S3 URI of a run directory, a model directory or a registry.
        out: The file to write. Its name must end in `.onnx`.

    Returns:
        A dictionary that describes the preprocessing, the classes and the post-processing. It is also stored in the
        model's metadata under `raypipe`, and in the file `out` + `.json`.

    Raises:
        InputError: `out` is a directory or has another suffix, `run` contains no valid model, or the packages of
            `raypipe[onnx]` are not installed.
        RuntimeError: The outputs of ONNX Runtime and torch differ.
    """
    output_uri = filesystem.resolve_output_uri(out)
    if not output_uri.lower().endswith(".onnx") or filesystem.list_directory(output_uri) != ([], []):
        raise InputError(f"--out {out} must name a file that ends in .onnx")
    check_onnx_dependencies()
    model_metadata, network = load_model(run)
    filesystem.write_bytes(output_uri, convert_to_onnx(model_metadata, network))
    onnx_metadata = build_onnx_metadata(model_metadata)
    filesystem.write_bytes(f"{output_uri}.json", json.dumps(onnx_metadata, indent=2).encode())
    logger.info("Wrote %s. Its preprocessing and post-processing are described in %s.json", output_uri, output_uri)
    return onnx_metadata
