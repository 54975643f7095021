"""DINOv2 (Oquab et al., 2023).

Layer names follow the `transformers` checkpoints. Normalization, attention and GELU are written as the
primitive ops that convert to ONNX and match onnxruntime's fusion patterns.
"""

import math
from typing import Any, override

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from keras_vlad.layers.pooling import Shape

PATCH_SIZE = 14
GRID_SIZE = 37  # Side of the position embedding grid, for 518-pixel images.
DEPTH = 12
HEAD_DIM = 64


def dinov2(
    x: KerasTensor, *, width: int, class_token: bool = False, position_offset: float = 0.0
) -> KerasTensor:
    """Returns `(batch, patches, width)` tokens in row-major order. Partial patches are dropped.

    The tokens are the last block's attention values: AnyLoc's "value facet". With `class_token` they are
    the final output instead, with the class token first.
    """
    x = PatchEmbedding(width, position_offset, name="embeddings")(x)
    for block in range(DEPTH - 1):
        x = TransformerBlock(name=f"encoder.layer.{block}")(x)
    if not class_token:
        return ValueFacet(name=f"encoder.layer.{DEPTH - 1}")(x)
    return TokenNorm(epsilon=1e-6, name="layernorm")(TransformerBlock(name=f"encoder.layer.{DEPTH - 1}")(x))


@keras.saving.register_keras_serializable("keras_vlad")
class PatchEmbedding(keras.Layer):
    """Maps `(batch, height, width, 3)` to `(batch, 1 + patches, width)`: the class token, then the patches.

    Args:
        width: Token dimension.
        offset: Added to the patch count of each side when interpolating the position embeddings.
    """

    def __init__(self, width: int, offset: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.offset = width, offset
        self.projection = layers.Conv2D(
            width, PATCH_SIZE, PATCH_SIZE, dtype=self.dtype_policy, name="patch_embeddings.projection"
        )

    @override
    def build(self, input_shape: Shape) -> None:
        self.projection.build(input_shape)
        self.class_token = self.add_weight((1, 1, self.width), "zeros", autocast=False, name="cls_token")
        shape = (1, 1 + GRID_SIZE**2, self.width)
        self.positions = self.add_weight(shape, "random_normal", autocast=False, name="position_embeddings")

    @override
    def call(self, images: KerasTensor) -> KerasTensor:
        patches = self.projection(images)
        batch_size, rows, columns, _ = ops.shape(patches)
        is_resized = ops.logical_or(ops.not_equal(rows, GRID_SIZE), ops.not_equal(columns, GRID_SIZE))
        offset = self.offset and self.offset * ops.cast(is_resized, "float32")
        grid = ops.reshape(self.positions[0, 1:], (GRID_SIZE, -1))
        grid = ops.reshape(ops.matmul(_get_bicubic_matrix(rows, offset), grid), (-1, GRID_SIZE, self.width))
        grid = ops.matmul(_get_bicubic_matrix(columns, offset), grid)
        patches = ops.reshape(patches + ops.cast(grid, patches.dtype), (batch_size, -1, self.width))
        token = ops.cast(self.class_token + self.positions[:, :1], patches.dtype)
        return ops.concatenate([ops.tile(token, (batch_size, 1, 1)), patches], axis=1)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch_size, rows, columns, _ = self.projection.compute_output_shape(input_shape)
        return batch_size, rows and columns and 1 + rows * columns, self.width

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"width": self.width} | ({"offset": self.offset} if self.offset else {})


def _get_bicubic_matrix(size: KerasTensor, offset: KerasTensor = 0.0) -> KerasTensor:
    """Returns the `(size, GRID_SIZE)` matrix of PyTorch's bicubic resize. Keras' and ONNX's differ."""
    taps = np.arange(-2, GRID_SIZE + 2)
    steps = ops.cast(ops.arange(size, dtype="int32"), "float32")
    centers = (steps + 0.5) * GRID_SIZE / (ops.cast(size, "float32") + offset)
    d = ops.abs(ops.expand_dims(centers - 0.5, 1) - taps.astype("float32"))  # Distance to each tap.
    near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4)
    weights = ops.where(d <= 1, near, ops.where(d < 2, far, 0.0))
    edge_padding = np.eye(GRID_SIZE, dtype="float32")[taps.clip(0, GRID_SIZE - 1)]
    return ops.matmul(weights, edge_padding)


@keras.saving.register_keras_serializable("keras_vlad")
class TransformerBlock(keras.Layer):
    """Self-attention and an MLP on `(batch, tokens, width)`, each with LayerScale and a residual."""

    @override
    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self.norm1, self.norm2 = (_build_norm(self, name, width) for name in ("norm1", "norm2"))
        self.query = _build_dense(self, "attention.attention.query", width, width)
        self.key = _build_dense(self, "attention.attention.key", width, width)
        self.value = _build_dense(self, "attention.attention.value", width, width)
        self.merge = _build_dense(self, "attention.output.dense", width, width)
        self.expand = _build_dense(self, "mlp.fc1", width, 4 * width)
        self.reduce = _build_dense(self, "mlp.fc2", 4 * width, width)
        self.scale1 = self.add_weight((width,), "ones", name="layer_scale1.lambda1")
        self.scale2 = self.add_weight((width,), "ones", name="layer_scale2.lambda1")

    @override
    def call(self, x: KerasTensor) -> KerasTensor:
        x = x + self.merge(self._attend(self.norm1(x))) * self.scale1
        hidden = self.expand(self.norm2(x))
        hidden = hidden * (ops.erf(hidden / math.sqrt(2)) + 1) * 0.5
        return x + self.reduce(hidden) * self.scale2

    def _attend(self, x: KerasTensor) -> KerasTensor:
        batch_size, _, width = ops.shape(x)
        heads_shape = batch_size, -1, width // HEAD_DIM, HEAD_DIM
        queries = ops.transpose(ops.reshape(self.query(x), heads_shape), (0, 2, 1, 3))
        keys = ops.transpose(ops.reshape(self.key(x), heads_shape), (0, 2, 3, 1))
        values = ops.transpose(ops.reshape(self.value(x), heads_shape), (0, 2, 1, 3))
        attention = ops.softmax(ops.matmul(queries, keys) * HEAD_DIM**-0.5)
        outputs = ops.transpose(ops.matmul(attention, values), (0, 2, 1, 3))
        return ops.reshape(outputs, (batch_size, -1, width))

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@keras.saving.register_keras_serializable("keras_vlad")
class ValueFacet(keras.Layer):
    """Computes only the attention values of a block, without the class token."""

    @override
    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        self.norm1 = _build_norm(self, "norm1", width)
        self.value = _build_dense(self, "attention.attention.value", width, width)

    @override
    def call(self, x: KerasTensor) -> KerasTensor:
        return self.value(self.norm1(x[:, 1:]))

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch_size, tokens, width = input_shape
        return batch_size, tokens and tokens - 1, width


@keras.saving.register_keras_serializable("keras_vlad")
class TokenNorm(layers.LayerNormalization):
    """Layer normalization, written as the ops that onnxruntime fuses into one."""

    @override
    def call(self, inputs: KerasTensor) -> KerasTensor:
        x = ops.cast(inputs, "float32")
        x = x - ops.mean(x, axis=-1, keepdims=True)
        x = x / ops.sqrt(ops.mean(ops.power(x, 2.0), axis=-1, keepdims=True) + self.epsilon)
        return ops.cast(x * self.gamma + self.beta, self.compute_dtype)


def _build_norm(parent: keras.Layer, name: str, width: int) -> keras.Layer:
    layer = TokenNorm(epsilon=1e-6, dtype=parent.dtype_policy, name=name)
    layer.build((None, None, width))
    return layer


def _build_dense(parent: keras.Layer, name: str, input_dim: int, units: int) -> keras.Layer:
    layer = layers.Dense(units, dtype=parent.dtype_policy, name=name)
    layer.build((None, None, input_dim))
    return layer
