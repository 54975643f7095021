import keras
import numpy as np
import pytest

import keras_vlad
from keras_vlad.layers import GhostVLAD, NetVLAD

CENTERS = np.eye(3, 4, dtype="float32")


def make_sequences(count=40, padding=0):
    """Each step is near one of `CENTERS`, and the padding is far from all."""
    rng = np.random.default_rng(0)
    steps = CENTERS[rng.integers(3, size=(count, 10))] + rng.normal(0, 0.01, (count, 10, 4))
    return np.concatenate([steps, np.full((count, padding, 4), -1)], axis=1).astype("float32")


def get_sorted_centers(layer):
    centers = layer.centres.numpy()
    return centers[centers.argmax(axis=1).argsort()]


class NestedModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([keras.layers.Masking(-1.0), NetVLAD(3)])

    def call(self, x):
        return self.inner(x)


def test_adapt_finds_nested_layer_and_ignores_masked_steps():
    model = NestedModel()
    keras_vlad.adapt(model, make_sequences(padding=8))
    np.testing.assert_allclose(get_sorted_centers(model.inner.layers[-1]), CENTERS, atol=0.01)


def test_adapt_accepts_named_inputs_with_weights():
    inputs, layer = {"x": keras.Input((None, 4), name="x"), "w": keras.Input((None,), name="w")}, NetVLAD(3)
    model, x = keras.Model(inputs, layer(inputs["x"], weights=inputs["w"])), make_sequences(padding=8)
    keras_vlad.adapt(model, {"x": x, "w": (x.min(axis=-1) > -1).astype("float32")})
    np.testing.assert_allclose(get_sorted_centers(layer), CENTERS, atol=0.01)


def test_adapt_reads_bounded_prefix_of_infinite_dataset():
    tf = pytest.importorskip("tensorflow")
    model = keras.Sequential([keras.Input((None, 4)), NetVLAD(3)])
    keras_vlad.adapt(model, tf.data.Dataset.from_tensors((make_sequences(1000), np.zeros(1000))).repeat())
    np.testing.assert_allclose(get_sorted_centers(model.layers[0]), CENTERS, atol=0.01)


@pytest.mark.parametrize("layer", [NetVLAD, GhostVLAD])
def test_custom_model_trains_from_scratch(layer):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=96)
    x = (rng.normal(0, 0.7, (96, 12, 4)) + CENTERS[labels, None]).astype("float32")
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Conv1D(8, 1), layer(4)])
    model.compile(keras.optimizers.Adam(0.02), keras_vlad.losses.RankingLoss(0.5))
    loss = model.fit(x, labels, epochs=10, verbose=0).history["loss"]
    assert loss[-1] < loss[0] / 4


def test_adapt_rejects_model_without_clustering_layer():
    with pytest.raises(ValueError, match="no NetVLAD"):
        keras_vlad.adapt(keras.Sequential([keras.layers.Dense(2)]), make_sequences())
