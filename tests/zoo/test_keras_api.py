"""The public API of `keras.Model` on zoo models."""

import copy
import warnings
from pathlib import Path

import h5py
import keras
import numpy as np
import onnxruntime
import pytest

import keras_vlad
from keras_vlad import data, zoo
from keras_vlad.losses import ContrastiveLoss
from tests import tiny

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
IMAGES = np.stack([tiny.make_pattern(np.random.default_rng(seed)) for seed in range(16)])
LABELS = np.arange(16) // 2

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def model():
    model = tiny.build_place_model()
    model.adapt(IMAGES)
    return model


def predict(model, inputs=IMAGES):
    return keras.ops.convert_to_numpy(model(inputs))


def assert_models_equal(first, second):
    np.testing.assert_array_equal(predict(first), predict(second))
    assert first.info.fingerprint == second.info.fingerprint


@pytest.mark.parametrize("file", ["m.weights.h5", "m.keras"])
def test_load_weights_adds_resizes_and_removes_whitening(model, tmp_path, file):
    other = tiny.build_place_model()
    for dim in (4, 6, None):
        model.whiten(IMAGES, dim) if dim else model.set_whitening(None)
        (model.save if file == "m.keras" else model.save_weights)(tmp_path / file)
        other.load_weights(tmp_path / file)
        assert_models_equal(other, model)


def test_load_weights_restores_whitening_from_version_1_file():
    stored, other = zoo.load(STORED_DIRECTORY / "places.keras"), zoo.load(STORED_DIRECTORY / "places.keras")
    other.set_whitening(None)
    with warnings.catch_warnings(action="ignore"):  # That file has no optimizer state.
        other.load_weights(STORED_DIRECTORY / "places.keras")
    assert_models_equal(other, stored)


def test_mismatched_head_weights_leave_vocabulary_unset(model, tmp_path):
    model.save_weights(tmp_path / "m.weights.h5")
    other = tiny.build_place_model(clusters=3)
    with pytest.raises(ValueError, match="same backbone and clusters"):
        other.load_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning):
        other.load_weights(tmp_path / "m.weights.h5", skip_mismatch=True)
    assert other.vocabulary == "none"


def test_load_weights_sets_vector_dim(tmp_path):
    stored, fresh = zoo.load(STORED_DIRECTORY / "vectors.keras"), zoo.build("ghostvlad_vectors", clusters=2)
    stored.save_weights(tmp_path / "m.weights.h5")
    fresh.load_weights(tmp_path / "m.weights.h5")
    sets = np.random.default_rng(0).normal(size=(2, 3, stored.vector_dim))
    np.testing.assert_array_equal(predict(fresh, sets), predict(stored, sets))


def test_save_weights_does_not_overwrite_foreign_file(model, tmp_path):
    tiny.build_backbone().save_weights(tmp_path / "foreign.weights.h5")
    with pytest.raises(ValueError, match="not replaced"):
        model.save_weights(tmp_path / "foreign.weights.h5")


def test_clone_json_and_deepcopy_give_equal_models(model):
    clone, parsed = keras.models.clone_model(model), keras.models.model_from_json(model.to_json())
    clone.set_weights(model.get_weights())
    parsed.set_state_tree(model.get_state_tree())
    for other in (clone, parsed, copy.deepcopy(model)):
        assert_models_equal(other, model)


def test_transfer_learning_from_input_and_output(model, tmp_path):
    assert (model.input_shape, model.output_shape) == ((None, *tiny.IMAGE_SIZE, 3), (None, 32))
    pooled = predict(model)
    model.whiten(IMAGES, 4)
    assert model.output_shape == (None, 4)
    two_output_model = keras.Model(model.inputs[0], [model.get_layer("pooling").output, model.output])
    for actual, expected in zip(
        two_output_model.predict(IMAGES, verbose=0), [pooled, predict(model)], strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    classifier = keras.Model(model.input, keras.layers.Dense(8)(model.output))
    classifier.save(tmp_path / "c.keras")
    np.testing.assert_array_equal(predict(keras.saving.load_model(tmp_path / "c.keras")), predict(classifier))
    lines = []
    model.summary(print_fn=lines.append)
    assert "(None, 32)" in "".join(lines)


def test_set_model_has_symbolic_input_and_output():
    model = zoo.load(STORED_DIRECTORY / "faces.keras")
    sets = {"images": np.random.default_rng(0).uniform(0, 255, (2, 3, *model.input_shape[0][2:]))}
    sets["weights"] = np.array([[1.0, 1, 1], [1, 1, 0]])
    np.testing.assert_array_equal(predict(keras.Model(model.input, model.output), sets), predict(model, sets))


def test_nested_model_adapts_trains_and_saves(tmp_path):
    inner = tiny.build_place_model()
    outer = keras.Sequential([keras.Input((*tiny.IMAGE_SIZE, 3)), inner, keras.layers.Dense(8)])
    keras_vlad.adapt(outer, IMAGES)
    inner.vocabulary = "starter"
    outer.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    outer.fit(IMAGES, LABELS, verbose=0)
    assert not inner.needs_adaptation  # Otherwise its `fit` would replace the trained head by k-means.
    outer.save(tmp_path / "outer.keras")
    loaded = keras.saving.load_model(tmp_path / "outer.keras")
    np.testing.assert_array_equal(predict(loaded), predict(outer))
    assert loaded.layers[0].info == inner.info


def test_reloaded_model_resumes_with_optimizer_state(model, tmp_path):
    model.compile(keras.optimizers.Adam(0.01), ContrastiveLoss(0.2))
    model.fit(IMAGES, LABELS, shuffle=False, verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = zoo.load(tmp_path / "m.keras")
    for each in (model, loaded):
        each.fit(IMAGES, LABELS, shuffle=False, verbose=0)
    assert tiny.have_equal_weights(loaded, model, atol=1e-6)


def test_model_loads_with_unregistered_loss(model, tmp_path, captured_logs):
    def custom_loss(labels, descriptors):
        return descriptors[:, 0]

    model.compile(loss=custom_loss)
    model.save(tmp_path / "m.keras")
    assert_models_equal(zoo.load(tmp_path / "m.keras"), model)
    assert "cannot be restored" in captured_logs()


class Block(keras.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(4)
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


def test_frozen_layers_stay_frozen_after_loading(tmp_path):
    model = zoo.build("gem", backbone=keras.Sequential([keras.Input((None, None, 3)), Block(), Block()]))
    model.train_from(model.trunk.layers[-1].layers[-1].name)
    for trainable in (3, 0):
        model.save(tmp_path / "m.keras")
        with keras.saving.custom_object_scope({"Block": Block}):
            assert sum(weight.trainable for weight in zoo.load(tmp_path / "m.keras").weights) == trainable
        model.trainable = False


def test_frozen_set_model_stays_frozen_after_loading(tmp_path):
    model = zoo.load(STORED_DIRECTORY / "vectors.keras")
    model.trainable = False
    model.save(tmp_path / "m.keras")
    assert not any(weight.trainable for weight in zoo.load(tmp_path / "m.keras").weights)


def test_recipe_and_array_training_can_alternate(model, streets, tmp_path):
    places = data.places(streets / "train")
    model.compile(keras.optimizers.SGD(0.01))
    model.train_from("pooling")
    checkpoint_callback = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")
    model.fit(places, epochs=1, verbose=0, callbacks=[checkpoint_callback])
    model.train_from("low")
    initial_kernel = model.get_weights()[0]
    model.fit(IMAGES, LABELS, verbose=0)
    assert np.abs(model.get_weights()[0] - initial_kernel).max() > 0
    assert isinstance(zoo.load(tmp_path / "m.keras").optimizer, keras.optimizers.SGD)
    with pytest.raises(ValueError, match="with `compile`"):
        model.fit(IMAGES, LABELS, learning_rate=0.1)


@pytest.mark.parametrize(
    ("labels", "options"),
    [(np.arange(16), {}), (np.zeros(16), {}), (np.arange(16) % 8, {"batch_size": 8, "shuffle": False})],
)
def test_labels_without_training_signal_are_rejected(model, labels, options):
    with pytest.raises(ValueError, match="positive"):
        model.fit(IMAGES, labels, **options)
    assert not model.trained


def test_rare_labels_are_shuffled_in_pairs(model):
    class PositiveCount(ContrastiveLoss):
        def compute_query_losses(self, distances, positive, negative):
            return keras.ops.sum(keras.ops.cast(positive, "float32") + 0 * distances, axis=1), negative

    model.compile(loss=PositiveCount())
    history = model.fit(IMAGES, LABELS, batch_size=4, epochs=3, validation_split=0.25, verbose=0).history
    assert history == {"loss": [1, 1, 1], "val_loss": [1, 1, 1]}


def test_dataset_without_positives_logs_warning(model, captured_logs):
    batches = pytest.importorskip("tensorflow").data.Dataset.from_tensors((IMAGES, np.arange(16)))
    model.fit(batches, shuffle=False, verbose=0)
    assert "no batch holds a positive" in captured_logs()


@pytest.mark.filterwarnings("default")
def test_export_accepts_keras_arguments(model, tmp_path, captured_logs):
    spec = keras.InputSpec(shape=(1, *tiny.IMAGE_SIZE, 3), dtype="float32", name="pixels")
    model.export(tmp_path / "m.onnx", verbose=True, input_signature=[spec])
    assert "Wrote" in captured_logs()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (actual,) = session.run(None, {"pixels": IMAGES[:1].astype("float32")})
    np.testing.assert_allclose(actual, predict(model)[:1], atol=1e-4)
    with pytest.raises(ValueError, match="opset_version"):
        model.export(tmp_path / "m.onnx", format="onnx", opset_version=13)


def test_mixed_precision_model_loads_without_warning(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        tiny.build_place_model("max").save(tmp_path / "m.keras")
    finally:
        keras.config.set_dtype_policy("float32")
    assert zoo.load(tmp_path / "m.keras").dtype_policy.name == "mixed_float16"


def test_keras_2_file_is_diagnosed(tmp_path):
    with h5py.File(tmp_path / "old.keras", "w") as file:
        file.attrs["model_config"] = "{}"
    with pytest.raises(ValueError, match="Keras 2"):
        zoo.load(tmp_path / "old.keras")
