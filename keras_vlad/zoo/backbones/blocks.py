"""Building blocks of the convolutional backbones, with PyTorch's padding and defaults.

Each layer is named after its module in the PyTorch implementation, so that weights load by name.
"""

from typing import override

import keras
from keras import KerasTensor, layers


@keras.saving.register_keras_serializable("keras_vlad")
class MapNorm(layers.BatchNormalization):
    """Fused batch normalization of `(batch, height, width, channels)` maps, with scale and offset.

    It trains as one op on TensorFlow, where Keras' layer takes a dozen passes.
    """

    @override
    def call(self, inputs: KerasTensor, training: bool | None = None) -> KerasTensor:
        if not (training and self.trainable and keras.backend.backend() == "tensorflow"):
            return super().call(inputs, training=training)
        import tensorflow as tf

        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            tf.cast(inputs, self.compute_dtype), self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        for moving, statistic in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(self.momentum * moving.value + (1 - self.momentum) * statistic)
        return outputs


def apply_conv(x: KerasTensor, name: str, filters: int | None, size: int = 1, stride: int = 1) -> KerasTensor:
    """Applies a convolution with symmetric padding and no bias. It is depthwise if `filters` is `None`."""
    padding = "same"
    if stride > 1 and size > 1:  # Keras' "same" would pad more on the right than on the left.
        x, padding = layers.ZeroPadding2D(size // 2, name=f"{name}.pad")(x), "valid"
    options = {"kernel_size": size, "strides": stride, "padding": padding, "use_bias": False, "name": name}
    if filters is None:
        initializer = keras.initializers.VarianceScaling(2.0, "fan_out")
        return layers.DepthwiseConv2D(depthwise_initializer=initializer, **options)(x)
    return layers.Conv2D(filters, kernel_initializer="he_uniform", **options)(x)


def apply_norm(x: KerasTensor, name: str, activation: str | None = None) -> KerasTensor:
    """Applies batch normalization, then `activation` if given."""
    x = MapNorm(momentum=0.9, epsilon=1e-5, name=name)(x)
    return layers.Activation(activation, name=f"{name}.{activation}")(x) if activation else x


def apply_squeeze_excite(x: KerasTensor, names: tuple[str, str], units: int, activation: str) -> KerasTensor:
    """Scales each channel by a gate computed from the global average, through `units` hidden channels."""
    reduce_name, expand_name = names
    gates = layers.GlobalAveragePooling2D(keepdims=True, name=f"{reduce_name}.mean")(x)
    gates = layers.Conv2D(units, 1, activation="relu", name=reduce_name)(gates)
    gates = layers.Conv2D(x.shape[-1], 1, activation=activation, name=expand_name)(gates)
    return layers.Multiply(name=f"{expand_name}.gated")([x, gates])
