"""`layers.VLAD` against the `classic.VLAD` estimator."""

import keras
import numpy as np
import pytest

import keras_vlad
from keras_vlad import classic, layers

FEATURES = [np.random.default_rng(count).normal(size=(count, 8)).astype("float32") for count in range(20, 50)]


def build_keras_model(vlad):
    pooling = layers.VLAD(
        vlad.clusters,
        normalize_input=False,
        intra_normalize=vlad.normalization == "intra",
        power=vlad.power if vlad.normalization == "power" else 1,
    )
    model = keras.Sequential([keras.Input((None, 8)), pooling])
    pooling.set_weights([vlad.centres_])
    return model


@pytest.mark.parametrize("normalization", ["l2", "intra", "power"])
def test_vlad_layer_matches_estimator(normalization):
    vlad = classic.VLAD(5, normalization=normalization).fit(FEATURES)
    model = build_keras_model(vlad)
    actual = [keras.ops.convert_to_numpy(model(features[None]))[0] for features in FEATURES[:5]]
    np.testing.assert_allclose(actual, vlad.transform(FEATURES[:5]), atol=1e-5)


def test_codebook_and_whitening_export_to_onnx(tmp_path):
    vlad = classic.VLAD(5, dim=6).fit(FEATURES)
    model = build_keras_model(vlad)
    model.add(layers.Whitening(6))
    model.layers[-1].set_weights([vlad.whitening_.kernel, vlad.whitening_.bias])
    keras_vlad.export.to_onnx(model, tmp_path / "vlad.onnx", photos=FEATURES[:4])
    encoder = keras_vlad.Encoder(tmp_path / "vlad.onnx")
    actual = [encoder.run(features[None])[0] for features in FEATURES]
    np.testing.assert_allclose(actual, vlad.transform(FEATURES), atol=1e-4)
