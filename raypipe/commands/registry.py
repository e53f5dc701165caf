"""The `registry list`, `registry add` and `registry rollback` commands."""

import logging
from typing import Any, Literal

from raypipe.errors import InputError
from raypipe.model_store.locator import resolve_model_directory
from raypipe.model_store.registry import Registry, VersionInfo
from raypipe.storage import filesystem
from raypipe.storage.filesystem import PathOrUri

logger = logging.getLogger(__name__)


def registry(
    action: Literal["list", "add", "rollback"], uri: PathOrUri, run: PathOrUri | None = None, *, to: int | None = None
) -> Any:
    """List, add or roll back the versions of a model registry.

    Args:
        action: "list" reads all versions. "add" copies `run` into the registry, where it becomes current if it is the
            first version or passes the promotion check. "rollback" makes another version current without that check.
        uri: The registry directory or `s3://` URI. "add" creates it if it does not exist.
        run: For "add": a run directory or a model directory.
        to: For "rollback": the version number. By default, the parent of the current version.

    Returns:
        For "list", a list of all versions; for "add", the new version; for "rollback", the version that is now current.
        A version is a dict with `version`, `status` ("current", "earlier" or "rejected"), `current`, `created`,
        `reason`, `parent`, `scores`, `new`, `drift` and `uri`.

    Raises:
        InputError: The action is unknown, the registry, model or version does not exist, or the classes of `run`
            differ from those of the current version.
    """
    if action == "list":
        return _list_versions(Registry(filesystem.resolve_uri(uri)))
    model_registry = Registry(filesystem.resolve_output_uri(uri))
    if action == "rollback":
        return _roll_back_version(model_registry, to)
    if action == "add" and run is not None:
        return _add_run(model_registry, run)
    raise InputError('The actions are "list", "rollback", and "add" with a run.')


def _list_versions(model_registry: Registry) -> list[VersionInfo]:
    index = model_registry.read_index()
    return [index.build_version_info(version, model_registry.uri) for version in index.versions]


def _roll_back_version(model_registry: Registry, target_number: int | None) -> VersionInfo:
    index, version = model_registry.roll_back(target_number)
    logger.info("Version %d is current.", version.version)
    return index.build_version_info(version, model_registry.uri)


def _add_run(model_registry: Registry, run_uri: PathOrUri) -> VersionInfo:
    from raypipe.retraining.promotion import register_candidate  # imports torch, which the other actions do not need

    model_directory = resolve_model_directory(run_uri)
    model_registry.create()
    return register_candidate(model_registry, model_registry.read_index(), model_directory)
