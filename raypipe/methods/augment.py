"""Photometric augmentation and CutMix for whole batches on the device. Geometric augmentation is part of cropping."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.config import AugmentConfig

# A student surpasses its teacher only if its inputs are augmented more strongly than the teacher's.
STRONG_AUGMENTATION_FACTOR = 1.5


def apply_photometric_augmentation(images: Tensor, config: AugmentConfig, strength_factor: float = 1) -> Tensor:
    """Apply random contrast, brightness, colour, blur and noise, sampled independently for each normalised image."""
    strength = strength_factor * config.photometric
    if not strength:
        return images
    batch_size, channel_count = images.shape[:2]

    def sample_uniform(limit: float, channels: int = 1) -> Tensor:
        return images.new_empty(batch_size, channels, 1, 1).uniform_(-limit * strength, limit * strength)

    def sample_degradation_mask() -> Tensor:
        return images.new_empty(batch_size, 1, 1, 1).bernoulli_(min(1, config.degrade * strength))

    if channel_count == 3 and (config.hue or config.saturation):
        # In RGB space, hue is the angle around the grey axis, and saturation is the distance from it.
        gray = images.mean(1, keepdim=True)
        hue_angle = sample_uniform(math.radians(config.hue))
        cosine_term = (images - gray) * hue_angle.cos()
        sine_term = (images.roll(1, dims=1) - images.roll(-1, dims=1)) * (hue_angle.sin() / math.sqrt(3))
        saturation_gain = sample_uniform(config.saturation).exp()
        images = gray + (cosine_term + sine_term) * saturation_gain
    contrast_gain = sample_uniform(config.contrast).exp()
    images = images * contrast_gain + sample_uniform(config.brightness)
    if channel_count > 1:
        images = images + sample_uniform(config.cast, channel_count)
    if not config.degrade:
        return images
    blurred = F.avg_pool2d(images, kernel_size=3, stride=1, padding=1, count_include_pad=False)
    blur_weight = sample_degradation_mask() * sample_uniform(1).abs().clamp(max=1)
    images = images.lerp(blurred, blur_weight)
    noise = torch.randn_like(images[:, :1])
    noise_scale = sample_degradation_mask() * sample_uniform(0.2)
    return images + noise * noise_scale


def add_noise(images: Tensor, std: float) -> Tensor:
    """Add the teacher's input noise: Gaussian, clipped at twice its standard deviation."""
    if not std:
        return images
    return images + torch.randn_like(images).clamp_(-2, 2) * std


def sample_cutmix_masks(images: Tensor, probability: float) -> Tensor:
    """Sample boolean masks (B, H, W). With `probability`, a mask has a box of 20% to 70% of the height and width."""
    batch_size, _, height, width = images.shape

    def sample_interval_mask(size: int) -> Tensor:
        length = images.new_empty(batch_size, 1).uniform_(0.2, 0.7)
        start = torch.rand_like(length) * (1 - length)
        pixel_centers = (torch.arange(size, device=images.device) + 0.5) / size
        return (pixel_centers >= start) & (pixel_centers < start + length)

    row_mask = sample_interval_mask(height)
    column_mask = sample_interval_mask(width)
    has_box = images.new_empty(batch_size, 1, 1).uniform_() < probability
    return row_mask[:, :, None] & column_mask[:, None] & has_box
