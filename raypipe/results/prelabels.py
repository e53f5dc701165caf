"""Convert predictions to polygons, and export them as pre-labels in the LabelMe or CVAT format."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
from scipy.ndimage import find_objects
from skimage import draw
from skimage.measure import approximate_polygon, find_contours

from raypipe.data.labels.schema import LabelClass

SIMPLIFICATION_TOLERANCE = 0.6  # in pixels; enough to remove the aliasing of a diagonal edge
HOLE_LABEL = "_background_"  # these formats have no holes, so a hole is a background polygon on top


@dataclass(frozen=True)
class Polygon:
    label: str
    vertices: list[list[float]]  # (x, y) pairs
    group_id: int | None  # shared by the components of one instance


@dataclass(frozen=True)
class Prelabel:
    image_path: str  # relative to images/
    shape: tuple[int, int]
    polygons: list[Polygon]  # by decreasing area, because labelling tools draw later shapes on top


def extract_polygons(
    class_indices: np.ndarray, instance_ids: np.ndarray, classes: tuple[LabelClass, ...]
) -> list[Polygon]:
    """Return the outer contours and the holes of all instances as polygons, by decreasing area."""
    polygons_with_area = []
    for instance_id, slices in enumerate(find_objects(instance_ids), 1):
        if slices is None:
            continue
        instance_mask = instance_ids[slices] == instance_id
        class_name = classes[class_indices[slices][instance_mask][0]].name
        contours = list(_extract_contours(instance_mask, instance_ids[slices] == 0))
        component_count = sum(signed_area > 0 for signed_area, _ in contours)
        group_id = instance_id if component_count > 1 else None
        offset = np.array([slices[1].start, slices[0].start])
        for signed_area, local_vertices in contours:
            vertices = (local_vertices + offset).round(1).tolist()
            if signed_area > 0:
                polygon = Polygon(class_name, vertices, group_id)
            else:
                polygon = Polygon(HOLE_LABEL, vertices, None)
            polygons_with_area.append((abs(signed_area), polygon))
    return [polygon for _, polygon in sorted(polygons_with_area, key=lambda entry: -entry[0])]


def _extract_contours(instance_mask: np.ndarray, background_mask: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each contour's signed area, which is negative for a hole, and its (x, y) vertices."""
    padded_mask = np.pad(instance_mask, 1)
    for padded_contour in find_contours(padded_mask, 0.5, fully_connected="high", positive_orientation="high"):
        contour = padded_contour - 1
        y, x = contour.T
        signed_area = float(y[:-1] @ x[1:] - x[:-1] @ y[1:]) / 2
        if signed_area <= 0:
            # A hole that other instances fill needs no polygon: they are drawn on top, and a background polygon of
            # their size could cover them.
            background_pixel_count = background_mask[draw.polygon(y, x, instance_mask.shape)].sum()
            if background_pixel_count <= min(-signed_area / 2, len(contour) / 2):
                continue
        simplified_contour = approximate_polygon(contour, SIMPLIFICATION_TOLERANCE)
        closed_contour = simplified_contour if len(simplified_contour) > 4 else contour
        yield signed_area, closed_contour[:-1, ::-1] + 0.5


def _export_labelme(prelabels: list[Prelabel], classes: tuple[LabelClass, ...]) -> Iterator[tuple[str, bytes]]:
    for prelabel in prelabels:
        document: dict[str, object] = {
            "version": "5.5.0",
            "flags": {},
            "shapes": [
                {
                    "label": polygon.label,
                    "points": polygon.vertices,
                    "group_id": polygon.group_id,
                    "shape_type": "polygon",
                    "flags": {},
                }
                for polygon in prelabel.polygons
            ],
            "imagePath": prelabel.image_path.rpartition("/")[2],
            "imageData": None,
            "imageHeight": prelabel.shape[0],
            "imageWidth": prelabel.shape[1],
        }
        yield f"images/{prelabel.image_path.rpartition('.')[0]}.json", json.dumps(document).encode()


def _export_cvat(prelabels: list[Prelabel], classes: tuple[LabelClass, ...]) -> Iterator[tuple[str, bytes]]:
    root = ElementTree.Element("annotations")
    ElementTree.SubElement(root, "version").text = "1.1"
    meta_element = ElementTree.SubElement(root, "meta")
    task_element = ElementTree.SubElement(meta_element, "task")
    labels_element = ElementTree.SubElement(task_element, "labels")
    foreground_names = [label_class.name for label_class in classes if label_class.id]
    for name in [*foreground_names, HOLE_LABEL]:
        label_element = ElementTree.SubElement(labels_element, "label")
        ElementTree.SubElement(label_element, "name").text = name
    for image_id, prelabel in enumerate(sorted(prelabels, key=lambda prelabel: prelabel.image_path)):
        height, width = prelabel.shape
        image_element = ElementTree.SubElement(
            root, "image", id=str(image_id), name=prelabel.image_path, width=str(width), height=str(height)
        )
        for polygon in prelabel.polygons:
            ElementTree.SubElement(
                image_element,
                "polygon",
                label=polygon.label,
                points=";".join(f"{x},{y}" for x, y in polygon.vertices),
                group_id=str(polygon.group_id or 0),
                source="auto",
                occluded="0",
                z_order="0",
            )
    ElementTree.indent(root)
    yield "annotations.xml", ElementTree.tostring(root, "utf-8", xml_declaration=True)


# By `--format`. An exporter yields the relative path and the content of each file.
PRELABEL_EXPORTERS: dict[str, Callable[[list[Prelabel], tuple[LabelClass, ...]], Iterator[tuple[str, bytes]]]] = {
    "labelme": _export_labelme,
    "cvat": _export_cvat,
}
