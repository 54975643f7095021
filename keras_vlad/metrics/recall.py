"""Recall@N: the fraction of queries with a correct result in their top N."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.metrics.ground_truth import GroundTruth
from keras_vlad.numerics.knn import find_nearest_neighbors

_QUERY_BATCH_SIZE = 1024
_MIN_DEPTH_WITH_DATES = 1000  # The search depth that the NetVLAD authors use on Tokyo Time Machine.


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each query's top results, as three `(queries, top)` arrays. A missing result has index -1."""

    indices: np.ndarray
    scores: np.ndarray
    is_correct: np.ndarray

    @classmethod
    def create_empty(cls, query_count: int, top: int) -> Self:
        """Returns a ranking in which every result is missing."""
        shape = (query_count, top)
        return cls(np.full(shape, -1), np.full(shape, -np.inf, np.float32), np.zeros(shape, bool))

    def set_results(
        self, query: int, indices: np.ndarray, scores: np.ndarray, is_correct: np.ndarray
    ) -> None:
        """Sets the results of one `query`, truncated to the ranking's length."""
        for array, values in ((self.indices, indices), (self.scores, scores), (self.is_correct, is_correct)):
            array[query, : len(values)] = values[: array.shape[1]]

    def compute_recall(self, at: Iterable[int]) -> dict[int, float]:
        """Returns recall@N, in [0, 1], for each N in `at`."""
        return {n: float(self.is_correct[:, :n].any(axis=1).mean()) for n in at}

    def compute_coverage(self, precision: float) -> float:
        """Returns the largest fraction of queries that a top-score threshold accepts at `precision`."""
        order = np.argsort(-self.scores[:, 0], kind="stable")
        is_precise = self.is_correct[order, 0].cumsum() >= precision * np.arange(1, len(order) + 1)
        return float((np.flatnonzero(is_precise).max(initial=-1) + 1) / len(order))


def compute_recall_at_n(
    descriptors: np.ndarray, truth: GroundTruth, at: Iterable[int] = (1, 5, 10)
) -> dict[int, float]:
    """Returns recall@N, in [0, 1]. Every query counts, even one with no positive in the database.

    Args:
        descriptors: `(n, dim)` unit vectors for all images. A NaN or zero vector matches nothing.
        truth: From `Places.get_ground_truth`.
        at: The values of N.
    """
    at = tuple(at)
    return rank_queries(descriptors, truth, max(at)).compute_recall(at)


def compute_recall_logs(descriptors: np.ndarray, truth: GroundTruth, prefix: str = "") -> dict[str, float]:
    """Returns recall@1, 5 and 10 under their training log keys."""
    return {f"{prefix}recall_at_{n}": recall for n, recall in compute_recall_at_n(descriptors, truth).items()}


def rank_queries(descriptors: np.ndarray, truth: GroundTruth, top: int) -> Ranking:
    """Returns the `top` results of each query, under the protocol of `truth`."""
    if len(descriptors) != len(truth.positions):
        raise InputError(f"Expected {len(truth.positions)} descriptors. Received: {len(descriptors)}.")
    if not len(truth.queries) or not len(truth.database):
        raise InputError("Recall needs at least one query and one database image.")
    depth = top + 1  # The query may retrieve itself.
    if truth.panoramas is not None:
        depth = top * int(np.bincount(truth.panoramas).max()) + 1
    if truth.dates is not None:
        depth = max(10 * depth, _MIN_DEPTH_WITH_DATES)
    database = _gather_rows(descriptors, truth.database)
    ranking = Ranking.create_empty(len(truth.queries), top)
    with create_progress_bar("Ranking", len(truth.queries), "query") as progress:
        for start in range(0, len(truth.queries), _QUERY_BATCH_SIZE):
            queries = truth.queries[start : start + _QUERY_BATCH_SIZE]
            neighbors = find_nearest_neighbors(_gather_rows(descriptors, queries), database, depth)
            for row, (query, scores, nearest) in enumerate(zip(queries, *neighbors, strict=True), start):
                indices = truth.database[nearest]
                selected = _select_rankable(truth, query, indices, scores)[:top]
                is_correct = truth.compute_distances(query, indices[selected]) <= truth.radius
                ranking.set_results(row, indices[selected], scores[selected], is_correct)
            progress.update(len(queries))
    return ranking


def _select_rankable(truth: GroundTruth, query: int, indices: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the positions in `indices` that the protocol keeps in the ranking of `query`."""
    selected = np.flatnonzero(truth.is_rankable(query, indices) & is_valid_score(scores))
    if truth.panoramas is None:
        return selected
    _, best_views = np.unique(truth.panoramas[indices[selected]], return_index=True)
    return selected[np.sort(best_views)]


def is_valid_score(scores: np.ndarray) -> np.ndarray:
    """Returns a mask of one query's finite `scores`. It is all false for a zero descriptor."""
    is_finite = np.isfinite(scores)
    return is_finite & scores[is_finite].any()


def _gather_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `array[indices]`, as a view if `indices` are consecutive."""
    return array[indices[0] : indices[-1] + 1] if (np.diff(indices) == 1).all() else array[indices]
