"""Match each mask or annotation to its image by file name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from raypipe.data.annotations import FORMATS, MALFORMED_FILE_ERRORS, format_annotation_error, read_annotations
from raypipe.data.annotations.drawing import Annotations, Drawing
from raypipe.data.datasets.layout import DatasetLayout, SplitFiles
from raypipe.data.images.multiframe import (
    FRAME_INDEX_DIGITS,
    expand_frames,
    format_frame_name,
    is_multiframe_format,
    is_video,
    parse_frame_name,
    parse_frame_uri,
)
from raypipe.data.issues import DatasetIssue
from raypipe.data.labels.naming import (
    get_directory_split,
    get_filename_split,
    normalize_path,
    strip_extension,
    strip_file_type_affixes,
)
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo
from raypipe.utils.formatting import format_count

# Unlabelled stacks and videos beyond this count are not opened until training samples a frame from them.
MAX_OPENED_MULTIFRAME_FILES = 1000
MAX_UNLABELED_FRAMES = 200_000  # over all opened files; adjacent frames add little information
MAX_EXTRA_ANNOTATION_FILES = 5000  # a larger number is assumed to be instrument metadata, and is not parsed
_FRAME_NUMBER_PATTERN = re.compile(rf"(?:frame|image|img|mask)?[-_ ]?(\d{{1,{FRAME_INDEX_DIGITS}}})", re.IGNORECASE)
_BASE_NAME_KEY_PREFIX = "~"  # marks index keys from which affixes such as `_mask` were stripped


@dataclass(frozen=True)
class ImageLabelPair:
    """An image and the file that labels it."""

    name: str
    image: FileInfo
    label: FileInfo
    annotation: Drawing | None = None  # None if `label` is a mask
    instance_mask: FileInfo | None = None
    is_validation: bool = False  # in the user-defined validation split
    is_weak: bool = False


@dataclass
class MatchResult:
    """The matched pairs of a dataset, its remaining images, and the issues found while matching."""

    pairs: list[ImageLabelPair] = field(default_factory=list)
    unlabeled: list[FileInfo] = field(default_factory=list)
    formats: set[str] = field(default_factory=set)
    class_ids: dict[str, int] = field(default_factory=dict)  # as numbered in the annotation files
    issues: list[DatasetIssue] = field(default_factory=list)

    def add_warning(self, kind: str, title: str, files: list[str], fix: str) -> None:
        self.issues.append(DatasetIssue(kind, title, files, fix, "warning"))


@dataclass(frozen=True)
class _UnmatchedLabel:
    image_names: list[str]  # candidate names of the image, in order of preference
    file: FileInfo
    annotation: Drawing | None = None


@dataclass(frozen=True)
class _ParsedAnnotationFile:
    format_name: str
    annotations: Annotations


@dataclass(frozen=True)
class _ParseFailure:
    message: str


class ImageIndex:
    """Looks up images by name, tolerating extra or missing leading directories and affixes such as `_mask`."""

    def __init__(self, images: list[FileInfo]) -> None:
        self._images_by_path: dict[str, list[FileInfo]] = defaultdict(list)
        self._images_by_path_suffix: dict[str, list[FileInfo]] = defaultdict(list)
        for image in images:
            name = strip_extension(image.path)
            # The path with its extension is a key too: the mask `a.jpg.png` selects `a.jpg` when `a.tif` also exists.
            paths = (
                ("", name),
                ("", normalize_path(image.path)),
                (_BASE_NAME_KEY_PREFIX, strip_file_type_affixes(name)),
            )
            for key_prefix, path in paths:
                self._images_by_path[key_prefix + path].append(image)
                for path_suffix in _list_path_suffixes(path):
                    self._images_by_path_suffix[key_prefix + path_suffix].append(image)
            if is_video(parse_frame_uri(image.uri)[0]):
                # Wildcard key, for tracks that do not name their video.
                self._images_by_path_suffix[f"*_{name[-FRAME_INDEX_DIGITS:]}"].append(image)

    def find_images(self, names: list[str]) -> list[FileInfo]:
        """Return the images that match the first matching name. Exact names take precedence over base names."""
        for name in names:
            if images := self._find_by_path(normalize_path(name)):
                return images
        for name in names:
            if images := self._find_by_path(strip_file_type_affixes(normalize_path(name)), _BASE_NAME_KEY_PREFIX):
                return images
        return []

    def find_frames(self, names: list[str], video_names: Sequence[str] = ("*",)) -> list[FileInfo]:
        """Look up images by name, and also interpret a name such as `frame_000012` or `12` as a video frame index.

        The video is the one with the name of the directory, or else one of `video_names`, where `*` matches any.
        """
        frame_names = []
        for name in names:
            directory, _, file_name = normalize_path(name).rpartition("/")
            if match := _FRAME_NUMBER_PATTERN.fullmatch(file_name):
                frame_names += [format_frame_name(video, int(match[1])) for video in (directory, *video_names) if video]
        return self.find_images([*names, *frame_names])

    def _find_by_path(self, path: str, key_prefix: str = "") -> list[FileInfo]:
        key = key_prefix + path
        if images := self._images_by_path.get(key) or self._images_by_path_suffix.get(key):
            return images
        for path_suffix in _list_path_suffixes(path):
            if images := self._images_by_path.get(key_prefix + path_suffix):
                return images
        return []


def match_images_and_labels(layout: DatasetLayout) -> MatchResult:
    """Match the labels of both splits to their images. Training images without a label count as unlabelled."""
    result = MatchResult()
    result.pairs, result.unlabeled = _match_split(layout.training, result)
    _apply_user_split(result, layout.validation_names)
    result.unlabeled += _expand_multiframe_files(layout.unlabeled, labeled_keys=set())
    if layout.validation:
        pairs, unmatched_images = _match_split(layout.validation, result)
        result.pairs += [replace(pair, name=f"val/{pair.name}", is_validation=True) for pair in pairs]
        if unmatched_images:
            title = f"{format_count(len(unmatched_images), 'validation image')} without a label"
            uris = [image.uri for image in unmatched_images]
            result.add_warning("unlabeled-validation", title, uris, "They are excluded.")
    return result


def _match_split(split: SplitFiles, result: MatchResult) -> tuple[list[ImageLabelPair], list[FileInfo]]:
    """Return the pairs and the unmatched images of a split. Formats, class ids and issues are added to `result`."""
    labels = [_UnmatchedLabel([strip_extension(mask.path)], mask) for mask in expand_frames(split.masks)]
    if labels:
        result.formats.add("masks")
    for file, annotations in _read_annotation_files(split, result):
        labels += [_UnmatchedLabel(annotation.image_names, file, annotation) for annotation in annotations.drawings]
    labeled_keys = {_get_multiframe_key(name) for label in labels for name in label.image_names}
    images = _expand_multiframe_files(split.images, labeled_keys)
    index = ImageIndex(images if labels else [])
    instance_masks = {strip_extension(file.path): file for file in split.instance_masks}

    pairs: dict[str, ImageLabelPair] = {}  # by image URI
    orphan_labels: list[_UnmatchedLabel] = []
    conflicts: dict[str, str] = {}
    for label in labels:
        label_uri = label.file.uri
        candidates = index.find_images(label.image_names)
        same_split_images = [
            image for image in candidates if get_directory_split(image.path) == get_filename_split(label.file.path)
        ]
        if label.annotation and len(same_split_images) == 1:
            candidates = same_split_images
        match candidates:
            case [] if label.annotation and not label.annotation.shapes:
                pass  # no label is lost: exports also list images that were never annotated
            case []:
                orphan_labels.append(label)
            case [image] if image.uri in pairs:
                conflicts[label_uri] = f"{pairs[image.uri].label.uri} and {label_uri} both match {image.uri}"
            case [image]:
                name = strip_extension(image.path)
                instance_mask = instance_masks.get(label.image_names[0])
                pairs[image.uri] = ImageLabelPair(
                    name, image, label.file, label.annotation, instance_mask, is_weak=split.is_weak(name)
                )
            case _:
                conflicts[label_uri] = f"{label_uri} matches {' and '.join(image.uri for image in candidates[:5])}"
    _match_extra_annotations(split, index, pairs, result)

    if orphan_labels:
        result.issues.append(_build_orphan_label_issue(orphan_labels, pairs))
    if conflicts:
        fix = "Keep one label per image, or select a file with --masks. For a.jpg beside a.tif, name it a.jpg.png."
        result.issues.append(
            DatasetIssue("ambiguous-pair", "Labels and images do not match one to one", conflicts, fix)
        )
    unused_uris = [
        file.uri
        for file in split.unused_label_files
        if any(image.uri not in pairs for image in index.find_images([strip_extension(file.path)]))
    ]
    if unused_uris:
        title = f"{format_count(len(unused_uris), 'file')} named after unlabelled images, but unlike the other labels"
        fix = "They are not used. Save all labels in one format in one directory, or select one with --masks."
        result.add_warning("unused-label", title, unused_uris, fix)
    return list(pairs.values()), [image for image in images if image.uri not in pairs]


def _build_orphan_label_issue(orphan_labels: list[_UnmatchedLabel], pairs: dict[str, ImageLabelPair]) -> DatasetIssue:
    descriptions = [
        label.file.uri if label.annotation is None else f"{label.file.uri}: {label.image_names[0]}"
        for label in orphan_labels
    ]
    # A project-wide annotation file often covers more images than were copied, which causes no mislabelling.
    matched_label_uris = {pair.label.uri for pair in pairs.values()}
    level = "warning" if all(label.file.uri in matched_label_uris for label in orphan_labels) else "error"
    title = f"{format_count(len(orphan_labels), 'label')} without an image"
    fix = "A label has its image's name, with any extension. Add the images, or specify their directory with --images."
    return DatasetIssue("orphan-label", title, descriptions, fix, level)


def _match_extra_annotations(
    split: SplitFiles, index: ImageIndex, pairs: dict[str, ImageLabelPair], result: MatchResult
) -> None:
    """Add to `pairs` the extra annotations of images that have no label or only a weak label.

    Files with only bounding boxes are skipped because boxes are not masks. Unparsable files are assumed unrelated.
    """

    def has_ground_truth(image: FileInfo) -> bool:
        return image.uri in pairs and not pairs[image.uri].is_weak

    matched_label_files = {pair.label for pair in pairs.values()}
    files = [
        file
        for file in split.extra_annotation_files
        if file not in matched_label_files
        and not any(map(has_ground_truth, index.find_images([strip_extension(file.path)])))
    ]
    if len(files) > MAX_EXTRA_ANNOTATION_FILES:
        return
    orphan_descriptions = []
    with ThreadPoolExecutor(filesystem.MAX_READER_THREADS) as executor:
        for file, parsed in zip(files, executor.map(_parse_annotation_file, files), strict=True):
            if not isinstance(parsed, _ParsedAnnotationFile):
                continue
            if all(shape.is_box for annotation in parsed.annotations.drawings for shape in annotation.shapes):
                continue
            for annotation in parsed.annotations.drawings:
                match index.find_images(annotation.image_names):
                    case [image] if image.uri in pairs and all(shape.is_box for shape in annotation.shapes):
                        pass  # a weak label is better than the boxes that it was generated from
                    case [image] if not has_ground_truth(image) and annotation.shapes:
                        pairs[image.uri] = ImageLabelPair(strip_extension(image.path), image, file, annotation)
                        result.formats.add(parsed.format_name)
                    case [] | [_, _, *_] if annotation.shapes:
                        orphan_descriptions.append(f"{file.uri}: {annotation.image_names[0]}")
    if orphan_descriptions:
        title = f"{format_count(len(orphan_descriptions), 'label')} without exactly one matching image"
        result.add_warning("orphan-label", title, orphan_descriptions, "Put the images in images/.")


def _parse_annotation_file(file: FileInfo) -> _ParsedAnnotationFile | _ParseFailure | None:
    """Return None if the file is not in a supported annotation format."""
    try:
        format_and_annotations = read_annotations(file)
    except MALFORMED_FILE_ERRORS as error:
        return _ParseFailure(format_annotation_error(file.uri, error))
    return _ParsedAnnotationFile(*format_and_annotations) if format_and_annotations else None


def _read_annotation_files(split: SplitFiles, result: MatchResult) -> Iterator[tuple[FileInfo, Annotations]]:
    """Yield each valid annotation file with its content. Formats, class ids and issues are added to `result`."""
    image_names = {_get_file_name(strip_extension(image.path)) for image in split.images} if split.label_uri else set()
    errors_by_uri = {}
    files = split.annotation_files
    with ThreadPoolExecutor(filesystem.MAX_READER_THREADS) as executor:
        for file, parsed in zip(files, executor.map(_parse_annotation_file, files), strict=True):
            if isinstance(parsed, _ParseFailure):
                errors_by_uri[file.uri] = parsed.message
            elif parsed:
                result.formats.add(parsed.format_name)
                result.class_ids = parsed.annotations.class_ids | result.class_ids
                yield file, parsed.annotations
            # An unrecognised file in the image directory is assumed to be instrument metadata. In a label directory,
            # a file that is named after an image must be a label.
            elif file.uri == split.label_uri or _get_file_name(strip_extension(file.path)) in image_names:
                errors_by_uri[file.uri] = f"{file.uri} is in none of the formats {', '.join(FORMATS)}"
    if errors_by_uri:
        title = f"{format_count(len(errors_by_uri), 'annotation file')} cannot be used"
        result.issues.append(DatasetIssue("bad-annotation", title, errors_by_uri, "Export them again, or remove them."))


def _apply_user_split(result: MatchResult, validation_names: set[str]) -> None:
    """Mark the validation pairs, and drop test pairs and unlabelled validation or test images.

    The split is defined by a validation list, by YOLO's images/train and images/val, or by annotation file names.
    """
    all_images = [*(pair.image for pair in result.pairs), *result.unlabeled]
    index = ImageIndex(all_images if validation_names else [])
    images_by_name = {name: index.find_images([name, strip_extension(name)]) for name in sorted(validation_names)}
    validation_uris = {image.uri for images in images_by_name.values() for image in images}
    if unknown_names := [name for name, images in images_by_name.items() if not images]:
        title = f"{format_count(len(unknown_names), 'name')} in the list of validation images without an image"
        result.add_warning("unknown-validation", title, unknown_names, "Correct the list.")

    has_named_splits = any(_infer_split_name(pair) == "train" for pair in result.pairs)
    pairs = []
    for pair in result.pairs:
        split_name = _infer_split_name(pair) if has_named_splits else None
        if split_name != "test":
            pairs.append(replace(pair, is_validation=pair.image.uri in validation_uris or split_name == "val"))
    result.pairs = pairs
    result.unlabeled = [
        file
        for file in result.unlabeled
        if file.uri not in validation_uris
        and not (has_named_splits and get_directory_split(file.path) in ("val", "test"))
    ]


def _infer_split_name(pair: ImageLabelPair) -> str | None:
    """Return "train", "val" or "test" if the image's directory or a multi-image annotation file has that name."""
    is_multi_image_file = pair.annotation and _get_file_name(strip_extension(pair.label.path)) != _get_file_name(
        pair.name
    )
    return get_directory_split(pair.name) or (get_filename_split(pair.label.path) if is_multi_image_file else None)


def _expand_multiframe_files(images: list[FileInfo], labeled_keys: set[str]) -> list[FileInfo]:
    """Replace stacks and videos by their frames: labelled files completely, and unlabelled files up to the limits."""
    multiframe_files = [file for file in images if is_multiframe_format(file.uri)]
    multiframe_files.sort(key=lambda file: not is_video(file.uri))
    labeled_files: set[FileInfo] = set()
    if labeled_keys:
        labeled_files = {
            file for file in multiframe_files if _get_multiframe_key(strip_extension(file.path)) in labeled_keys
        }
    unlabeled_files = [file for file in multiframe_files if file not in labeled_files][:MAX_OPENED_MULTIFRAME_FILES]
    max_frames_per_file = MAX_UNLABELED_FRAMES // max(1, len(unlabeled_files))
    return expand_frames(expand_frames(images, list(labeled_files)), unlabeled_files, max_frames_per_file)


def _get_multiframe_key(name: str) -> str:
    """Return the key that a stack or video has in common with the labels of its frames."""
    file_stem, _ = parse_frame_name(_get_file_name(strip_file_type_affixes(normalize_path(name))))
    return file_stem


def _get_file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _list_path_suffixes(path: str) -> list[str]:
    """Return `["b/c", "c"]` for `a/b/c`."""
    return [path[match.end() :] for match in re.finditer("/", path)]
