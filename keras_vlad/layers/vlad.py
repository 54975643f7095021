"""VLAD: sums of residuals to cluster centers."""

from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_vlad.layers.pooling import Clustering, Shape, Tensor, l2_normalize
from keras_vlad.numerics.kmeans import fit_kmeans
from keras_vlad.numerics.normalization import EPSILON


@keras.saving.register_keras_serializable("keras_vlad")
class VLAD(Clustering):
    """Classic VLAD: sums each descriptor's residual to its nearest center, per cluster.

    `NetVLAD` and `GhostVLAD` differ only in `assignments`. The output is `(batch, clusters * dim)`,
    cluster-major and L2-normalized. See `Pooling` for the call arguments.

    Args:
        clusters: Number of cluster centers.
        normalize_input: Whether to L2-normalize the input descriptors.
        intra_normalize: Whether to L2-normalize each cluster's sum.
        power: Exponent of the signed power normalization of the sums; 0.5 is the signed square root.
        epsilon: Added under the square root of each norm.

    Example:
        >>> layer = VLAD(8)
        >>> layer.adapt(np.random.rand(1000, 32))
        >>> tuple(layer(np.random.rand(2, 50, 32)).shape)
        (2, 256)
    """

    def __init__(
        self,
        clusters: int = 64,
        *,
        normalize_input: bool = True,
        intra_normalize: bool = True,
        power: float = 1.0,
        epsilon: float = EPSILON,
        **kwargs: Any,
    ) -> None:
        super().__init__(clusters, **kwargs)
        self.normalize_input = normalize_input
        self.intra_normalize = intra_normalize
        self.power = power
        self.epsilon = epsilon

    @override
    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self.centres = self.add_weight((self.clusters, inputs_shape[-1]), "random_normal", name="centres")

    @override
    def adapt(self, samples: np.ndarray, *, seed: int = 0) -> None:
        samples = self._preprocess_samples(samples)
        self.centres.assign(fit_kmeans(samples, self.clusters, seed=seed))

    def assignments(self, inputs: Tensor) -> Tensor:
        """Returns the `(..., clusters)` assignment weights of `(..., dim)` descriptors."""
        return self._assign_clusters(self._preprocess(inputs))

    def contributions(self, inputs: Tensor, weights: Tensor = None) -> Tensor:
        """Returns the `(batch, n)` norms of the weighted residuals of `(batch, ..., dim)` descriptors."""
        x, assignments = self._assign_weighted(*self.flatten_inputs(inputs, weights))
        squared_distances = ops.maximum(ops.sum(x * x, axis=-1, keepdims=True) - self._score_centers(x), 0)
        return ops.sqrt(ops.sum(assignments * assignments * squared_distances, axis=-1))

    @override
    def pool(self, descriptors: Tensor, weights: Tensor | None) -> Tensor:
        if self.observer:
            self.observer(descriptors, weights)
        x, assignments = self._assign_weighted(descriptors, weights)
        # sum_i a_ik (x_i - c_k) as a matrix product, so no tensor has all of the axes i, k and dim.
        assignments = ops.transpose(assignments, (0, 2, 1))
        sums = ops.matmul(assignments, x) - ops.sum(assignments, axis=-1, keepdims=True) * self.centres
        if self.power != 1:
            sums = sums * ops.power(ops.abs(sums) + self.epsilon, self.power - 1)
        if self.intra_normalize:
            sums = self._normalize(sums)
        return self._normalize(ops.reshape(sums, (-1, self.clusters * x.shape[-1])))

    def _normalize(self, sums: Tensor) -> Tensor:
        return l2_normalize(sums, self.epsilon)

    def _assign_weighted(self, descriptors: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self._preprocess(descriptors)
        assignments = self._assign_clusters(x)
        return x, assignments if weights is None else assignments * weights

    def _assign_clusters(self, x: Tensor) -> Tensor:
        return ops.one_hot(ops.argmax(self._score_centers(x), axis=-1), self.clusters, dtype="float32")

    def _score_centers(self, x: Tensor) -> Tensor:
        """Returns `|x|^2 - |x - c|^2` for every center `c`."""
        return 2 * ops.matmul(x, ops.transpose(self.centres)) - ops.sum(ops.square(self.centres), axis=-1)

    def _preprocess(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, "float32")
        return l2_normalize(x, self.epsilon) if self.normalize_input else x

    def _preprocess_samples(self, samples: np.ndarray) -> np.ndarray:
        if not self.built:
            self.build((None, None, samples.shape[-1]))
        return ops.convert_to_numpy(self._preprocess(samples))

    @override
    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape[0], self.clusters * inputs_shape[-1]

    @override
    def get_config(self) -> dict[str, Any]:
        names = ("clusters", "normalize_input", "intra_normalize", "power", "epsilon")
        return super().get_config() | {name: getattr(self, name) for name in names}
