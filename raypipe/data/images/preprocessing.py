"""Image preprocessing that training and prediction share: channel conversion, resizing, CLAHE and normalisation."""

from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from raypipe.data.images.calibration import PixelSize
from raypipe.data.images.io import (
    MAX_PIXELS,
    DecodedImage,
    compute_scaled_shape,
    convert_channels,
    read_image,
    resize_image,
)
from raypipe.errors import ImageDecodeError

# The fraction of the mean that is added to the standard deviation. It keeps normalisation from amplifying the noise
# of an almost uniform image to full contrast.
CONTRAST_FLOOR = 0.05
MAX_UPSCALE_FACTOR = 16
IMAGENET_MEAN_STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])  # RGB means, then standard deviations
CLAHE_CLIP_LIMIT = 2.0
CLAHE_GRID_SIZE = 8  # tiles along each axis


@dataclass(frozen=True)
class PreprocessedImage:
    """An image at the model's input scale. It keeps its dtype to save memory; crops are normalised on demand."""

    pixels: np.ndarray
    mean: np.ndarray  # a scalar, or one value for each channel
    std: np.ndarray  # standard deviation, with the shape of `mean`
    original_shape: tuple[int, int]  # before resizing, without the information bar
    info_bar_rows: int  # height of the information bar that was removed, before resizing
    pixel_size: float | None  # in micrometres, before resizing

    def pad_info_bar(self, labels: np.ndarray) -> np.ndarray:
        """Pad full-resolution `labels` with rows of zeros in place of the information bar."""
        return np.pad(labels, ((0, self.info_bar_rows), (0, 0))) if self.info_bar_rows else labels

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Standardise `pixels`, usually a crop of this image, with the statistics of the whole image."""
        return (pixels.astype(np.float32) - self.mean) * (1 / self.std)

    def crop(self, top: int, left: int, height: int, width: int) -> "PreprocessedImage":
        """Copy a rectangle of the image. The result keeps the statistics of the whole image."""
        return replace(self, pixels=self.pixels[top : top + height, left : left + width].copy())


class PreprocessingConfig(BaseModel, frozen=True):
    """A model's preprocessing settings. The field names are keys of `model.json`."""

    channels: int  # input channel count
    scale: float  # resize factor
    crop_bottom: int = 0  # rows to remove; 0 uses the information bar height from the file's metadata
    pixel_size: float | None = None  # in micrometres; if set, images are resampled to it before `scale` applies
    normalisation: Literal["per-image", "imagenet"] = "per-image"
    clahe: bool = False

    def preprocess(
        self, image: DecodedImage, image_name: str = "The image", pixel_size: PixelSize | None = None
    ) -> PreprocessedImage:
        """Preprocess a decoded image. `pixel_size` overrides the one from the file's metadata."""
        pixel_size = pixel_size or image.pixel_size
        original_height, original_width = image.pixels.shape[:2]
        scale = self.scale
        if self.pixel_size:
            if pixel_size is None:
                raise ImageDecodeError(
                    f"{image_name} has no pixel size in its metadata, and the model needs one. Pass --pixel-size."
                )
            scale *= pixel_size.micrometres / self.pixel_size
        height, width = compute_scaled_shape((original_height, original_width), scale)
        if height * width > 4 * MAX_PIXELS or scale > MAX_UPSCALE_FACTOR:
            raise ImageDecodeError(
                f"{image_name} would have to be upscaled {scale:.3g} times for the model, and the limits are "
                f"{MAX_UPSCALE_FACTOR} times and {4 * MAX_PIXELS:,} pixels"
            )
        pixels = resize_image(convert_channels(image.pixels, self.channels, image_name), (height, width))
        if self.clahe:
            pixels = apply_clahe(pixels)
        mean, std = np.array(self._compute_mean_and_std(pixels), np.float32)
        micrometers = pixel_size.micrometres if pixel_size else None
        return PreprocessedImage(pixels, mean, std, (original_height, original_width), image.info_bar_rows, micrometers)

    def read_and_preprocess(self, uri: str, pixel_size: PixelSize | None = None) -> PreprocessedImage:
        """Read and preprocess an image. `pixel_size` overrides the one from the file's metadata."""
        return self.preprocess(read_image(uri, self.crop_bottom), uri, pixel_size)

    def _compute_mean_and_std(self, pixels: np.ndarray) -> ArrayLike:
        """Both statistics scale with the pixel values, so the normalised image does not depend on the bit depth."""
        stride = 1 + max(pixels.shape) // 1024
        subsampled = pixels[::stride, ::stride]
        if self.normalisation == "imagenet":
            return estimate_white_level(subsampled) * (
                IMAGENET_MEAN_STD if self.channels == 3 else IMAGENET_MEAN_STD.mean(1)
            )
        mean = float(subsampled.mean(dtype=np.float64))
        std = float(subsampled.std(dtype=np.float64)) + CONTRAST_FLOOR * abs(mean)
        return mean, std or 1.0


def estimate_white_level(pixels: np.ndarray) -> float:
    """Estimate the full-scale value of the image: 1 for unit floats, or the maximum of 8, 12 or 16 bits."""
    if pixels.dtype == np.uint8:
        return 255
    maximum = float(pixels.max())
    return next((level for level in (1, 255, 4095, 65535) if maximum <= level), maximum)


def apply_clahe(pixels: np.ndarray) -> np.ndarray:
    """Rescale the image to 8 bits and apply CLAHE: to the lightness of an RGB image, otherwise to each channel."""
    minimum = float(pixels.min())
    gain = 255 / ((float(pixels.max()) - minimum) or 1)
    clahe = cv2.createCLAHE(CLAHE_CLIP_LIMIT, (CLAHE_GRID_SIZE, CLAHE_GRID_SIZE))
    channels = [cv2.convertScaleAbs(channel, alpha=gain, beta=-minimum * gain) for channel in np.moveaxis(pixels, 2, 0)]
    if len(channels) != 3:
        return np.dstack([clahe.apply(channel) for channel in channels])
    lab_image = cv2.cvtColor(np.dstack(channels), cv2.COLOR_RGB2LAB)
    lab_image[..., 0] = clahe.apply(lab_image[..., 0])
    return cv2.cvtColor(lab_image, cv2.COLOR_LAB2RGB)
