"""Adjacency between the entries of a map."""

import os

import numpy as np

from keras_vlad.data.item import Item
from keras_vlad.index.storage.store import Store
from keras_vlad.media.file_discovery import get_natural_sort_key

_MISSING_COORDINATE = -1e8  # Separates entries without a position from all that have one.


class MapNeighbors:
    """Finds neighboring entries by position, or by sequence order among entries without a position.

    Files are ordered by natural name order, frames by time, and other entries by insertion.
    """

    def __init__(self, store: Store) -> None:
        from scipy.spatial import KDTree  # SciPy is slow to import, and a single-image search needs none.

        from keras_vlad.index.calibration.ground_truth import compute_metric_positions

        self.store, self._entry_ids = store, np.setdiff1d(store.get_entry_ids(), store.get_hidden_ids())
        items = [Item.from_record(record) for record in store.iter_records(self._entry_ids)]
        ranks = np.argsort(sorted(range(len(items)), key=lambda index: _get_sort_key(items[index])))
        positions = np.nan_to_num(compute_metric_positions(items), nan=_MISSING_COORDINATE)
        self._points = np.zeros((len(store.descriptors), 4))
        self._points[self._entry_ids] = np.c_[positions, ranks / 1e6]
        self._tree = KDTree(self._points[self._entry_ids])

    def find_nearest(self, entry_ids: np.ndarray, count: int) -> np.ndarray:
        """Returns `(n, count)` IDs: each entry, then its neighbors. `count` is clipped to the map's size."""
        ranks = range(1, min(count, len(self._entry_ids)) + 1)
        return self._entry_ids[self._tree.query(self._points[entry_ids], ranks)[1]]


def _get_sort_key(item: Item) -> tuple[str, float]:
    return (get_natural_sort_key(item.path), item.time or 0) if item.path and os.sep in item.path else ("", 0)
