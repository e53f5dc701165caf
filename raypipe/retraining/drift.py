"""Measure data drift between new and earlier images in the current model's embedding space."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raypipe.data.datasets.manifest import Manifest, Sample
from raypipe.data.images.preprocessing import PreprocessedImage
from raypipe.errors import ImageDecodeError
from raypipe.inference.segmenter import Segmenter
from raypipe.inference.selection import compute_uncertainty_and_embedding, crop_center
from raypipe.model_store.registry import DriftMetrics
from raypipe.storage import filesystem

MAX_NEW_IMAGES = 16
MAX_REFERENCE_IMAGES = 24
MIN_REFERENCE_IMAGES = 3
OUTLIER_PERCENTILE = 90  # of the nearest-neighbour distances among the reference images


@dataclass(frozen=True)
class _ImageFeatures:
    uncertainty: float
    embedding: np.ndarray


def measure_drift(segmenter: Segmenter, manifest: Manifest) -> DriftMetrics | None:
    """Compare centre crops of a random subset of the new images with those of the earlier (reference) images.

    Returns None if there are no new images or too few reference images.
    """
    new_samples = [sample for sample in manifest.samples if sample.new]
    new_features = _extract_features(segmenter, new_samples, MAX_NEW_IMAGES)
    if not new_features:
        return None
    reference_samples = [sample for sample in manifest.samples if not sample.new]
    reference_features = _extract_features(segmenter, reference_samples, MAX_REFERENCE_IMAGES)
    reference_count = len(reference_features)
    if reference_count < MIN_REFERENCE_IMAGES:
        return None

    embeddings = np.array([features.embedding for features in reference_features + new_features])
    pairwise_distances = np.linalg.norm(embeddings[:, None] - embeddings[:reference_count], axis=2)
    np.fill_diagonal(pairwise_distances, np.inf)
    reference_distances, new_distances = np.split(pairwise_distances.min(1), [reference_count])
    return DriftMetrics(
        images=len(new_features),
        distance=float(np.median(new_distances) / max(np.median(reference_distances), 1e-6)),
        unfamiliar=float(np.mean(new_distances > np.percentile(reference_distances, OUTLIER_PERCENTILE))),
        confidence=1 - float(np.mean([features.uncertainty for features in new_features])),
        earlier_confidence=1 - float(np.mean([features.uncertainty for features in reference_features])),
    )


def _extract_features(segmenter: Segmenter, samples: list[Sample], max_count: int) -> list[_ImageFeatures]:
    """Run the model on a seeded random subset of `samples`, skipping images that cannot be decoded."""

    def read_center_crop(sample: Sample) -> PreprocessedImage | None:
        try:
            return crop_center(segmenter.metadata.preparation.read_and_preprocess(sample.uri), segmenter.metadata.tile)
        except ImageDecodeError:
            return None

    subset = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))[:max_count]]
    with ThreadPoolExecutor(filesystem.get_reader_count(subset)) as executor:
        return [
            _ImageFeatures(*compute_uncertainty_and_embedding(segmenter, crop))
            for crop in executor.map(read_center_crop, subset)
            if crop
        ]


def format_drift(drift: DriftMetrics) -> str:
    return (
        f"Drift: the new images are {drift.distance:.1f} times as far from the earlier images as those are from each "
        f"other, and {drift.unfamiliar:.0%} of {drift.images} are outliers ({100 - OUTLIER_PERCENTILE}% is expected "
        f"without drift). The current model's confidence is {drift.confidence:.2f} on the new images, and "
        f"{drift.earlier_confidence:.2f} on the earlier images."
    )
