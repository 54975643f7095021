"""Nearest-neighbor search over the descriptors of a store."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.threads import limit_blas_threads
from keras_vlad.index.storage.store import Store
from keras_vlad.numerics.knn import find_nearest_neighbors, take_top

CandidateFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps query indices `(q, 1)` and entry IDs `(q, k)` to a `(q, k)` mask of the allowed candidates."""

_MAX_CANDIDATES_IN_MEMORY = 2**20  # Summed over all queries.
_MAX_COMPRESSED_DEPTH = 1000
_MIN_MULTITHREADED_COST = 2**28  # In multiply-adds. Reading a stored value costs about 8.


def search_knn(
    store: Store,
    queries: np.ndarray,
    top: int,
    *,
    stop: int | None = None,
    candidate_filter: CandidateFilter | None = None,
    exact: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cosines and IDs of the nearest entries to `(q, dim)` unit vectors, as `(q, top)` arrays.

    Results are sorted best first, and padded with ID -1 and score `-inf`. `top` is clipped to the size of
    the store. Only IDs below `stop` that pass `candidate_filter` are returned, and a zero vector matches
    nothing. `exact` bypasses the compressed (IVF-PQ) index.
    """
    if top < 1:
        raise InputError(f"`top` must be at least 1. Received: top={top}")
    stop = len(store.descriptors) if stop is None else stop
    top, hidden_ids = min(top, max(stop, 1)), np.append(store.get_hidden_ids(), -1)
    top_scores, top_ids = np.full((len(queries), top), -np.inf, np.float32), np.full((len(queries), top), -1)
    pending = np.flatnonzero(queries.any(axis=1) & (stop > 0))
    depth = top + (32 if candidate_filter else min(len(hidden_ids) - 1, 32))
    while len(pending):  # Queries with too few results after filtering are repeated at a greater depth.
        use_compressed = not exact and depth < min(stop, _MAX_COMPRESSED_DEPTH)
        batch_count = min(len(pending), len(pending) * depth // _MAX_CANDIDATES_IN_MEMORY + 1)
        for batch in np.array_split(pending, batch_count):
            scores, entry_ids = _retrieve_candidates(store, queries[batch], depth, stop, use_compressed)
            is_allowed = ~np.isin(entry_ids, hidden_ids) & (entry_ids < stop)
            if candidate_filter:
                is_allowed &= candidate_filter(batch[:, None], entry_ids)
            scores, entry_ids = np.where(is_allowed, scores, -np.inf), np.where(is_allowed, entry_ids, -1)
            top_scores[batch], top_ids[batch] = take_top(scores, top, scores, entry_ids)
        pending = pending[(top_ids[pending, -1] < 0) & (depth < stop)]
        depth *= 8
    return np.minimum(top_scores, 1), top_ids


def _retrieve_candidates(
    store: Store, queries: np.ndarray, depth: int, stop: int, use_compressed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns unsorted scores and entry IDs that include the `depth` best."""
    parts, start = [], 0
    if store.compressed and use_compressed:
        parts, start = [store.compressed.search(queries, depth, store.descriptors)], store.compressed.size
    cost = (stop - start) * store.dim * (len(queries) + 8)
    with limit_blas_threads() if cost < _MIN_MULTITHREADED_COST else nullcontext():
        for first_id, block in store.descriptors.iter_blocks(start, stop):
            scores, indices = find_nearest_neighbors(queries, block, depth)
            parts.append((scores, indices + first_id))
    return np.hstack([scores for scores, _ in parts]), np.hstack([entry_ids for _, entry_ids in parts])
