"""SegFormer (Xie et al. 2021), whose head fuses the feature maps of all scales at the highest resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raypipe.models.blocks import resize_like
from raypipe.models.encoders import build_encoder
from raypipe.models.spec import Network, NetworkSpec

LARGE_MIT_ENCODERS = ("mit-b2", "mit-b3", "mit-b4", "mit-b5")


class FusionHead(nn.Module):
    """Optional projection of each feature map, then upsample, concatenate, 1x1 convolution, BatchNorm, ReLU, classify.

    Everything before BatchNorm is linear, so each feature map gets one merged convolution at its own resolution, and
    the results are summed. That is the same function of the same weights, but it avoids the most expensive tensor: the
    concatenation at the highest resolution.
    """

    def __init__(self, in_channels: list[int], hidden_channels: int, out_channels: int, use_projections: bool) -> None:
        super().__init__()
        self.projections = nn.ModuleList()
        if use_projections:
            self.projections.extend(nn.Linear(channels, hidden_channels) for channels in in_channels)
        self.split_sizes = [hidden_channels] * len(in_channels) if use_projections else in_channels
        self.fuse = nn.Linear(sum(self.split_sizes), hidden_channels, bias=False)
        self.norm = nn.BatchNorm2d(hidden_channels)
        self.dropout = nn.Dropout2d(0.1 if use_projections else 0.0)
        self.classifier = nn.Conv2d(hidden_channels, out_channels, kernel_size=1)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        level_weights = self.fuse.weight.split(self.split_sizes, dim=1)
        level_outputs = []
        for level, (features, weight) in enumerate(zip(feature_maps, level_weights, strict=True)):
            bias = None
            if self.projections:
                projection_weight, projection_bias = self.projections[level].parameters()
                with torch.autocast(features.device.type, enabled=False):
                    merged_weight = weight @ projection_weight
                    bias = weight @ projection_bias
                weight = merged_weight
            features = F.conv2d(features, weight[..., None, None], bias)
            level_outputs.append(resize_like(features, feature_maps[0]) if level > 0 else features)
        x = self.norm(sum(level_outputs[1:], start=level_outputs[0])).relu_()
        return self.classifier(self.dropout(x))


class FusionNetwork(Network):
    """An encoder with a `FusionHead` on its feature maps of stride 4 and above."""

    def __init__(self, spec: NetworkSpec, projection_channels: int | None, **encoder_kwargs: str) -> None:
        super().__init__(spec)
        self.encoder = build_encoder(spec, **encoder_kwargs)
        self.strides = [stride for stride in self.encoder.feature_channels if stride >= 4]
        in_channels = [self.encoder.feature_channels[stride] for stride in self.strides]
        hidden_channels = projection_channels or sum(in_channels)
        self.head = FusionHead(in_channels, hidden_channels, spec.outputs, use_projections=bool(projection_channels))

    def logits(self, images: Tensor) -> Tensor:
        feature_maps = self.encoder(images)
        low_resolution_logits = self.head([feature_maps[stride] for stride in self.strides])
        return resize_like(low_resolution_logits.contiguous().float(), images)


class SegFormer(FusionNetwork):
    default_encoder = "resnet18"

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec, projection_channels=768 if spec.encoder in LARGE_MIT_ENCODERS else 256)
