"""U-Net on a timm encoder, with optional boundary enhancement at each decoder level."""

from torch import Tensor, nn

from raypipe.models.blocks import BoundaryEnhancement, double_conv, resize_like, upsample_and_concat
from raypipe.models.encoders import build_encoder
from raypipe.models.spec import Network, NetworkSpec

DECODER_CHANNELS_BY_STRIDE = {16: 256, 8: 128, 4: 64, 2: 32, 1: 16}


class UNet(Network):
    """`up` holds the decoder blocks by stride."""

    default_encoder = "resnet18"
    boundary_enhancement = False

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.encoder = build_encoder(spec)
        self.max_stride = max(self.encoder.feature_channels)
        self.up = nn.ModuleDict()
        in_channels = self.encoder.feature_channels[self.max_stride]
        for stride, out_channels in DECODER_CHANNELS_BY_STRIDE.items():
            if stride < self.max_stride:
                skip_channels = self.encoder.feature_channels.get(stride, 0)
                block = double_conv(in_channels + skip_channels, out_channels)
                if spec.boundary_enhancement:
                    block.append(BoundaryEnhancement(out_channels))
                self.up[str(stride)] = block
                in_channels = out_channels
        self.head = nn.Conv2d(in_channels, spec.outputs, kernel_size=3, padding=1)

    def logits(self, images: Tensor) -> Tensor:
        feature_maps = self.encoder(images)
        x = feature_maps[self.max_stride]
        for stride_key, block in self.up.items():
            stride = int(stride_key)
            if stride in feature_maps:
                x = upsample_and_concat(x, feature_maps[stride])
            else:
                x = resize_like(x, images[..., ::stride, ::stride])
            x = block(x)
        return self.head(x)
