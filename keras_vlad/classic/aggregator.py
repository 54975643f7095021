"""The base class of VLAD, bag of words and Fisher vectors: sampling, threading and whitening."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from threadpoolctl import ThreadpoolController

from keras_vlad.core.errors import InputError
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.numerics.whitening import MAX_FIT_IMAGES, WhiteningTransform, check_output_dim, fit_whitening

Features = Sequence[np.ndarray]
"""One `(n, d)` array of local features per image. `n` may vary, and may be 0."""

PoolFn = Callable[[np.ndarray], np.ndarray]
"""Maps one image's `(n, d)` features, with `n > 0`, to an unnormalized descriptor."""

_get_threadpools = cache(ThreadpoolController)


class NoCodebookError(InputError, NotFittedError):
    """An estimator was used before `fit`."""


def map_blocks[T](function: Callable[[np.ndarray], T], indices: np.ndarray) -> Iterator[T]:
    """Yields `function(block)` for consecutive blocks of `indices`, in order, computed on all cores.

    One image's matrices are too small to parallelize, so threads take whole images and BLAS uses one thread.
    """
    core_count = os.cpu_count() or 1
    block_size = min(16, len(indices) // (4 * core_count) + 1)
    blocks = [indices[start : start + block_size] for start in range(0, len(indices), block_size)]
    if len(blocks) < 2:
        yield from map(function, blocks)
        return
    with _get_threadpools().limit(limits=1, user_api="blas"), ThreadPoolExecutor(core_count) as executor:
        yield from executor.map(function, blocks)


class Codebook:
    """Assigns `(n, d)` features to the nearest of `(clusters, d)` centers, whose norms it precomputes."""

    def __init__(self, centers: np.ndarray) -> None:
        self._transposed_centers = np.ascontiguousarray(centers.T)
        self._half_norms = 0.5 * np.einsum("kd,kd->k", centers, centers)

    def count_features(self, features: np.ndarray) -> np.ndarray:
        """Returns the number of features per cluster, `(clusters,)`."""
        return np.bincount(self._assign_features(features), minlength=len(self._half_norms))

    def sum_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sum `(clusters, d)` and the count `(clusters, 1)` of each cluster's features."""
        labels, cluster_count = self._assign_features(features), len(self._half_norms)
        one_hot = np.zeros((cluster_count, len(labels)), np.float32)  # A sparse matrix is slower to build.
        one_hot[labels, np.arange(len(labels))] = 1
        return one_hot @ features, np.bincount(labels, minlength=cluster_count).astype(np.float32)[:, None]

    def _assign_features(self, features: np.ndarray) -> np.ndarray:
        scores = features @ self._transposed_centers
        scores -= self._half_norms
        return scores.argmax(axis=1)


def power_normalize(values: np.ndarray, power: float) -> np.ndarray:
    """Returns `sign(values) * abs(values) ** power`, which reduces burstiness."""
    return np.copysign(np.abs(values) ** power, values)


class Aggregator(TransformerMixin, BaseEstimator):
    """Pools each image's local features into a unit vector. Subclasses define the codebook and the pooling.

    Features are read one image at a time, so the sequence may compute them lazily.

    Args:
        clusters: The codebook size.
        dim: If set, `fit` also fits a PCA whitening to this dimension.
        max_samples: The maximum number of features that fit the codebook, drawn equally from each image.
        seed: The seed of the sampling and of the k-means initialization.
    """

    centres_: np.ndarray
    whitening_: WhiteningTransform | None

    def __init__(
        self, clusters: int = 64, *, dim: int | None = None, max_samples: int = 100_000, seed: int = 0
    ) -> None:
        self.clusters = clusters
        self.dim = dim
        self.max_samples = max_samples
        self.seed = seed

    def fit(self, features: Features, y: None = None) -> Self:
        """Fits the codebook, and the whitening if `dim` is set."""
        if self.clusters < 1:
            raise InputError(f"`clusters` must be at least 1. Received: clusters={self.clusters}.")
        self._fit_codebook(self._sample_features(features), features)
        self.whitening_ = None
        return self.whiten(features, self.dim) if self.dim else self

    def whiten(self, features: Features, dim: int) -> Self:
        """Fits a PCA whitening to dimension `dim`, which `transform` then applies."""
        self._check_fitted()
        indices = np.random.default_rng(self.seed).permutation(len(features))[:MAX_FIT_IMAGES]
        check_output_dim(dim, len(indices), self._pooled_dim)
        descriptors = self._encode(features, indices, whitening=None)
        self.whitening_ = fit_whitening(descriptors[descriptors.any(axis=1)], dim)
        self.dim = dim
        return self

    def transform(self, features: Features) -> np.ndarray:
        """Returns float32 `(images, output_dim)` unit descriptors, or zeros for an image without features."""
        self._check_fitted()
        return self._encode(features, np.arange(len(features)), self.whitening_)

    @property
    def output_dim(self) -> int:
        """The dimension of the descriptors that `transform` returns."""
        self._check_fitted()
        return len(self.whitening_.bias) if self.whitening_ else self._pooled_dim

    @property
    def _pooled_dim(self) -> int:
        raise NotImplementedError

    def _fit_codebook(self, samples: np.ndarray, features: Features) -> None:
        raise NotImplementedError

    def _make_pool_function(self) -> PoolFn:
        raise NotImplementedError

    def _encode(
        self, features: Features, indices: np.ndarray, whitening: WhiteningTransform | None
    ) -> np.ndarray:
        output = np.zeros((len(indices), len(whitening.bias) if whitening else self._pooled_dim), np.float32)
        pool_features = self._make_pool_function()

        def encode_block(block: np.ndarray) -> None:
            pooled = np.zeros((len(block), self._pooled_dim), np.float32)
            for descriptor, index in zip(pooled, indices[block], strict=True):
                if len(image_features := self._read_features(features, index, self.centres_.shape[1])):
                    descriptor[:] = pool_features(image_features).ravel()
            pooled = l2_normalize(pooled)
            # A zero descriptor must stay zero: with the whitening's bias added, it would match other images.
            output[block] = whitening.apply(pooled) * pooled.any(1, keepdims=True) if whitening else pooled

        list(map_blocks(encode_block, np.arange(len(indices))))
        return output

    def _sample_features(self, features: Features) -> np.ndarray:
        indices = np.random.default_rng(self.seed).permutation(len(features))[: self.max_samples]
        count_per_image = math.ceil(self.max_samples / max(len(indices), 1))

        def sample_image(index: int) -> np.ndarray:
            array = self._read_features(features, index)
            return array[np.random.default_rng([self.seed, index]).permutation(len(array))[:count_per_image]]

        blocks = map_blocks(lambda block: [sample_image(index) for index in block], indices)
        samples = [sample for block in blocks for sample in block if len(sample)]
        if not samples:
            raise InputError(f"Cannot fit a codebook: the {len(features)} images have no local features.")
        if len(dims := {sample.shape[1] for sample in samples}) > 1:
            raise InputError(f"All `features` must have the same dimension. Received: {sorted(dims)}.")
        return np.concatenate(samples)[: self.max_samples]

    def _check_fitted(self) -> None:
        if not hasattr(self, "centres_"):
            raise NoCodebookError(f"This {type(self).__name__} has no codebook: call `fit(features)` first.")

    @staticmethod
    def _read_features(features: Features, index: int, dim: int | None = None) -> np.ndarray:
        """Returns `features[index]` as validated float32 `(n, dim)`. OpenCV's `None` means no features."""
        item = features[index]
        array = np.asarray(() if item is None else item, np.float32)
        if not array.size:
            return np.empty((0, dim or 0), np.float32)
        if array.ndim != 2 or dim not in (None, array.shape[1]):
            raise InputError(
                f"`features` must be a list with one (n, {dim or 'd'}) array per image. "
                f"Received: shape {array.shape} at index {index}."
            )
        if not math.isfinite(np.vdot(array, array)):
            raise InputError(f"`features[{index}]` contains NaN or infinite values.")
        return array
