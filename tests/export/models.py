"""Small models for the export tests, and helpers that run their files with plain onnxruntime.

`python -m tests.export.models` writes the samples in `tests/stored`.
"""

from pathlib import Path

import keras
import numpy as np
import onnxruntime as ort
from keras import layers

import keras_vlad
from keras_vlad.runtime.probes import make_synthetic_images
from tests import tiny


def build_backbone(channels):
    """Returns a VGG block and a residual block. From 64 channels, the Winograd pass applies to them."""
    keras.utils.set_random_seed(0)

    def apply_conv(x, filters=channels, **options):
        bias_initializer = keras.initializers.RandomNormal(stddev=0.1)
        return layers.Conv2D(
            filters,
            3,
            padding="same",
            kernel_initializer="he_normal",
            bias_initializer=bias_initializer,
            **options,
        )(x)

    image = keras.Input((None, None, 3))
    x = layers.Rescaling([1 / 60, 1 / 64, 1 / 70], [-2.0, -1.9, -1.8])(image)
    x = layers.MaxPooling2D()(apply_conv(apply_conv(x, activation="relu"), activation="relu"))
    norm = layers.BatchNormalization(
        moving_mean_initializer="random_normal", gamma_initializer="random_uniform"
    )
    x = layers.ReLU()(x + norm(apply_conv(x)))
    return keras.Model(image, apply_conv(x, 16, strides=4))


def build_place_model(images, channels=64, **options):
    model = keras_vlad.zoo.build("netvlad", backbone=build_backbone(channels), clusters=4, **options)
    model.resize_rule = options.get("image_size") and model.resize_rule
    model.adapt(list(images))
    return model


def build_set_model(backbone):
    model = keras_vlad.zoo.build("ghostvlad", backbone=backbone, clusters=2, image_size=(24, 24))
    model.vocabulary = "fitted"  # The random initialization is sufficient.
    return model


def run_onnx(path, **inputs):
    """Returns the outputs of a plain onnxruntime session."""
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)


def get_max_distance(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected), axis=-1).max()


if __name__ == "__main__":
    stored_directory, images = Path(__file__).parents[1] / "stored", make_synthetic_images(8, 48, 64)
    place_model, face_model = (
        build_place_model(images, 8, image_size=(48, 64)),
        build_set_model(tiny.build_backbone()),
    )
    keras_vlad.export.to_onnx(place_model, stored_directory / "places.onnx")
    keras_vlad.export.to_onnx(
        place_model, stored_directory / "places_cuda_float16.onnx", target="cuda", precision="float16"
    )
    keras_vlad.export.to_onnx(face_model, stored_directory / "faces.onnx")
    set_outputs = face_model.compute_set_outputs(
        face_model.embed_members(images[None, :5, :24, :24]), np.ones((1, 5), np.float32)
    )
    np.savez_compressed(
        stored_directory / "onnx_outputs.npz",
        pictures=images[:5],
        places=place_model(images[:5]),
        **set_outputs,
    )
