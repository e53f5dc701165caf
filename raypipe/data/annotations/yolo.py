"""Read YOLO text, which has one file for each image.

Each line holds a class index and a box or polygon, in coordinates that are fractions of the image size.
"""

from raypipe.data.annotations.drawing import Annotations, Drawing, Shape, box, make_polygon, parse_points
from raypipe.data.labels.naming import strip_extension
from raypipe.data.labels.schema import MAX_CLASSES


def read_yolo(text: str, path: str) -> Annotations | None:
    tokens_by_line = {
        line_number: line.split() for line_number, line in enumerate(text.splitlines(), 1) if line.strip()
    }
    if tokens_by_line and not any(tokens[0].isdigit() and len(tokens) > 1 for tokens in tokens_by_line.values()):
        return None
    shapes = [_parse_shape(tokens, line_number) for line_number, tokens in tokens_by_line.items()]
    return Annotations([Drawing([strip_extension(path)], shapes)])


def _parse_shape(tokens: list[str], line_number: int) -> Shape:
    try:
        class_index = int(tokens[0])
        coordinates = [float(token) for token in tokens[1:]]
    except ValueError:
        raise ValueError(
            f"line {line_number} is not a class index and coordinates, separated by spaces, with points for decimals"
        ) from None
    if not 0 <= class_index < MAX_CLASSES - 1:
        raise ValueError(f"line {line_number} has the class {class_index}, outside the range 0 to {MAX_CLASSES - 2}")
    if len(coordinates) % 2:
        coordinates.pop()  # a prediction's confidence
    if len(coordinates) < 4 or not all(-0.5 <= coordinate <= 1.5 for coordinate in coordinates):
        raise ValueError(f"line {line_number} needs a box or a polygon, as fractions of the image size from 0 to 1")
    class_id = class_index + 1  # YOLO has no background class, and class id 0 is the background here
    if len(coordinates) > 4:
        return Shape(class_id, [make_polygon(parse_points(coordinates), relative=True)])
    center_x, center_y, width, height = coordinates
    rasterizer = box(
        center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2, relative=True
    )
    return Shape(class_id, [rasterizer], is_box=True)
