"""The manifest: the immutable list of a run's samples, with the split of each."""

from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.data.labels.masks import MaskSource
from raypipe.data.labels.schema import LabelSchema
from raypipe.storage import filesystem

MANIFEST_FILENAME = "manifest.parquet"
# "held-out" is the validation split that raypipe selected. "val" is the user's, which is never trained on.
# "excluded" is a "val" image in a training group, or an unlabelled image in a validation group. It is not used.
SplitName = Literal["train", "held-out", "val", "excluded", "unlabeled"]


@dataclass(frozen=True)
class Sample:
    """One image. The field names are the columns of `manifest.parquet`."""

    uri: str
    size: int  # in bytes
    etag: str
    role: SplitName  # split
    name: str
    # Most of the remaining fields are set for labelled images only: unlabelled ones are not decoded before training.
    group: int | None = None  # id of the related images, which share a split
    mask_uri: str | None = None
    mask_etag: str | None = None
    objects_uri: str | None = None  # instance id map
    drawn: bytes | None = None  # serialised mask, rasterised from annotations
    height: int = 0
    width: int = 0
    digest: str | None = None  # hash of the image content
    fingerprint: bytes | None = None  # for near-duplicate detection
    class_pixels: list[int] | None = None  # pixel count by class index
    fold: int | None = None  # the fold that validates on this image or, if it is unlabelled, on its video or group
    weak: bool = False  # whether the label is a weak label
    mask_digest: str | None = None
    new: bool = False  # whether it is new to the model that a retraining starts from

    @property
    def mask_source(self) -> MaskSource:
        return MaskSource(str(self.mask_uri), self.objects_uri, self.drawn)


@dataclass(frozen=True)
class Manifest:
    """The samples of a run, and the label schema of their masks."""

    samples: list[Sample]
    scheme: LabelSchema  # label schema
    barred: tuple[bytes, ...] = ()  # excluded fingerprints: of other images, which must not be trained on
    shards_labeled: bool = False  # whether `samples` contains only this rank's shard of the training split

    def is_sharded(self, sample: Sample) -> bool:
        """Return whether only one rank has `sample`. All other samples are replicated on every rank."""
        return sample.mask_uri is None or (self.shards_labeled and sample.role == "train")

    def filter_by_split(self, *splits: SplitName) -> list[Sample]:
        return [sample for sample in self.samples if sample.role in splits]

    def select_fold(self, fold: int | None) -> "Manifest":
        """Return a manifest in which the samples of `fold` are validation samples or, if unlabelled, excluded."""
        if fold is None:
            return self
        samples = [
            replace(sample, role="held-out" if sample.mask_uri else "excluded") if sample.fold == fold else sample
            for sample in self.samples
        ]
        return replace(self, samples=samples)

    def get_validation_samples(self) -> list[Sample]:
        """Return the validation samples, sorted by content digest so that any prefix is an unbiased subset.

        Samples with weak labels are included only if none has ground truth.
        """
        validation_samples = self.filter_by_split("held-out") or self.filter_by_split("val")
        ground_truth_samples = [sample for sample in validation_samples if not sample.weak]
        return sorted(ground_truth_samples or validation_samples, key=lambda sample: str(sample.digest))

    def write(self, directory: str) -> None:
        filesystem.write_bytes(f"{directory}/{MANIFEST_FILENAME}", self.to_parquet(), durable=True)

    @classmethod
    def read(cls, directory: str) -> "Manifest":
        return cls.from_parquet(filesystem.read_bytes(f"{directory}/{MANIFEST_FILENAME}"))

    @classmethod
    def read_if_exists(cls, directory: str) -> "Manifest | None":
        return cls.read(directory) if filesystem.is_file(f"{directory}/{MANIFEST_FILENAME}") else None

    def to_parquet(self) -> bytes:
        table = pa.Table.from_pylist([vars(sample) for sample in self.samples])
        sink = pa.BufferOutputStream()
        fingerprints_hex = " ".join(fingerprint.hex() for fingerprint in self.barred)
        metadata = {"scheme": self.scheme.model_dump_json(), "barred": fingerprints_hex}
        pq.write_table(table.replace_schema_metadata(metadata), sink)
        return sink.getvalue().to_pybytes()

    @classmethod
    def from_parquet(cls, content: bytes) -> "Manifest":
        table = pq.ParquetFile(pa.BufferReader(content)).read()
        samples = [Sample(**row) for row in table.to_pylist()]
        label_schema = LabelSchema.model_validate_json(table.schema.metadata[b"scheme"])
        fingerprints_hex = table.schema.metadata.get(b"barred", b"").decode()
        excluded_fingerprints = tuple(bytes.fromhex(hex_string) for hex_string in fingerprints_hex.split())
        return cls(samples, label_schema, excluded_fingerprints)
