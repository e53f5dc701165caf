"""Swin-UNETR (Hatamizadeh et al. 2022) in two dimensions, from MONAI. It has no pretrained weights."""

from types import ModuleType

import torch
from torch import Tensor, nn

from raypipe.errors import InputError
from raypipe.models.blocks import pad_to_multiple
from raypipe.models.spec import Network, NetworkSpec

MIN_INPUT_SIZE = 64  # normalisation needs more than one value in the deepest feature map


def import_monai() -> ModuleType:
    """Import and return `monai`, or raise `ImportError` if it is not installed.

    MONAI 1.6.2 decorates two classes of its DiNTS network with `torch.jit.interface`, which torch 2.16 lacks. Only
    TorchScript needs the decorator, so an identity function replaces it for the duration of the import.
    """
    jit_namespace = vars(torch.jit)
    needs_decorator = not hasattr(torch.jit, "interface")
    if needs_decorator:
        jit_namespace["interface"] = lambda decorated_class: decorated_class
    try:
        import monai.networks
    finally:
        if needs_decorator:
            del jit_namespace["interface"]
    return monai


class SwinUNETR(Network):
    supports_dynamic_onnx_shapes = False  # the attention masks are built for one input size

    def __init__(self, spec: NetworkSpec) -> None:
        try:
            import einops  # noqa: F401  # without it, MONAI would fail only at the first forward pass

            monai = import_monai()
        except ImportError:
            raise InputError("swin-unetr needs MONAI. Install it with: pip install 'raypipe[monai]'") from None
        super().__init__(spec)
        self.body = monai.networks.nets.SwinUNETR(spec.channels, spec.outputs, feature_size=24, spatial_dims=2)

    def deepest_layer(self) -> nn.Module:
        return self.body.encoder10

    def logits(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        return self.body(pad_to_multiple(images, MIN_INPUT_SIZE))[..., :height, :width]
