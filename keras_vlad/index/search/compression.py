"""Training of a store's compressed (IVF-PQ) index, tuned against exact search."""

import numpy as np

from keras_vlad.index.search.knn import search_knn
from keras_vlad.index.storage.ivfpq import IVFPQIndex
from keras_vlad.index.storage.store import Store

_TARGET_RECALL = 0.98
_SAMPLE_SIZE = 500


def compress_store(store: Store, queries: np.ndarray | None = None) -> float:
    """Adds a compressed index to `store`, and returns its recall relative to exact search.

    `nprobe` is increased until the top-1 recall on `queries` reaches `_TARGET_RECALL`. By default, stored
    descriptors are the queries. Those are easier, so their top-10 recall is used.
    """
    compressed, top, exclude_self = IVFPQIndex.train(store.descriptors), 1, None
    if queries is None:
        sample_ids = np.random.default_rng(0).permutation(store.get_entry_ids())[:_SAMPLE_SIZE]
        queries = store.descriptors.take(sample_ids).astype(np.float32)
        top, exclude_self = 10, lambda query_indices, entry_ids: entry_ids != sample_ids[query_indices]
    exact_scores, _ = search_knn(store, queries, top, candidate_filter=exclude_self, exact=True)
    store.compressed = compressed
    while True:
        scores, _ = search_knn(store, queries, top, candidate_filter=exclude_self)
        recall = float(np.mean(scores >= exact_scores[:, -1:] - 1e-5))  # By score, so ties are not misses.
        if recall >= _TARGET_RECALL or not compressed.increase_nprobe():
            return recall
