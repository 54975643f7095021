"""Splits a backbone into frozen and trainable layers, and runs the frozen ones efficiently."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_vlad.export.auto_export import create_temporary_encoder
from keras_vlad.layers.pooling import Tensor
from keras_vlad.media.batches import CPU_BATCH_PIXELS
from keras_vlad.training.backends.base import Subnetwork, TrainingBackend, pad_batch

MIN_IMAGES_FOR_EXPORT = 300  # From this many images, exporting to an optimized CPU graph saves time.


def split_frozen_layers(model: keras.Layer) -> tuple[list[keras.Layer], list[keras.Layer]]:
    """Splits `model` into two consecutive layer sequences: the longest frozen prefix, and the rest."""
    if not model.trainable_weights:
        return [model], []
    if not isinstance(model, keras.Sequential | keras.Function):
        return [], [model]
    layers = model.layers
    first = next(i for i, layer in enumerate(layers) if layer.trainable_weights)
    if isinstance(model, keras.Sequential):
        frozen, rest = split_frozen_layers(layers[first])
        return layers[:first] + frozen, rest + layers[first + 1 :]
    for layer in reversed(layers[:first]):
        try:
            suffix = keras.Model(layer.output, model.outputs[0])
        except ValueError:  # A skip connection bypasses this layer.
            continue
        prefix = [] if layer is layers[0] else [keras.Model(model.inputs[0], layer.output)]
        # The suffix may be a single nested model with frozen layers of its own.
        frozen, rest = split_frozen_layers(layers[first]) if len(suffix.operations) == 2 else ([], [suffix])
        return prefix + frozen, rest
    return [], [model]


def chain_layers(layers: Sequence[keras.Layer]) -> Subnetwork:
    """Returns a subnetwork that applies `layers` in inference mode, to images or features."""

    def call(x: Tensor) -> Tensor:
        x = ops.cast(x, "float32")
        for layer in layers:
            x = layer(x, training=False)
        return x

    return Subnetwork(call, layers)


class FrozenBackbone:
    """Runs frozen `layers` on uint8 images. `image_count` is the expected total."""

    def __init__(self, layers: Sequence[keras.Layer], backend: TrainingBackend, image_count: int) -> None:
        self._backend, self._encoder = backend, None
        if layers and image_count >= MIN_IMAGES_FOR_EXPORT and not backend.on_gpu:
            model = keras.Sequential([keras.Input((None, None, 3)), *layers], name="frozen_layers")
            self._encoder = create_temporary_encoder(model)
        keras_forward = backend.compile_forward(chain_layers(layers)) if layers else np.asarray
        self._forward = self._encoder.run if self._encoder else keras_forward

    def run(self, images: np.ndarray) -> np.ndarray:
        """Returns the layers' outputs for a batch of images."""
        if self._backend.on_gpu:
            return self._forward(images)
        size = self._get_batch_size(images)
        return np.concatenate([self._forward(images[i : i + size]) for i in range(0, len(images), size)])

    def run_reduced_precision(self, images: np.ndarray) -> np.ndarray:
        """Like `run`, but in bfloat16 where that is faster and accurate enough.

        All batches use one size and one runtime, so that a resumed run computes identical features.
        """
        if not self._encoder:
            return self.run(images)
        encoder, size = self._encoder.to_search_precision(), self._get_batch_size(images)
        encoder.warm_up((size, *images.shape[1:]))
        outputs = [encoder.run(pad_batch(images[i : i + size], size)) for i in range(0, len(images), size)]
        return np.concatenate(outputs)[: len(images)]

    def _get_batch_size(self, images: np.ndarray) -> int:
        """Returns a batch size that fits the CPU cache and divides evenly across the cores."""
        multiple = self._encoder.batch_size if self._encoder else 1
        max_images = CPU_BATCH_PIXELS // images[0, ..., 0].size
        return self._backend.get_padded_size(max(1, max_images // multiple) * multiple)
