"""Segmentation networks and their registry. Each maps images (B, C, H, W) to named logits of the same size."""

from raypipe.errors import InputError
from raypipe.models.be_unet import BEUNet
from raypipe.models.deeplab import DeepLabV3
from raypipe.models.ensemble import Ensemble
from raypipe.models.hrnet import HRNet
from raypipe.models.light import LightNet
from raypipe.models.segformer import SegFormer
from raypipe.models.spec import Network, NetworkSpec
from raypipe.models.swin_unetr import SwinUNETR
from raypipe.models.unet import UNet
from raypipe.utils.formatting import find_closest_match

ARCHITECTURES: dict[str, type[Network]] = {
    "light": LightNet,
    "be-unet": BEUNet,
    "unet": UNet,
    "segformer": SegFormer,
    "hrnet": HRNet,
    "deeplabv3": DeepLabV3,
    "swin-unetr": SwinUNETR,
}


def get_architecture_class(name: str) -> type[Network]:
    """Return the class registered as `name`, or raise `InputError` with the closest registered name."""
    if name not in ARCHITECTURES:
        raise InputError(
            f"There is no architecture {name!r}. Did you mean {find_closest_match(name, ARCHITECTURES)}? "
            f"model.architecture takes: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def build_network(spec: NetworkSpec) -> Network:
    """Build the network that `spec` describes, as an `Ensemble` if `spec.members` is greater than 1."""
    network_class = get_architecture_class(spec.architecture)
    if spec.members == 1:
        return network_class(spec)
    members = [network_class(spec.model_copy(update={"members": 1})) for _ in range(spec.members)]
    return Ensemble(spec, members)


def get_min_batch_size(architecture_name: str, crop_size: int) -> int:
    """Return the minimum batch size per worker."""
    # BatchNorm needs more than one value per channel, and the deepest feature map of the smallest crop is 1x1.
    batch_norm_minimum = 2 if crop_size < 64 else 1
    return max(get_architecture_class(architecture_name).min_batch_size, batch_norm_minimum)
