"""Selection and connectivity of image pairs."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from keras_vlad.numerics.knn import take_top


def select_top_candidates(scores: np.ndarray, indices: np.ndarray, top: int) -> list[list[int]]:
    """Returns each query's `top` distinct `indices` by score. As in hloc, negative scores are excluded."""
    (ranked,) = take_top(scores, scores.shape[1], np.where(scores >= 0, indices, -1))
    return [[index for index in dict.fromkeys(row) if index >= 0][:top] for row in ranked.tolist()]


def find_spatial_neighbors(
    positions: np.ndarray, count: int, queries: np.ndarray | None = None
) -> list[list[int]]:
    """Returns the indices of the `count` nearest `(n, 3)` positions to each query. NaN has no neighbors.

    Without `queries`, each position is a query and is excluded from its own result.
    """
    points = positions if queries is None else queries
    valid, query_indices = (np.flatnonzero(~np.isnan(array[:, 0])) for array in (positions, points))
    neighbors: list[list[int]] = [[] for _ in points]
    if len(valid):
        ranks = range(1, min(count + 1, len(valid)) + 1)
        _, nearest = KDTree(positions[valid]).query(points[query_indices], ranks)
        for query, indices in zip(query_indices.tolist(), valid[nearest].tolist(), strict=True):
            neighbors[query] = [index for index in indices if queries is not None or index != query][:count]
    return neighbors


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Returns the connected component of each node in the undirected graph of `(m, 2)` edges."""
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def compute_component_sizes(edges: np.ndarray, node_count: int) -> list[int]:
    """Returns the sizes of the connected components, largest first."""
    return sorted(np.bincount(label_components(edges, node_count)).tolist(), reverse=True)
