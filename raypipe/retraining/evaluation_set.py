"""The evaluation set: a registry's copy of the validation images, which later changes to the dataset cannot affect."""

from dataclasses import dataclass, replace
from io import BytesIO

import numpy as np

from raypipe.data.datasets.manifest import Manifest, Sample
from raypipe.data.images.calibration import PixelSize
from raypipe.data.images.io import DecodedImage, read_image
from raypipe.data.labels.masks import read_mask
from raypipe.data.labels.schema import LabelSchema
from raypipe.inference.segmenter import Segmenter, load
from raypipe.metrics.scores import ScoreSummary, aggregate_metrics
from raypipe.model_store.locator import get_pre_refit_model_uri, overlaps_training_set
from raypipe.storage import filesystem


@dataclass(frozen=True)
class EvaluationSet:
    """A directory with a manifest and one `.npz` file per sample.

    The stored arrays are `pixels`, `truth` (class indices), `objects` (instance ids, for object labels only) and
    `pixel_size` (in micrometres; 0 if unknown).
    """

    directory: str

    def write_samples(self, samples: list[Sample], schema: LabelSchema, crop_bottom: int) -> None:
        for sample in samples:
            image = read_image(sample.uri, crop_bottom)
            mask = read_mask(sample.mask_source).crop_to_height(sample.height)
            arrays = {"pixels": image.pixels, "truth": schema.to_class_indices(mask)}
            if schema.label_kind == "objects":
                arrays["objects"] = schema.to_instance_ids(mask).astype(np.int32)
            pixel_size = image.pixel_size.micrometres if image.pixel_size else 0
            with (
                filesystem.atomic_write(self._get_sample_uri(sample), durable=True) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                np.savez_compressed(file, allow_pickle=False, pixel_size=pixel_size, **arrays)
        Manifest(samples, schema).write(self.directory)

    def read_samples(self) -> list[Sample]:
        return Manifest.read(self.directory).samples

    def evaluate_version(self, version_directory: str) -> ScoreSummary | None:
        """Score a version's pre-refit model. Return None if it was trained on any image of this set."""
        model_uri = get_pre_refit_model_uri(version_directory)
        if overlaps_training_set(model_uri, self.read_samples()):
            return None
        return self.evaluate_model(load(model_uri))

    def evaluate_model(self, segmenter: Segmenter) -> ScoreSummary | None:
        """Score a model without checking for leakage. Return None if every pixel is ignored."""
        image_scores = []
        for sample in self.read_samples():
            arrays = np.load(BytesIO(filesystem.read_bytes(self._get_sample_uri(sample))))
            pixel_size = PixelSize(float(arrays["pixel_size"]), "registry") if arrays["pixel_size"] else None
            image = segmenter.metadata.preparation.preprocess(DecodedImage(arrays["pixels"], pixel_size), sample.uri)
            if image_score := segmenter.evaluate_image(image, arrays["truth"], arrays.get("objects")):
                image_scores.append(replace(image_score, weak=sample.weak))
        return aggregate_metrics(image_scores, segmenter.classes) if image_scores else None

    def _get_sample_uri(self, sample: Sample) -> str:
        return f"{self.directory}/{sample.digest}-{sample.mask_digest}.npz"
