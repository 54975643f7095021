"""SALAD against a NumPy implementation of the paper's Sinkhorn iteration."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_vlad
from keras_vlad.core.errors import InputError
from keras_vlad.layers import SALAD
from tests import tiny
from tests.salad import salad

SMALL_DIMS = {"cluster_dim": 3, "token_dim": 5, "hidden_dim": 12}


def build_seeded_layer(**options):
    layer = SALAD(4, **SMALL_DIMS, **options)
    layer.build((None, None, 6))
    rng = np.random.default_rng(0)
    layer.set_weights([rng.normal(0, 0.5, weight.shape) for weight in layer.weights])
    return layer


def compute_reference(layer, token, patches):
    parts = (part.get_weights() for part in (layer.summary, layer.features, layer.scores))
    return salad(token, patches, *parts)


def call_layer(layer, *arguments, **options):
    return keras.ops.convert_to_numpy(layer(*arguments, **options))


@settings(max_examples=15)
@given(patches=st.integers(5, 60), padding=st.integers(0, 3), class_token=st.booleans())
def test_matches_numpy_reference_with_nan_padding(patches, padding, class_token):
    layer, length = build_seeded_layer(class_token=class_token), patches + class_token
    x = np.random.default_rng(patches).normal(size=(2, length + padding, 6))
    x[0, length:] = np.nan
    actual = call_layer(layer, x, mask=~np.isnan(x[..., 0]) if padding else None)
    for descriptor, tokens in zip(actual, (x[0, :length], x[1]), strict=True):
        parts = (tokens[0], tokens[1:]) if class_token else (tokens.mean(axis=0), tokens)
        np.testing.assert_allclose(descriptor, compute_reference(layer, *parts), atol=1e-5)


def test_weight_of_two_equals_duplicate_patch_in_feature_map():
    layer, x = build_seeded_layer(), np.random.default_rng(0).normal(size=(1, 3, 4, 6))
    weights = np.ones((1, 3, 4))
    weights[0, 0, 0] = 2
    patches = np.vstack([x[0, 0, 0], x.reshape(-1, 6)])
    np.testing.assert_allclose(
        call_layer(layer, x, weights)[0], compute_reference(layer, patches.mean(0), patches), atol=1e-5
    )


def test_too_few_patches():
    with pytest.raises(InputError, match=r"more patches than its 4 clusters\. Received: 4 patches"):
        build_seeded_layer(class_token=True)(np.ones((1, 5, 6)))
    with pytest.raises(InputError, match="Received: 64 patches"):
        SALAD()(keras.Input((8, 8, 6)))
    masked_output = call_layer(
        build_seeded_layer(), np.random.default_rng(0).normal(size=(2, 9, 6)), mask=np.arange(9) < [[2], [0]]
    )
    assert np.isfinite(masked_output).all()


def test_adapt_assigns_one_cluster_per_data_mode():
    rng = np.random.default_rng(0)
    groups = np.arange(40) % 4
    x = 5 * np.eye(6)[groups] + rng.normal(0, 0.1, (8, 40, 6))
    model = keras.Sequential([keras.Input((None, 6)), layer := SALAD(4, **SMALL_DIMS)])
    keras_vlad.adapt(model, x)
    cluster_ids = keras.ops.convert_to_numpy(layer.assignments(x)).argmax(axis=-1)
    assert len(set(cluster_ids[0, :4])) == 4 and (cluster_ids == cluster_ids[0, groups]).all()
    restored = build_seeded_layer()
    restored.set_vocabulary(layer.get_vocabulary())
    np.testing.assert_allclose(call_layer(restored, x), call_layer(layer, x), atol=1e-6)


def test_fit_whiten_and_export_with_custom_backbone(tmp_path):
    train = keras_vlad.data.places(tiny.write_street(tmp_path / "street", 24, 0))
    model = tiny.build_place_model("salad", clusters=4)
    losses = model.fit(train, validation_split=0, epochs=4, learning_rate=1e-3, verbose=0).history["loss"]
    assert losses[-1] < 0.95 * losses[0]
    model.whiten(train, 32)
    keras_vlad.export.to_onnx(model, tmp_path / "m.onnx", precision="float16")
    actual = keras_vlad.Encoder(tmp_path / "m.onnx").embed(train.photos)
    np.testing.assert_allclose(actual, model.embed(train.photos), atol=2e-2)
