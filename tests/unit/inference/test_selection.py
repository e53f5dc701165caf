"""Selection of samples by uncertainty and diversity."""

import numpy as np

from raypipe.inference.selection import select_samples


def test_selection_takes_one_sample_per_uncertain_cluster_and_skips_labeled_clusters():
    cluster_ids = np.repeat(np.arange(4), 10)
    embeddings = np.eye(4)[cluster_ids] + np.random.default_rng(0).normal(0, 0.02, (40, 4))
    uncertainties = np.array([0.9, 0.5, 0.02, 0.9])[cluster_ids]
    labeled_embeddings = np.eye(4)[3:]
    assert cluster_ids[select_samples(uncertainties, embeddings, labeled_embeddings, 2)].tolist() == [0, 1]
    assert sorted(select_samples(uncertainties, embeddings, np.zeros((0, 4)), 99)) == list(range(40))
