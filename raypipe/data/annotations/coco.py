"""Read COCO JSON: polygons, compressed and uncompressed run-length encoding (RLE), and bounding boxes."""

import re
from typing import Any

from raypipe.data.annotations.drawing import (
    Annotations,
    Drawing,
    Shape,
    ShapeRasterizer,
    box,
    make_polygon,
    make_rle_mask,
    parse_points,
)
from raypipe.data.labels.naming import parse_class_name, strip_extension

# Compressed RLE stores each integer in groups of 5 bits, lowest first, with one character for each group.
_RLE_CHARACTER_OFFSET = 48
_RLE_VALUE_MASK = 0b011111
_RLE_SIGN_BIT = 0b010000
_RLE_CONTINUATION_BIT = 0b100000


def read_coco(document: Any, path: str) -> Annotations | None:
    if not (isinstance(document, dict) and {"images", "annotations"} <= document.keys()):
        return None
    categories = document.get("categories", [])
    names_by_id = {int(category["id"]): parse_class_name(category["name"]) for category in categories}
    annotations_by_image_id = {}
    for image in document["images"]:
        image_size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        image_id = str(image["id"])
        if image_id in annotations_by_image_id:
            raise ValueError(f"two images have the id {image_id}")
        annotations_by_image_id[image_id] = Drawing(_list_candidate_names(image["file_name"]), [], image_size)
    for annotation in document["annotations"]:
        image_id = str(annotation["image_id"])
        if image_id not in annotations_by_image_id:
            raise ValueError(f"an annotation refers to the image id {image_id}, which is not among its images")
        category_id = int(annotation["category_id"])
        # A crowd is one region of its class. CVAT sets `iscrowd` on every brush mask, so crowds cannot be ignored.
        label = names_by_id.get(category_id, f"class {category_id}")
        shape = Shape(label, _make_rasterizers(annotation), is_box=not annotation.get("segmentation"))
        annotations_by_image_id[image_id].shapes.append(shape)
    # Roboflow adds an unused category 0 that represents the whole project.
    if any(int(category["id"]) == 0 and category.get("supercategory") == "none" for category in categories):
        del names_by_id[0]
    class_ids = {name: category_id for category_id, name in names_by_id.items()}
    return Annotations(list(annotations_by_image_id.values()), class_ids)


def _list_candidate_names(file_name: str) -> list[str]:
    """Label Studio prefixes the name of an uploaded file with eight hexadecimal digits."""
    return [file_name, strip_extension(file_name), strip_extension(re.sub(r"(^|[/\\])[0-9a-f]{8}-", r"\1", file_name))]


def _make_rasterizers(annotation: dict[str, Any]) -> list[ShapeRasterizer]:
    segmentation = annotation.get("segmentation")
    if not segmentation:
        left, top, width, height = map(float, annotation["bbox"])
        return [box(left, top, left + width, top + height)]
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        height, width = segmentation["size"]
        run_lengths = _decode_compressed_rle(counts) if isinstance(counts, str) else [int(count) for count in counts]
        return [make_rle_mask(run_lengths, 0, 0, (int(height), int(width)), column_major=True)]
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [make_polygon(parse_points(coordinates)) for coordinates in polygons]


def _decode_compressed_rle(counts: str) -> list[int]:
    """Return the run lengths. pycocotools would decode them to a mask without validating their sum."""
    run_lengths: list[int] = []
    value = 0
    shift = 0
    for byte in counts.encode():
        bits = byte - _RLE_CHARACTER_OFFSET
        value |= (bits & _RLE_VALUE_MASK) << shift
        shift += 5
        if shift > 64:
            raise ValueError("a run-length mask is corrupt")
        if bits & _RLE_CONTINUATION_BIT:
            continue
        if bits & _RLE_SIGN_BIT:
            value -= 1 << shift
        if len(run_lengths) > 2:  # from the fourth run on, the value is the difference from the run two earlier
            value += run_lengths[-2]
        run_lengths.append(value)
        value = 0
        shift = 0
    return run_lengths
