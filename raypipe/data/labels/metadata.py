"""Dataset metadata, from the user's `dataset.json` or from a labelling tool's class list file."""

import json
import re
import unicodedata
from fnmatch import fnmatchcase
from functools import cached_property

import yaml
from pydantic import BaseModel, ValidationError

from raypipe.config import MaskValue
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.naming import is_background, is_ignored, normalize_path
from raypipe.data.labels.schema import GRAY_TO_PACKED_RGB, IGNORE_INDEX, MaskEncoding
from raypipe.storage import filesystem

CLASS_LIST_FILES = (
    "labelmap.txt",
    "class_names.txt",
    "classes.txt",
    "labels.txt",
    "obj.names",
    "class_id_to_name.json",
)
MAX_CLASS_LIST_BYTES = 2**20
_YAML_SUFFIXES = (".yaml", ".yml")


class DatasetMetadata(BaseModel, extra="forbid"):
    """The content of `dataset.json`. The field names are its documented keys."""

    classes: list[str] | dict[MaskValue, str] = []  # names by class id, or by mask value with the background first
    ignore: int | MaskValue | None = None  # the mask value to exclude from losses and metrics
    groups: dict[str, list[str]] = {}  # for each group, glob patterns of the images that must be in the same split
    weak: list[str] = []  # names, or glob patterns with a *, of the images whose labels were generated automatically

    def get_class_names(self) -> list[str]:
        class_names = self.classes.values() if isinstance(self.classes, dict) else self.classes
        return [unicodedata.normalize("NFC", name.strip()) for name in class_names]

    def has_value_mapping(self) -> bool:
        """Return whether `classes` maps mask values to names, rather than listing names by class id."""
        return isinstance(self.classes, dict) and bool(self.classes)

    def has_color_mapping(self) -> bool:
        """Return whether `classes` maps any `#rrggbb` colour to a name."""
        return self.has_value_mapping() and any(value.startswith("#") for value in self.classes)

    def get_class_values(self, encoding: MaskEncoding) -> list[int]:
        """Return the mask value of each class. `classes` must be a mapping."""
        return [parse_mask_value(value, encoding) for value in self.classes]

    def get_ignored_values(self, encoding: MaskEncoding) -> list[int]:
        return [] if self.ignore is None else [parse_mask_value(str(self.ignore), encoding)]

    def has_weak_label(self, image_name: str) -> bool:
        exact_names, patterns = self._weak_names_and_patterns
        return image_name in exact_names or any(fnmatchcase(image_name, pattern) for pattern in patterns)

    @cached_property
    def _weak_names_and_patterns(self) -> tuple[set[str], list[str]]:
        return set(map(normalize_path, self.weak)), [normalize_path(name) for name in self.weak if "*" in name]

    def find_group(self, image_name: str) -> str | None:
        """Return the first of `groups` that matches `image_name`."""
        image_name = normalize_path(image_name)
        for group, patterns in self.groups.items():
            if any(
                image_name == pattern or fnmatchcase(image_name, pattern) for pattern in map(normalize_path, patterns)
            ):
                return group
        return None


def read_dataset_metadata(
    data_uri: str | None, class_list_directories: list[str], label_formats: set[str]
) -> DatasetMetadata:
    """Read `dataset.json`. If it declares no classes, take them from the first non-empty class list file."""
    metadata = read_dataset_json(data_uri)
    if metadata.classes:
        return metadata
    for directory in class_list_directories:
        for file in filesystem.list_directory(directory)[0]:
            is_yolo_config = "YOLO" in label_formats and file.path.endswith(_YAML_SUFFIXES)
            if file.path not in CLASS_LIST_FILES and not is_yolo_config:
                continue
            try:
                classes = _read_class_list(file, label_formats)
            except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
                message = f"{file.uri} is not a valid class list: {error}"
                raise DatasetIssue("bad-class-list", message, (), "Correct or remove it.") from None
            if classes:
                return metadata.model_copy(update={"classes": classes})
    return metadata


def _read_class_list(file: filesystem.FileInfo, label_formats: set[str]) -> list[str] | dict[str, str]:
    if file.size > MAX_CLASS_LIST_BYTES:
        raise ValueError(f"it is larger than {MAX_CLASS_LIST_BYTES:,} bytes")
    content = filesystem.read_bytes(file.uri)
    if file.path.endswith(".json"):
        entries = _list_names_by_id(json.loads(content))
    elif file.path.endswith(_YAML_SUFFIXES):
        document = yaml.load(content, yaml.BaseLoader) or {}  # BaseLoader keeps a class named `no` as a string
        entries = _list_names_by_id(document.get("names", []))
    else:
        lines = [line.strip() for line in content.decode("utf-8-sig").splitlines()]
        entries = [line for line in lines if line and not line.startswith("#") and not is_ignored(line)]
    if file.path == "labelmap.txt":
        names_by_color = dict(map(_parse_labelmap_line, entries))
        return names_by_color if "masks" in label_formats else list(names_by_color.values())
    return ["background", *entries] if entries and "YOLO" in label_formats else entries


def _list_names_by_id(names: list[str] | dict[str, str]) -> list[str]:
    """Return class names indexed by class id, with a placeholder for each id that has no name."""
    names_by_id = {int(key): name for key, name in names.items()} if isinstance(names, dict) else dict(enumerate(names))
    if isinstance(names, str) or not all(isinstance(name, str) for name in names_by_id.values()):
        raise ValueError("the names must be a list of strings, or a mapping from class ids to strings")
    class_count = min(IGNORE_INDEX, 1 + max(names_by_id, default=-1))
    return [names_by_id.get(class_id, f"class {class_id}") for class_id in range(class_count)]


def _parse_labelmap_line(line: str) -> tuple[str, str]:
    """Return the `#rrggbb` colour and the class name."""
    if not (match := re.fullmatch(r"(.+?)\s*:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::.*)?", line)):
        raise ValueError(f"the line {line!r} does not have the form name:250,50,83::")
    class_name, *rgb = match.groups()
    return f"#{bytes(map(int, rgb)).hex()}", class_name


def read_dataset_json(data_uri: str | None) -> DatasetMetadata:
    """Read and validate `dataset.json` in the directory `data_uri`. Return empty metadata if there is none."""
    if not (data_uri and filesystem.is_file(uri := f"{data_uri}/dataset.json")):
        return DatasetMetadata()
    try:
        metadata = DatasetMetadata.model_validate(json.loads(filesystem.read_bytes(uri)))
    except ValidationError as error:
        messages = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()]
        hint = "The valid keys are classes, ignore, groups and weak."
        raise DatasetIssue("bad-declaration", f"{uri} is not valid", {uri: "; ".join(messages)}, hint) from None
    except ValueError as error:
        raise DatasetIssue("bad-declaration", f"{uri} is not valid JSON: {error}") from None
    if isinstance(metadata.classes, dict):  # a JSON object is unordered, and tools reorder its keys
        metadata.classes = dict(sorted(metadata.classes.items(), key=_get_class_sort_key))
    return metadata


def _get_class_sort_key(entry: tuple[str, str]) -> tuple[bool, int]:
    """Sort the background first, and the other classes by mask value."""
    mask_value, class_name = entry
    return not is_background(class_name), parse_mask_value(mask_value, "value")


def parse_mask_value(text: str, encoding: MaskEncoding) -> int:
    """Convert a decimal value or a `#rrggbb` colour to the integer that represents it in `encoding`."""
    if text.startswith("#"):
        return int(text[1:], 16)
    return int(text) if encoding == "value" else int(text) * GRAY_TO_PACKED_RGB
