"""The output directory (`--out`) of `weak-label`: a dataset that `train` accepts, with the tables of `predict`."""

import glob
import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raypipe.data.images.io import DecodedImage, copy_image, decode_image
from raypipe.data.images.multiframe import FRAME_INDEX_DIGITS, parse_frame_uri
from raypipe.data.labels.metadata import read_dataset_json
from raypipe.data.labels.naming import normalize_path, strip_extension
from raypipe.data.labels.schema import LabelClass
from raypipe.errors import InputError
from raypipe.results.output_directory import OutputDirectory
from raypipe.storage import filesystem
from raypipe.storage.output_checks import find_existing_files, validate_no_conflicts
from raypipe.utils.formatting import format_item_list
from raypipe.visualization.overlay import LabelMaps

STATE_FILENAME = "weak-label.json"
CONTACT_SHEET_FILENAME = "contact-sheet.png"
DATASET_SUBDIRECTORIES = ("images", "masks", "objects")


@dataclass(frozen=True)
class WeakLabelDirectory(OutputDirectory):
    """A weakly labelled dataset. Finished labels are never overwritten, because the user may have corrected them."""

    def validate_for_labeling(self, names: Iterable[str]) -> None:
        """Raise `InputError` if labelling `names` would overwrite anything but an interrupted command's output."""
        if self._read_json(STATE_FILENAME) is None:
            self.validate_for_tables()
            existing_uris = find_existing_files(self.uri, (STATE_FILENAME, CONTACT_SHEET_FILENAME, "dataset.json"))
            existing_uris += [file.uri for file in self._list_dataset_files()]
            validate_no_conflicts(self.uri, existing_uris)
        # A finished label may have lost its record when the dataset was copied, and may have been corrected since.
        labeled_names = self._list_labeled_names()
        unlabeled_names = [
            name for name in read_dataset_json(self.uri).weak if normalize_path(name) not in labeled_names
        ]
        tracked_names = {*self.record_store.read_index(), *self._read_pending_names(), *unlabeled_names}
        untracked_names = {normalize_path(name).casefold() for name in names if name not in tracked_names}
        untracked_uris = [
            file.uri for file in self._list_dataset_files() if strip_extension(file.path).casefold() in untracked_names
        ]
        validate_no_conflicts(self.uri, untracked_uris)

    def delete_orphaned_records(self) -> None:
        """Delete each record whose instance id map was removed, so its image is relabelled or leaves the tables."""
        index = self.record_store.read_index()
        labeled_names = self._list_labeled_names()
        orphaned_names = {name for name in index if normalize_path(name) not in labeled_names}
        shard_uris = {entry.shard_uri for name in orphaned_names for entry in index[name]}
        self.record_store.delete_records(orphaned_names, shard_uris)

    def update_pending_names(self, names: Iterable[str] = ()) -> None:
        """Write `weak-label.json`: add `names` to the pending images, and remove those that have a record."""
        pending_names = {*self._read_pending_names(), *names} - self.record_store.read_index().keys()
        self.write_json(STATE_FILENAME, {"pending": sorted(pending_names)})

    def update_dataset_metadata(self, source_uris: dict[str, str], class_name: str | None) -> None:
        """Add images, by name, to `dataset.json` before their labels are written. The user's edits are preserved."""
        metadata = read_dataset_json(self.uri)
        metadata.classes = metadata.classes or ["background", class_name or "object"]
        metadata.weak = list(dict.fromkeys([*metadata.weak, *source_uris]))
        for name, uri in source_uris.items():
            _, frame_index = parse_frame_uri(uri)
            if frame_index is not None and not metadata.find_group(name):
                video_name, _, frame_suffix = name.rpartition("_")
                digit_pattern = "[0-9]" * FRAME_INDEX_DIGITS
                pattern = f"{glob.escape(video_name)}_{digit_pattern}{frame_suffix[FRAME_INDEX_DIGITS:]}"
                metadata.groups.setdefault(video_name, []).append(pattern)
        text = json.dumps(metadata.model_dump(exclude_defaults=True), indent=2, ensure_ascii=False)
        filesystem.write_bytes(f"{self.uri}/dataset.json", text.encode())

    def read_classes(self) -> tuple[LabelClass, ...]:
        class_names = list(read_dataset_json(self.uri).get_class_names())
        foreground_name = class_names[1] if len(class_names) > 1 else "object"
        return LabelClass(id=0, name="background", value=0), LabelClass(id=1, name=foreground_name, value=1)

    def validate_no_stale_labels(self, stale_names: list[str], reason: str) -> None:
        if stale_names:
            hint = "Choose another --out: labels are never replaced, since you may have corrected them."
            raise InputError(
                format_item_list(f"{self.uri} contains labels of these names, {reason}", stale_names, hint)
            )

    def write_image(self, name: str, source_uri: str, image: DecodedImage) -> None:
        copy_image(source_uri, f"{self.uri}/images/{name}", None if image.info_bar_rows else image.pixels)

    def read_labels(self, name: str, row_count: int) -> LabelMaps:
        instance_ids = decode_image(self.get_instance_ids_uri(name), raw_values=True).pixels[:row_count, :, 0]
        return (instance_ids > 0).view(np.uint8), instance_ids

    def _read_pending_names(self) -> list[str]:
        state = self._read_json(STATE_FILENAME) or {}
        return state.get("pending", [])

    def _list_labeled_names(self) -> set[str]:
        return {strip_extension(file.path) for file in filesystem.list_files(f"{self.uri}/objects")}

    def _list_dataset_files(self) -> list[filesystem.FileInfo]:
        return [file for name in DATASET_SUBDIRECTORIES for file in filesystem.list_files(f"{self.uri}/{name}")]
