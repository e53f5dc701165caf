"""BE-UNet (Liu et al. 2026): a U-Net with boundary enhancement at each decoder level."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from raypipe.models.blocks import BoundaryEnhancement, double_conv, upsample_and_concat
from raypipe.models.spec import Network, NetworkSpec

LEVEL_CHANNELS = (32, 64, 128, 256, 512)


class BEUNet(Network):
    """`down` is the encoder path and `up` the decoder path."""

    boundary_enhancement = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.down = nn.ModuleList()
        for in_channels, out_channels in pairwise((spec.channels, *LEVEL_CHANNELS)):
            self.down.append(double_conv(in_channels, out_channels))
        self.up = nn.ModuleList()
        for in_channels, out_channels in pairwise(reversed(LEVEL_CHANNELS)):
            block = double_conv(in_channels + out_channels, out_channels)
            if spec.boundary_enhancement:
                block.append(BoundaryEnhancement(out_channels))
            self.up.append(block)
        self.head = nn.Conv2d(LEVEL_CHANNELS[0], spec.outputs, kernel_size=1)

    def deepest_layer(self) -> nn.Module:
        return self.down[-1]

    def logits(self, images: Tensor) -> Tensor:
        skip_features: list[Tensor] = []
        x = images
        for level, block in enumerate(self.down):
            if level > 0:
                x = F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
            x = block(x)
            skip_features.append(x)
        x = skip_features.pop()
        for block in self.up:
            x = block(upsample_and_concat(x, skip_features.pop()))
        return self.head(x)
