"""Checks of an output directory before a command writes to it or resumes from it. Each raises `InputError`."""

from collections.abc import Iterable, Mapping, Sequence

from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_item_list


def find_existing_files(directory: str, relative_paths: Iterable[str]) -> list[str]:
    """Return the URIs of those `relative_paths` that are files in `directory`."""
    uris = [f"{directory}/{path}" for path in relative_paths]
    return [uri for uri in uris if filesystem.is_file(uri)]


def validate_not_file(directory: str, option_name: str = "--out") -> None:
    """Reject an output directory that is an existing file. `option_name` is used in the message."""
    if filesystem.is_file(directory):
        raise InputError(f"{option_name} {directory} is a file. Specify a directory.")


def validate_empty_directory(directory: str) -> None:
    """Reject an output directory that is a file or contains one. Hidden files are ignored."""
    if filesystem.is_file(directory) or filesystem.list_files(directory):
        raise InputError(f"--out {directory} must be a new or empty directory.")


def validate_no_conflicts(directory: str, conflicting_uris: Sequence[str]) -> None:
    """Reject `directory` if there are `conflicting_uris`: files that the command did not write but would overwrite."""
    if conflicting_uris:
        title = f"This command would overwrite files in {directory} that it did not write, so data could be lost"
        raise InputError(format_item_list(title, conflicting_uris, "Choose another --out."))


def validate_same_run_spec(
    directory: str, content_name: str, stored_spec: Mapping[str, object], run_spec: Mapping[str, object]
) -> None:
    """Reject resuming from `directory` with other settings than those stored in it.

    Args:
        directory: The output directory.
        content_name: What it contains, such as "run" or "sweep", for the message.
        stored_spec: The stored `request`. A key that it lacks was added by a later release, and is not compared.
        run_spec: The settings of the current command.
    """
    differences = [
        f"{key} was {stored_spec[key]}, and is now {value}"
        for key, value in run_spec.items()
        if key in stored_spec and stored_spec[key] != value
    ]
    if differences:
        title = f"{directory} contains a {content_name} with other settings"
        hint = "Choose another --out, or repeat the first command to resume it."
        raise InputError(format_item_list(title, differences, hint))
