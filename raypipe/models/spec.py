"""The configuration and the base class of all segmentation networks."""

from typing import ClassVar

from pydantic import BaseModel, Field
from torch import Tensor, nn

# Logits (B, C, H, W) by output name: "classes", and "cues" if the network predicts instance targets.
ModelOutputs = dict[str, Tensor]


class NetworkSpec(BaseModel, frozen=True):
    """The configuration from which a `Network` is built. It is stored under `network` in `model.json`.

    Args:
        architecture: A key of `ARCHITECTURES`.
        channels: Number of input channels.
        classes: Number of classes, including the background.
        cues: Number of auxiliary instance targets (normalised distance transform and contact boundary), or 0 for
            semantic segmentation.
        encoder: Name of a timm or MiT encoder, or None if the architecture has no exchangeable encoder.
        boundary_enhancement: Whether each decoder level has a boundary enhancement module.
        members: Number of ensemble members.
        encoder_weights: Path of pretrained encoder weights. Only the first build reads it, so it is not stored.
    """

    architecture: str
    channels: int
    classes: int
    cues: int = 0
    encoder: str | None = None
    boundary_enhancement: bool = False
    members: int = 1
    encoder_weights: str | None = Field(default=None, exclude=True)

    @property
    def outputs(self) -> int:
        """Number of output channels: the classes, followed by the instance targets."""
        return self.classes + self.cues


class Network(nn.Module):
    """Base class of segmentation networks.

    A subclass builds its layers in `__init__`, implements `logits`, and is registered in `ARCHITECTURES`. Unless it has
    a submodule named `encoder`, it also overrides `deepest_layer`. Submodule attribute names are the keys of the stored
    weights, so renaming one breaks existing models.

    Args:
        spec: The channel counts and options to build the layers for.

    Attributes:
        default_encoder: The default of `model.encoder`, or None if the architecture takes no encoder. An architecture
            that sets it keeps the encoder in `self.encoder`.
        boundary_enhancement: The default of `model.boundary_enhancement`, or None if it is not supported.
        min_batch_size: Minimum training batch size per worker.
        supports_dynamic_onnx_shapes: Whether the exported graph accepts any batch size and image size.
    """

    default_encoder: ClassVar[str | None] = None
    boundary_enhancement: ClassVar[bool | None] = None
    min_batch_size: ClassVar[int] = 1
    supports_dynamic_onnx_shapes: ClassVar[bool] = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec

    def logits(self, images: Tensor) -> Tensor:
        """Compute the logits of all output channels.

        Args:
            images: Normalised images (B, spec.channels, H, W) of any height and width.

        Returns:
            Logits (B, spec.outputs, H, W).
        """
        raise NotImplementedError

    def deepest_layer(self) -> nn.Module:
        """Return the embedding layer, whose pooled output describes an image for `suggest` and drift detection.

        Returns:
            A submodule that outputs one feature map (B, C, H, W), or a dictionary of feature maps by stride.
        """
        return self.get_submodule("encoder")

    def forward(self, images: Tensor) -> ModelOutputs:
        """Split the result of `logits` into "classes" and, if `spec.cues` is not 0, "cues"."""
        logits = self.logits(images)
        if not self.spec.cues:
            return {"classes": logits}
        class_logits, instance_logits = logits.split([self.spec.classes, self.spec.cues], dim=1)
        return {"classes": class_logits, "cues": instance_logits}
