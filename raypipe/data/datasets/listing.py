"""List the input images of a command, and assign each a unique output name."""

from collections import Counter
from collections.abc import Iterable

from raypipe.data.datasets.layout import IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES
from raypipe.data.images.io import IMAGE_SUFFIXES, is_image
from raypipe.data.images.multiframe import expand_frames, is_video, parse_frame_uri
from raypipe.data.labels.naming import has_mask_filename, strip_extension, strip_file_type_affixes
from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.storage.filesystem import FileInfo


def list_images(uri: str, frame_stride: int = 1, include_masks: bool = False) -> dict[str, FileInfo]:
    """Map output names to the images, stack pages and video frames in a file or under a directory.

    Only every `frame_stride`-th frame of a video is listed. Label masks and predicted masks are omitted by default.
    """
    if frame_stride < 1:
        raise InputError("--every must be 1 or more.")
    if filesystem.is_file(uri):
        files = [filesystem.get_file_info(uri)]
    else:
        files = filesystem.list_files(uri)
        if not include_masks:
            files = _exclude_masks_by_name(_exclude_label_directories(files))
        files = list(filter(is_image, files))
    files_by_name = assign_output_names(
        file for file in expand_frames(files) if _matches_frame_stride(file, frame_stride)
    )
    if not files_by_name:
        raise InputError(
            f"No images in {uri}. Specify an image or a directory of images ({', '.join(IMAGE_SUFFIXES)})."
        )
    return files_by_name


def _matches_frame_stride(file: FileInfo, frame_stride: int) -> bool:
    file_uri, frame_index = parse_frame_uri(file.uri)
    return not is_video(file_uri) or (frame_index or 0) % frame_stride == 0


def _exclude_label_directories(files: list[FileInfo]) -> list[FileInfo]:
    """Drop the label directories of each dataset root and each prediction output directory."""
    root_markers = ("/predictions.json", *(f"/{name}/" for name in IMAGE_DIRECTORY_NAMES))
    directories = {file.path.rpartition("/")[0] for file in files}
    paths = [f"/{directory.lower()}/" for directory in directories]
    paths += [f"/{file.path}" for file in files if file.path.endswith(".json")]
    roots = {path.partition(marker)[0] for path in paths for marker in root_markers if marker in path}
    label_directory_names = (*LABEL_DIRECTORY_NAMES, "segmentationobject")
    label_prefixes = tuple(f"{root.lower()}/{name}/" for root in roots for name in label_directory_names)
    return [file for file in files if not f"/{file.path.lower()}".startswith(label_prefixes)]


def _exclude_masks_by_name(files: list[FileInfo]) -> list[FileInfo]:
    """Drop files such as `x_mask.png` whose image `x` is also in `files`."""
    masks = {file for file in files if has_mask_filename(file.path)}
    if not masks:
        return files
    image_base_names = {
        strip_file_type_affixes(strip_extension(file.path)) for file in files if is_image(file) and file not in masks
    }
    return [
        file
        for file in files
        if file not in masks or strip_file_type_affixes(strip_extension(file.path)) not in image_base_names
    ]


def assign_output_names(files: Iterable[FileInfo]) -> dict[str, FileInfo]:
    """Key each file by its path without the extension.

    Names that would collide, also on a case-insensitive file system, keep the extension or get a numeric suffix.
    """
    stems_and_files = [(file.path.rpartition(".")[0] or file.path, file) for file in files]
    name_counts = Counter(name.casefold() for path_stem, file in stems_and_files for name in {path_stem, file.path})
    files_by_name = {}
    assigned_names = set()
    for path_stem, file in stems_and_files:
        base_name = file.path if name_counts[path_stem.casefold()] > 1 else path_stem
        name = base_name
        suffix_number = 1
        while name.casefold() in assigned_names:
            suffix_number += 1
            name = f"{base_name}~{suffix_number}"
        assigned_names.add(name.casefold())
        files_by_name[name] = file
    return files_by_name


def remove_non_utf8_names(files_by_name: dict[str, FileInfo]) -> list[str]:
    """Remove the files whose URIs are not valid UTF-8, which tables cannot store. Return one message per file."""
    messages = []
    for name, file in list(files_by_name.items()):
        escaped_uri = file.uri.encode(errors="backslashreplace").decode()
        if escaped_uri != file.uri:
            del files_by_name[name]
            messages.append(f"{escaped_uri} has a name that is not UTF-8; rename it")
    return messages
