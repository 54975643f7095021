import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_vlad import Encoder, data, zoo
from tests import tiny


def run_module(backend, *arguments):
    environment = os.environ | {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run(
        [sys.executable, "-m", *arguments], cwd=Path(__file__).parents[2], env=environment, check=True
    )


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_model_trained_on_other_backend_exports_from_tensorflow(backend, streets, tmp_path):
    dotted_layer = keras.layers.Conv2D(
        8, 1, kernel_initializer=keras.initializers.Orthogonal(seed=0), name="layer1.0"
    )
    model = tiny.build_place_model(backbone=keras.Sequential([tiny.build_backbone(), dotted_layer]))
    model.adapt(streets / "train")
    model.save(tmp_path / "initial.keras")
    expected_history = model.fit(
        data.places(streets / "train"), epochs=2, learning_rate=0.01, verbose=0
    ).history
    run_module(backend, "tests.zoo.train_on_backend", tmp_path, streets)
    results = np.load(tmp_path / "results.npz")
    np.testing.assert_allclose(results["loss"], expected_history["loss"], rtol=0.01)

    place_model, face_model = zoo.load(tmp_path / "places.keras"), zoo.load(tmp_path / "faces.keras")
    assert [place_model.info.fingerprint, face_model.info.fingerprint] == results["fingerprints"].tolist()
    images = list(results["images"])
    np.testing.assert_allclose(face_model.embed_sets([images[:3], images[3:]]), results["faces"], atol=1e-3)
    place_model.export(tmp_path / "places.onnx")
    np.testing.assert_allclose(Encoder(tmp_path / "places.onnx").embed(images), results["places"], atol=1e-3)


@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=pytest.mark.slow)])
def test_layer_and_loss_tests_pass_on_other_backend(backend):
    run_module(
        backend,
        "pytest",
        "-q",
        "tests/layers/test_vlad.py",
        "tests/losses",
        "tests/training/test_optimizers.py",
    )
