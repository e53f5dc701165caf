"""Render label maps as transparent layers over a downscaled image."""

import base64
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image

from raypipe.data.images.contrast import convert_to_uint8
from raypipe.data.images.io import compute_scaled_shape, resize_image
from raypipe.data.labels.schema import IGNORE_INDEX, LabelClass, compute_nearest_indices
from raypipe.visualization.palette import PALETTE

DEFAULT_OVERLAY_SIZE = 560
MAX_UNCROPPED_SIZE = 4096  # a larger image is centre-cropped, or its objects would be too small to see
CENTER_CROP_SIZE = MAX_UNCROPPED_SIZE // 2
IGNORED_COLOR = (255, 255, 255)
FILL_ALPHA = 70
BOUNDARY_ALPHA = 240

LabelMaps = tuple[np.ndarray, np.ndarray | None]  # class indices, and instance ids if there are any


@dataclass(frozen=True)
class Overlay:
    image: Image.Image
    layers: dict[str, Image.Image]  # palette images with transparency, by name
    is_cropped: bool

    def composite_layers(self) -> Image.Image:
        """Return the RGB image with all layers alpha-composited onto it."""
        composite = self.image.convert("RGBA")
        for layer in self.layers.values():
            composite.alpha_composite(layer.convert("RGBA"))
        return composite.convert("RGB")


def render_overlay(
    pixels: np.ndarray | None,
    classes: tuple[LabelClass, ...],
    size: int = DEFAULT_OVERLAY_SIZE,
    **label_maps: LabelMaps,
) -> Overlay:
    """Render an image with one layer for each keyword argument.

    Args:
        pixels: The (H, W, C) image, or None for a black background.
        classes: The classes that the class indices refer to.
        size: The length of the result's longer side, in pixels.
        **label_maps: The labels of each layer, by layer name. The reports' stylesheet has rules for `mask` and `truth`.
    """
    reference_map, _ = next(iter(label_maps.values()))
    crop_shape = crop_for_display(reference_map).shape
    display_shape = compute_scaled_shape(crop_shape, size / max(crop_shape))
    sampling_grid = np.ix_(*compute_nearest_indices(crop_shape, display_shape))
    layers = {}
    for name, (class_indices, instance_ids) in label_maps.items():
        region_ids = class_indices if instance_ids is None else instance_ids
        layers[name] = _render_layer(
            crop_for_display(class_indices)[sampling_grid], crop_for_display(region_ids)[sampling_grid], classes
        )
    if pixels is None:
        display_pixels = np.zeros(display_shape, np.uint8)
    else:
        display_pixels = convert_to_uint8(resize_image(crop_for_display(pixels), display_shape))
    return Overlay(Image.fromarray(display_pixels), layers, is_cropped=crop_shape != reference_map.shape)


def crop_for_display(array: np.ndarray) -> np.ndarray:
    """Return the region that an overlay shows. A crop is a copy, so that the full array can be freed."""
    height, width = array.shape[:2]
    if max(height, width) <= MAX_UNCROPPED_SIZE:
        return array
    top = max(0, height - CENTER_CROP_SIZE) // 2
    left = max(0, width - CENTER_CROP_SIZE) // 2
    return array[top : top + CENTER_CROP_SIZE, left : left + CENTER_CROP_SIZE].copy()


def encode_data_uri(image: Image.Image) -> str:
    image_format = "png" if image.mode == "P" else "jpeg"
    buffer = BytesIO()
    image.save(buffer, image_format, quality=80)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _render_layer(class_indices: np.ndarray, region_ids: np.ndarray, classes: tuple[LabelClass, ...]) -> Image.Image:
    """Return a palette image with two entries per class: a translucent fill and a nearly opaque boundary."""
    padded_ids = np.pad(region_ids, 1, mode="edge")
    neighbor_ids = (padded_ids[:-2, 1:-1], padded_ids[2:, 1:-1], padded_ids[1:-1, :-2], padded_ids[1:-1, 2:])
    is_boundary = np.any([region_ids != shifted_ids for shifted_ids in neighbor_ids], axis=0)

    colors = np.zeros((IGNORE_INDEX + 1, 2, 4), np.uint8)  # RGBA by class index and `is_boundary`
    colors[: len(classes), :, :3] = PALETTE[[label_class.id for label_class in classes], None]
    colors[IGNORE_INDEX, :, :3] = IGNORED_COLOR
    first_visible_index = 1 if classes[0].id == 0 else 0
    colors[first_visible_index:, :, 3] = (FILL_ALPHA, BOUNDARY_ALPHA)

    color_indices, palette_indices = np.unique(2 * class_indices.astype(np.int16) + is_boundary, return_inverse=True)
    layer = Image.fromarray(palette_indices.reshape(class_indices.shape).clip(0, 255).astype(np.uint8))
    layer.putpalette(colors.reshape(-1, 4)[color_indices[:256]].tobytes(), "RGBA")
    return layer
