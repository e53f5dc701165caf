"""Layers and tensor operations that several architectures share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_ENCODER_STRIDE = 32


class ConvBlock(nn.Module):
    """Convolution with "same" padding, BatchNorm and ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (kernel_size // 2)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        norm = self.norm
        if norm.training or norm.running_var is None or norm.running_mean is None:
            return norm(conv(x)).relu_()
        # With frozen statistics BatchNorm folds into the convolution, which saves a pass over the activations.
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        weight = conv.weight * scale[:, None, None, None]
        bias = norm.bias - norm.running_mean * scale
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation).relu_()


def double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build the standard U-Net block: a 3x3 convolution, BatchNorm and ReLU, twice.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels of both convolutions.

    Returns:
        A module that maps (B, in_channels, H, W) to (B, out_channels, H, W).
    """
    return nn.Sequential(ConvBlock(in_channels, out_channels), ConvBlock(out_channels, out_channels))


def pad_to_multiple(images: Tensor, min_size: int | None = None) -> Tensor:
    """Pad the bottom and right edges to a multiple of `MAX_ENCODER_STRIDE`, and to at least `min_size`.

    Some architectures need each level to be exactly half the size of the previous one.
    """
    height, width = images.shape[2:]
    pad_bottom = -height % MAX_ENCODER_STRIDE
    pad_right = -width % MAX_ENCODER_STRIDE
    if min_size is not None:
        pad_bottom = max(min_size - height, pad_bottom)
        pad_right = max(min_size - width, pad_right)
    if pad_bottom or pad_right:
        return F.pad(images, (0, pad_right, 0, pad_bottom), mode="replicate")
    return images


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    """Resize `features` bilinearly to the height and width of `reference`."""
    # Autocast would upcast to float32 on CUDA, doubling the memory traffic of the network's largest tensors.
    with torch.autocast(features.device.type, enabled=False):
        return F.interpolate(features, reference.shape[2:], mode="bilinear")


def upsample_and_concat(features: Tensor, skip_features: Tensor) -> Tensor:
    """Upsample `features` to the size of a skip connection, and concatenate the two along the channels."""
    return torch.cat([resize_like(features, skip_features), skip_features.to(features.dtype)], dim=1)


def erode(x: Tensor, kernel_size: int) -> Tensor:
    """Apply greyscale erosion with a square kernel, as a separable minimum filter."""
    padding = kernel_size // 2
    negated_row_minimum = F.max_pool2d(-x, (1, kernel_size), stride=1, padding=(0, padding))
    return -F.max_pool2d(negated_row_minimum, (kernel_size, 1), stride=1, padding=(padding, 0))


class BoundaryEnhancement(nn.Module):
    """The boundary enhancement module (BEM) of Liu et al. 2026: spatial attention from the input minus its erosion.

    The paper gives no channel count for the branches. Here the four together have as many channels as the input.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            ConvBlock(channels, channels // 4, dilation=dilation) for dilation in (1, 3, 5, 7)
        )

    def forward(self, x: Tensor) -> Tensor:
        boundary = x - erode(x, kernel_size=7)
        features = torch.cat([branch(boundary) for branch in self.branches], dim=1)
        attention = torch.sigmoid(features.mean(1, keepdim=True) + features.max(1, keepdim=True).values)
        return x * (1 + attention)
