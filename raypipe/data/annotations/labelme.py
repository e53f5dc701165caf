"""Read LabelMe JSON, which has one file for each image. Shapes with the same label and group form one instance."""

import math
from typing import Any

from raypipe.data.annotations.drawing import (
    Annotations,
    Drawing,
    Shape,
    ShapeRasterizer,
    box,
    make_bitmap_mask,
    make_ellipse,
    make_polygon,
    make_polyline,
    parse_points,
)
from raypipe.data.labels.naming import parse_class_name, strip_extension


def read_labelme(document: Any, path: str) -> Annotations | None:
    if not (isinstance(document, dict) and "shapes" in document):
        return None
    shapes: dict[tuple[str, object], Shape] = {}
    for index, entry in enumerate(document["shapes"]):
        label = parse_class_name(entry["label"])
        group_id = entry.get("group_id")
        instance_key = (label, ("ungrouped", index) if group_id is None else group_id)
        empty_shape = Shape(label, [], is_box=entry.get("shape_type") == "rectangle")
        shapes.setdefault(instance_key, empty_shape).parts.extend(_make_rasterizers(entry))
    # The annotation file's name takes precedence: after both files are renamed, imagePath still has the old name.
    image_names = [strip_extension(path)]
    if document.get("imagePath"):
        image_names.append(strip_extension(document["imagePath"]))
    height = document.get("imageHeight")
    width = document.get("imageWidth")
    image_size = (int(height), int(width)) if height and width else None
    return Annotations([Drawing(image_names, list(shapes.values()), image_size)])


def _make_rasterizers(entry: dict[str, Any]) -> list[ShapeRasterizer]:
    points = parse_points(entry["points"])
    match entry.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation":
            return [make_polygon(points)]
        case "rectangle":
            return [box(*points.min(0), *points.max(0))]
        case "circle":
            radius = math.dist(points[0], points[1])
            return [make_ellipse(points[0, 0], points[0, 1], radius, radius)]
        case "line" | "linestrip":
            return [make_polyline(points)]
        case "point" | "points":
            return [make_polyline(point[None]) for point in points]
        case "mask":
            return [make_bitmap_mask(entry["mask"], top=int(points[0, 1]), left=int(points[0, 0]))]
        case shape_type:
            raise ValueError(f"it has a shape of the unknown type {shape_type!r}")
