"""A grid of thumbnails with label overlays, for checking visually that the labels were decoded correctly."""

import math

import numpy as np
from PIL import Image, ImageDraw

from raypipe.data.datasets.inspection import SampleInfo
from raypipe.data.images.io import encode_png, read_image
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import LabelClass, LabelSchema
from raypipe.visualization.overlay import IGNORED_COLOR, render_overlay
from raypipe.visualization.palette import PALETTE

COLUMN_COUNT = 4
# In pixels.
THUMBNAIL_SIZE = 320
LINE_HEIGHT = 20
PADDING = 6
COLUMN_WIDTH = THUMBNAIL_SIZE + PADDING


def render_contact_sheet(samples: list[SampleInfo], schema: LabelSchema, crop_bottom: int) -> bytes:
    """Return a PNG contact sheet of the labelled `samples`, without their last `crop_bottom` rows."""
    thumbnails = [(sample.pair.name, _render_thumbnail(sample, schema, crop_bottom)) for sample in samples]
    return render_thumbnail_grid(thumbnails, schema.classes, has_ignored_pixels=bool(schema.ignored))


def render_thumbnail_grid(
    thumbnails: list[tuple[str, Image.Image]], classes: tuple[LabelClass, ...], has_ignored_pixels: bool = False
) -> bytes:
    """Return a PNG of named `thumbnails`, each at most `THUMBNAIL_SIZE` wide, below a legend of `classes`."""
    legend = [
        (f"{label_class.id} {label_class.name}", tuple(PALETTE[label_class.id].tolist()))
        for label_class in classes
        if label_class.id
    ]
    if has_ignored_pixels:
        legend.append(("ignored", IGNORED_COLOR))
    legend_height = LINE_HEIGHT * math.ceil(len(legend) / COLUMN_COUNT) + PADDING
    row_height = max(thumbnail.height for _, thumbnail in thumbnails) + LINE_HEIGHT + PADDING
    row_count = math.ceil(len(thumbnails) / COLUMN_COUNT)
    canvas_size = (COLUMN_COUNT * COLUMN_WIDTH + PADDING, legend_height + row_height * row_count)
    canvas = Image.new("RGB", canvas_size, "#202020")
    drawing_context = ImageDraw.Draw(canvas)
    for index, (name, color) in enumerate(legend):
        row, column = divmod(index, COLUMN_COUNT)
        x = PADDING + column * COLUMN_WIDTH
        y = PADDING + row * LINE_HEIGHT
        drawing_context.rectangle((x, y, x + 12, y + 12), color)
        drawing_context.text((x + 18, y - 1), name[:40], font_size=13)
    for index, (name, thumbnail) in enumerate(thumbnails):
        row, column = divmod(index, COLUMN_COUNT)
        x = PADDING + column * COLUMN_WIDTH
        y = legend_height + row * row_height
        drawing_context.text((x, y + 3), name[-44:], font_size=13)
        canvas.paste(thumbnail, (x, y + LINE_HEIGHT))
    return encode_png(np.asarray(canvas))


def _render_thumbnail(sample: SampleInfo, schema: LabelSchema, crop_bottom: int) -> Image.Image:
    pixels = read_image(sample.pair.image.uri, crop_bottom).pixels
    mask = read_mask(sample.mask_source).crop_to_height(sample.shape[0])
    return render_overlay(
        pixels, schema.classes, THUMBNAIL_SIZE, truth=(schema.to_class_indices(mask), mask.region_ids)
    ).composite_layers()
