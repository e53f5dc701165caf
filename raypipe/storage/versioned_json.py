"""The format-version check of stored files, and JSON files that have a `format_version` key."""

import json
from typing import Any

from raypipe.errors import InputError
from raypipe.storage import filesystem


def validate_format_version(description: str, version: int, max_version: int) -> None:
    """Raise `InputError` if `version` exceeds `max_version`. `description` names the file in the message."""
    if version > max_version:
        raise InputError(f"{description} has format {version}. Upgrade raypipe to open it.")


def read_versioned_json(uri: str, max_version: int) -> dict[str, Any]:
    """Read the file at `uri` and parse it with `parse_versioned_json`."""
    return parse_versioned_json(uri, filesystem.read_bytes(uri), max_version)


def read_versioned_json_if_exists(uri: str, max_version: int) -> dict[str, Any] | None:
    """Like `read_versioned_json`, but return None if the file is missing."""
    return read_versioned_json(uri, max_version) if filesystem.is_file(uri) else None


def read_versioned_json_if_valid(uri: str, max_version: int) -> dict[str, Any] | None:
    """Like `read_versioned_json`, but return None if the file is missing, damaged or another program's."""
    return _parse_if_valid(uri, filesystem.read_bytes(uri), max_version) if filesystem.is_file(uri) else None


def parse_versioned_json(uri: str, content: bytes, max_version: int) -> dict[str, Any]:
    """Parse `content`, which was read from `uri`.

    Raises:
        InputError: `content` is not a JSON object with a `format_version`, or the version exceeds `max_version`.
    """
    document = _parse_if_valid(uri, content, max_version)
    if document is None:
        raise InputError(f"{uri} is damaged, or raypipe did not write it. Restore it, or specify another directory.")
    return document


def write_versioned_json(uri: str, document: dict[str, Any]) -> None:
    """Atomically write `document`, which must include its `format_version`."""
    filesystem.write_bytes(uri, json.dumps(document, indent=2).encode())


def _parse_if_valid(uri: str, content: bytes, max_version: int) -> dict[str, Any] | None:
    try:
        document = json.loads(content)
        validate_format_version(uri, document["format_version"], max_version)
    except (ValueError, KeyError, TypeError):
        return None
    return document
