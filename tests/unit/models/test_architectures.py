"""Network layers and the loading of encoder weights."""

import pytest
import safetensors.torch
import scipy.ndimage
import timm
import torch
import torch.nn.functional as F
import transformers

from raypipe import InputError
from raypipe.models import build_network
from raypipe.models.blocks import BoundaryEnhancement, ConvBlock, erode
from raypipe.models.encoders import fetch_pretrained_weights
from raypipe.models.mit import build_mit_config
from raypipe.models.spec import NetworkSpec


def test_be_unet_without_boundary_enhancement_has_the_published_parameter_count():
    network = build_network(NetworkSpec(architecture="be-unet", channels=1, classes=2))
    assert sum(parameter.numel() for parameter in network.parameters()) == 7_849_058


def test_erosion_matches_scipy_minimum_filter():
    features = torch.randn(1, 2, 15, 12)
    expected = scipy.ndimage.minimum_filter(features, (1, 1, 7, 7), mode="nearest")
    assert torch.equal(erode(features, 7), torch.from_numpy(expected))


def test_boundary_enhancement_scales_a_constant_input_by_one_and_a_half():
    features = torch.full((1, 8, 9, 9), 2.0)  # no boundary, so the attention is sigmoid(0)
    torch.testing.assert_close(BoundaryEnhancement(8).eval()(features), 1.5 * features)


def test_batch_norm_folding_preserves_the_output():
    block = ConvBlock(3, 4, stride=2, dilation=3)
    images = torch.randn(2, 3, 16, 16)
    torch.nn.init.normal_(block.norm.weight)
    torch.nn.init.normal_(block.norm.bias)
    block(images + 1)  # updates the running statistics
    block.eval()
    torch.testing.assert_close(block(images), block.norm(block.conv(images)).relu())


def test_encoder_weights_are_loaded_from_a_local_file(tmp_path):
    state_dict = timm.create_model("resnet18").state_dict()
    safetensors.torch.save_file(state_dict, tmp_path / "local.safetensors")
    weights_path = fetch_pretrained_weights("resnet18", str(tmp_path / "local.safetensors"))
    network = build_network(
        NetworkSpec(architecture="light", encoder="resnet18", channels=3, classes=2, encoder_weights=weights_path)
    )
    assert torch.equal(network.encoder.body.layer3[0].conv1.weight, state_dict["layer3.0.conv1.weight"])


def test_an_unknown_name_raises_an_error_with_the_closest_valid_name():
    with pytest.raises(InputError, match="Did you mean be-unet"):
        build_network(NetworkSpec(architecture="beunet", channels=1, classes=2))
    with pytest.raises(InputError, match="Did you mean resnet18"):
        fetch_pretrained_weights("resnet-18", None)


def test_segformer_loads_a_hub_directory_and_matches_transformers(tmp_path):
    config = build_mit_config("mit-b0", 3)
    config.num_labels = 3
    reference_model = transformers.SegformerForSemanticSegmentation(config).eval()
    images = torch.randn(2, 3, 64, 96)
    for parameter in reference_model.decode_head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference_model.save_pretrained(tmp_path)
    weights_path = fetch_pretrained_weights("mit-b0", str(tmp_path))
    spec = NetworkSpec(architecture="segformer", encoder="mit-b0", channels=3, classes=3, encoder_weights=weights_path)
    network = build_network(spec).eval()
    with torch.no_grad():
        parameter_pairs = zip(network.head.parameters(), reference_model.decode_head.parameters(), strict=True)
        for parameter, reference_parameter in parameter_pairs:
            if parameter is network.head.fuse.weight:  # transformers concatenates the lowest resolution first
                level_weights = reference_parameter[..., 0, 0].chunk(4, dim=1)
                reference_parameter = torch.cat(level_weights[::-1], dim=1)
            parameter.copy_(reference_parameter)
        expected = F.interpolate(reference_model(images).logits, (64, 96), mode="bilinear")
        torch.testing.assert_close(network(images)["classes"], expected, atol=1e-3, rtol=1e-3)

    # Saved models contain these keys, so a transformers release that changes them needs a migration.
    assert "encoder.body.stages.3.blocks.1.attention.q_proj.weight" in network.state_dict()
    build_network(spec.model_copy(update={"channels": 1}))
    with pytest.raises(InputError, match="weights of mit-b2"):
        build_network(spec.model_copy(update={"encoder": "mit-b2"}))
