"""Naming conventions of dataset files and class labels."""

import re
import unicodedata

from raypipe.data.images.multiframe import FRAME_SUFFIX_PATTERN

_MASK_KEYWORDS = "masks?|labels?|seg|segmentation|gt|cp_masks|simple segmentation"
_FILE_TYPE_KEYWORDS = f"(?:{_MASK_KEYWORDS}|annotations?|images?|img|ome)"
_MASK_SUFFIX = re.compile(f"[-_. ](?:{_MASK_KEYWORDS})$", re.IGNORECASE)
_FILE_TYPE_PREFIX = rf"(?:^|(?<=/)){_FILE_TYPE_KEYWORDS}(?:[-_. ]|(?=\d))(?=[^/]+$)"
_FILE_TYPE_SUFFIX = rf"(?:[-_. ]|(?<=\d)){_FILE_TYPE_KEYWORDS}(?=(?:{FRAME_SUFFIX_PATTERN})?$)"
_FILE_TYPE_AFFIX = re.compile(f"{_FILE_TYPE_PREFIX}|{_FILE_TYPE_SUFFIX}")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
_IMAGE_EXTENSION = re.compile(r"\.(?:tiff?|png|jpe?g|bmp)$")
_EXTRACTED_FRAME = re.compile(r"(.*(?<![a-z])(?:video|frame|clip|movie)s?(?![a-z])[^/]*?)[-_ ]?\d{3,}", re.IGNORECASE)
_ROBOFLOW_VARIANT = re.compile(r"(.+)\.rf\.[0-9a-f]{32}")
_SPLIT_KEYWORDS = "(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ate|ation)?)?)|(?P<test>test(?:ing)?)"
_SPLIT_DIRECTORY = re.compile(rf"(?:obj_)?(?:{_SPLIT_KEYWORDS})(?:\d{{4}}|_data|[-_ ]?set)?/", re.IGNORECASE)
_SPLIT_TOKEN = re.compile(f"(?<![a-z])(?:{_SPLIT_KEYWORDS})(?![a-z])", re.IGNORECASE)


def normalize_path(path: str) -> str:
    """Convert to forward slashes and NFC, because Windows and macOS differ in separators and Unicode form."""
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


def strip_extension(path: str) -> str:
    """Return the normalised `path` without its extension. Unlike `Path.stem`, it keeps the directories."""
    return _EXTENSION.sub("", normalize_path(path))


def get_natural_sort_key(path: str) -> list[str | int]:
    """Return a sort key that orders `frame2` before `frame10`."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split("([0-9]+)", path))]


def strip_file_type_affixes(name: str) -> str:
    """Remove case and affixes such as `_mask` or `image_`, so that `x_mask` equals `x`, and `mask_07` `image_07`."""
    return _IMAGE_EXTENSION.sub("", _FILE_TYPE_AFFIX.sub("", name.casefold()))


def has_mask_filename(path: str) -> bool:
    filename = path.rpartition("/")[2]
    return bool(_MASK_SUFFIX.search(strip_extension(path))) or filename.lower().startswith(("mask_", "label_"))


def get_source_group(image_name: str) -> str | None:
    """Return the source video of a name such as `video2_000130` or `clip/frame130`, or a Roboflow variant's source."""
    match = _ROBOFLOW_VARIANT.fullmatch(image_name) or _EXTRACTED_FRAME.fullmatch(image_name)
    return match[1] if match else None


def get_directory_split(path: str) -> str | None:
    """Return "train", "val" or "test" if the first directory of `path` is named after that split."""
    match = _SPLIT_DIRECTORY.match(path)
    return match.lastgroup if match else None


def get_filename_split(path: str) -> str | None:
    """Return "train", "val" or "test" if an annotation file's path names that split, as `instances_val2017.json`."""
    match = _SPLIT_TOKEN.search(path)
    return match.lastgroup if match else None


def strip_split_directory(path: str) -> str:
    """Remove the first directory of `path` if it is named after a split."""
    return path.partition("/")[2] if get_directory_split(path) else path


def parse_class_name(label: object) -> str:
    """Convert a label from an annotation file to a stripped NFC string. Raise ValueError if it is empty."""
    if label is None or not str(label).strip():
        raise ValueError("a class has no name")
    return unicodedata.normalize("NFC", str(label).strip())


def normalize_label(label: str) -> str:
    """Return a key that is equal for labels that differ only in case, spacing, a final full stop or character width."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())


def is_background(label: str) -> bool:
    return label.strip("_ ").lower() in ("background", "bg")


def is_ignored(label: str) -> bool:
    return label.lower() in ("__ignore__", "_ignore_", "ignore")
