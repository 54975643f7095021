"""Average precision, by the protocol of the Oxford, Paris and Holidays benchmarks."""

from collections.abc import Sequence

import numpy as np

from keras_vlad.metrics.recall import Ranking, is_valid_score
from keras_vlad.numerics.knn import find_nearest_neighbors

_MAX_SCORES_PER_BATCH = 2**21


def compute_average_precisions(
    queries: np.ndarray,
    database: np.ndarray,
    positives: Sequence[np.ndarray],
    ignored: Sequence[np.ndarray],
    *,
    top: int = 5,
) -> tuple[np.ndarray, Ranking]:
    """Returns each query's trapezoidal area under its precision-recall curve, and its `top` results.

    Args:
        queries: `(q, dim)` unit vectors. A NaN or zero vector has an average precision of 0.
        database: `(n, dim)` unit vectors. NaN vectors are ignored.
        positives: Each query's relevant database indices. With none, its average precision is NaN.
        ignored: The database indices to remove from each query's ranking.
        top: The number of results to return per query.
    """
    precisions, ranking = np.zeros(len(queries)), Ranking.create_empty(len(queries), top)
    batch_size = max(1, _MAX_SCORES_PER_BATCH // len(database))
    for start in range(0, len(queries), batch_size):
        neighbors = find_nearest_neighbors(queries[start : start + batch_size], database, len(database))
        for query, (scores, indices) in enumerate(zip(*neighbors, strict=True), start):
            is_ranked = is_valid_score(scores) & ~np.isin(indices, ignored[query])
            is_correct = np.isin(indices[is_ranked], positives[query])
            if is_ranked.any():
                precisions[query] = _integrate_precision(np.flatnonzero(is_correct))
            ranking.set_results(query, indices[is_ranked], scores[is_ranked], is_correct)
    return precisions, ranking


def _integrate_precision(ranks: np.ndarray) -> float:
    """Returns the average precision of a ranking whose positives are at the zero-based `ranks`."""
    if not len(ranks):
        return np.nan
    prior_hits = np.arange(len(ranks))
    precision_before = np.where(ranks == 0, 1, prior_hits / np.maximum(ranks, 1))
    return float(np.mean((precision_before + (prior_hits + 1) / (ranks + 1)) / 2))
