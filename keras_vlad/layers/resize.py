"""Resizing inside a model's graph."""

from typing import Any, override

import keras
from keras import ops

from keras_vlad.layers.pooling import Shape, Tensor


@keras.saving.register_keras_serializable("keras_vlad")
class Resize(keras.layers.Layer):
    """Resizes `(batch, height, width, channels)` images as the loader does: bilinear, with antialiasing."""

    def __init__(self, height: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.height, self.width = height, width
        self.supports_jit = keras.backend.backend() != "tensorflow"  # The resize op has no XLA kernel.

    @override
    def call(self, images: Tensor) -> Tensor:
        images, size = ops.cast(images, "float32"), (self.height, self.width)
        if tuple(images.shape[1:3]) == size:
            return images
        return ops.image.resize(images, size, antialias=True, data_format="channels_last")

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.height, self.width, input_shape[-1]

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"height": self.height, "width": self.width}
