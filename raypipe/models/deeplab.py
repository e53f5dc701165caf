"""DeepLabv3 (Chen et al. 2017): torchvision's atrous head on a timm encoder, dilated to an output stride of 16."""

from torch import Tensor

from raypipe.models.blocks import resize_like
from raypipe.models.encoders import build_encoder
from raypipe.models.spec import Network, NetworkSpec


class DeepLabV3(Network):
    default_encoder = "resnet50"
    min_batch_size = 2  # BatchNorm in the image pooling branch gets one value per crop

    def __init__(self, spec: NetworkSpec) -> None:
        from torchvision.models.segmentation.deeplabv3 import DeepLabHead

        super().__init__(spec)
        self.encoder = build_encoder(spec, output_stride=16)
        self.output_stride = max(self.encoder.feature_channels)
        self.head = DeepLabHead(
            self.encoder.feature_channels[self.output_stride], spec.outputs, atrous_rates=(6, 12, 18)
        )

    def logits(self, images: Tensor) -> Tensor:
        features = self.encoder(images)[self.output_stride]
        return resize_like(self.head(features).contiguous().float(), images)
