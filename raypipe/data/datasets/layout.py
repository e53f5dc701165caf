"""Discover the image and label files of a dataset in any of the supported directory layouts."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from raypipe.data.annotations import PARSERS
from raypipe.data.images.io import STILL_IMAGE_SUFFIXES, is_image
from raypipe.data.labels.metadata import CLASS_LIST_FILES
from raypipe.data.labels.naming import has_mask_filename, strip_extension, strip_file_type_affixes
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo, PathOrUri

# Directory names are matched case-insensitively. If several exist side by side, the first in the tuple is used.
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "imgs", "img")
LABEL_DIRECTORY_NAMES = ("objects", "masks", "segmentationclass", "labels", "annotations")
UNLABELED_DIRECTORY_NAMES = ("unlabeled", "unlabelled")
VALIDATION_DIRECTORY_NAMES = ("val", "valid", "validate", "validation")
VALIDATION_LIST_PATHS = ("val.list", "val.txt", "valid.txt", "ImageSets/Segmentation/val.txt")
_METADATA_FILE_NAMES = {
    *CLASS_LIST_FILES,
    "dataset.json",
    "train.txt",
    "val.txt",
    "valid.txt",
    "test.txt",
    "trainval.txt",
}
_DATASET_DIRECTORY_NAMES = {
    *IMAGE_DIRECTORY_NAMES,
    *LABEL_DIRECTORY_NAMES,
    *UNLABELED_DIRECTORY_NAMES,
    *VALIDATION_DIRECTORY_NAMES,
    "train",
    "segmentationobject",
}


@dataclass(frozen=True)
class DatasetUris:
    """The dataset locations that the user specified. No file outside them is read.

    The field names are stored as keys of `request` in `run.json`.
    """

    data: str | None = None  # dataset root directory
    images: str | None = None
    masks: str | None = None
    unlabeled: str | None = None

    @classmethod
    def from_paths(
        cls,
        data: PathOrUri | None = None,
        images: PathOrUri | None = None,
        masks: PathOrUri | None = None,
        unlabeled: PathOrUri | None = None,
    ) -> "DatasetUris":
        """Resolve the paths to absolute URIs, and check that the local ones exist."""
        if data is None and images is None:
            raise InputError("Specify the dataset: a directory with images/ and masks/, or --images and --masks.")
        uris = [None if path is None else filesystem.resolve_uri(path) for path in (data, images, masks, unlabeled)]
        for uri in uris:
            if uri and not filesystem.is_s3(uri) and not os.path.exists(uri):
                raise InputError(f"There is no directory or file {uri}. Check its spelling.")
        return cls(*uris)

    def contains(self, uri: str) -> bool:
        """Return whether `uri` is in a location that is searched for images or labels."""
        if any(filesystem.contains_uri(source, uri) for source in (self.images, self.masks, self.unlabeled) if source):
            return True
        if not self.data or not filesystem.contains_uri(self.data, uri):
            return False
        top_level_name = uri.removeprefix(self.data).strip("/").partition("/")[0].lower()
        subdirectories = _list_subdirectories(self.data)
        has_image_directory = any(name in subdirectories for name in (*IMAGE_DIRECTORY_NAMES, "train"))
        is_whole_root_searched = not (has_image_directory or self.images)
        return not top_level_name or top_level_name in _DATASET_DIRECTORY_NAMES or is_whole_root_searched


@dataclass
class SplitFiles:
    """The files of one split: the training set, or the user's validation set."""

    images: list[FileInfo]
    masks: list[FileInfo] = field(default_factory=list)
    instance_masks: list[FileInfo] = field(default_factory=list)  # accompany the class masks, as in VOC
    annotation_files: list[FileInfo] = field(default_factory=list)  # selected by suffix; not parsed yet
    label_uri: str | None = None  # the directory or file that is dedicated to labels, if any
    masks_are_instance_ids: bool = False  # the masks come from objects/
    unused_label_files: list[FileInfo] = field(default_factory=list)  # possible labels; other files took precedence
    extra_annotation_files: list[FileInfo] = field(default_factory=list)  # may cover images without a primary label
    is_weak: Callable[[str], bool] = lambda name: False

    def has_labels(self) -> bool:
        return bool(self.masks or self.annotation_files)


@dataclass(frozen=True)
class DatasetLayout:
    """All files of a dataset, classified by path alone."""

    training: SplitFiles
    validation: SplitFiles | None
    unlabeled: list[FileInfo]
    validation_names: set[str]  # the entries of a validation list file
    metadata_directories: list[str]  # searched for class list files


def discover_dataset_files(sources: DatasetUris) -> DatasetLayout:
    """List a dataset's files and assign them to splits, without opening an image."""
    subdirectories = _list_subdirectories(sources.data)
    has_top_level_images = sources.images or _find_first_directory(subdirectories, IMAGE_DIRECTORY_NAMES)
    training_root = None if has_top_level_images else subdirectories.get("train")
    training = _find_split_files(training_root, label_uri=sources.masks) if training_root else None
    if training is None or not training.has_labels():
        # Without labels of their own, train/ and val/ are ordinary subdirectories of the images.
        training_root = sources.data
        training = _find_split_files(sources.data, sources.images, sources.masks)

    validation_root = _find_first_directory(subdirectories, VALIDATION_DIRECTORY_NAMES)
    validation = _find_split_files(validation_root) if validation_root else None
    if validation and not validation.has_labels() and training_root == sources.data and "train" in subdirectories:
        validation = None
        validation_root = None

    unlabeled_uri = sources.unlabeled or _find_first_directory(subdirectories, UNLABELED_DIRECTORY_NAMES)
    unlabeled = _list_image_files(unlabeled_uri)
    if sources.unlabeled and not unlabeled:
        raise InputError(f"No images in {sources.unlabeled}. Check the directory given to --unlabeled.")
    if unlabeled_uri == sources.images:
        unlabeled = []

    for directory in (unlabeled_uri, validation_root):
        if directory and directory != sources.images:
            training.images = _exclude_directory(training.images, directory)
    if validation_root:
        training.annotation_files = _exclude_directory(training.annotation_files, validation_root)
        training.masks = _exclude_directory(training.masks, validation_root)

    metadata_directories = [uri for uri in (training.label_uri, training_root, sources.data) if uri]
    return DatasetLayout(
        training=training,
        validation=validation,
        unlabeled=unlabeled,
        validation_names=_read_validation_list(sources.data),
        metadata_directories=list(dict.fromkeys(metadata_directories)),
    )


def _find_split_files(root: str | None, images_uri: str | None = None, label_uri: str | None = None) -> SplitFiles:
    """Classify the files under `root`. `images_uri` and `label_uri` override the conventional subdirectories."""
    subdirectories = _list_subdirectories(root)
    images_uri = images_uri or _find_first_directory(subdirectories, IMAGE_DIRECTORY_NAMES) or root
    image_directory_files = list_input_files(images_uri)
    split = SplitFiles(images=list(filter(is_image, image_directory_files)))

    label_directories = [subdirectories[name] for name in LABEL_DIRECTORY_NAMES if name in subdirectories]
    for candidate_uri in [label_uri] if label_uri else label_directories:
        if candidate_uri == images_uri:
            break
        files = list_input_files(candidate_uri)
        split.images = _exclude_directory(split.images, candidate_uri)
        masks = [file for file in files if file.path.lower().endswith(STILL_IMAGE_SUFFIXES)]
        if images_uri and not filesystem.contains_uri(images_uri, candidate_uri):
            masks = _exclude_directory(masks, images_uri)
        annotation_files = filter_annotation_files(files)
        if not split.label_uri and (masks or annotation_files or label_uri):
            split.label_uri = candidate_uri
            split.masks = masks
            split.annotation_files = [] if masks else annotation_files
            split.masks_are_instance_ids = candidate_uri == subdirectories.get("objects")
            if candidate_uri == subdirectories.get("segmentationclass"):
                split.instance_masks = _list_image_files(subdirectories.get("segmentationobject"))
        primary_label_files = {*split.masks, *split.annotation_files}
        split.unused_label_files += [file for file in files if file not in primary_label_files]
        split.extra_annotation_files += [file for file in annotation_files if file not in primary_label_files]

    if split.label_uri is None:
        _separate_masks_from_images(split)
        root_files = filesystem.list_directory(root)[0] if root and root != images_uri else []
        if not split.masks:
            split.annotation_files = filter_annotation_files([*root_files, *image_directory_files])
    if split.masks:
        split.unused_label_files += [file for file in image_directory_files if file.path.lower().endswith(".json")]
    if not label_uri and (split.masks or split.label_uri):
        split.extra_annotation_files += filter_annotation_files(image_directory_files)
    split.extra_annotation_files = [
        file for file in dict.fromkeys(split.extra_annotation_files) if not file.path.lower().endswith(".txt")
    ]
    return split


def _separate_masks_from_images(split: SplitFiles) -> None:
    """Move files such as `x_mask.png` from `split.images` to `split.masks`, if at least one matches an image."""
    masks = [file for file in split.images if has_mask_filename(file.path)]
    if not masks:
        return
    images = [file for file in split.images if not has_mask_filename(file.path)]
    mask_base_names = {strip_file_type_affixes(strip_extension(file.path)) for file in masks}
    if any(strip_file_type_affixes(strip_extension(file.path)) in mask_base_names for file in images):
        split.masks = masks
        split.images = images


def _list_subdirectories(root: str | None) -> dict[str, str]:
    """Map the lower-case name of each subdirectory to its URI."""
    if not root:
        return {}
    _, names = filesystem.list_directory(root)
    return {name.lower(): f"{root}/{name}" for name in names}


def _find_first_directory(subdirectories: dict[str, str], names: tuple[str, ...]) -> str | None:
    return next((subdirectories[name] for name in names if name in subdirectories), None)


def _exclude_directory(files: list[FileInfo], directory: str) -> list[FileInfo]:
    return [file for file in files if not filesystem.contains_uri(directory, file.uri)]


def _list_image_files(uri: str | None) -> list[FileInfo]:
    return list(filter(is_image, list_input_files(uri)))


def list_input_files(uri: str | None) -> list[FileInfo]:
    """List the files under `uri` recursively if it is a directory, or else the single file that it names."""
    if uri is None:
        return []
    return [filesystem.get_file_info(uri)] if filesystem.is_file(uri) else filesystem.list_files(uri)


def filter_annotation_files(files: list[FileInfo]) -> list[FileInfo]:
    """Return the files that have the suffix of an annotation format and are not dataset metadata."""
    suffixes = tuple(PARSERS)
    return [
        file
        for file in files
        if file.path.lower().endswith(suffixes) and file.path.rpartition("/")[2] not in _METADATA_FILE_NAMES
    ]


def _read_validation_list(root: str | None) -> set[str]:
    if not root:
        return set()
    for path in VALIDATION_LIST_PATHS:
        if filesystem.is_file(f"{root}/{path}"):
            lines = filesystem.read_bytes(f"{root}/{path}").decode("utf-8-sig", "replace").splitlines()
            return {line.strip() for line in lines if line.strip()}
    return set()
