"""A layer as a user would write it. `tests/stored/0.3.0/user_layer.keras` depends on its code."""

import keras


@keras.saving.register_keras_serializable("example")
class ChannelGate(keras.Layer):
    """Multiplies each channel by a trained gate in (0, 2)."""

    def build(self, input_shape):
        initializer = keras.initializers.RandomNormal(seed=0)
        self.logits = self.add_weight((input_shape[-1],), initializer, name="logits")

    def call(self, features):
        return features * keras.ops.sigmoid(self.logits) * 2
