"""A timm encoder with a lightweight decoder, and a small stem for the high-resolution features that it lacks."""

import torch.nn.functional as F
from torch import Tensor, nn

from raypipe.models.blocks import BoundaryEnhancement, ConvBlock, double_conv, upsample_and_concat
from raypipe.models.encoders import build_encoder
from raypipe.models.spec import Network, NetworkSpec

STEM_CHANNELS_BY_STRIDE = {2: 16, 4: 32, 8: 48}
DECODER_CHANNELS_BY_STRIDE = {2: 32, 4: 48, 8: 64}
DEFAULT_DECODER_CHANNELS = 128  # at larger strides


class LightNet(Network):
    """`narrow` holds the 1x1 channel reductions of the skip connections, and `up` the decoder blocks, by stride."""

    default_encoder = "dinov2-small"
    boundary_enhancement = False

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.encoder = build_encoder(spec)
        channels_by_stride = {
            stride: channels for stride, channels in self.encoder.feature_channels.items() if stride > 1
        }

        self.stem = nn.ModuleDict()
        in_channels = spec.channels
        for stride, out_channels in STEM_CHANNELS_BY_STRIDE.items():
            if stride < min(self.encoder.feature_channels):
                stem_block: nn.Module = ConvBlock(in_channels, out_channels, stride=2)
                if stride == 4:
                    stem_block = nn.Sequential(stem_block, ConvBlock(out_channels, out_channels))
                self.stem[str(stride)] = stem_block
                channels_by_stride[stride] = out_channels
                in_channels = out_channels

        self.max_stride = max(channels_by_stride)
        self.narrow = nn.ModuleDict()
        self.up = nn.ModuleDict()
        for stride, feature_channels in sorted(channels_by_stride.items(), reverse=True):
            out_channels = DECODER_CHANNELS_BY_STRIDE.get(stride, DEFAULT_DECODER_CHANNELS)
            skip_channels = min(out_channels, feature_channels)
            if feature_channels > skip_channels:
                self.narrow[str(stride)] = ConvBlock(feature_channels, skip_channels, kernel_size=1)
            else:
                self.narrow[str(stride)] = nn.Identity()
            if stride == self.max_stride:
                in_channels = skip_channels
                continue
            if stride > 2:
                decoder_block = double_conv(in_channels + skip_channels, out_channels)
            else:
                decoder_block = nn.Sequential(ConvBlock(in_channels + skip_channels, out_channels))
            if spec.boundary_enhancement:
                decoder_block.append(BoundaryEnhancement(out_channels))
            self.up[str(stride)] = decoder_block
            in_channels = out_channels
        # Each position predicts a 2x2 block of pixels, so no feature map is computed at full resolution.
        self.head = nn.Conv2d(in_channels, 4 * spec.outputs, kernel_size=3, padding=1)

    def deepest_layer(self) -> nn.Module:
        return self.narrow[str(self.max_stride)]

    def logits(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        feature_maps = self.encoder(images)
        x = images
        for stride_key, stem_block in self.stem.items():
            x = stem_block(x)
            feature_maps[int(stride_key)] = x
        x = self.narrow[str(self.max_stride)](feature_maps[self.max_stride])
        for stride_key, decoder_block in self.up.items():
            x = decoder_block(upsample_and_concat(x, self.narrow[stride_key](feature_maps[int(stride_key)])))
        return F.pixel_shuffle(self.head(x), 2)[..., :height, :width]
