"""Read the raw values of a mask, without mapping them to classes."""

from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any

import numpy as np

from raypipe.data.images.io import DecodedImage, compute_pixel_digest, decode_image, is_grayscale
from raypipe.data.images.multiframe import translate_decode_errors


@dataclass(frozen=True)
class MaskSource:
    """Where to read a mask from: one or two image files, or annotations that were already rasterised."""

    uri: str  # the mask file, or the annotation file that was rasterised
    instance_mask_uri: str | None = None  # URI of a second mask with instance ids, as in Pascal VOC
    rasterized_mask: bytes | None = None  # the output of `serialize_mask`


@dataclass(frozen=True)
class RawMask:
    """A mask of grey levels, packed 0xRRGGBB colours, or indices into a palette of such colours."""

    values: np.ndarray
    is_color: bool = False
    palette: np.ndarray | None = None
    instance_ids: np.ndarray | None = None  # instance ids, if `values` holds classes and the instances are also known
    pixel_size: float | None = None  # in micrometres, from the mask file's metadata

    @property
    def region_ids(self) -> np.ndarray:
        """An array whose value changes at every boundary, including that between two touching instances."""
        return self.values if self.instance_ids is None else self.instance_ids

    @property
    def digest(self) -> str:
        return "".join(compute_pixel_digest(array) for array in (self.values, self.instance_ids) if array is not None)

    def crop_to_height(self, height: int) -> "RawMask":
        """Keep the top `height` rows. A mask may or may not cover the information bar of its image."""
        return self.select_pixels(np.s_[:height])

    def select_pixels(self, index: Any) -> "RawMask":
        """Apply a NumPy index expression to both the values and the instance ids."""
        instance_ids = None if self.instance_ids is None else self.instance_ids[index]
        return RawMask(self.values[index], self.is_color, self.palette, instance_ids, self.pixel_size)


def read_mask(source: MaskSource) -> RawMask:
    if source.rasterized_mask is not None:
        arrays = np.load(BytesIO(source.rasterized_mask))
        return RawMask(arrays["values"], bool(arrays["colour"]), instance_ids=arrays["objects"])
    mask = _read_mask_file(source.uri)
    if source.instance_mask_uri is None:
        return mask
    instance_ids = _read_mask_file(source.instance_mask_uri).values
    with translate_decode_errors(source.instance_mask_uri):
        if instance_ids.shape != mask.values.shape:
            raise ValueError(f"it differs in size from {source.uri}")
    return RawMask(mask.values, mask.is_color, mask.palette, instance_ids, mask.pixel_size)


def serialize_mask(values: np.ndarray, instance_ids: np.ndarray, is_color: bool = False) -> bytes:
    """Compress mask values and instance ids to an NPZ archive of a few kilobytes, which the manifest stores."""
    buffer = BytesIO()
    # The keyword names are the archive's keys, and so part of the manifest format.
    np.savez_compressed(buffer, values=values, objects=instance_ids, colour=is_color)
    return buffer.getvalue()


def _read_mask_file(uri: str) -> RawMask:
    image = decode_image(uri, raw_values=True)
    return replace(_convert_to_mask(uri, image), pixel_size=image.pixel_size.micrometres if image.pixel_size else None)


def _convert_to_mask(uri: str, image: DecodedImage) -> RawMask:
    pixels = image.pixels
    with translate_decode_errors(uri):
        if image.palette is not None:
            return RawMask(pixels[..., 0], palette=_pack_rgb(image.palette))
        if pixels.dtype.kind == "f":
            if not np.array_equal(pixels, pixels.round()):
                raise ValueError("it contains non-integer values, and mask values must be integers")
            pixels = pixels.astype(np.int32)
        if is_grayscale(pixels):
            return RawMask(pixels[..., 0])
        if pixels.shape[2] != 3 or pixels.dtype != np.uint8:
            raise ValueError("a mask must be greyscale or 8-bit RGB")
        return RawMask(_pack_rgb(pixels), is_color=True)


def _pack_rgb(rgb: np.ndarray) -> np.ndarray:
    return (rgb[..., 0].astype(np.int32) << 16) | (rgb[..., 1].astype(np.int32) << 8) | rgb[..., 2]
