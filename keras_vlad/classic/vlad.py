"""VLAD (Jégou et al. 2010), with intra-normalization and center adaptation (Arandjelović et al. 2013)."""

from typing import Literal, Self

import numpy as np

from keras_vlad.classic.aggregator import Aggregator, Codebook, Features, PoolFn, map_blocks, power_normalize
from keras_vlad.core.errors import make_unknown_name_error
from keras_vlad.numerics.kmeans import fit_kmeans
from keras_vlad.numerics.normalization import l2_normalize

NORMALIZATIONS = ("intra", "power", "l2")


class VLAD(Aggregator):
    """Sums the residuals of features to their nearest center, into `clusters * d` cluster-major values.

    Args:
        normalization: The step before the final L2 normalization: `"intra"` L2-normalizes each cluster's sum,
            `"power"` applies the signed power law, and `"l2"` adds no step.
        power: The exponent for `"power"`.
        clusters, dim, max_samples, seed: As in `Aggregator`.

    Attributes:
        centres_: The `(clusters, d)` codebook, which determines the assignment.
        origins_: The origins of the residuals. They equal `centres_` until `adapt_centres` is called.

    Example:
        >>> features = [np.random.rand(n, 32) for n in (50, 80, 0)]
        >>> VLAD(8).fit(features).transform(features).shape
        (3, 256)
    """

    def __init__(
        self,
        clusters: int = 64,
        *,
        normalization: Literal["intra", "power", "l2"] = "intra",
        power: float = 0.5,
        dim: int | None = None,
        max_samples: int = 100_000,
        seed: int = 0,
    ) -> None:
        super().__init__(clusters, dim=dim, max_samples=max_samples, seed=seed)
        self.normalization = normalization
        self.power = power

    def adapt_centres(self, features: Features) -> Self:
        """Moves `origins_` to the mean of `features` in each cluster, and refits the whitening on `features`.

        The assignment of features to clusters does not change.
        """
        self._check_fitted()
        codebook, dim = Codebook(self.centres_), self.centres_.shape[1]

        def sum_block(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            arrays = [self._read_features(features, index, dim) for index in block]
            return codebook.sum_features(np.concatenate(arrays))

        sums, counts = np.zeros(self.centres_.shape), np.zeros((len(self.centres_), 1))
        for block_sums, block_counts in map_blocks(sum_block, np.arange(len(features))):
            sums += block_sums
            counts += block_counts
        self.origins_ = np.where(counts, sums / np.maximum(counts, 1), self.centres_).astype(np.float32)
        self.whitening_ = None
        return self.whiten(features, self.dim) if self.dim else self

    @property
    def _pooled_dim(self) -> int:
        return self.centres_.size

    def _fit_codebook(self, samples: np.ndarray, features: Features) -> None:
        if self.normalization not in NORMALIZATIONS:
            raise make_unknown_name_error("normalization", self.normalization, NORMALIZATIONS)
        self.centres_ = self.origins_ = fit_kmeans(samples, self.clusters, seed=self.seed)

    def _make_pool_function(self) -> PoolFn:
        codebook = Codebook(self.centres_)

        def sum_residuals(features: np.ndarray) -> np.ndarray:
            sums, counts = codebook.sum_features(features)
            sums -= counts * self.origins_
            if self.normalization == "power":
                return power_normalize(sums, self.power)
            return l2_normalize(sums) if self.normalization == "intra" else sums

        return sum_residuals
