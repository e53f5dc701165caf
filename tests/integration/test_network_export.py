"""Every registered architecture exports to ONNX."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.network_configs import (
    ENSEMBLE_CONFIG,
    NETWORK_CONFIGS,
    create_network_config,
    format_test_id,
    reduce_network_sizes,
)

from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.labels.schema import LabelSchema
from raypipe.inference.onnx import convert_to_onnx
from raypipe.models import build_network
from raypipe.models.serialization import ModelMetadata
from raypipe.models.spec import NetworkSpec

# Export is slow, and the ensemble's graph contains its member's, so that member is not also exported alone.
ENSEMBLE_MEMBER_CONFIG = create_network_config(ENSEMBLE_CONFIG["architecture"])
EXPORT_CONFIGS = [*(config for config in NETWORK_CONFIGS if config != ENSEMBLE_MEMBER_CONFIG), ENSEMBLE_CONFIG]


@pytest.mark.parametrize("network_config", EXPORT_CONFIGS, ids=format_test_id)
def test_onnx_runtime_predicts_the_same_classes_as_torch(network_config, monkeypatch):
    reduce_network_sizes(monkeypatch)
    torch.manual_seed(0)
    spec = NetworkSpec(channels=3, classes=3, **network_config)
    label_schema = LabelSchema(kind="classes", classes=())
    metadata = ModelMetadata(
        network=spec, preparation=PreprocessingConfig(channels=3, scale=1), labels=label_schema, tile=64
    )
    network = build_network(spec)
    images = torch.randn(3, 3, 96, 64) if network.supports_dynamic_onnx_shapes else torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        network(images)  # updates the BatchNorm statistics
        expected_logits = network.eval()(images)["classes"].numpy()
    session = onnxruntime.InferenceSession(convert_to_onnx(metadata, network))
    (actual_logits,) = session.run(None, {"images": images.numpy()})
    assert np.mean(actual_logits.argmax(1) == expected_logits.argmax(1)) >= 0.999
