"""HRNet (Wang et al. 2020): SegFormer's multi-scale fusion head, without its linear projections."""

from torch import Tensor

from raypipe.models.blocks import pad_to_multiple
from raypipe.models.segformer import FusionNetwork
from raypipe.models.spec import NetworkSpec


class HRNet(FusionNetwork):
    default_encoder = "hrnet_w18"

    def __init__(self, spec: NetworkSpec) -> None:
        # By default timm adds channels to the four branches for the ImageNet classifier.
        encoder_kwargs = {"feature_location": ""} if "hrnet" in str(spec.encoder) else {}
        super().__init__(spec, projection_channels=None, **encoder_kwargs)

    def logits(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        return super().logits(pad_to_multiple(images))[..., :height, :width]
