"""Two models share a fingerprint only if they compute the same function."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from keras_vlad import zoo
from keras_vlad.export.auto_export import _get_cache_path
from keras_vlad.models.fingerprint import hash_graph
from tests import tiny

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
IMAGES = np.stack([tiny.make_pattern(np.random.default_rng(seed)) for seed in range(2)]).astype("float32")


def build_model(
    scaling=None, *, activation="relu", strides=4, merge=lambda a, b: a - b, pooling="max", name=None
):
    image = keras.Input((None, None, 3))
    initializer = keras.initializers.GlorotUniform
    x = (scaling or layers.Rescaling(1 / 255))(image)
    x = layers.Conv2D(6, 4, strides, activation=activation, kernel_initializer=initializer(0), name=name)(x)
    y = layers.Conv2D(6, 1, kernel_initializer=initializer(1))(x)
    return zoo.build(pooling, backbone=keras.Model(image, merge(x, y)), image_size=tiny.IMAGE_SIZE)


def create_divide_layer(divisor):
    class Divide(keras.Layer):
        def call(self, x):
            return x / divisor

    return Divide()


def test_fingerprint_differs_for_equal_weights_in_different_graphs():
    models = [
        build_model(),
        build_model(layers.Rescaling(1 / 127.5, -1)),
        build_model(layers.Lambda(lambda x: x / 100)),
        build_model(layers.Lambda(lambda x: x / 100 - 1)),
        build_model(layers.Lambda(lambda x: x[..., ::-1] / 100)),
        build_model(create_divide_layer(255.0), activation="tanh"),
        build_model(create_divide_layer(50.0), activation="tanh"),
        build_model(activation="sigmoid"),
        build_model(strides=2),
        build_model(merge=lambda a, b: b - a),
        build_model(merge=lambda a, b: a - 2 * b),
        build_model(merge=lambda a, b: a - 3 * b),
    ]
    assert all(tiny.have_equal_weights(models[0], model) for model in models)
    assert len({np.asarray(model(IMAGES)).tobytes() for model in models}) == len(models)
    assert len({model.info.fingerprint for model in models}) == len(models)


def test_graph_hash_includes_nested_zoo_model():
    def hash_outer_model(scaling):
        return hash_graph(keras.Sequential([layers.TimeDistributed(build_model(layers.Lambda(scaling)))]))

    assert (
        hash_outer_model(lambda x: x / 2)
        == hash_outer_model(lambda x: x / 2)
        != hash_outer_model(lambda x: x / 3)
    )


def test_fingerprint_ignores_names_trainable_flags_precision_and_saving(tmp_path):
    model = build_model(merge=lambda a, b: layers.Add()([a, 2 * b[..., ::-1]]))
    expected = model.info.fingerprint
    keras.config.set_dtype_policy("mixed_float16")
    try:
        other = build_model(merge=lambda a, b: layers.Add()([a, 2 * b[..., ::-1]]), name="another")
    finally:
        keras.config.set_dtype_policy("float32")
    model.train_from("pooling")
    model.predict(IMAGES, verbose=0)
    model.save(tmp_path / "m.keras")
    assert {each.info.fingerprint for each in (model, other, zoo.load(tmp_path / "m.keras"))} == {expected}


def test_stored_model_keeps_fingerprint_until_graph_changes(tmp_path):
    stored_fingerprint = np.load(STORED_DIRECTORY / "keras_outputs.npz")["places_fingerprint"]
    zoo.load(STORED_DIRECTORY / "places.keras").save(tmp_path / "copy.keras")
    model = zoo.load(tmp_path / "copy.keras")
    assert model.info.fingerprint == stored_fingerprint
    cache_path = _get_cache_path(model, "cpu")
    model.trunk.layers[-1].layers[0].scale *= 2
    assert model.info.fingerprint != stored_fingerprint
    assert _get_cache_path(model, "cpu") != cache_path


def test_preset_fingerprint_is_stable():
    model = zoo.build("max_alexnet", weights=None)
    model.set_weights([np.full(weight.shape, 0.5) for weight in model.weights])
    assert model.info.fingerprint == "bbedea8dd40b41d02ca3501c606ee8b9"


@pytest.mark.parametrize(
    ("name", "backbone", "expected"),
    [
        ("gem_alexnet", None, "3f40cc1f380e400c1c7616f1c5cddc58"),
        ("max_resnet18", None, "464c78366384db2ff4394449fa3933ae"),
        ("mean_resnet18", None, "efe03e50085f0591d5c9d64feaba0624"),
        ("netvlad_mobilenetv3", None, "0eebb30c2532303e138276ec96941f7f"),
        ("salad_dinov2_small", None, "3a8191f78fb6ba4234ef12809dc53c0f"),
        ("netvlad", "MobileNetV3Small", "b12c1ef672e3ce713d859673ddadc3c5"),
    ],
)
def test_preset_graph_hash_is_stable(name, backbone, expected):
    assert zoo.build(name, backbone=backbone, weights=None).compute_graph_hash() == expected
