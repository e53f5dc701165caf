"""The format-independent representation of annotations, and its rasterisation to a mask.

Coordinates are (x, y) in pixels, where (0, 0) is the top left corner of the first pixel. Sizes are (height, width).
"""

import base64
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from typing import Any

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from raypipe.data.labels.schema import IGNORE_INDEX

MAX_SHAPES = 65_535  # in one image, because instance ids are uint16
LINE_WIDTH = 10  # pixels, for lines and points, as in LabelMe

Size = tuple[int, int]  # height and width
MaskPatch = tuple[int, int, np.ndarray]  # top, left and a boolean mask, which may extend beyond the image
ShapeRasterizer = Callable[[Size], MaskPatch]  # takes the image size, which not every format records


@dataclass(frozen=True)
class Shape:
    """One annotated instance.

    Args:
        label: The class name, or the class id if the format has no names. Class id 0 is the background.
        parts: The rasterisers of the primitives whose union is the instance, such as `box` and `make_polygon` return.
        layer: The z-order. A shape with a higher value covers one with a lower value.
        is_box: Whether the shape is only the instance's bounding box, rather than its boundary.
    """

    label: str | int
    parts: list[ShapeRasterizer]
    layer: int = 0
    is_box: bool = False


@dataclass(frozen=True)
class Drawing:
    """The annotation of one image.

    Args:
        image_names: Candidate paths of the image, without extension, in order of preference. They are matched against
            the dataset's images, and never opened.
        shapes: The instances in the image.
        size: The (height, width) of the image that was annotated, if the file records it.
        video: The name of the source video, if the file records that the image is one of its frames.
    """

    image_names: list[str]
    shapes: list[Shape]
    size: Size | None = None
    video: str | None = None


@dataclass(frozen=True)
class Annotations:
    """The content of one annotation file, as a reader in `FORMATS` returns it.

    Args:
        drawings: The annotation of each image that the file covers.
        class_ids: The file's own id for each class name, if the format has ids. Declared classes take precedence.
    """

    drawings: list[Drawing]
    class_ids: dict[str, int] = field(default_factory=dict)


def rasterize_shapes(
    shapes: list[Shape], image_size: Size, class_ids: dict[str | int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 mask of class ids and a uint16 mask of instance ids, given the class id of each label.

    Within a layer, smaller shapes cover larger ones, because not every format preserves their order. Ignored regions
    cover all other shapes.
    """
    if len(shapes) > MAX_SHAPES:
        raise ValueError(f"it has {len(shapes):,} shapes in one image, and the limit is {MAX_SHAPES:,}")

    def get_z_order(shape: Shape) -> tuple[bool, int, int]:
        # Rasterising once for the area and again below keeps only one shape's pixels in memory at a time.
        area = sum(int(rasterizer(image_size)[2].sum()) for rasterizer in shape.parts)
        return class_ids[shape.label] == IGNORE_INDEX, shape.layer, -area

    height, width = image_size
    class_mask = np.zeros(image_size, np.uint8)
    instance_ids = np.zeros(image_size, np.uint16)
    for instance_id, shape in enumerate(sorted(shapes, key=get_z_order), 1):
        for rasterizer in shape.parts:
            top, left, patch = rasterizer(image_size)
            patch = patch[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
            top = max(0, top)
            left = max(0, left)
            region = np.s_[top : top + patch.shape[0], left : left + patch.shape[1]]
            class_mask[region][patch] = class_ids[shape.label]
            instance_ids[region][patch] = instance_id
    return class_mask, instance_ids


def parse_points(coordinates: Iterable[Any]) -> np.ndarray:
    """Convert flat or paired x and y coordinates to an (N, 2) float array."""
    points = np.array(list(coordinates), float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    return points


def make_polygon(vertices: np.ndarray, relative: bool = False) -> ShapeRasterizer:
    """Make a filled polygon from (N, 2) `vertices`. With `relative`, they are fractions of the image size."""
    return partial(_rasterize_polygon, vertices, relative)


def box(
    left: float, top: float, right: float, bottom: float, degrees: float = 0, relative: bool = False
) -> ShapeRasterizer:
    """Make a filled rectangle.

    Args:
        left: The x coordinate of the left edge.
        top: The y coordinate of the top edge.
        right: The x coordinate of the right edge.
        bottom: The y coordinate of the bottom edge.
        degrees: The clockwise rotation about the rectangle's centre.
        relative: Whether the coordinates are fractions of the image size, rather than pixels.

    Returns:
        A rasteriser for `Shape.parts`.
    """
    vertices = parse_points([left, top, right, top, right, bottom, left, bottom])
    return make_polygon(_rotate_points(vertices, degrees), relative)


def make_ellipse(
    center_x: float, center_y: float, radius_x: float, radius_y: float, degrees: float = 0
) -> ShapeRasterizer:
    """Make a filled ellipse, rotated clockwise by `degrees`."""
    angles = np.linspace(0, math.tau, 90, endpoint=False)
    vertices = parse_points(np.c_[center_x + radius_x * np.cos(angles), center_y + radius_y * np.sin(angles)])
    return make_polygon(_rotate_points(vertices, degrees))


def make_polyline(vertices: np.ndarray) -> ShapeRasterizer:
    """Make a line of `LINE_WIDTH` through (N, 2) `vertices`, or a dot if there is only one."""
    return partial(_rasterize_polyline, vertices)


def make_rle_mask(
    run_lengths: Sequence[int], top: int, left: int, mask_size: Size, column_major: bool = False
) -> ShapeRasterizer:
    """Make a mask from the lengths of alternating background and foreground runs.

    `column_major` selects COCO's layout, in which the runs follow the columns and must cover the whole image.
    """
    height, width = mask_size

    def rasterize_runs(image_size: Size) -> MaskPatch:
        _validate_bounds(np.array([[left, top], [left + width, top + height]]), image_size)
        if column_major and mask_size != image_size:
            raise ValueError(f"a run-length mask is {width}x{height}, and its image is {image_size[1]}x{image_size[0]}")
        if sum(run_lengths) != height * width or min(run_lengths) < 0:
            raise ValueError(f"the runs of a run-length mask do not add up to its size of {width}x{height}")
        is_foreground_run = np.arange(len(run_lengths)) % 2 == 1
        patch = np.repeat(is_foreground_run, run_lengths).reshape(mask_size, order="F" if column_major else "C")
        return top, left, patch

    return rasterize_runs


def make_bitmap_mask(base64_png: str, top: int, left: int) -> ShapeRasterizer:
    """Make a mask from the non-zero pixels of a base64-encoded PNG."""

    def rasterize_bitmap(image_size: Size) -> MaskPatch:
        bitmap = Image.open(BytesIO(base64.b64decode(base64_png)), formats=("PNG",))
        _validate_bounds(np.array([bitmap.size]), image_size)
        return top, left, np.asarray(bitmap.convert("L")) > 0

    return rasterize_bitmap


def _rasterize_polygon(vertices: np.ndarray, relative: bool, image_size: Size) -> MaskPatch:
    if relative:
        vertices = vertices * image_size[::-1]
    if len(vertices) < 3:
        return 0, 0, np.zeros((0, 0), bool)
    left, top, width, height = _compute_bounding_box(vertices, image_size, margin=1)
    (rle,) = coco_mask.frPyObjects([(vertices - (left, top)).ravel().tolist()], height, width)
    return top, left, coco_mask.decode(rle).astype(bool)


def _rasterize_polyline(vertices: np.ndarray, image_size: Size) -> MaskPatch:
    left, top, width, height = _compute_bounding_box(vertices, image_size, margin=LINE_WIDTH)
    # Repeating the first vertex makes OpenCV draw a single point as a dot.
    polyline = (np.r_[vertices[:1], vertices] - (left, top)).astype(np.int32)
    return top, left, cv2.polylines(np.zeros((height, width), np.uint8), [polyline], False, 1, LINE_WIDTH) > 0


def _compute_bounding_box(vertices: np.ndarray, image_size: Size, margin: int) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the integer box round `vertices`, padded by `margin` pixels."""
    _validate_bounds(vertices, image_size)
    left, top = (np.floor(vertices.min(0)).astype(int) - margin).tolist()
    right, bottom = (np.ceil(vertices.max(0)).astype(int) + margin).tolist()
    return left, top, right - left, bottom - top


def _validate_bounds(points: np.ndarray, image_size: Size) -> None:
    """A shape may cross the border. One far outside was annotated on another image, and could exhaust the memory."""
    height, width = image_size
    tolerance = max(image_size) // 2
    if points.min() < -tolerance or (points > (width + tolerance, height + tolerance)).any():
        raise ValueError(
            f"a shape lies far outside its image of {width}x{height}; it may have been annotated at another size"
        )


def _rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate `points` about their centroid."""
    if not degrees:
        return points
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    centroid = points.mean(0)
    return (points - centroid) @ np.array([[cosine, sine], [-sine, cosine]]) + centroid
