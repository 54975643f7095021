"""Ranking a benchmark's images by descriptor, and after geometric verification."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.index.search.pipeline import rerank_candidates
from keras_vlad.index.storage.store import Store
from keras_vlad.index.verification.feature_matching import pack_local_features
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.metrics.ground_truth import GroundTruth
from keras_vlad.metrics.recall import Ranking, rank_queries
from keras_vlad.runtime.embedder import Embedder

MAX_UNREADABLE = 20  # The number of corrupt images in Paris6k.
_BATCH_SIZE = 1024


def rank_places(
    model: Embedder, images: Sequence[ImageInput], truth: GroundTruth, top: int, *, verify: bool
) -> tuple[Ranking, Ranking | None, int]:
    """Returns the descriptor ranking, the verified ranking (by confidence), and the unreadable count."""
    if not (verify and model.info.local):
        descriptors, unreadable_count = embed_images(model, images)
        return rank_queries(descriptors, truth, top), None, unreadable_count
    with TemporaryDirectory(prefix="keras-vlad-") as directory:
        store = Store(dim=1)  # It contains only the local features, to keep them on disk.
        store.update_metadata(info=model.info.to_json())
        descriptors, unreadable_count = embed_images(model, images, (store, Path(directory)))
        ranking = rank_queries(descriptors, truth, top)
        verified = Ranking.create_empty(len(truth.queries), top)
        for start in range(0, len(truth.queries), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            queries, scores, indices = truth.queries[batch], ranking.scores[batch], ranking.indices[batch]
            reranked = rerank_candidates(store, scores, indices, store.local_features.take(queries), top)
            distances = truth.compute_distances(queries[:, None], reranked.entry_ids)
            verified.indices[batch], verified.scores[batch] = reranked.entry_ids, reranked.confidences
            verified.is_correct[batch] = (reranked.entry_ids >= 0) & (distances <= truth.radius)
        del store  # Windows cannot delete a memory-mapped file.
    return ranking, verified, unreadable_count


def embed_images(
    model: Embedder, images: Sequence[ImageInput], local_store: tuple[Store, Path] | None = None
) -> tuple[np.ndarray, int]:
    """Returns the descriptors, which are NaN for unreadable images, and the number of those images.

    `local_store` is a store and its directory, to which the local features of each image are written.
    """
    descriptors, unreadable_count = np.full((len(images), model.info.dim), np.nan, np.float32), 0
    output_names = ["descriptor", "local"] if local_store else ["descriptor"]
    with closing(model.stream_outputs(images, output_names, matching=bool(local_store))) as results:
        for index, result in enumerate(results):
            for error in result.errors:
                unreadable_count += 1
                if unreadable_count > min(MAX_UNREADABLE, 1 + len(images) // 100):
                    raise InputError(f"{error} {unreadable_count} unusable images are too many to evaluate.")
                log_warning(f"Skipped: {error}")
            descriptors[index] = result.outputs.get("descriptor", np.nan)
            if local_store:
                store, directory = local_store
                local_features = pack_local_features(result.outputs.get("local", np.empty(0)))
                store.add(np.ones((1, 1)), [{}], [local_features])
                if (index + 1) % _BATCH_SIZE == 0:
                    store.commit(directory)
    return descriptors, unreadable_count
