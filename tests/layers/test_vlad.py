import subprocess
import sys

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vlad.layers import VLAD, GeM, GhostVLAD, MaxPool, MeanPool, NetVLAD
from tests import references

to_numpy = keras.ops.convert_to_numpy
LAYER_FACTORIES = [lambda: NetVLAD(4), lambda: GhostVLAD(4, 1), lambda: VLAD(4), GeM, MaxPool, MeanPool]


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomize_weights(layer, dim):
    layer.build((None, None, dim))
    layer.set_weights([sample_normal(*weight.shape, seed=i) for i, weight in enumerate(layer.weights)])
    return layer


@given(
    positions=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    ghosts=st.integers(0, 2),
    use_bias=st.booleans(),
    normalize=st.booleans(),
    intra=st.booleans(),
)
def test_matches_loop_reference_on_sets_maps_and_video(positions, ghosts, use_bias, normalize, intra):
    options = {"use_bias": use_bias, "normalize_input": normalize, "intra_normalize": intra}
    layer = randomize_weights(GhostVLAD(3, ghosts, **options) if ghosts else NetVLAD(3, **options), 5)
    x, weights = sample_normal(2, *positions, 5), np.abs(sample_normal(2, *positions, seed=1))
    parameters = references.get_parameters(layer)
    for call_weights in (None, weights):
        sample_weights = weights if call_weights is not None else [None, None]
        expected = [
            references.compute_netvlad(x[i], *parameters, sample_weights[i], normalize, intra)
            for i in range(2)
        ]
        np.testing.assert_allclose(to_numpy(layer(x, weights=call_weights)), expected, atol=1e-5)


def test_contributions_equal_weighted_residual_norms():
    layer, x, weights = (
        randomize_weights(GhostVLAD(3, 1), 5),
        sample_normal(1, 4, 5),
        np.array([[1, 0.5, 0.5, 0]]),
    )
    parameters = references.get_parameters(layer)
    expected = [
        np.linalg.norm(references.compute_residuals(references.l2_normalize(descriptor), *parameters))
        for descriptor in x[0]
    ]
    np.testing.assert_allclose(to_numpy(layer.contributions(x, weights)), weights * expected, atol=1e-5)


def test_soft_assignment_converges_to_hard_assignment():
    hard, soft, x = randomize_weights(VLAD(4), 6), randomize_weights(NetVLAD(4), 6), sample_normal(2, 30, 6)
    centers = references.l2_normalize(hard.centres.numpy())
    hard.centres.assign(centers)
    errors = []
    for alpha in (1, 30, 1e5):
        soft.set_weights([centers, 2 * alpha * centers.T, -alpha * np.square(centers).sum(1)])
        errors.append(np.abs(to_numpy(soft(x)) - to_numpy(hard(x))).max())
    assert errors[0] > errors[1] > errors[2] < 1e-5


def test_global_pooling_matches_formulas():
    x = sample_normal(2, 3, 4, 5).reshape(2, 12, 5)
    gem = np.mean(np.maximum(x.astype(float), 1e-6) ** 3, axis=1) ** (1 / 3)
    for layer, expected in [(MaxPool(), x.max(1)), (MeanPool(), x.mean(1)), (GeM(), gem)]:
        np.testing.assert_allclose(
            to_numpy(layer(x.reshape(2, 3, 4, 5))), references.l2_normalize(expected), atol=1e-5
        )


@pytest.mark.parametrize("create_layer", LAYER_FACTORIES)
def test_output_is_invariant_to_order_and_padding(create_layer):
    layer, x = create_layer(), sample_normal(1, 5, 6) - 1
    padded = np.concatenate([np.full((1, 3, 6), np.nan, "float32"), x[:, ::-1]], axis=1)
    is_valid = np.arange(8)[None] >= 3
    for options in ({"mask": is_valid}, {"weights": is_valid.astype("float32")}):
        np.testing.assert_allclose(to_numpy(layer(padded, **options)), to_numpy(layer(x)), atol=1e-5)


def test_keras_mask_applies_with_and_without_weights():
    layer, x = randomize_weights(NetVLAD(3), 4), sample_normal(1, 6, 4)
    x[:, 4:] = 9
    inputs, weights = keras.Input((None, 4)), keras.Input((None,))
    masked = keras.layers.Masking(9.0)(inputs)
    model = keras.Model([inputs, weights], [layer(masked), layer(masked, weights=weights)])
    expected = references.compute_netvlad(x[0, :4], *references.get_parameters(layer))
    for output in model.predict([x, np.ones((1, 6))], verbose=0):
        np.testing.assert_allclose(output[0], expected, atol=1e-5)


def test_frame_weights_broadcast_over_spatial_axes():
    layer, video = randomize_weights(NetVLAD(3), 4), sample_normal(1, 3, 2, 2, 4)
    expected = references.compute_netvlad(video[0, :2], *references.get_parameters(layer))
    np.testing.assert_allclose(to_numpy(layer(video, weights=np.array([[1, 1, 0]])))[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "create_layer", [*LAYER_FACTORIES, lambda: NetVLAD(4, epsilon=1e-24), lambda: VLAD(4, power=0.5)]
)
def test_mixed_precision_training_is_finite_with_zero_features_and_empty_clusters(create_layer):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        layer = create_layer()
        model = keras.Sequential([keras.Input((5, 6)), keras.layers.Dense(6), layer])
    finally:
        keras.config.set_dtype_policy("float32")
    if isinstance(layer, NetVLAD):
        layer.bias.assign(np.eye(len(layer.bias.numpy()))[0] * -1e4)
    x = np.concatenate([np.zeros((1, 5, 6)), 0.01 * sample_normal(3, 5, 6)])
    model.compile("adam", "mse")
    losses = [model.train_on_batch(x, sample_normal(4, model.output_shape[-1])) for _ in range(20)]
    assert model.outputs[0].dtype == "float32"
    assert np.isfinite(losses).all()
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.parametrize("use_bias", [True, False])
def test_adapt_sets_top_two_assignment_ratio_to_100(use_bias):
    layer, samples = NetVLAD(8, use_bias=use_bias), sample_normal(2000, 16)
    layer.adapt(samples)
    second, best = np.sort(to_numpy(layer.assignments(samples)))[:, -2:].T
    assert np.exp(np.mean(np.log(best / second))) == pytest.approx(100, rel=0.01)


def test_ghost_cluster_absorbs_ghost_samples():
    layer, samples, ghost_samples = GhostVLAD(4, 1), sample_normal(500, 8), 0.1 * sample_normal(100, 8) + 1
    layer.adapt(samples, ghost_samples=ghost_samples)
    assert to_numpy(layer.assignments(ghost_samples)).sum(1).mean() < 0.1
    assert to_numpy(layer.assignments(samples)).sum(1).mean() > 0.8


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="reads a TensorFlow graph")
def test_no_tensor_has_position_cluster_and_channel_axes():
    import tensorflow as tf

    layer = randomize_weights(NetVLAD(7), 11)
    graph = (
        tf.function(lambda x: tf.gradients(layer(x), x)).get_concrete_function(tf.zeros((1, 13, 11))).graph
    )
    shapes = [output.shape for op in graph.get_operations() for output in op.outputs]
    assert max(shape.num_elements() or 0 for shape in shapes) == 13 * 11


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="clusters"):
        NetVLAD(0)
    with pytest.raises(ValueError, match="axis to pool over"):
        NetVLAD(2)(sample_normal(3, 4))
    with pytest.raises(ValueError, match="all alike"):
        NetVLAD(2).adapt(np.ones((50, 4)))


def test_saved_model_loads_in_new_process_in_safe_mode(tmp_path):
    x, inputs = sample_normal(2, 5, 6), keras.Input((None, 6))
    layers = [NetVLAD(3, use_bias=False), GhostVLAD(2, 2, intra_normalize=False), VLAD(2, power=0.5), GeM()]
    model = keras.Model(inputs, keras.layers.Concatenate()([layer(inputs) for layer in layers]))
    model.save(tmp_path / "m.keras")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import keras, keras_vlad, numpy as np;"
        "np.save('y.npy', keras.saving.load_model('m.keras', safe_mode=True).predict(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), to_numpy(model(x)), atol=1e-6)
