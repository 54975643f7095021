"""NetVLAD and GhostVLAD: VLAD with a trainable soft assignment."""

from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_vlad.core.errors import InputError
from keras_vlad.layers.pooling import Shape, Tensor
from keras_vlad.layers.vlad import VLAD
from keras_vlad.numerics.kmeans import compute_soft_assignment, fit_kmeans


@keras.saving.register_keras_serializable("keras_vlad")
class NetVLAD(VLAD):
    """NetVLAD (Arandjelovic et al. 2016): VLAD with the soft assignment `softmax(x @ kernel + bias)`.

    `kernel`, `bias` and `centres` are trained independently, from random values or `keras_vlad.adapt`.

    Args:
        clusters: Number of cluster centers.
        use_bias: Whether the assignment has a bias. The published weights have none.
        **kwargs: See `VLAD`.

    Example:
        >>> tuple(NetVLAD(8)(np.random.rand(2, 15, 20, 32)).shape)
        (2, 256)
    """

    ghosts = 0

    def __init__(self, clusters: int = 64, *, use_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(clusters, **kwargs)
        self.use_bias = use_bias

    @override
    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        units = self.clusters + self.ghosts
        # Both initializers give logits a standard deviation near 1, so clusters differ from the first step.
        initializer = keras.initializers.RandomNormal(stddev=1) if self.normalize_input else "lecun_normal"
        self.kernel = self.add_weight((inputs_shape[-1], units), initializer, name="kernel")
        if self.use_bias:
            self.bias = self.add_weight((units,), "zeros", name="bias")

    def adapt(self, samples: np.ndarray, *, seed: int = 0) -> None:
        """Initializes the centers and the assignment by k-means on `(n, dim)` descriptors."""
        samples = self._preprocess_samples(samples)
        self._set_centers(fit_kmeans(samples, self.clusters + self.ghosts, seed=seed), samples)

    def _set_centers(self, centers: np.ndarray, samples: np.ndarray) -> None:
        kernel, bias = compute_soft_assignment(samples, centers, use_bias=self.use_bias)
        self.centres.assign(centers[: self.clusters])
        self.kernel.assign(kernel)
        if self.use_bias:
            self.bias.assign(bias)

    def _assign_clusters(self, x: Tensor) -> Tensor:
        logits = ops.matmul(x, self.kernel)
        assignments = ops.softmax(logits + self.bias if self.use_bias else logits)
        return assignments[..., : self.clusters] if self.ghosts else assignments

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"use_bias": self.use_bias}


@keras.saving.register_keras_serializable("keras_vlad")
class GhostVLAD(NetVLAD):
    """GhostVLAD (Zhong et al. 2018): NetVLAD with extra ghost clusters whose assignments are discarded.

    A descriptor assigned to a ghost cluster, such as a blurred face, contributes little. Ghost clusters have
    no centers, and do not change the output dimension.

    Args:
        clusters: Number of non-ghost clusters.
        ghosts: Number of ghost clusters. With 0, the layer equals `NetVLAD`.
        **kwargs: See `NetVLAD`.

    Example:
        >>> faces, is_valid = np.random.rand(2, 5, 128), np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
        >>> tuple(GhostVLAD(8, 1)(faces, weights=is_valid).shape)
        (2, 1024)
    """

    def __init__(self, clusters: int = 8, ghosts: int = 1, **kwargs: Any) -> None:
        super().__init__(clusters, **kwargs)
        if ghosts < 0:
            raise InputError(f"`ghosts` must be at least 0. Received: {ghosts=}.")
        self.ghosts = ghosts

    def adapt(self, samples: np.ndarray, *, ghost_samples: np.ndarray | None = None, seed: int = 0) -> None:
        """Initializes by k-means on `(n, dim)` descriptors, and the ghosts on `ghost_samples` if given."""
        if ghost_samples is None or not self.ghosts:
            return super().adapt(samples, seed=seed)
        samples, ghost_samples = self._preprocess_samples(samples), self._preprocess_samples(ghost_samples)
        centers = fit_kmeans(samples, self.clusters, seed=seed)
        ghost_centers = fit_kmeans(ghost_samples, self.ghosts, seed=seed)
        self._set_centers(np.concatenate([centers, ghost_centers]), np.concatenate([samples, ghost_samples]))

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"ghosts": self.ghosts}
