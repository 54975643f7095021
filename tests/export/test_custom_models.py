"""ONNX export of custom Keras models."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops

import keras_vlad
from keras_vlad.core.errors import ExportError, InputError
from keras_vlad.export import to_onnx
from keras_vlad.layers import VLAD, GeM, GhostVLAD, NetVLAD
from keras_vlad.runtime.probes import make_synthetic_images
from tests.export.models import get_max_distance, run_onnx


@pytest.fixture(autouse=True)
def set_seed():
    keras.utils.set_random_seed(0)


def make_noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_normalization_grouped_conv_and_gelu_export(tmp_path):
    """Keras' own ONNX export fails on each of these layers."""
    model = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Normalization(mean=[120, 110, 100], variance=[3000, 3500, 4000]),
            layers.Conv2D(8, 4, 4, activation="gelu"),
            layers.Conv2D(8, 3, groups=8),
            layers.LayerNormalization(),
            GeM(),
        ]
    )
    images = make_synthetic_images(2, 40, 52)
    path = to_onnx(model, tmp_path / "m.onnx").path
    assert get_max_distance(run_onnx(path, image=images)[0], model(images * 1.0)) < 1e-4


def test_time_axis_stays_dynamic(tmp_path):
    sound, frames = keras.Input((None, 20), name="sound"), keras.Input((None,), name="frames")
    features = layers.Conv1D(16, 3, padding="same", activation="relu")(sound)
    model = keras.Model([sound, frames], layers.Dense(8)(GhostVLAD(4, 1)(features, weights=frames)))
    samples = {"sound": [make_noise(30, 20), make_noise(45, 20)], "frames": [np.ones(30), np.ones(45)]}
    path = to_onnx(model, tmp_path / "m.onnx", photos=samples).path
    inputs = [make_noise(3, 211, 20), (make_noise(3, 211) > 0).astype(np.float32)]
    assert get_max_distance(run_onnx(path, sound=inputs[0], frames=inputs[1])[0], model(inputs)) < 1e-4
    assert get_max_distance(keras_vlad.Encoder(path).run(*inputs), model(inputs)) < 1e-4


def test_subclassed_model_infers_shapes_from_samples(tmp_path):
    class Video(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.pooling = layers.Dense(8), NetVLAD(3)

        def call(self, frames):
            return self.pooling(self.dense(frames))

    model = Video()
    with pytest.raises(InputError, match="has no input shapes"):
        to_onnx(model, tmp_path / "m.onnx")
    model(make_noise(1, 5, 6))
    encoder = keras_vlad.Encoder(to_onnx(model, tmp_path / "m.onnx", photos=make_noise(4, 5, 6)).path)
    assert get_max_distance(encoder.run(make_noise(2, 40, 6)), model(make_noise(2, 40, 6))) < 1e-4
    with pytest.raises(InputError, match=r"must have shape"):
        to_onnx(
            keras.Sequential([keras.Input((None, 6)), NetVLAD(3)]),
            tmp_path / "m.onnx",
            photos=make_noise(4, 5, 7),
        )


def test_hard_assignment_vlad_matches_numpy(tmp_path):
    layer, features = VLAD(5, normalize_input=False, intra_normalize=False), make_noise(200, 8)
    layer.adapt(features)
    path = to_onnx(keras.Sequential([keras.Input((None, 8)), layer]), tmp_path / "m.onnx").path
    centers = layer.centres.numpy()
    sums = np.zeros_like(centers)
    for x in features[:50]:
        nearest = np.linalg.norm(centers - x, axis=1).argmin()
        sums[nearest] += x - centers[nearest]
    expected = sums.ravel() / np.linalg.norm(sums)
    assert get_max_distance(keras_vlad.Encoder(path).run(features[None, :50]), expected) < 1e-5


def test_fixed_size_model_gets_resize_and_fingerprint(tmp_path):
    def build_and_export(name):
        model_layers = [
            keras.Input((20, 30, 3)),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(6),
        ]
        model = keras.Sequential(model_layers)
        return model, keras_vlad.Encoder(to_onnx(model, tmp_path / name).path)

    (model, first), (_, second) = build_and_export("a.onnx"), build_and_export("b.onnx")
    assert (str(first.info.resize), first.info.dim) == ("20x30", 6)
    assert first.info.fingerprint != second.info.fingerprint
    assert to_onnx(model, tmp_path / "c.onnx", target="cpu").parity.info == first.info
    assert first.run(make_synthetic_images(1, 50, 50)).shape == (1, 6)
    np.testing.assert_allclose(
        np.linalg.norm(first.embed(make_synthetic_images(2, 50, 50)), axis=1), 1, atol=1e-5
    )


def test_mixed_precision_model_exports_in_float32(tmp_path):
    model = keras.Sequential([keras.Input((None, 6)), layers.Dense(8, dtype="mixed_bfloat16"), NetVLAD(3)])
    onnx_model = onnx.load(to_onnx(model, tmp_path / "m.onnx").path)
    casts = [node for node in onnx_model.graph.node if node.op_type == "Cast"]
    assert onnx.TensorProto.BFLOAT16 not in {attribute.i for node in casts for attribute in node.attribute}
    assert model.layers[0].dtype_policy.name == "mixed_bfloat16"


def test_error_names_unconvertible_operator(tmp_path):
    class Cholesky(layers.Layer):
        def call(self, x):
            return ops.cholesky(ops.matmul(x, ops.transpose(x, (0, 2, 1))) + ops.eye(4))

    with pytest.raises(ExportError, match=r"cannot be converted.*Cholesky"):
        to_onnx(keras.Sequential([keras.Input((4, 6)), Cholesky(), NetVLAD(2)]), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_masked_lstm_and_attention_with_two_outputs(tmp_path):
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    x = layers.LSTM(8, return_sequences=True)(x)
    pooled = NetVLAD(3)(layers.MultiHeadAttention(2, 4)(x, x))
    model = keras.Model(tokens, [pooled, layers.Dense(2)(pooled)])
    inputs = np.array([[3, 8, 1, 5, 2], [4, 7, 0, 0, 0]], np.int32)
    path = to_onnx(model, tmp_path / "m.onnx", target="cpu").path
    for actual, expected in zip(run_onnx(path, tokens=inputs), model(inputs), strict=True):
        assert get_max_distance(actual, expected) < 1e-4


def test_negative_samples_are_not_treated_as_images(tmp_path):
    model = keras.Sequential([keras.Input((None, 10, 3)), layers.Conv2D(6, 3), NetVLAD(2)])
    encoder = keras_vlad.Encoder(to_onnx(model, tmp_path / "m.onnx", photos=make_noise(2, 20, 10, 3)).path)
    assert get_max_distance(encoder.run(make_noise(1, 33, 10, 3)), model(make_noise(1, 33, 10, 3))) < 1e-4
