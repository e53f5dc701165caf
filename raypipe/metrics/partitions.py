"""Compare two partitions of the same pixels: adjusted Rand index and variation of information."""

import numpy as np
from skimage.measure import label


def label_segments(class_indices: np.ndarray) -> np.ndarray:
    """Assign an id to each 4-connected component of each class. The whole background is segment 0."""
    return label(class_indices, connectivity=1)


def compute_contingency_table(
    first_ids: np.ndarray, second_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the non-zero entries of the contingency table as three arrays: first id, second id and pixel count."""
    first_ids = first_ids.ravel()
    second_ids = second_ids.ravel()
    # Segments have long runs of equal ids, so sorting the runs is much faster than sorting the pixels.
    differs_from_previous = (first_ids[1:] != first_ids[:-1]) | (second_ids[1:] != second_ids[:-1])
    run_starts = np.flatnonzero(np.concatenate([[True], differs_from_previous]))
    run_lengths = np.diff(run_starts, append=first_ids.size)
    second_id_count = int(second_ids.max()) + 1
    run_keys = first_ids[run_starts].astype(np.int64) * second_id_count + second_ids[run_starts]
    pair_keys, pair_indices = np.unique(run_keys, return_inverse=True)
    return pair_keys // second_id_count, pair_keys % second_id_count, np.bincount(pair_indices, weights=run_lengths)


def compare_partitions(true_ids: np.ndarray, predicted_ids: np.ndarray) -> tuple[float, float]:
    """Return the adjusted Rand index and the variation of information (split plus merge, in bits) of segment ids."""
    pair_true_ids, pair_predicted_ids, joint_sizes = compute_contingency_table(true_ids, predicted_ids)
    true_sizes = _compute_marginal_sizes(pair_true_ids, joint_sizes)
    predicted_sizes = _compute_marginal_sizes(pair_predicted_ids, joint_sizes)

    true_pair_count = _count_pixel_pairs(true_sizes)
    predicted_pair_count = _count_pixel_pairs(predicted_sizes)
    expected_index = true_pair_count * predicted_pair_count / max(1.0, true_ids.size * (true_ids.size - 1.0))
    max_index = (true_pair_count + predicted_pair_count) / 2
    are_identical = len(joint_sizes) == len(true_sizes) == len(predicted_sizes)
    ari = 1.0 if are_identical else (_count_pixel_pairs(joint_sizes) - expected_index) / (max_index - expected_index)

    vi = 2 * _compute_entropy(joint_sizes) - _compute_entropy(true_sizes) - _compute_entropy(predicted_sizes)
    return float(ari), max(0.0, vi)


def _compute_marginal_sizes(segment_ids: np.ndarray, joint_sizes: np.ndarray) -> np.ndarray:
    sizes = np.bincount(segment_ids, weights=joint_sizes)
    return sizes[sizes > 0]


def _count_pixel_pairs(sizes: np.ndarray) -> float:
    """Count the ordered pairs of pixels that lie in the same segment."""
    return (sizes * (sizes - 1)).sum()


def _compute_entropy(sizes: np.ndarray) -> float:
    probabilities = sizes / sizes.sum()
    return float(-(probabilities * np.log2(probabilities)).sum())
