"""The contract of every registered architecture: output shapes, gradients and serialisation."""

import pytest
import torch
from support.network_configs import ENSEMBLE_CONFIG, NETWORK_CONFIGS, format_test_id, reduce_network_sizes

from raypipe.data.images.preprocessing import PreprocessingConfig
from raypipe.data.labels.schema import LabelSchema
from raypipe.models import build_network
from raypipe.models.serialization import ModelMetadata, load_model, save_model, serialize_state_dict
from raypipe.models.spec import NetworkSpec
from raypipe.utils.device import DeviceContext

ALTERNATIVE_ENCODER_CONFIGS = [
    {"architecture": "light", "encoder": "resnet18"},
    {"architecture": "light", "encoder": "dinov2-small"},
    {"architecture": "unet", "encoder": "test_convnext"},
    {"architecture": "segformer", "encoder": "test_vit"},
]
ODD_IMAGE_SHAPE = (35, 49)  # no encoder's stride divides either size


@pytest.fixture(autouse=True)
def small_networks(monkeypatch):
    reduce_network_sizes(monkeypatch)


@pytest.mark.parametrize("network_config", NETWORK_CONFIGS + ALTERNATIVE_ENCODER_CONFIGS, ids=format_test_id)
@pytest.mark.parametrize(("channel_count", "bf16"), [(1, True), (3, False), (5, False)])
def test_outputs_have_the_input_size_and_all_trainable_parameters_get_gradients(network_config, channel_count, bf16):
    device_context = DeviceContext(torch.device("cpu"), bf16)
    spec = NetworkSpec(channels=channel_count, classes=3, cues=2, **network_config)
    network = device_context.prepare_model(build_network(spec))
    outputs = device_context.run_model(network, torch.randn(2, channel_count, *ODD_IMAGE_SHAPE))
    assert [logits.shape for logits in outputs.values()] == [(2, 3, *ODD_IMAGE_SHAPE), (2, 2, *ODD_IMAGE_SHAPE)]
    assert all(logits.dtype == torch.float32 for logits in outputs.values())

    sum(logits.square().mean() for logits in outputs.values()).backward()
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad is not None, name
            assert parameter.grad.isfinite().all(), name

    outputs = device_context.run_model(network.eval(), torch.randn(1, channel_count, 32, 32))
    assert outputs["classes"].shape == (1, 3, 32, 32)


@pytest.mark.parametrize("network_config", [*NETWORK_CONFIGS, ENSEMBLE_CONFIG], ids=format_test_id)
@torch.no_grad()
def test_saving_and_loading_preserves_the_outputs(network_config, tmp_path):
    spec = NetworkSpec(channels=3, classes=3, **network_config)
    label_schema = LabelSchema(kind="classes", classes=())
    metadata = ModelMetadata(
        network=spec, preparation=PreprocessingConfig(channels=3, scale=1), labels=label_schema, tile=64
    )
    network = build_network(spec)
    images = torch.randn(2, 3, 32, 64)
    network(images)  # updates the BatchNorm statistics
    expected_logits = network.eval()(images)["classes"]
    save_model(str(tmp_path), metadata, serialize_state_dict(network.state_dict()), training_fingerprints=[])
    loaded_metadata, loaded_network = load_model(tmp_path)
    assert loaded_metadata == metadata
    assert torch.equal(loaded_network(images)["classes"], expected_logits)
