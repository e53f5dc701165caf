"""Read Pascal VOC XML, which has one file of bounding boxes for each image. VOC's PNG masks are read as masks."""

from xml.etree.ElementTree import Element

from raypipe.data.annotations.drawing import Annotations, Drawing, Shape, box
from raypipe.data.labels.naming import strip_extension


def read_voc(root: Element, path: str) -> Annotations | None:
    """Read the bounding boxes of one image.

    Args:
        root: The root element of the parsed XML file.
        path: The file's path, relative to the directory in which it was found.

    Returns:
        The annotations, or None if the file is XML of another format.
    """
    if root.tag != "annotation":
        return None
    shapes = []
    for element in root.iterfind("object"):
        left, top, right, bottom = (
            float(_get_required_text(element, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        shapes.append(Shape(_get_required_text(element, "name"), [box(left, top, right, bottom)], is_box=True))
    height = int(float(root.findtext("size/height") or 0))
    width = int(float(root.findtext("size/width") or 0))
    image_names = [strip_extension(path), strip_extension(root.findtext("filename") or path)]
    return Annotations([Drawing(image_names, shapes, (height, width) if height and width else None)])


def _get_required_text(element: Element, xpath: str) -> str:
    if not (text := (element.findtext(xpath) or "").strip()):
        raise KeyError(xpath)
    return text
