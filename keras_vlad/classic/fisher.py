"""The improved Fisher vector (Perronnin et al. 2010)."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from keras_vlad.classic.aggregator import Aggregator, Features, PoolFn, power_normalize
from keras_vlad.numerics.kmeans import fit_kmeans


class FisherVector(Aggregator):
    """The gradients of a diagonal Gaussian mixture with respect to its means, then its standard deviations.

    The `2 * clusters * d` values are square-root and L2 normalized. See `Aggregator` for the arguments.

    Attributes:
        centres_, variances_: The components' `(clusters, d)` means and variances.
        priors_: Their `(clusters,)` weights.
    """

    @property
    def _pooled_dim(self) -> int:
        return 2 * self.centres_.size

    def _fit_codebook(self, samples: np.ndarray, features: Features) -> None:
        mixture = GaussianMixture(
            self.clusters,
            covariance_type="diag",
            reg_covar=1e-2 * float(samples.var(axis=0).mean()) + 1e-12,  # A scale-invariant variance floor.
            max_iter=25,
            init_params="random",
            means_init=fit_kmeans(samples, self.clusters, seed=self.seed),
            random_state=self.seed,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(samples.astype(np.float64))
        self.centres_ = mixture.means_.astype(np.float32)
        self.variances_ = mixture.covariances_.astype(np.float32)
        self.priors_ = mixture.weights_.astype(np.float32)

    def _make_pool_function(self) -> PoolFn:
        return self._compute_gradients

    def _compute_gradients(self, features: np.ndarray) -> np.ndarray:
        origin = self.priors_ @ self.centres_  # Centering keeps the squares below within float32's precision.
        features, means, variances = features - origin, self.centres_ - origin, self.variances_
        squares = features * features
        logits = features @ (means / variances).T - squares @ (0.5 / variances).T
        logits += np.log(self.priors_) - 0.5 * (means**2 / variances + np.log(variances)).sum(axis=1)
        logits -= logits.max(axis=1, keepdims=True)
        posteriors = np.exp(np.maximum(logits, -50))  # Smaller values would be denormal, which is slow.
        posteriors /= posteriors.sum(axis=1, keepdims=True)

        counts = posteriors.sum(axis=0)[:, None]
        sums, square_sums = posteriors.T @ features, posteriors.T @ squares
        mean_gradient = (sums - counts * means) / np.sqrt(variances)
        std_gradient = ((square_sums - 2 * means * sums + counts * means**2) / variances - counts) / 2**0.5
        gradients = np.stack([mean_gradient, std_gradient]) / np.sqrt(self.priors_)[:, None]
        return power_normalize(gradients, 0.5)
