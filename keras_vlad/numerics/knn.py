"""Exact k-nearest-neighbor search by cosine similarity, in bounded memory."""

import numpy as np

from keras_vlad.core.errors import InputError

_QUERY_BLOCK_SIZE = 512
_FIRST_BLOCK_SCORES = 2**10
_MAX_BLOCK_SCORES = 2**21
_MAX_BLOCK_VALUES = 2**24

Neighbors = tuple[np.ndarray, np.ndarray]
"""Scores and database indices, each with one row per query."""


def find_nearest_neighbors(queries: np.ndarray, database: np.ndarray, top: int) -> Neighbors:
    """Finds the database vectors with the highest dot product with each query, in descending order.

    Args:
        queries: `(q, dim)` unit vectors.
        database: `(n, dim)` unit vectors. They are read in blocks, so they may be float16 or memory-mapped.
        top: Maximum number of neighbors.

    Returns:
        Float32 scores and their indices, both `(q, min(top, n))`. A NaN descriptor ranks last, at `-inf`.
    """
    if top < 1:
        raise InputError(f"`top` must be at least 1. Received: top={top}.")
    if queries.ndim != 2 or queries.shape[1:] != database.shape[1:]:
        shapes = f"{queries.shape} and {database.shape}"
        raise InputError(f"Expected `queries` (q, dim) and `database` (n, dim). Received: {shapes}.")
    top, query_count = min(top, len(database)), max(len(queries), 1)
    scores = np.full((len(queries), top), -np.inf, np.float32)
    indices = np.tile(np.arange(top), (len(queries), 1))
    max_block_size = _MAX_BLOCK_SCORES // min(query_count, _QUERY_BLOCK_SIZE)
    max_block_size = min(max_block_size, _MAX_BLOCK_VALUES // database.shape[1] + 1)
    start, stop = 0, max(top, min(_FIRST_BLOCK_SCORES // query_count, max_block_size))
    while start < len(database):
        block = np.asarray(database[start:stop], np.float32)
        for first_query in range(0, len(queries), _QUERY_BLOCK_SIZE):
            batch = slice(first_query, first_query + _QUERY_BLOCK_SIZE)
            block_scores = np.asarray(queries[batch], np.float32) @ block.T
            if start:
                candidates = _append_candidates(scores[batch], indices[batch], block_scores, start)
            else:
                block_indices = np.broadcast_to(np.arange(len(block)), block_scores.shape)
                candidates = np.fmax(block_scores, -np.inf), block_indices
            scores[batch], indices[batch] = take_top(candidates[0], top, *candidates)
        # The block size doubles, so that few scores of a block exceed the current top and need sorting.
        start, stop = stop, stop + min(stop, max_block_size)
    return scores, indices


def _append_candidates(scores: np.ndarray, indices: np.ndarray, block: np.ndarray, offset: int) -> Neighbors:
    """Appends the scores in `block` that exceed the lowest of the sorted `scores`, padded with `-inf`."""
    queries, columns = np.divmod(np.flatnonzero(block > scores[:, -1:]), block.shape[1])
    slots = np.arange(len(queries)) - np.searchsorted(queries, queries)
    new_scores = np.full((len(block), slots.max(initial=-1) + 1), -np.inf, np.float32)
    new_indices = np.zeros(new_scores.shape, int)
    new_scores[queries, slots], new_indices[queries, slots] = block[queries, columns], offset + columns
    return np.hstack([scores, new_scores]), np.hstack([indices, new_indices])


def take_top(keys: np.ndarray, top: int, *arrays: np.ndarray) -> list[np.ndarray]:
    """Returns the values of `(q, k)` `arrays` at the `top` largest `keys` of each row, in stable order."""
    order = np.argsort(-keys, axis=1, kind="stable")[:, :top]
    return [np.take_along_axis(array, order, axis=1) for array in arrays]
