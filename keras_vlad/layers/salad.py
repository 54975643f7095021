"""SALAD: a NetVLAD variant that assigns patches to clusters by optimal transport."""

import math
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_vlad.core.errors import InputError
from keras_vlad.layers.pooling import Clustering, Shape, Tensor, compute_weighted_mean, l2_normalize_clamped
from keras_vlad.numerics.kmeans import compute_soft_assignment, fit_kmeans

SINKHORN_ITERATIONS = 3  # Published weights were trained with exactly this many.
PROJECTION_BLOCK_SIZE = 384


@keras.saving.register_keras_serializable("keras_vlad")
class SALAD(Clustering):
    """SALAD (Izquierdo and Civera 2024): each cluster receives a mass of one patch, and a dustbin the rest.

    MLPs compute each patch's cluster scores and features, and a global descriptor from the class token. The
    output concatenates the global descriptor and the per-cluster feature sums (channel-major), and is
    L2-normalized. See `Pooling` for the call arguments.

    There must be more patches than clusters. If a mask leaves fewer, the dustbin stays empty.

    Args:
        clusters: Number of clusters.
        cluster_dim: Feature dimension of each cluster.
        token_dim: Dimension of the global descriptor.
        hidden_dim: Hidden units of the MLPs. Must be even.
        class_token: Whether the first input is a transformer's class token. Otherwise all inputs are
            patches, and their mean replaces the token.
        output_dim: If given, a non-trainable dense layer reduces the output to this dimension, as in MegaLoc.

    Example:
        >>> tuple(SALAD()(np.random.rand(2, 15, 20, 32)).shape)
        (2, 8448)
    """

    def __init__(
        self,
        clusters: int = 64,
        *,
        cluster_dim: int = 128,
        token_dim: int = 256,
        hidden_dim: int = 512,
        class_token: bool = False,
        output_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(clusters, **kwargs)
        if min(cluster_dim, token_dim, hidden_dim) < 1 or hidden_dim % 2:
            raise InputError(
                "`cluster_dim`, `token_dim` and `hidden_dim` must be positive, and `hidden_dim` even. "
                f"Received: {cluster_dim=}, {token_dim=}, {hidden_dim=}."
            )
        self.cluster_dim, self.token_dim, self.hidden_dim = cluster_dim, token_dim, hidden_dim
        self.class_token, self.output_dim = class_token, output_dim

    @property
    def pooled_dim(self) -> int:
        """Output dimension before the projection."""
        return self.token_dim + self.clusters * self.cluster_dim

    @override
    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self._check_patch_count(inputs_shape)
        self.scores = Perceptron(inputs_shape[-1], self.hidden_dim, self.clusters, name="scores")
        self.features = Perceptron(inputs_shape[-1], self.hidden_dim, self.cluster_dim, name="features")
        self.summary = Perceptron(inputs_shape[-1], self.hidden_dim, self.token_dim, name="summary")
        if self.output_dim:
            self.projection = Projection(self.pooled_dim, self.output_dim)

    def adapt(self, samples: np.ndarray, *, seed: int = 0) -> None:
        """Initializes the scores by k-means on `(n, dim)` patches, and the features by PCA whitening."""
        if not self.built:
            self.build((None, None, samples.shape[-1]))
        mean = samples.mean(axis=0)
        centered = samples - mean
        centers = fit_kmeans(centered, self.clusters, seed=seed)
        kernel, bias = compute_soft_assignment(centered, centers, use_bias=True)
        variances, axes = np.linalg.eigh(centered.T @ centered / len(centered))
        axes = (axes / np.sqrt(variances + 1e-3 * variances.mean()))[:, ::-1]
        scores = np.vstack([kernel, bias - mean @ kernel])
        self.set_vocabulary({"scores": scores, "axes": np.vstack([axes, -mean @ axes])})

    @override
    def get_vocabulary(self) -> dict[str, np.ndarray]:
        scores = self.scores.get_affine_map()[:, : self.clusters]
        return {"scores": scores, "axes": self.features.get_affine_map()}

    @override
    def set_vocabulary(self, vocabulary: dict[str, np.ndarray]) -> None:
        self.scores.set_affine_map(np.hstack([vocabulary["scores"], vocabulary["axes"]]))
        self.features.set_affine_map(vocabulary["axes"])
        self.summary.set_affine_map(vocabulary["axes"])

    def assignments(self, inputs: Tensor) -> Tensor:
        """Returns the `(batch, patches, clusters)` assignment weights of `(batch, ..., dim)` inputs."""
        patches = self.select_patches(self.flatten_inputs(inputs)[0])
        return self._run_sinkhorn(patches, ops.ones_like(patches[..., :1]))

    @override
    def select_patches(self, inputs: Tensor) -> Tensor:
        return inputs[:, 1:] if self.class_token else inputs

    @override
    def flatten_inputs(self, inputs: Tensor, *factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        self._check_patch_count(tuple(inputs.shape))
        return super().flatten_inputs(inputs, *factors)

    @override
    def pool(self, descriptors: Tensor, weights: Tensor | None) -> Tensor:
        patches = self.select_patches(descriptors)
        weights = ops.ones_like(patches[..., :1]) if weights is None else self.select_patches(weights)
        if self.observer:
            self.observer(patches, weights)
        token = descriptors[:, 0] if self.class_token else compute_weighted_mean(patches, weights)
        assignments = ops.transpose(self._run_sinkhorn(patches, weights), (0, 2, 1))
        sums = l2_normalize_clamped(ops.matmul(assignments, self.features(patches)))
        sums = ops.reshape(ops.transpose(sums, (0, 2, 1)), (-1, self.clusters * self.cluster_dim))
        global_descriptor = l2_normalize_clamped(self.summary(token))
        pooled = l2_normalize_clamped(ops.concatenate([global_descriptor, sums], axis=1))
        return l2_normalize_clamped(self.projection(pooled)) if self.output_dim else pooled

    def _run_sinkhorn(self, patches: Tensor, weights: Tensor) -> Tensor:
        """Runs log-domain Sinkhorn iterations, with `weights` as patch masses and a mass of 1 per cluster."""
        # The dustbin is the last column. Its score is 0, as the first step would cancel any other constant.
        logits = ops.pad(self.scores(patches), [(0, 0), (0, 0), (0, 1)])
        dustbin_mass = ops.maximum(ops.sum(weights, axis=1, keepdims=True) - self.clusters, 1e-6)
        log_cluster_mass = ops.pad(ops.log(dustbin_mass), [(0, 0), (0, 0), (self.clusters, 0)])
        log_patch_mass = ops.where(weights > 0, ops.log(ops.maximum(weights, 1e-30)), -1e4)
        for _ in range(SINKHORN_ITERATIONS):
            logits = ops.log_softmax(logits + log_patch_mass, axis=1)
            logits = ops.log_softmax(logits + log_cluster_mass, axis=2)
        # Equals exp(logits) without the dustbin. It uses a softmax, which `explain` reads from an export.
        logits = logits[..., :-1]
        return ops.softmax(logits) * ops.sum(ops.exp(logits), axis=-1, keepdims=True) * weights

    def _check_patch_count(self, shape: Shape) -> None:
        if self.class_token and len(shape) != 3:
            raise InputError(f"With a class token, SALAD expects (batch, tokens, dim). Received: {shape=}.")
        if all(isinstance(length, int) for length in shape[1:-1]):
            patch_count = math.prod(shape[1:-1]) - self.class_token
            if patch_count <= self.clusters:
                raise InputError(
                    f"SALAD needs more patches than its {self.clusters} clusters. Received: {patch_count} "
                    "patches. Use larger images or fewer clusters."
                )

    @override
    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        self._check_patch_count(inputs_shape)
        return inputs_shape[0], self.output_dim or self.pooled_dim

    @override
    def get_config(self) -> dict[str, Any]:
        names = ("clusters", "cluster_dim", "token_dim", "hidden_dim", "class_token", "output_dim")
        return super().get_config() | {name: getattr(self, name) for name in names}


class Perceptron(keras.Layer):
    """A two-layer MLP with a ReLU activation."""

    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.first = keras.layers.Dense(hidden_dim, "relu", dtype="float32", name="first")
        self.second = keras.layers.Dense(output_dim, dtype="float32", name="second")
        self.first.build((None, input_dim))
        self.second.build((None, hidden_dim))
        self.built = True

    @override
    def call(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))

    def set_affine_map(self, matrix: np.ndarray) -> None:
        """Sets the MLP to the affine map `matrix` (last row: bias), using `relu(y) - relu(-y) = y`.

        Columns beyond the output dimension initialize the spare hidden units, which training can use.
        """
        half = self.first.units // 2
        matrix = np.pad(matrix, [(0, 0), (0, half)])[:, :half]
        signed_matrix, selection = np.hstack([matrix, -matrix]), np.eye(half, self.second.units)
        self.first.set_weights([signed_matrix[:-1], signed_matrix[-1]])
        self.second.set_weights([np.vstack([selection, -selection]), np.zeros(self.second.units)])

    def get_affine_map(self) -> np.ndarray:
        """Returns the matrix given to `set_affine_map`. Valid only before training."""
        return np.vstack(self.first.get_weights())[:, : self.first.units // 2]


class Projection(keras.Layer):
    """A non-trainable dense layer with a memory-efficient layout: MegaLoc's takes 562 MB.

    The matrix is split into blocks of outputs, since saving and exporting copy one weight at a time. Each
    block is the left operand of the product, since onnxruntime makes a second copy of a right operand.
    """

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__(dtype="float32", name="projection")
        starts = range(0, output_dim, PROJECTION_BLOCK_SIZE)
        shapes = [(min(PROJECTION_BLOCK_SIZE, output_dim - start), input_dim) for start in starts]
        self.blocks = [self.add_weight(shape, "glorot_uniform", trainable=False) for shape in shapes]
        self.bias = self.add_weight((output_dim,), "zeros", trainable=False)
        self.built = True

    def assign(self, matrix: np.ndarray, bias: np.ndarray) -> None:
        """Sets the weights from an `(output_dim, input_dim)` matrix and a bias."""
        boundaries = range(PROJECTION_BLOCK_SIZE, len(matrix), PROJECTION_BLOCK_SIZE)
        self.set_weights([*np.split(matrix, boundaries), bias])

    @override
    def call(self, x: Tensor) -> Tensor:
        columns = ops.transpose(x)
        products = ops.concatenate([ops.matmul(block, columns) for block in self.blocks])
        return ops.transpose(products) + self.bias
