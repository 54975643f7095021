"""Base classes of the pooling layers, which aggregate weighted local descriptors into one vector."""

from collections.abc import Callable
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_vlad.core.errors import InputError
from keras_vlad.numerics.normalization import EPSILON

Tensor = Any  # A tensor of the active Keras backend.
Shape = tuple[Any, ...]


def l2_normalize(x: Tensor, epsilon: float = EPSILON) -> Tensor:
    """Returns `x / sqrt(sum(x^2) + epsilon)` along the last axis. The gradient at zero is finite."""
    return x / ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True) + epsilon)


def l2_normalize_clamped(x: Tensor, epsilon: float = 1e-12) -> Tensor:
    """Returns `x / max(norm, epsilon)` as PyTorch does, for weights that were trained in PyTorch."""
    return x / ops.sqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), epsilon**2))


def compute_weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Averages `(batch, n, dim)` values over `n`, with optional `(batch, n, 1)` weights."""
    if weights is None:
        return ops.mean(values, axis=1)
    return ops.sum(values * weights, axis=1) / ops.maximum(ops.sum(weights, axis=1), 1e-12)


class Pooling(keras.layers.Layer):
    """Base class of the pooling layers. They compute in float32 under any dtype policy.

    Call arguments:
        inputs: `(batch, ..., dim)` feature maps, sequences, video or sets, of any size.
        weights: Weight of each descriptor, 0 for padding, in the shape of `inputs` without `dim`. Omitted
            trailing axes are broadcast, so `(batch, frames)` weights whole frames of a video.
        mask: Like `weights`, but boolean. A Keras mask on `inputs` is applied implicitly.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.supports_masking = True

    @override
    def build(self, inputs_shape: Shape) -> None:
        if len(inputs_shape) < 3 or inputs_shape[-1] is None:
            raise InputError(
                f"{type(self).__name__} expects (batch, ..., dim) with at least one axis to pool over and a "
                f"known dim. Received: inputs_shape={tuple(inputs_shape)}."
            )
        self.input_spec = keras.InputSpec(min_ndim=3, axes={-1: inputs_shape[-1]})

    @override
    def call(
        self, inputs: Tensor, weights: Tensor = None, mask: Tensor = None, inputs_mask: Tensor = None
    ) -> Tensor:
        # Keras passes an implicit mask as `mask`, or as `inputs_mask` when `weights` is given too.
        return self.pool(*self.flatten_inputs(inputs, weights, mask, inputs_mask))

    def pool(self, descriptors: Tensor, weights: Tensor | None) -> Tensor:
        """Aggregates `(batch, n, dim)` descriptors with optional `(batch, n, 1)` weights, and normalizes."""
        raise NotImplementedError

    def select_patches(self, inputs: Tensor) -> Tensor:
        """Returns the inputs that represent image patches, without a class token."""
        return inputs

    def flatten_inputs(self, inputs: Tensor, *factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns `inputs` as `(batch, n, dim)`, and the product of weights and masks as `(batch, n, 1)`."""
        inputs = ops.cast(inputs, "float32")
        batch_size, dim = ops.shape(inputs)[0], inputs.shape[-1]
        descriptors = ops.reshape(inputs, (batch_size, -1, dim))
        float_factors = [ops.cast(factor, "float32") for factor in factors if factor is not None]
        if not float_factors:
            return descriptors, None
        weights = ops.ones_like(inputs[..., :1])
        for factor in float_factors:
            weights = weights * ops.reshape(factor, (*ops.shape(factor), *[1] * (inputs.ndim - factor.ndim)))
        weights = ops.reshape(weights, (batch_size, -1, 1))
        return ops.where(weights > 0, descriptors, 0), weights  # Padding may contain NaN.

    @override
    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape[0], inputs_shape[-1]

    @override
    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


class Clustering(Pooling):
    """Base class of the pooling layers that assign descriptors to clusters, which `adapt` fits to data."""

    def __init__(self, clusters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if clusters < 1:
            raise InputError(f"`clusters` must be at least 1. Received: clusters={clusters}.")
        self.clusters = clusters
        # Called with the arguments of `pool`. `keras_vlad.adapt` uses it to collect a nested layer's inputs.
        self.observer: Callable[[Tensor, Tensor | None], None] | None = None

    def adapt(self, samples: np.ndarray, *, seed: int = 0) -> None:
        """Initializes the clusters by k-means on `(n, dim)` descriptors."""
        raise NotImplementedError

    def get_vocabulary(self) -> dict[str, np.ndarray]:
        """Returns the state that `adapt` fitted, in the format of `set_vocabulary`."""
        return {weight.name: weight.numpy() for weight in self.weights}

    def set_vocabulary(self, vocabulary: dict[str, np.ndarray]) -> None:
        """Restores the result of `get_vocabulary` into a built layer."""
        self.set_weights([vocabulary[weight.name] for weight in self.weights])
