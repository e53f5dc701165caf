"""The same instances, written in every annotation format."""

import base64
import json

import numpy as np
from pycocotools import mask as coco_mask

from raypipe.data.images.io import encode_png
from support import make_texture, save_image

HEIGHT = 48
WIDTH = 64
CLASS_NAMES = ["background", "ore", "pore"]
# Class id, left, top, right, bottom. The two ore instances touch, and the pore lies inside the first.
INSTANCES = [(2, 8, 12, 14, 18), (1, 4, 4, 24, 30), (1, 24, 10, 40, 20)]


def make_rectangle_mask(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top:bottom, left:right] = 1
    return mask


def make_vertices(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def encode_run_lengths(flat_mask):
    run_starts = np.flatnonzero(np.diff(np.r_[0, flat_mask]))
    return np.diff(np.r_[0, run_starts, len(flat_mask)]).tolist()


def write_text_or_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def make_coco_document(encode_shape, file_name="..\\images\\a b.png", **image_fields):
    return {
        "images": [{"id": 7, "file_name": file_name, "height": HEIGHT, "width": WIDTH, **image_fields}],
        "categories": [{"id": 2, "name": "pore"}, {"id": 1, "name": "ore"}],
        "annotations": [
            {"image_id": 7, "category_id": class_id, **encode_shape(*bounds)} for class_id, *bounds in INSTANCES
        ],
    }


def encode_coco_polygon(*bounds):
    return {"segmentation": [np.ravel(make_vertices(*bounds)).tolist()]}


def encode_coco_rle(*bounds):
    run_lengths = encode_run_lengths(make_rectangle_mask(*bounds).ravel("F"))
    return {"iscrowd": 1, "segmentation": {"size": [HEIGHT, WIDTH], "counts": run_lengths}}


def encode_coco_compressed_rle(*bounds):
    rle = coco_mask.encode(np.asfortranarray(make_rectangle_mask(*bounds)))
    return {"segmentation": {**rle, "counts": rle["counts"].decode()}}


def encode_coco_box(left, top, right, bottom):
    return {"bbox": [left, top, right - left, bottom - top], "segmentation": []}


def make_labelme_document(encode_shape):
    shapes = [{"label": CLASS_NAMES[class_id], **encode_shape(*bounds)} for class_id, *bounds in INSTANCES]
    return {"imagePath": "old name.png", "imageHeight": HEIGHT, "imageWidth": WIDTH, "shapes": shapes}


def encode_labelme_polygon(*bounds):
    return {"points": make_vertices(*bounds)}


def encode_labelme_rectangle(left, top, right, bottom):
    return {"shape_type": "rectangle", "points": [[right, bottom], [left, top]]}


def encode_labelme_mask(left, top, right, bottom):
    base64_png = base64.b64encode(encode_png(np.ones((bottom - top, right - left), np.uint8))).decode()
    return {"shape_type": "mask", "points": [[left, top], [right - 1, bottom - 1]], "mask": base64_png}


def make_cvat_document(encode_shape):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASS_NAMES[1:])
    shapes = "".join(encode_shape(f'label="{CLASS_NAMES[class_id]}"', *bounds) for class_id, *bounds in INSTANCES)
    image = f'<image name="a b.png" width="{WIDTH}" height="{HEIGHT}">{shapes}<tag label="ore"/></image>'
    return f"<annotations><meta><job><labels>{labels}</labels></job></meta>{image}</annotations>"


def encode_cvat_polygon(attributes, *bounds):
    points = ";".join(f"{x},{y}" for x, y in make_vertices(*bounds))
    return f'<polygon {attributes} points="{points}"/>'


def encode_cvat_box(attributes, left, top, right, bottom):
    return f'<box {attributes} xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'


def encode_cvat_mask(attributes, left, top, right, bottom):
    width = right - left
    height = bottom - top
    return f'<mask {attributes} rle="0, {width * height}" left="{left}" top="{top}" width="{width}" height="{height}"/>'


def make_yolo_document(encode_shape):
    """The text has a byte order mark, trailing spaces, CRLF line endings and blank lines."""
    rows = [
        [class_id - 1, *(np.array(encode_shape(*bounds)) / (WIDTH, HEIGHT)).ravel()] for class_id, *bounds in INSTANCES
    ]
    return "\ufeff" + "".join(" ".join(map(str, row)) + " \r\n\r\n" for row in rows)


def encode_yolo_box(left, top, right, bottom):
    return [[(left + right) / 2, (top + bottom) / 2], [right - left, bottom - top]]


def make_voc_document():
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    elements = "".join(template.format(CLASS_NAMES[class_id], *bounds) for class_id, *bounds in INSTANCES)
    return f"<annotation>{elements}</annotation>"


FILES_BY_EXPORT = {
    "COCO polygons": {"annotations/instances.json": make_coco_document(encode_coco_polygon)},
    "COCO RLE": {"result.json": make_coco_document(encode_coco_rle, "/home/someone/elsewhere/a b.png")},
    "COCO compressed RLE": {"images/_annotations.coco.json": make_coco_document(encode_coco_compressed_rle, "a b.png")},
    "COCO boxes": {"labels/all.json": make_coco_document(encode_coco_box, "images/1/8a3b2c1d-a b.jpg")},
    "LabelMe polygons": {"images/a b.json": make_labelme_document(encode_labelme_polygon)},
    "LabelMe rectangles": {"masks/a b.json": make_labelme_document(encode_labelme_rectangle)},
    "LabelMe masks": {"labels/a b.json": make_labelme_document(encode_labelme_mask)},
    "CVAT polygons": {"annotations.xml": make_cvat_document(encode_cvat_polygon)},
    "CVAT boxes": {"annotations.xml": make_cvat_document(encode_cvat_box)},
    "CVAT masks": {"annotations.xml": make_cvat_document(encode_cvat_mask)},
    "YOLO polygons": {"labels/a b.txt": make_yolo_document(make_vertices), "data.yaml": "names: {0: ore, 1: pore}"},
    "YOLO boxes": {"labels/a b.txt": make_yolo_document(encode_yolo_box), "labels/classes.txt": "ore\r\npore\r\n"},
    "VOC": {"Annotations/a b.xml": make_voc_document()},
}


def write_annotated_dataset(directory, files):
    save_image(directory / "images/a b.png", make_texture(0))
    save_image(directory / "images/unlabelled.png", make_texture(1))
    # A microscope's sidecar file, which must not be read as a YOLO annotation.
    write_text_or_json(directory / "images/unlabelled.txt", "$CM_MAG 500\n$CM_ACCEL_VOLT 15")
    for relative_path, content in files.items():
        write_text_or_json(directory / relative_path, content)
    return directory
