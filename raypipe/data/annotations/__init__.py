"""Read the annotation files of labelling tools.

To add a format, write a reader like `read_voc` and register it in `FORMATS`. If its files are not JSON, XML or text,
also register a parser for their suffix in `PARSERS`.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from xml.etree import ElementTree

from raypipe.data.annotations.coco import read_coco
from raypipe.data.annotations.cvat import read_cvat
from raypipe.data.annotations.drawing import Annotations
from raypipe.data.annotations.labelme import read_labelme
from raypipe.data.annotations.voc import read_voc
from raypipe.data.annotations.yolo import read_yolo
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.naming import is_background, is_ignored, normalize_label
from raypipe.data.labels.schema import IGNORE_INDEX, MAX_CLASSES
from raypipe.storage import filesystem

FORMATS: dict[str, tuple[str, Callable[[Any, str], Annotations | None]]] = {
    "COCO": (".json", read_coco),
    "LabelMe": (".json", read_labelme),
    "CVAT": (".xml", read_cvat),
    "VOC": (".xml", read_voc),
    "YOLO": (".txt", read_yolo),
}
"""The file suffix and the reader of each format, by name. The readers for a suffix are tried in this order.

A reader is called as `reader(document, path)`.

Args:
    document: The file's content, as the suffix's entry in `PARSERS` returns it.
    path: The file's path, relative to the directory in which it was found.

Returns:
    The file's annotations, or None if the document is in another format.

Raises:
    ValueError: If the document is in this format but malformed. The message completes "FILE cannot be read: ".
    KeyError: If a required field is missing. Its argument is the field's name.
"""

PARSERS: dict[str, Callable[[bytes], Any]] = {
    ".json": json.loads,
    ".xml": ElementTree.fromstring,
    ".txt": lambda content: content.decode("utf-8-sig", "replace"),
}
"""The parser for each lower-case file suffix. Only files with these suffixes are considered as annotation files.

A parser is called as `parser(content)`, once for each file.

Args:
    content: The file's bytes.

Returns:
    The document to pass to the readers in `FORMATS`.
"""

MAX_FILE_BYTES = 512 * 2**20
# What a file with an invalid structure or invalid values can raise, in a reader or when its shapes are rasterised.
MALFORMED_FILE_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    AttributeError,
    OverflowError,
    OSError,
    RecursionError,
    SyntaxError,
)


def read_annotations(file: filesystem.FileInfo) -> tuple[str, Annotations] | None:
    """Return the name of the file's format and its annotations, or None if no reader recognises it.

    A malformed file raises one of `MALFORMED_FILE_ERRORS`.
    """
    if file.size > MAX_FILE_BYTES:
        raise ValueError(
            f"it has {file.size / 2**20:,.0f} MiB, and the limit is {MAX_FILE_BYTES // 2**20} MiB; "
            "export it as several files"
        )
    suffix = "." + file.path.rpartition(".")[2].lower()
    document = PARSERS[suffix](filesystem.read_bytes(file.uri))
    for format_name, (format_suffix, reader) in FORMATS.items():
        if format_suffix == suffix and (annotations := reader(document, file.path)):
            return format_name, annotations
    return None


def format_annotation_error(uri: str, error: Exception) -> str:
    """Format the message for an error that reading or rasterising the annotation file at `uri` raised."""
    return f"{uri} lacks the field {error}" if isinstance(error, KeyError) else f"{uri} cannot be read: {error}"


def assign_class_ids(
    labels: Iterable[str | int], declared_names: list[str], file_class_ids: dict[str, int]
) -> dict[str | int, int]:
    """Assign a class id to each distinct label.

    Names take their index in `declared_names`, or, if that is empty, their id in `file_class_ids`. If those ids are
    incomplete or invalid, the names are numbered from 1: in the order of the known ids, then alphabetically.
    """
    class_ids: dict[str | int, int] = {}
    class_names = []
    for label in set(labels):
        if isinstance(label, int):
            class_ids[label] = label
        elif is_ignored(label):
            class_ids[label] = IGNORE_INDEX
        elif is_background(label):
            class_ids[label] = 0
        else:
            class_names.append(label)
    _validate_class_names(class_names, declared_names)

    known_ids = {name: index for index, name in enumerate(declared_names)} or file_class_ids
    class_names.sort(key=lambda name: (name not in known_ids, known_ids.get(name, 0), name))
    # Id 0 is reserved for the background.
    is_zero_based = any(class_id == 0 and not is_background(name) for name, class_id in known_ids.items())
    id_offset = 1 if is_zero_based else 0
    assigned_ids = [known_ids.get(name, -1) + id_offset for name in class_names]
    are_ids_unique = len(set(assigned_ids)) == len(assigned_ids)
    if not are_ids_unique or not all(0 < class_id < IGNORE_INDEX for class_id in assigned_ids):
        assigned_ids = list(range(1, len(class_names) + 1))
    return class_ids | dict(zip(class_names, assigned_ids, strict=True))


def _validate_class_names(class_names: list[str], declared_names: list[str]) -> None:
    if declared_names:
        if undeclared_names := sorted(set(class_names) - set(declared_names)):
            message = f"The labels {undeclared_names} are not among the declared classes {declared_names}"
            raise DatasetIssue("unknown-class", message, (), "Declare them, or correct their spelling.")
    else:
        spelling_counts = Counter(map(normalize_label, class_names))
        if similar_names := sorted(name for name in class_names if spelling_counts[normalize_label(name)] > 1):
            hint = 'Use one spelling for each class. If they differ, list all classes under "classes" in dataset.json.'
            raise DatasetIssue(
                "similar-labels", f"The labels {similar_names} look like spellings of one class", (), hint
            )
    if len(class_names) >= MAX_CLASSES:
        message = f"There are {len(class_names):,} labels, and the limit is {MAX_CLASSES - 1}"
        raise DatasetIssue("too-many-classes", message, (), "Give all objects of one class the same label.")
