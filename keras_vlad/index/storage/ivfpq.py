"""The compressed (IVF-PQ) index for large maps, built with faiss."""

import math
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from keras_vlad.core.atomic_write import atomic_write
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.index.storage.columns import REPAIR_ADVICE, Column

MIN_TRAINING_VECTORS = 256

_MAX_PROJECTED_DIM = 256  # Each two projected values are quantized to four bits.
_SAMPLE_BYTES = 2**27
_MIN_NPROBE = 64  # Real queries are farther from their neighbors than stored descriptors are.


class IVFPQIndex:
    """An inverted file of product-quantized codes, at most 64 bytes per descriptor.

    The codes only select candidates. Their scores are exact, computed from the stored descriptors.
    """

    def __init__(self, index: faiss.Index) -> None:
        self._index = index
        self._ivf = faiss.extract_index_ivf(index)
        self.file: Path | None = None  # The file that holds the current state, if any.

    @classmethod
    def train(cls, descriptors: Column) -> Self:
        """Trains on a sample of `descriptors`, and encodes all of them."""
        count, dim = len(descriptors), descriptors.shape[0]
        if count < MIN_TRAINING_VECTORS or dim < 2:
            raise InputError(f"Compression needs {MIN_TRAINING_VECTORS} vectors or more. Received: {count}")
        list_count = min(4 * math.isqrt(count), count // 40)
        sample = np.random.default_rng(0).permutation(count)[: max(40 * list_count, 10_000)]
        chunk_size = max(MIN_TRAINING_VECTORS, _SAMPLE_BYTES // (4 * dim))
        pq_dim = min(_MAX_PROJECTED_DIM, dim) // 2 * 2
        projection = faiss.PCAMatrix(dim, pq_dim, 0, True)
        projection.have_bias = False  # Centering would change the dot products.
        projection.train(descriptors.take(sample[:chunk_size]))
        projection.PCAMat.clear()
        ivf: Any = faiss.index_factory(
            pq_dim, f"IVF{list_count},PQ{pq_dim // 2}x4fs", faiss.METRIC_INNER_PRODUCT
        )
        ivf.nprobe = min(_MIN_NPROBE, list_count)
        ivf.pq.cp.min_points_per_centroid = 1
        chunks = np.array_split(sample, len(sample) // chunk_size + 1)
        ivf.train(np.concatenate([projection.apply(descriptors.take(chunk)) for chunk in chunks]))
        compressed = cls(faiss.IndexPreTransform(projection, ivf))
        compressed._encode_remaining(descriptors)
        return compressed

    @classmethod
    def read(cls, path: Path) -> Self:
        """Loads the index from `path`."""
        try:
            compressed = cls(faiss.deserialize_index(np.fromfile(path, np.uint8)))
        except (OSError, RuntimeError) as error:
            raise InputError(f"{path} is missing or damaged. {REPAIR_ADVICE}") from error
        compressed.file = path
        return compressed

    def write(self, path: Path) -> str:
        """Writes the index to `path` unless that is up to date, and returns the file name."""
        if path != self.file or not path.exists():
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(faiss.serialize_index(self._index).data)
            self.file = path
        return path.name

    @property
    def size(self) -> int:
        """The number of leading entries that are encoded."""
        return self._index.ntotal

    def copy_and_extend(self, descriptors: Column) -> IVFPQIndex:
        """Returns an index of all `descriptors`. This one is not modified, as threads may be searching it."""
        if self.size == len(descriptors):
            return self
        clone = IVFPQIndex(faiss.deserialize_index(faiss.serialize_index(self._index)))
        clone._encode_remaining(descriptors)
        return clone

    def retrain(self, descriptors: Column) -> IVFPQIndex | None:
        """Returns an index trained on `descriptors` alone, or `None` if there are too few.

        The projection, the centroids and the codebooks all reveal their training data.
        """
        if len(descriptors) < MIN_TRAINING_VECTORS:
            log_warning(
                f"The index is no longer compressed, and search is exact: compression needs "
                f"{MIN_TRAINING_VECTORS} vectors, and {len(descriptors)} remain."
            )
            return None
        retrained = IVFPQIndex.train(descriptors)
        ivf = retrained._ivf
        ivf.nprobe = max(ivf.nprobe, math.ceil(ivf.nlist * self._ivf.nprobe / self._ivf.nlist))
        return retrained

    def _encode_remaining(self, descriptors: Column) -> None:
        with create_progress_bar("Compressing", len(descriptors) - self.size, "vector") as progress:
            for _, block in descriptors.iter_blocks(self.size, small=True):
                self._index.add(block)
                progress.update(len(block))

    def increase_nprobe(self) -> bool:
        """Doubles the number of inverted lists that a search visits, and returns whether it increased."""
        previous_nprobe, self.file = self._ivf.nprobe, None
        self._ivf.nprobe = min(2 * previous_nprobe, self._ivf.nlist)
        return self._ivf.nprobe > previous_nprobe

    def search(self, queries: np.ndarray, top: int, descriptors: Column) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores and IDs of candidates for each query's `top` neighbors, padded with ID -1."""
        _, entry_ids = self._index.search(queries, 2 * top + 100)
        scores = np.empty(entry_ids.shape, np.float32)
        for query_index, candidate_ids in enumerate(np.maximum(entry_ids, 0)):
            scores[query_index] = descriptors.take(candidate_ids) @ queries[query_index]
        return scores, entry_ids
