"""PCA whitening as a layer."""

from typing import Any, override

import keras
from keras import ops

from keras_vlad.layers.pooling import Shape, Tensor, l2_normalize


@keras.saving.register_keras_serializable("keras_vlad")
class Whitening(keras.layers.Layer):
    """Computes `dim` outputs, `l2_normalize(x @ kernel + bias)`, in float32. Fitted by PCA, not trained."""

    def __init__(self, dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.dim = dim

    @override
    def build(self, input_shape: Shape) -> None:
        shape = (input_shape[-1], self.dim)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer="zeros", trainable=False)
        self.bias = self.add_weight(name="bias", shape=(self.dim,), initializer="zeros", trainable=False)

    @override
    def call(self, inputs: Tensor) -> Tensor:
        return l2_normalize(ops.matmul(inputs, self.kernel) + self.bias)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:-1], self.dim

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dim": self.dim}
