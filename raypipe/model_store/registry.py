"""The model registry: immutable versions, and an index file that is updated only by compare-and-swap.

All files of a version are written before the index refers to them, so a crash at any point leaves it consistent.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, TypedDict
from uuid import uuid4

from pydantic import BaseModel

from raypipe.errors import InputError
from raypipe.storage import filesystem
from raypipe.storage.versioned_json import parse_versioned_json
from raypipe.utils.formatting import format_item_list

FORMAT_VERSION = 1
# Without an index, these entries show that a directory has another use.
_CONFLICTING_ENTRY_NAMES = {"unfinished", "run.json", "model.json", "lease.json"}


class NewImageCounts(BaseModel):
    """The number of training images that are new since the parent version. Stored in `registry.json`."""

    labeled: int
    unlabeled: int


class DriftMetrics(BaseModel):
    """How far new images are from earlier images in the model's embedding space. Stored in `registry.json`."""

    images: int  # number of new images that were sampled
    distance: float  # median nearest-neighbour distance from new to earlier images, over that among earlier images
    unfamiliar: float  # outlier fraction of the new images
    confidence: float  # mean prediction confidence on the new images
    earlier_confidence: float  # mean prediction confidence on the earlier images


class ModelVersion(BaseModel):
    """One entry of the index. The field names and the `verdict` values are stored in `registry.json`."""

    version: int = 0  # 1-based version number; assigned by `Registry.add_version`
    path: str  # version directory, relative to the registry
    created: str
    # Promotion status. "outrun" means superseded: another version became current while this one was training.
    verdict: Literal["promoted", "rejected", "outrun"]
    reason: str
    parent: int | None = None  # the version that was current when this one was started
    held_out: str | None = None  # directory of the evaluation set that it was scored on, relative to the registry
    scores: dict[str, Any] | None = None  # a `ScoreSummary`; this package cannot import `metrics`
    bar: dict[str, float] = {}  # baseline metrics: the maximum of each metric over this version and its ancestors
    new: NewImageCounts | None = None
    drift: DriftMetrics | None = None
    listing: str | None = None  # listing digest: of the dataset's file names, sizes and ETags; set by `retrain`
    content: str | None = None  # content digest: of the training samples
    gate_seconds: float = 0  # duration of the promotion check


class VersionInfo(TypedDict):
    """The documented representation of a version, as returned by `raypipe.registry`."""

    version: int
    status: Literal["current", "earlier", "rejected"]
    current: bool
    created: str
    reason: str
    parent: int | None
    scores: dict[str, Any] | None
    new: dict[str, int] | None
    drift: dict[str, float] | None
    uri: str


class RegistryIndex(BaseModel):
    """The content of `registry.json`."""

    format_version: int = FORMAT_VERSION
    current: int | None = None  # number of the current version
    held_out: str | None = None  # directory of the evaluation set, relative to the registry
    versions: list[ModelVersion] = []

    def get_version(self, number: int | None) -> ModelVersion | None:
        return self.versions[number - 1] if number and 0 < number <= len(self.versions) else None

    def get_current_version(self) -> ModelVersion | None:
        return self.get_version(self.current)

    def get_ancestor_numbers(self) -> set[int]:
        """Return the numbers of the current version's ancestors."""
        numbers = set()
        version = self.get_current_version()
        while version and (version := self.get_version(version.parent)):
            numbers.add(version.version)
        return numbers

    def build_version_info(self, version: ModelVersion, registry_uri: str) -> VersionInfo:
        is_current = version.version == self.current
        status: Literal["current", "earlier", "rejected"]
        if is_current:
            status = "current"
        elif version.verdict == "promoted":
            status = "earlier"
        else:
            status = "rejected"
        return VersionInfo(
            version=version.version,
            status=status,
            current=is_current,
            created=version.created,
            reason=version.reason,
            parent=version.parent,
            scores=version.scores,
            new=version.new.model_dump() if version.new else None,
            drift=version.drift.model_dump() if version.drift else None,
            uri=f"{registry_uri}/{version.path}",
        )


@dataclass(frozen=True)
class Registry:
    """A model registry in a local directory or under an S3 prefix. Concurrent processes can use it safely."""

    uri: str

    @property
    def index_uri(self) -> str:
        return f"{self.uri}/registry.json"

    @property
    def unfinished_runs_directory(self) -> str:
        return f"{self.uri}/unfinished"

    def exists(self) -> bool:
        return filesystem.is_file(self.index_uri)

    def create(self) -> None:
        """Write an empty index, unless the registry already exists."""
        if self.exists():
            return
        files, directory_names = filesystem.list_directory(self.uri)
        conflicting_names = {*directory_names, *(file.path for file in files)} & _CONFLICTING_ENTRY_NAMES
        if conflicting_names and not self.exists():  # another process may have created it since the first check
            title = f"{self.uri} is not a registry, and contains"
            raise InputError(format_item_list(title, sorted(conflicting_names), "Choose an empty directory."))
        if filesystem.is_s3(self.uri):
            self._validate_conditional_writes()
        filesystem.compare_and_swap(self.index_uri, None, RegistryIndex().model_dump_json(indent=2).encode())

    def read_index(self) -> RegistryIndex:
        index, _ = self._read_index_with_etag()
        return index

    def require_current_version(self) -> ModelVersion:
        """Return the current version, or raise `InputError` if the registry is empty."""
        current_version = self.read_index().get_current_version()
        if current_version is None:
            raise InputError(f"The registry {self.uri} has no model yet. Use `raypipe retrain` or `registry add`.")
        return current_version

    def get_version_directory(self, version: ModelVersion) -> str:
        return f"{self.uri}/{version.path}"

    def copy_version_files(self, source_uris_by_path: dict[str, str]) -> str:
        """Copy files into a new, uniquely named version directory, and return its path relative to the registry."""
        version_path = f"versions/{generate_unique_name()}"
        for path, source_uri in source_uris_by_path.items():
            filesystem.write_bytes(f"{self.uri}/{version_path}/{path}", filesystem.read_bytes(source_uri), durable=True)
        return version_path

    def add_version(self, candidate: ModelVersion, base_index: RegistryIndex) -> tuple[RegistryIndex, ModelVersion]:
        """Append a candidate to the index, and return the new index and the numbered version.

        A promoted candidate becomes current, unless the current version or the evaluation set has changed since
        `base_index`, against which it was checked.
        """

        def append_candidate(index: RegistryIndex) -> ModelVersion:
            for existing_version in index.versions:
                if existing_version.path == candidate.path:
                    return existing_version
            version = candidate.model_copy(update={"version": len(index.versions) + 1})
            if index.current != base_index.current or index.held_out != base_index.held_out:
                version.verdict = "outrun"
                version.reason = "the registry changed while it was made"
            else:
                index.held_out = candidate.held_out
                if version.verdict == "promoted":
                    index.current = version.version
            index.versions.append(version)
            return version

        return self._update_index(append_candidate)

    def roll_back(self, target_number: int | None) -> tuple[RegistryIndex, ModelVersion]:
        """Make version `target_number` current, or by default the parent of the current version."""
        current_version = self.require_current_version()
        base_index = self.read_index()
        target_version = base_index.get_version(current_version.parent if target_number is None else target_number)
        if target_version is None:
            if target_number is None:
                cause = f"Version {current_version.version} has no parent version"
            else:
                cause = f"There is no version {target_number}"
            raise InputError(f"{cause}. Specify one of 1 to {len(base_index.versions)} with --to.")

        def set_current_version(index: RegistryIndex) -> ModelVersion:
            if index.current not in (current_version.version, target_version.version):
                raise InputError(f"Version {index.current} has just become current. List the versions, and try again.")
            index.current = target_version.version
            return target_version

        return self._update_index(set_current_version)

    def _update_index(self, update: Callable[[RegistryIndex], ModelVersion]) -> tuple[RegistryIndex, ModelVersion]:
        """Apply `update` in a compare-and-swap loop.

        It must be idempotent: it runs again after a concurrent write, and also if the S3 response was lost.
        """
        while True:
            index, etag = self._read_index_with_etag()
            version = update(index)
            if filesystem.compare_and_swap(self.index_uri, etag, json.dumps(index.model_dump(), indent=2).encode()):
                return index, version

    def _read_index_with_etag(self) -> tuple[RegistryIndex, str | None]:
        content, etag = filesystem.read_with_etag(self.index_uri)
        if content is None:
            raise InputError(f"There is no registry in {self.uri}. `raypipe retrain` or `registry add` creates one.")
        return RegistryIndex.model_validate(parse_versioned_json(self.index_uri, content, FORMAT_VERSION)), etag

    def _validate_conditional_writes(self) -> None:
        """Raise `InputError` if the S3 server accepts a write whose precondition is false."""
        probe_uri = f"{self.uri}/.{generate_unique_name()}"
        filesystem.write_bytes(probe_uri, b"")
        ignores_preconditions = filesystem.compare_and_swap(probe_uri, None, b"") or filesystem.compare_and_swap(
            probe_uri, '"0"', b""
        )
        filesystem.remove_obsolete_files([probe_uri])
        if ignores_preconditions:
            raise InputError(
                f"The server of {self.uri} ignores conditional writes, which a registry needs. Upgrade it."
            )


def generate_unique_name() -> str:
    """Return a name that sorts by creation time and does not collide between processes."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid4().hex[:8]}"
