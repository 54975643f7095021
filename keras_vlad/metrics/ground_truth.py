"""Ground truth for place recognition, computed from positions without an all-pairs table."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True, eq=False)
class GroundTruth:
    """The protocol for scoring a ranking of places. An image is never ranked for itself.

    Args:
        positions: `(n, 3)` positions of all images, in meters.
        database, queries: Image indices.
        radius: A result is correct within this distance in meters, inclusive.
        panoramas: `(n,)` IDs. Only the best view of each panorama is ranked, as for Tokyo 24/7.
        dates: `(n,)` IDs. Images with the query's date are not ranked, as for Tokyo Time Machine.
    """

    positions: np.ndarray
    database: np.ndarray
    queries: np.ndarray
    radius: float = 25.0
    panoramas: np.ndarray | None = None
    dates: np.ndarray | None = None

    def compute_distances(self, query: np.ndarray | int, candidates: np.ndarray | int) -> np.ndarray:
        """Returns the distances in meters between the image indices `query` and `candidates`."""
        return np.linalg.norm(self.positions[query] - self.positions[candidates], axis=-1)

    def is_rankable(self, query: int, candidates: np.ndarray) -> np.ndarray:
        """Returns whether each of the image indices `candidates` may be ranked for `query`."""
        is_other = candidates != query
        return is_other if self.dates is None else is_other & (self.dates[query] != self.dates[candidates])

    def has_positive(self) -> np.ndarray:
        """Returns, for each query, whether the database contains a correct result."""
        from scipy.spatial import KDTree

        def count_neighbors(queries: np.ndarray, database: np.ndarray) -> np.ndarray:
            tree = KDTree(self.positions[database])
            return tree.query_ball_point(self.positions[queries], self.radius, return_length=True)

        counts = count_neighbors(self.queries, self.database)
        if self.dates is None:
            return counts > np.isin(self.queries, self.database)
        for date in np.unique(self.dates[self.queries]):
            query_mask, database_mask = self.dates[self.queries] == date, self.dates[self.database] == date
            counts[query_mask] -= count_neighbors(self.queries[query_mask], self.database[database_mask])
        return counts > 0
