"""Active learning: select images that represent many uncertain images and are unlike the labelled ones."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raypipe.data.images.preprocessing import PreprocessedImage
from raypipe.inference.segmenter import Segmenter

MAX_CROP_SIZE = 768  # at the network's input scale; a larger image is represented by its centre crop


def crop_center(image: PreprocessedImage, crop_size: int) -> PreprocessedImage:
    """Return the centre crop of at most `crop_size` pixels in height and width."""
    height, width = image.pixels.shape[:2]
    crop_height = min(crop_size, height)
    crop_width = min(crop_size, width)
    return image.crop((height - crop_height) // 2, (width - crop_width) // 2, crop_height, crop_width)


def compute_uncertainty_and_embedding(segmenter: Segmenter, image: PreprocessedImage) -> tuple[float, np.ndarray]:
    """Return the model's uncertainty on `image` in [0, 1], and the L2-normalised mean of its deepest features."""
    tile_embeddings: list[Tensor] = []

    def record_embeddings(_module: object, _inputs: object, output: Tensor | dict[int, Tensor]) -> None:
        features = output[max(output)] if isinstance(output, dict) else output
        tile_embeddings.append(features.float().mean((2, 3)))

    with segmenter.network.deepest_layer().register_forward_hook(record_embeddings):
        confidence = segmenter.compute_confidence(crop_center(image, MAX_CROP_SIZE))
    embedding = F.normalize(torch.cat(tile_embeddings).mean(0), dim=0)
    return 1 - confidence, embedding.cpu().numpy()


def select_samples(
    uncertainty: np.ndarray, embeddings: np.ndarray, labeled_embeddings: np.ndarray, count: int
) -> list[int]:
    """Select up to `count` candidates by greedy facility location, and return their indices in order of selection.

    A candidate's gain is its own uncertainty times the uncertainty-weighted similarity that it adds to that of the
    labelled and selected images. So an outlier has a low gain, and a duplicate of a selected image has none.

    Args:
        uncertainty: The uncertainty (N,) of each candidate.
        embeddings: The embeddings (N, D) of the candidates.
        labeled_embeddings: The embeddings (M, D) of the images that already have labels.
        count: Number of candidates to select.
    """
    candidate_count = len(embeddings)
    all_embeddings = np.concatenate([embeddings, labeled_embeddings]).astype(float)
    squared_norms = (all_embeddings**2).sum(1)
    cross_terms = 2 * all_embeddings @ all_embeddings[:candidate_count].T
    squared_distances = np.maximum(0, squared_norms[:, None] + squared_norms[:candidate_count] - cross_terms)
    similarity = np.exp(-squared_distances / (np.median(squared_distances) or 1))
    coverage = similarity[candidate_count:].max(0, initial=0)
    selected_indices: list[int] = []
    for _ in range(min(count, candidate_count)):
        gains = uncertainty * (np.maximum(0, similarity[:candidate_count] - coverage) @ uncertainty)
        gains[selected_indices] = -1
        best_index = int(gains.argmax())
        selected_indices.append(best_index)
        coverage = np.maximum(coverage, similarity[best_index])
    return selected_indices
