"""Read CVAT XML 1.1, for images and for video tracks."""

from collections import defaultdict
from xml.etree.ElementTree import Element

from raypipe.data.annotations.drawing import (
    Annotations,
    Drawing,
    Shape,
    ShapeRasterizer,
    box,
    make_ellipse,
    make_polygon,
    make_polyline,
    make_rle_mask,
    parse_points,
)
from raypipe.data.images.multiframe import format_frame_name
from raypipe.data.labels.naming import parse_class_name, strip_extension

NON_REGION_TAGS = ("tag", "attribute", "skeleton", "cuboid")


def read_cvat(root: Element, path: str) -> Annotations | None:
    if root.tag != "annotations":
        return None
    image_annotations = [
        Drawing(
            [image.attrib["name"], strip_extension(image.attrib["name"])],
            _build_shapes([(element.get("label", ""), element) for element in image]),
            (int(image.attrib["height"]), int(image.attrib["width"])),
        )
        for image in root.iterfind("image")
    ]
    image_annotations += _read_tracks(root, path)
    class_names = dict.fromkeys((element.text or "").strip() for element in root.iterfind("meta//labels/label/name"))
    return Annotations(image_annotations, {name: class_id for class_id, name in enumerate(class_names, 1)})


def _read_tracks(root: Element, path: str) -> list[Drawing]:
    """Return the annotation of each video frame. An export lists every frame of a track, even interpolated ones."""
    elements_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for element in track:
            if element.get("outside") != "1" and "frame" in element.attrib:
                elements_by_frame[int(element.attrib["frame"])].append((track.attrib["label"], element))
    if elements_by_frame and len(root.findall("meta//tasks/task")) > 1:
        raise ValueError("it contains the videos of several tasks; export each task separately")
    height = root.findtext("meta//original_size/height")
    width = root.findtext("meta//original_size/width")
    frame_size = (int(height), int(width)) if height and width else None
    source_video = root.findtext("meta//source")
    video_names = [
        strip_extension(source_video or ""),
        strip_extension(path),
        strip_extension(strip_extension(path)),
        "frame",
    ]
    if not source_video:
        video_names.append("*")  # matches any video
    frame_annotations = []
    for frame_index, labeled_elements in sorted(elements_by_frame.items()):
        image_names = [format_frame_name(video_name, frame_index) for video_name in video_names if video_name]
        frame_annotations.append(Drawing(image_names, _build_shapes(labeled_elements), frame_size, source_video))
    return frame_annotations


def _build_shapes(labeled_elements: list[tuple[str, Element]]) -> list[Shape]:
    """Elements with the same label and the same non-zero `group_id` form one instance."""
    shapes: dict[tuple[str, object], Shape] = {}
    for label, element in labeled_elements:
        if element.tag not in NON_REGION_TAGS:
            instance_key = (label, int(element.get("group_id", 0)) or element)
            z_order = int(element.get("z_order", 0))
            empty_shape = Shape(parse_class_name(label), [], z_order, is_box=element.tag == "box")
            shapes.setdefault(instance_key, empty_shape).parts.extend(_make_rasterizers(element))
    return list(shapes.values())


def _make_rasterizers(element: Element) -> list[ShapeRasterizer]:
    attributes = element.attrib
    degrees = float(element.get("rotation", 0))
    if element.tag == "box":
        left, top, right, bottom = (float(attributes[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
        return [box(left, top, right, bottom, degrees)]
    if element.tag == "ellipse":
        center_x, center_y, radius_x, radius_y = (float(attributes[name]) for name in ("cx", "cy", "rx", "ry"))
        return [make_ellipse(center_x, center_y, radius_x, radius_y, degrees)]
    if element.tag == "mask":
        run_lengths = [int(length) for length in attributes["rle"].split(",")]
        mask_size = (int(attributes["height"]), int(attributes["width"]))
        return [make_rle_mask(run_lengths, int(attributes["top"]), int(attributes["left"]), mask_size)]
    points = parse_points(pair.split(",") for pair in attributes["points"].split(";"))
    if element.tag == "points":
        return [make_polyline(point[None]) for point in points]
    return [make_polyline(points) if element.tag == "polyline" else make_polygon(points)]
