"""Read the user's bounding boxes from an annotation file or a directory of them, and match them to images."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
import numpy as np

from raypipe.data.annotations import FORMATS, MALFORMED_FILE_ERRORS, format_annotation_error, read_annotations
from raypipe.data.annotations.drawing import MAX_SHAPES, Drawing, Size
from raypipe.data.datasets.layout import filter_annotation_files, list_input_files
from raypipe.data.datasets.pairing import ImageIndex
from raypipe.data.images.multiframe import parse_frame_uri
from raypipe.data.labels.naming import is_background, is_ignored, strip_extension
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo
from raypipe.utils.formatting import format_count, format_item_list

logger = logging.getLogger(__name__)

# As for masks: if a larger fraction of frames has no boxes, those frames were exported without being annotated.
MAX_EMPTY_FRACTION = 0.25


@dataclass(frozen=True)
class ImageBoxes:
    """The annotation of one image."""

    annotation: Drawing
    annotation_uri: str
    image_uri: str

    def compute_boxes(self, image_shape: Size, bar_row_count: int) -> tuple[np.ndarray, int]:
        """Return the bounding boxes of the annotated shapes, clipped to the image.

        Args:
            image_shape: The image's height and width, without its information bar.
            bar_row_count: The height of the information bar.

        Returns:
            An (N, 4) array of left, top, right and bottom, and the number of shapes with no area inside the image.

        Raises:
            InputError: If the annotation is malformed, or is for an image of another size.
        """
        full_shape = (image_shape[0] + bar_row_count, image_shape[1])
        annotated_shape = self.annotation.size or full_shape
        box_rows = []
        try:
            if annotated_shape not in (full_shape, image_shape):
                raise ValueError(
                    f"it was drawn on {annotated_shape[1]}x{annotated_shape[0]} pixels, "
                    f"and the image is {full_shape[1]}x{full_shape[0]}"
                )
            if len(self.annotation.shapes) > MAX_SHAPES:
                raise ValueError(f"it has more than {MAX_SHAPES:,} shapes on one image")
            for shape in self.annotation.shapes:
                patches = [rasterize(annotated_shape) for rasterize in shape.parts]
                patch_boxes = [_compute_bounding_box(top, left, mask) for top, left, mask in patches if mask.any()]
                bounds = np.array(patch_boxes or [[0, 0, 0, 0]])
                box_rows.append([*bounds.min(0)[:2], *bounds.max(0)[2:]])
        except MALFORMED_FILE_ERRORS as error:
            raise InputError(format_annotation_error(f"{self.annotation_uri} (for {self.image_uri})", error)) from None
        height, width = image_shape
        boxes = np.array(box_rows, float).reshape(-1, 4).clip(0, (width, height, width, height))
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return boxes[has_area], int((~has_area).sum())


@dataclass(frozen=True)
class BoxSet:
    by_image_uri: dict[str, ImageBoxes]
    class_name: str | None = None  # set if all boxes have the same label
    digest: str = ""  # of the annotation files


def read_boxes(uri: str, images: list[FileInfo], blank_masks: str) -> BoxSet:
    """Read the annotations at `uri` and match them to `images`.

    Args:
        uri: An annotation file, or a directory of them.
        images: All images and video frames that the annotations may refer to.
        blank_masks: The value of `data.blank_masks`, which decides whether a frame that is listed without boxes is
            background or unlabelled.

    Raises:
        InputError: If there are no boxes, a file is malformed, or the annotations match no image or are ambiguous.
    """
    files = filter_annotation_files(list_input_files(uri))
    if not files:
        raise InputError(f"No annotation file at {uri}. --boxes takes a file or a directory of {', '.join(FORMATS)}.")
    with ThreadPoolExecutor(filesystem.MAX_READER_THREADS) as executor:
        parsed_files = list(executor.map(lambda file: _read_annotation_file(file, file.uri == uri), files))
    annotations = [
        (file, annotation)
        for file, (file_annotations, _) in zip(files, parsed_files, strict=True)
        for annotation in file_annotations
    ]
    labels = {shape.label for _, annotation in annotations for shape in annotation.shapes}
    if not labels:
        raise InputError(f"There are no boxes in {uri}. Draw some, or omit --boxes to label without boxes.")
    if len(labels) > 1:
        logger.warning(
            "The boxes have %d labels. Weak labels have one class, so all boxes are assigned to it.", len(labels)
        )

    boxes_by_uri = _match_annotations_to_images(annotations, images, uri)
    empty_count = sum(not image_boxes.annotation.shapes for image_boxes in boxes_by_uri.values())
    exceeds_empty_limit = empty_count > max(1, MAX_EMPTY_FRACTION * len(boxes_by_uri))
    if blank_masks == "unlabeled" or (blank_masks == "auto" and exceeds_empty_limit):
        logger.warning(
            "%s listed without boxes are treated as unlabelled. "
            "If they have no objects, add --set data.blank_masks=background",
            format_count(empty_count, "image"),
        )
        boxes_by_uri = {
            image_uri: image_boxes for image_uri, image_boxes in boxes_by_uri.items() if image_boxes.annotation.shapes
        }
    label = labels.pop() if len(labels) == 1 else None
    digest = hashlib.sha256(b"".join(file_digest for _, file_digest in parsed_files)).hexdigest()
    return BoxSet(boxes_by_uri, label if isinstance(label, str) else None, digest)


def _read_annotation_file(file: FileInfo, is_single_file: bool) -> tuple[list[Drawing], bytes]:
    """Return the file's annotations, without background and ignored shapes, and its digest."""
    try:
        parsed = read_annotations(file) if file.size or file.path.lower().endswith(".txt") else None
    except MALFORMED_FILE_ERRORS as error:
        raise InputError(format_annotation_error(file.uri, error)) from None
    if parsed is None:
        if is_single_file and file.size:
            raise InputError(f"{file.uri} is in none of the formats {', '.join(FORMATS)}.")
        return [], b""
    annotations = [
        replace(annotation, shapes=[shape for shape in annotation.shapes if _is_foreground_label(shape.label)])
        for annotation in parsed[1].drawings
    ]
    # Stored records depend on these exact bytes, including the `False`.
    path_key = repr(False if is_single_file else file.path)
    return annotations, hashlib.sha256(path_key.encode() + filesystem.read_bytes(file.uri)).digest()


def _is_foreground_label(label: str | int) -> bool:
    return isinstance(label, int) or not (is_background(label) or is_ignored(label))


def _match_annotations_to_images(
    annotations: list[tuple[FileInfo, Drawing]], images: list[FileInfo], boxes_uri: str
) -> dict[str, ImageBoxes]:
    """Match by name or, if no annotation names any of the images, by frame number alone."""
    image_index = ImageIndex(images)

    def find_by_name(file: FileInfo, annotation: Drawing) -> list[FileInfo]:
        image_names = [name for name in annotation.image_names if not name.startswith("*")]
        if annotation.video:
            return image_index.find_images(image_names)
        video_names = (strip_extension(file.path), boxes_uri.rpartition("/")[2])
        return image_index.find_frames(image_names, video_names)

    candidates_per_annotation = [find_by_name(file, annotation) for file, annotation in annotations]
    match_by_frame_number = not any(candidates_per_annotation)
    if match_by_frame_number:
        candidates_per_annotation = [
            [] if annotation.video else image_index.find_frames(annotation.image_names) for _, annotation in annotations
        ]

    boxes_by_uri: dict[str, ImageBoxes] = {}
    unmatched_annotations = []
    for (file, annotation), candidates in zip(annotations, candidates_per_annotation, strict=True):
        match candidates:
            case [image] if image.uri in boxes_by_uri:
                previous_uri = boxes_by_uri[image.uri].annotation_uri
                raise InputError(f"{previous_uri} and {file.uri} both have boxes for {image.uri}. Keep one.")
            case [image]:
                boxes_by_uri[image.uri] = ImageBoxes(annotation, file.uri, image.uri)
            case [first_image, second_image, *_]:
                raise InputError(
                    f"The boxes for {annotation.image_names[0]} in {file.uri} match both {first_image.uri} and "
                    f"{second_image.uri}. Name the file after its video or image, or label one video at a time."
                )
            case _ if annotation.shapes:
                unmatched_annotations.append(f"{file.uri}: {annotation.image_names[0]}")
    if not any(image_boxes.annotation.shapes for image_boxes in boxes_by_uri.values()):
        hint = (
            f"The images have names like {strip_extension(images[0].path)}. Specify the video or directory that was "
            "annotated. If the video was renamed, give the annotation file its new name."
        )
        raise InputError(format_item_list("The boxes are all for other images or frames", unmatched_annotations, hint))
    if unmatched_annotations:
        title = f"Warning: the boxes of {format_count(len(unmatched_annotations), 'other image')} are not used"
        logger.warning("%s", format_item_list(title, unmatched_annotations))
    if match_by_frame_number:
        video_uri, _ = parse_frame_uri(next(iter(boxes_by_uri)))
        logger.warning(
            "%s does not name the video %s. Its boxes are matched to it by frame number, from 0.", boxes_uri, video_uri
        )
    return boxes_by_uri


def _compute_bounding_box(top: int, left: int, mask: np.ndarray) -> list[int]:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8, order="C"))
    return [left + x, top + y, left + x + width, top + y + height]
