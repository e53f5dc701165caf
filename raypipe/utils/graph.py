"""Connected components of an undirected graph."""

import numpy as np


def label_connected_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the component id of each node, given (2, N) `edges`. Components are ordered by their lowest node."""
    if not edges.size:
        return np.arange(node_count, dtype=np.int32)
    from scipy.sparse import coo_array  # slow to import, and many commands have no edges
    from scipy.sparse.csgraph import connected_components

    adjacency = coo_array((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))
    _, component_ids = connected_components(adjacency, directed=False)
    return component_ids
