"""K-means on local descriptors, and the soft-assignment weights that are initialized from it."""

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.numerics.normalization import l2_normalize

TOP_TWO_WEIGHT_RATIO = 100
"""Initial ratio between a descriptor's largest and second-largest assignment weight."""

_MAX_ITERATIONS = 30
_SCORES_PER_BLOCK = 2**19


def fit_kmeans(samples: np.ndarray, clusters: int, *, seed: int = 0) -> np.ndarray:
    """Returns the `(clusters, dim)` float32 centroids of `(n, dim)` samples.

    This is Lloyd's algorithm in NumPy: faiss and scikit-learn each load an OpenMP runtime, which can conflict
    with PyTorch's on macOS. `seed` only selects the samples that reinitialize empty clusters.
    """
    from scipy.sparse import csr_array

    samples = np.ascontiguousarray(samples, np.float32)
    if len(samples) < clusters:
        raise InputError(
            f"K-means with clusters={clusters} needs at least {clusters} local descriptors. "
            f"Received: {len(samples)}. Use more data or fewer clusters."
        )
    if not np.isfinite(samples).all():
        raise InputError("The local descriptors contain NaN or infinite values, so they cannot be clustered.")
    centroids, generator = _initialize_centroids(samples, clusters), np.random.default_rng(seed)
    labels, ones = np.full(len(samples), -1), np.ones(len(samples), np.float32)
    for _ in range(_MAX_ITERATIONS):
        previous_labels, labels = labels, _assign_clusters(samples, centroids)
        if np.array_equal(labels, previous_labels):
            break
        membership = csr_array((ones, (labels, np.arange(len(samples)))), shape=(clusters, len(samples)))
        counts = np.bincount(labels, minlength=clusters)
        centroids = (membership @ samples / np.maximum(counts, 1)[:, None]).astype(np.float32)
        centroids[counts == 0] = generator.choice(samples, np.count_nonzero(counts == 0), replace=False)
    return centroids


def _assign_clusters(samples: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Returns the index of each sample's nearest centroid, by Euclidean distance."""
    half_squared_norms = np.square(centroids).sum(axis=1) / 2
    labels, block_size = np.empty(len(samples), np.intp), _SCORES_PER_BLOCK // len(centroids) + 1
    for start in range(0, len(samples), block_size):
        scores = samples[start : start + block_size] @ centroids.T
        scores -= half_squared_norms
        labels[start : start + block_size] = scores.argmax(axis=1)
    return labels


def _initialize_centroids(samples: np.ndarray, clusters: int) -> np.ndarray:
    """Returns initial centroids, by repeatedly bisecting the partition with the largest inertia.

    With a random initialization, a model's recall would depend more on the seed.
    """
    partitions, inertias = [samples], [0.0]
    while len(partitions) < clusters:
        partition = partitions.pop(largest := int(np.argmax(inertias)))
        del inertias[largest]
        centered = partition - partition.mean(axis=0)
        axis = centered[np.einsum("nd,nd->n", centered, centered).argmax()]
        for _ in range(10):  # Power iteration toward the principal axis.
            axis = centered @ axis @ centered
            axis /= np.linalg.norm(axis) or 1
        is_positive = centered @ axis > 0
        if is_positive.all() or not is_positive.any():  # All samples are identical.
            is_positive = np.arange(len(partition)) == 0
        for half in (partition[is_positive], partition[~is_positive]):
            partitions.append(half)
            inertias.append(float(half.var(axis=0).sum()) * len(half) if len(half) > 1 else -1.0)
    return np.array([partition.mean(axis=0) for partition in partitions])


def compute_soft_assignment(
    samples: np.ndarray, centroids: np.ndarray, *, use_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel `(dim, clusters)` and bias `(clusters,)` of a softmax over centroids.

    With a bias the logits are `-alpha * |x - c|^2`, up to a constant; without, they are `alpha` times the
    projection on each centroid's direction, and the bias is zero. `alpha` is set from `TOP_TWO_WEIGHT_RATIO`.
    """
    if use_bias:
        kernel, bias = 2 * centroids.T, -np.square(centroids).sum(axis=1)
    else:
        kernel, bias = l2_normalize(centroids).T, np.zeros(len(centroids), centroids.dtype)
    if len(centroids) == 1:
        return kernel, bias
    second_logits, top_logits = np.sort(samples @ kernel + bias, axis=1)[:, -2:].T
    mean_margin = float(np.mean(top_logits - second_logits))
    if not mean_margin > 1e-6 * np.abs(top_logits).mean():
        raise InputError("Cannot fit a vocabulary: the local descriptors are all alike. Use varied data.")
    alpha = float(np.log(TOP_TWO_WEIGHT_RATIO)) / mean_margin
    return alpha * kernel, alpha * bias
