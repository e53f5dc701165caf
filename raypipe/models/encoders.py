"""Encoders from timm and transformers, and the download of their pretrained weights.

Every encoder returns a dictionary of feature maps (B, C, H / stride, W / stride), keyed by stride.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raypipe.errors import InputError
from raypipe.models.hub import fetch_hub_file, translate_download_errors
from raypipe.models.mit import MIT_STAGE_DEPTHS, MitEncoder, fetch_mit_weights
from raypipe.models.spec import NetworkSpec
from raypipe.utils.formatting import find_closest_match

ENCODER_ALIASES = {
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "dinov2-base": "vit_base_patch14_dinov2.lvd142m",
    "dinov2-large": "vit_large_patch14_dinov2.lvd142m",
}
VIT_OUTPUT_STRIDE = 16
DISABLE_PRETRAINED_HINT = "To train without them: --set model.pretrained=false"


class PyramidEncoder(nn.Module):
    """A convolutional or hierarchical timm backbone (`body`), with one feature map per stage."""

    feature_channels: dict[int, int]  # channel count by stride

    def __init__(self, model_name: str, **model_kwargs: Any) -> None:
        super().__init__()
        self.body = _create_timm_model(model_name, features_only=True, **model_kwargs)
        feature_info = self.body.feature_info
        self.feature_channels = dict(zip(feature_info.reduction(), feature_info.channels(), strict=True))
        self._output_is_nhwc = getattr(self.body, "output_fmt", "NCHW") == "NHWC"  # as in Swin

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        feature_maps = self.body(images)
        if self._output_is_nhwc:
            feature_maps = [features.permute(0, 3, 1, 2) for features in feature_maps]
        return dict(zip(self.body.feature_info.reduction(), feature_maps, strict=True))


class ViTEncoder(nn.Module):
    """A non-hierarchical vision transformer (`body`).

    The tokens of an early, a middle and the last block are concatenated into one feature map. The input is resized so
    that this map has a stride of `VIT_OUTPUT_STRIDE` for any patch size.
    """

    feature_channels: dict[int, int]  # channel count by stride

    def __init__(self, model_name: str, **model_kwargs: Any) -> None:
        super().__init__()
        self.body = _create_timm_model(
            model_name, dynamic_img_size=True, num_classes=0, global_pool="token", **model_kwargs
        )
        depth = len(self.body.blocks)
        self.out_indices = [depth // 3 - 1, 2 * depth // 3 - 1, depth - 1]
        self.feature_channels = {VIT_OUTPUT_STRIDE: len(self.out_indices) * self.body.embed_dim}
        # Fine-tuning the first third gains nothing, and freezing it saves its backward pass.
        self.body.requires_grad_(False)
        self.body.blocks[depth // 3 :].requires_grad_(True)

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        patch_size = self.body.patch_embed.patch_size[0]
        token_grid_shape = [-(-size // VIT_OUTPUT_STRIDE) for size in images.shape[2:]]  # ceiling division
        images = F.interpolate(images, [count * patch_size for count in token_grid_shape], mode="bilinear")
        feature_maps = self.body.forward_intermediates(
            images, indices=self.out_indices, norm=True, intermediates_only=True
        )
        return {VIT_OUTPUT_STRIDE: torch.cat(feature_maps, dim=1).contiguous(memory_format=torch.channels_last)}


def build_encoder(spec: NetworkSpec, **pyramid_kwargs: Any) -> PyramidEncoder | ViTEncoder | MitEncoder:
    """Build `spec.encoder` and load `spec.encoder_weights`, if set. Only a `PyramidEncoder` gets `pyramid_kwargs`."""
    if spec.encoder in MIT_STAGE_DEPTHS:
        return MitEncoder(spec.encoder, spec.channels, spec.encoder_weights)
    import timm

    model_name = resolve_timm_name(str(spec.encoder))
    weights_path = spec.encoder_weights
    model_kwargs = {
        "in_chans": spec.channels,
        "pretrained": bool(weights_path),
        "pretrained_cfg_overlay": {"file": weights_path},
    }
    is_vit = timm.models.is_model_in_modules(model_name, ["vision_transformer"])
    try:
        if is_vit:
            return ViTEncoder(model_name, **model_kwargs)
        return PyramidEncoder(model_name, **model_kwargs, **pyramid_kwargs)
    except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
        weights_clause = f" with the weights in {weights_path}" if weights_path else ""
        raise InputError(
            f"The encoder {model_name} cannot be built for {spec.architecture}{weights_clause}: {str(error)[:300]}\n"
            "Choose another, such as --set model.encoder=resnet18"
        ) from None


def fetch_pretrained_weights(encoder_name: str, local_path: str | None) -> str:
    """Return the path of an encoder's pretrained weights: `local_path` if given, otherwise a cached download."""
    if encoder_name in MIT_STAGE_DEPTHS:
        return fetch_mit_weights(encoder_name, local_path, DISABLE_PRETRAINED_HINT)
    import timm

    if local_path:
        path = os.path.expanduser(local_path)
        if not (os.path.isfile(path) and path.endswith(".safetensors")):
            raise InputError(f"model.weights must name a local .safetensors file, and {local_path} is not one.")
        return path
    model_name = resolve_timm_name(encoder_name)
    try:
        repo_id = getattr(timm.models.get_pretrained_cfg(model_name), "hf_hub_id", None)
    except RuntimeError:
        repo_id = None
    if not repo_id:
        raise InputError(f"timm has no pretrained weights called {model_name}. {DISABLE_PRETRAINED_HINT}")
    with translate_download_errors(
        f"The pretrained weights of {model_name}",
        download_arguments=f"{repo_id} model.safetensors --local-dir .",
        config_key="model.weights",
        local_path="model.safetensors",
        fallback_hint=DISABLE_PRETRAINED_HINT,
    ):
        return fetch_hub_file(repo_id, "model.safetensors")


def resolve_timm_name(encoder_name: str) -> str:
    """Resolve an alias to timm's model name, or raise `InputError` if timm has no such model."""
    import timm

    model_name = ENCODER_ALIASES.get(encoder_name, encoder_name)
    if not timm.is_model(model_name):
        closest_name = find_closest_match(model_name, [*ENCODER_ALIASES, *MIT_STAGE_DEPTHS, *timm.list_models()])
        raise InputError(f"timm has no encoder {model_name!r} for model.encoder. Did you mean {closest_name}?")
    return model_name


def _create_timm_model(model_name: str, **model_kwargs: Any) -> Any:
    import timm  # takes seconds to import, and BE-UNet does not need it

    return timm.create_model(model_name, **model_kwargs)
