"""Dimension reduction: PCA whitening, and a shrinkage whitening that can learn from matching pairs."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse

from keras_vlad.core.errors import InputError
from keras_vlad.numerics.normalization import l2_normalize

MAX_FIT_IMAGES = 10_000
"""Whitening is fitted on a sample of at most this many images, as in the NetVLAD paper."""

_SHRINKAGE = 2.0
_MAX_PAIR_WEIGHT = 0.85


@dataclass(frozen=True)
class WhiteningTransform:
    """The map `L2(vectors @ kernel + bias)`, with `kernel` `(D, dim)` and `bias` `(dim,)`."""

    kernel: np.ndarray
    bias: np.ndarray

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """Returns the projected, L2-normalized `vectors`."""
        return l2_normalize(vectors @ self.kernel + self.bias)


def check_output_dim(dim: int, sample_count: int, input_dim: int) -> None:
    """Raises `InputError` unless `sample_count` descriptors of size `input_dim` can be reduced to `dim`."""
    if not 1 <= dim <= (max_dim := min(sample_count - 1, input_dim)):
        advice = f", or provide at least {get_min_image_count(dim):,} images" if 0 < dim <= input_dim else ""
        raise InputError(
            f"Cannot whiten to dim={dim}: {sample_count} descriptors of dimension {input_dim} "
            f"support 1 to {max_dim}. Reduce `dim`{advice}."
        )


def get_min_image_count(dim: int) -> int:
    """Returns the number of images needed to estimate `dim` components that generalize.

    Below 128 dimensions, recall is limited by the dimension rather than by the sample size.
    """
    return dim + (1 if dim < 128 else min(2 * dim, 500))


def fit_whitening(vectors: np.ndarray, dim: int) -> WhiteningTransform:
    """Fits a projection of `(n, D)` vectors onto their top `dim` principal components, at unit variance."""
    mean, axes, variances = _compute_pca(vectors, dim)
    axes /= np.sqrt(variances + 1e-9)
    return WhiteningTransform(axes, -mean @ axes)


def fit_shrinkage_whitening(
    vectors: np.ndarray, dim: int, pairs: np.ndarray | None = None
) -> WhiteningTransform:
    """Fits a projection of `(n, D)` vectors onto `dim` components that attenuates only the dominant ones.

    Full whitening also amplifies the low-variance components, which a few thousand vectors estimate poorly.
    With `(m, 2)` `pairs` of indices that show the same place, the directions of within-pair variation are
    attenuated most (Radenovic et al. 2018).
    """
    mean, axes, variances = _compute_pca(vectors, dim)
    noise = np.diag(variances / variances.mean())
    if pairs is not None and len(pairs):
        pair_covariance = _compute_pair_covariance(vectors @ axes - mean @ axes, pairs)
        pair_weight = _MAX_PAIR_WEIGHT * len(np.unique(pairs)) / len(vectors)
        noise += pair_weight * (pair_covariance / max(pair_covariance.diagonal().mean(), 1e-12) - noise)
    eigenvalues, basis = np.linalg.eigh(noise)
    kernel = axes @ (basis / np.sqrt((eigenvalues + _SHRINKAGE) * variances.mean())).astype(np.float32)
    return WhiteningTransform(kernel, -mean @ kernel)


def _compute_pair_covariance(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns the sum of the pair differences' outer products, down-weighting vectors in many pairs."""
    first, second = pairs.T
    degrees = np.bincount(pairs.ravel())
    weights = 1 / np.sqrt(degrees[first] * degrees[second])
    graph = scipy.sparse.csr_array((weights, (first, second)), shape=(len(vectors),) * 2)
    graph = graph + graph.T
    return vectors.T @ (graph.sum(axis=1)[:, None] * vectors - graph @ vectors)


def _compute_pca(vectors: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the mean, the `(D, dim)` principal axes and their variances, in `min(n, D)**2` memory."""
    count, input_dim = vectors.shape
    check_output_dim(dim, count, input_dim)
    mean = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    centered = np.subtract(vectors, mean, dtype=np.float32)
    use_gram = count < input_dim
    matrix = (centered @ centered.T if use_gram else centered.T @ centered) / (count - 1)
    variances, axes = scipy.linalg.eigh(matrix, overwrite_a=True, driver="evd")
    variances, axes = variances[::-1][:dim], np.ascontiguousarray(axes[:, ::-1][:, :dim])

    rank = int(np.sum(variances > max(1e-6 * variances[0], 1e-12)))  # Smaller ones are float32 noise.
    if rank < dim:
        raise InputError(
            f"Cannot whiten to dim={dim}: the descriptors vary in only {rank} dimensions, as happens with "
            "many duplicates. Reduce `dim`, or provide more varied images."
        )
    if use_gram:
        axes = centered.T @ (axes / np.sqrt(variances * (count - 1)))
    return mean, axes, variances
