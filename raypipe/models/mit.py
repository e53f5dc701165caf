"""SegFormer's Mix Transformer encoders, MiT-B0 to B5, from transformers."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from raypipe.errors import InputError
from raypipe.models.hub import translate_download_errors

# The number of transformer blocks in each stage, by encoder name.
MIT_STAGE_DEPTHS = {
    "mit-b0": (2, 2, 2, 2),
    "mit-b1": (2, 2, 2, 2),
    "mit-b2": (3, 4, 6, 3),
    "mit-b3": (3, 4, 18, 3),
    "mit-b4": (3, 8, 27, 3),
    "mit-b5": (3, 6, 40, 3),
}
STAGE_STRIDES = (4, 8, 16, 32)
PRETRAINED_LICENSE_NOTICE = (
    "NVIDIA licenses the pretrained MiT weights for non-commercial use only; any timm encoder can replace them."
)


def build_mit_config(encoder_name: str, in_channels: int) -> Any:
    """Build the `SegformerConfig` of a MiT encoder."""
    from transformers import SegformerConfig

    hidden_sizes = [32, 64, 160, 256] if encoder_name == "mit-b0" else [64, 128, 320, 512]
    return SegformerConfig(
        num_channels=in_channels, depths=list(MIT_STAGE_DEPTHS[encoder_name]), hidden_sizes=hidden_sizes
    )


class MitEncoder(nn.Module):
    """A MiT backbone (`body`) that returns its feature maps by stride."""

    feature_channels: dict[int, int]  # channel count by stride

    def __init__(self, encoder_name: str, in_channels: int, weights_directory: str | None) -> None:
        from transformers import SegformerModel  # takes seconds to import

        super().__init__()
        self.body = SegformerModel(build_mit_config(encoder_name, in_channels))
        self.feature_channels = dict(zip(STAGE_STRIDES, self.body.config.hidden_sizes, strict=True))
        if weights_directory:
            self.body.load_state_dict(_load_pretrained_state_dict(encoder_name, in_channels, weights_directory))

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        feature_maps = self.body(images, output_hidden_states=True).hidden_states
        return {
            stride: features.contiguous(memory_format=torch.channels_last)
            for stride, features in zip(STAGE_STRIDES, feature_maps, strict=True)
        }


def fetch_mit_weights(encoder_name: str, local_directory: str | None, fallback_hint: str) -> str:
    """Return a directory that `from_pretrained` can read: `local_directory` if given, otherwise a cached download.

    `fallback_hint` is the last line of the error message if the download fails.
    """
    from huggingface_hub import snapshot_download

    repo_id = f"nvidia/{encoder_name}"
    if local_directory:
        path = os.path.expanduser(local_directory)
        if not os.path.isdir(path):
            raise InputError(f"For {encoder_name}, model.weights must name a directory like the hub's {repo_id}.")
        return path
    with translate_download_errors(
        f"The pretrained weights of {encoder_name}",
        download_arguments=f"{repo_id} --local-dir {encoder_name}",
        config_key="model.weights",
        local_path=encoder_name,
        fallback_hint=f"Or use a timm encoder, such as --set model.encoder=resnet18\n{fallback_hint}",
    ):
        return snapshot_download(repo_id, allow_patterns=["config.json", "*.safetensors", "pytorch_model.bin"])


def _load_pretrained_state_dict(encoder_name: str, in_channels: int, directory: str) -> dict[str, Tensor]:
    """Load RGB weights, and adapt the first convolution to `in_channels`."""
    from timm.models import adapt_input_conv
    from transformers import SegformerModel, logging

    logging.set_verbosity_error()  # transformers would list the classifier's weights as unused
    logging.disable_progress_bar()
    try:
        model_and_loading_info: Any = SegformerModel.from_pretrained(
            directory, config=build_mit_config(encoder_name, 3), output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{directory} does not contain the weights of {encoder_name}: {str(error)[:300]}") from None
    model, loading_info = model_and_loading_info
    if missing_keys := loading_info["missing_keys"]:  # transformers would initialise them randomly
        raise InputError(
            f"{directory} lacks {len(missing_keys)} of the weights of {encoder_name}. "
            "Set model.encoder to the encoder that it contains."
        )
    state_dict = model.state_dict()
    input_conv_key = next(iter(state_dict))
    return state_dict | {input_conv_key: adapt_input_conv(in_channels, state_dict[input_conv_key])}
