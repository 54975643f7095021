"""Files that release 0.3.0 wrote under Python 3.11 open with the results that it computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tests.user_layers  # noqa: F401 - Registers the layer of `user_layer.keras`.
from keras_vlad import Encoder, Index, classic, data, export, zoo
from tests import tiny
from tests.streets import render_view

SAMPLES = Path(__file__).parent / "stored" / "0.3.0"
DESCRIPTORS = np.load(SAMPLES / "descriptors.npz")
RESULTS = json.loads((SAMPLES / "results.json").read_bytes())
IMAGES = list(DESCRIPTORS["images"])
QUERIES = {
    "map": [render_view(place, 1) for place in (2, 11, 99)],
    "calibrated": [render_view(place, 1) for place in (2, 3, 99)],
    "gallery": [render_view(person)[::3, ::4] for person in (200, 202, 299)],
    "compressed": np.random.RandomState(0).standard_normal((3, 16)) + 0.1,
}


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples that a test may write to."""
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def assert_stored_results(index, name):
    for query, (verdict, expected_matches) in zip(QUERIES[name], RESULTS[name], strict=True):
        result = index.search(query, top=3)
        assert result.verdict == verdict
        for match, expected in zip(result.matches + result.rejected, expected_matches, strict=True):
            actual = [Path(match.path).name, match.time, match.person, match.latitude, match.easting]
            assert actual == expected[:5]
            assert [match.score, match.confidence] == pytest.approx(expected[5:], abs=5e-3)


@pytest.mark.parametrize("name", ["dinov2", "salad", "onnx_faces", "user_layer"])
def test_keras_file_gives_stored_descriptors(name):
    model = zoo.load(SAMPLES / f"{name}.keras")
    np.testing.assert_allclose(model.embed(IMAGES), DESCRIPTORS[name], atol=1e-4)
    if name != "user_layer":  # Release 0.3.0 hashed that layer's Python 3.11 bytecode.
        assert model.info.fingerprint == RESULTS["fingerprints"][name]


@pytest.mark.parametrize("name", ["salad_cpu", "onnx_faces", "user_layer", "user_layer_int8"])
def test_onnx_file_gives_stored_descriptors(name):
    encoder = Encoder(SAMPLES / f"{name}.onnx")
    tolerance = 0.05 if "int8" in name else 1e-4  # int8 kernels round differently on each CPU.
    np.testing.assert_allclose(encoder.embed(IMAGES), DESCRIPTORS[f"{name}.onnx"], atol=tolerance)
    assert encoder.info.fingerprint == RESULTS["fingerprints"][f"{name}.onnx"]
    assert export.check(encoder.path).passed


def test_face_models_pool_a_set_to_the_stored_descriptor():
    for model in (zoo.load(SAMPLES / "onnx_faces.keras"), Encoder(SAMPLES / "onnx_faces.onnx")):
        np.testing.assert_allclose(model.embed_sets([IMAGES]), DESCRIPTORS["onnx_faces_set"], atol=1e-4)


def test_classic_file_gives_stored_descriptors():
    model = classic.load(SAMPLES / "classic.npz")
    np.testing.assert_allclose(model.embed(IMAGES), DESCRIPTORS["classic.npz"], atol=1e-3)
    assert model.info.fingerprint == RESULTS["fingerprints"]["classic.npz"]


def test_saved_model_gives_stored_descriptors_and_can_be_replaced(samples):
    import tensorflow as tf

    saved_model = tf.saved_model.load(samples / "salad_saved_model")
    actual = saved_model.serve(DESCRIPTORS["images"])["descriptor"]
    np.testing.assert_allclose(actual, DESCRIPTORS["salad_saved_model"], atol=1e-4)
    assert export.to_saved_model(zoo.load(samples / "salad.keras"), samples / "salad_saved_model").passed


@pytest.mark.parametrize("name", QUERIES)
def test_index_gives_stored_results_before_and_after_saving(samples, name):
    index = Index.open(samples / name)
    assert_stored_results(index, name)
    index.save(samples / name)
    assert_stored_results(Index.open(samples / name), name)


def test_calibration_is_kept():
    assert vars(Index.open(SAMPLES / "calibrated").calibration) == RESULTS["calibration"]


@pytest.mark.parametrize(
    ("name", "model", "source", "entry_count"),
    [
        ("map", "user_layer.onnx", "street", 10),
        ("map", "user_layer.keras", "street", 10),
        ("gallery", "onnx_faces.onnx", "people", 6),
    ],
)
def test_index_updates_with_its_stored_options(samples, captured_logs, name, model, source, entry_count):
    index = Index.build(samples / model, samples / source, samples / name)
    assert f"{entry_count} unchanged" in captured_logs()
    assert_stored_results(index, name)


@pytest.mark.parametrize("name", ["salad", "user_layer"])
def test_checkpoint_resumes_to_stored_losses(samples, monkeypatch, captured_logs, name):
    monkeypatch.chdir(samples.parent)
    places = data.places(tiny.write_street(Path("street"), 8, seed=0))
    model = zoo.load(samples / f"{name}.keras")
    history = model.fit(places, epochs=3, checkpoint=samples / f"{name}.checkpoint", verbose=0).history
    assert "after epoch 1" in captured_logs()
    np.testing.assert_allclose(history["loss"], RESULTS[f"{name}.checkpoint"], rtol=1e-3)
