"""Detect near-duplicate images: re-encoded, resized, brightened, flipped or rotated by a multiple of 90 degrees."""

from collections.abc import Iterable

import cv2
import numpy as np

from raypipe.utils.graph import label_connected_components

FINGERPRINT_SIZE = 48  # width and height of a fingerprint, in pixels
COMPARISON_BATCH_SIZE = 128  # images
# Cosine similarity, which approximates the fraction of the textured area that agrees. Unrelated images are near 0.
SIMILARITY_THRESHOLD = 0.85
NOISE_FLOOR = 0.01  # fraction of the intensity range; rounding and compression errors lie below it


def compute_fingerprint(pixels: np.ndarray) -> bytes:
    """Compute a high-pass filtered thumbnail with local contrast normalisation, as int8 values.

    All images from one instrument share its shading, border and information bar. The normalisation keeps those
    few strong edges from dominating the texture of the specimen.
    """
    thumbnail = cv2.resize(pixels[..., :3], (FINGERPRINT_SIZE, FINGERPRINT_SIZE), interpolation=cv2.INTER_AREA).astype(
        np.float32
    )
    grayscale = np.atleast_3d(thumbnail).mean(2)
    high_pass = (grayscale - cv2.GaussianBlur(grayscale, (0, 0), 1)) / (np.ptp(grayscale) or np.inf)
    high_pass /= np.sqrt(cv2.GaussianBlur(high_pass**2, (0, 0), 1) + NOISE_FLOOR**2)
    return (40 * high_pass).round().astype(np.int8).tobytes()


def stack_fingerprints(fingerprints: Iterable[bytes]) -> np.ndarray:
    """Stack fingerprints as unit-length rows. A constant image gives a zero vector, which matches nothing."""
    vectors = (
        np.frombuffer(b"".join(fingerprints), np.int8)
        .reshape(-1, FINGERPRINT_SIZE * FINGERPRINT_SIZE)
        .astype(np.float32)
    )
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)


def find_duplicates(query_fingerprint: bytes, reference_vectors: np.ndarray) -> np.ndarray:
    """Return a boolean array that marks the rows of `reference_vectors` that are near-duplicates of the query."""
    return _compute_match_matrix(stack_fingerprints([query_fingerprint]), reference_vectors)[0]


def _compute_match_matrix(query_vectors: np.ndarray, reference_vectors: np.ndarray) -> np.ndarray:
    """Return a (queries, references) array that marks the pairs that match under any of the 8 dihedral transforms."""
    thumbnails = query_vectors.reshape(-1, FINGERPRINT_SIZE, FINGERPRINT_SIZE)
    transformed = np.stack(
        [np.rot90(batch, rotation, (1, 2)) for batch in (thumbnails, thumbnails.mT) for rotation in range(4)]
    )
    is_match = transformed.reshape(-1, FINGERPRINT_SIZE**2) @ reference_vectors.T > SIMILARITY_THRESHOLD
    return is_match.reshape(8, len(query_vectors), len(reference_vectors)).any(0)


def group_duplicates(fingerprints: list[bytes], *key_columns: list[str | None]) -> list[int]:
    """Return a group id for each image.

    Near-duplicates share a group, and so do images with an equal key, other than None, in any of `key_columns`.
    """
    vectors = stack_fingerprints(fingerprints)
    key_edges = []
    for keys in key_columns:
        first_index_by_key: dict[str, int] = {}
        for index, key in enumerate(keys):
            if key is not None:
                key_edges.append((index, first_index_by_key.setdefault(key, index)))
    group_ids = label_connected_components(np.array(key_edges, int).reshape(-1, 2).T, len(vectors))
    for start in range(0, len(vectors), COMPARISON_BATCH_SIZE):
        stop = start + COMPARISON_BATCH_SIZE
        batch_group_ids = group_ids[start:stop]
        # The many frames of one video already share a group, so they need not be compared with each other.
        has_several_groups = (batch_group_ids != batch_group_ids[0]).any()
        candidate_indices = np.flatnonzero((group_ids[:stop] != batch_group_ids[0]) | has_several_groups)
        rows, columns = np.nonzero(_compute_match_matrix(vectors[start:stop], vectors[candidate_indices]))
        group_edges = np.stack([batch_group_ids[rows], group_ids[candidate_indices[columns]]])
        group_ids = label_connected_components(group_edges, len(vectors))[group_ids]
    return group_ids.tolist()
