"""Global pooling baselines. Each returns `(batch, dim)` L2-normalized vectors."""

from typing import override

import keras
from keras import ops

from keras_vlad.layers.pooling import Pooling, Shape, Tensor, compute_weighted_mean, l2_normalize


@keras.saving.register_keras_serializable("keras_vlad")
class MaxPool(Pooling):
    """Per-channel maximum: the NetVLAD paper's baseline."""

    @override
    def pool(self, descriptors: Tensor, weights: Tensor | None) -> Tensor:
        if weights is not None:
            minimum = ops.min(descriptors, axis=1, keepdims=True)
            descriptors = ops.where(weights > 0, descriptors, minimum)
        return l2_normalize(ops.max(descriptors, axis=1))


@keras.saving.register_keras_serializable("keras_vlad")
class MeanPool(Pooling):
    """Weighted mean of the descriptors: the GhostVLAD paper's baseline."""

    @override
    def pool(self, descriptors: Tensor, weights: Tensor | None) -> Tensor:
        return l2_normalize(compute_weighted_mean(descriptors, weights))


@keras.saving.register_keras_serializable("keras_vlad")
class GeM(Pooling):
    """Per-channel generalized mean, `mean(max(x, 1e-6)^p)^(1/p)`. `p` is trainable, and initially 3."""

    @override
    def build(self, inputs_shape: Shape) -> None:
        super().build(inputs_shape)
        self.p = self.add_weight(name="p", shape=(), initializer=keras.initializers.Constant(3))

    @override
    def pool(self, descriptors: Tensor, weights: Tensor | None) -> Tensor:
        x = ops.maximum(descriptors, 1e-6)
        peak = ops.stop_gradient(ops.max(x, axis=1))  # Factored out, to avoid float32 overflow.
        mean = compute_weighted_mean(ops.power(x / peak[:, None], self.p), weights)
        return l2_normalize(peak * ops.power(mean + 1e-30, 1 / self.p))
