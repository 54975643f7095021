"""The bag of visual words (Sivic and Zisserman 2003)."""

import numpy as np

from keras_vlad.classic.aggregator import Aggregator, Codebook, Features, PoolFn, map_blocks
from keras_vlad.numerics.kmeans import fit_kmeans


class BagOfWords(Aggregator):
    """A tf-idf histogram of nearest centers, of dimension `clusters`. Arguments as in `Aggregator`.

    The idf is scikit-learn's, `1 + ln((1 + images) / (1 + images with the word))`. Plain `ln(N / n)` would be
    zero for words that occur in every image, as most do with dense features.

    Attributes:
        centres_: The `(clusters, d)` visual words.
        idf_: Their `(clusters,)` weights.
    """

    def __init__(
        self, clusters: int = 1024, *, dim: int | None = None, max_samples: int = 100_000, seed: int = 0
    ) -> None:
        super().__init__(clusters, dim=dim, max_samples=max_samples, seed=seed)

    @property
    def _pooled_dim(self) -> int:
        return len(self.centres_)

    def _fit_codebook(self, samples: np.ndarray, features: Features) -> None:
        self.centres_ = fit_kmeans(samples, self.clusters, seed=self.seed)
        codebook = Codebook(self.centres_)

        def count_images_per_word(indices: np.ndarray) -> np.ndarray:
            arrays = (self._read_features(features, index, samples.shape[1]) for index in indices)
            return np.sum([codebook.count_features(array) > 0 for array in arrays], axis=0)

        document_frequency = sum(map_blocks(count_images_per_word, np.arange(len(features))))
        self.idf_ = 1 + np.log((1 + len(features)) / (1 + document_frequency), dtype=np.float32)

    def _make_pool_function(self) -> PoolFn:
        codebook = Codebook(self.centres_)
        return lambda features: codebook.count_features(features) * self.idf_
