"""Conversion of large matrices, which bypass tf2onnx, and of masks over non-finite padding."""

import keras
import numpy as np
import onnx
import pytest

from keras_vlad.core.errors import ExportError
from keras_vlad.export import operators, to_onnx
from keras_vlad.layers import SALAD, GhostVLAD, MaxPool
from tests.export.models import get_max_distance, run_onnx


def build_weighted_model(layer):
    inputs = [keras.Input((None, 6), name="vectors"), keras.Input((None,), name="weights")]
    return keras.Model(inputs, layer(*inputs))


@pytest.mark.parametrize("layer", [GhostVLAD(3), MaxPool(), SALAD(3, hidden_dim=8)], ids=type)
def test_non_finite_padding_is_ignored(layer, tmp_path):
    model, vectors = (
        build_weighted_model(layer),
        np.random.default_rng(0).normal(size=(2, 9, 6)).astype("float32"),
    )
    expected = model([vectors[:, :7], np.ones((2, 7))])
    vectors[:, 7], vectors[:, 8] = np.nan, np.inf
    weights = np.isfinite(vectors[..., 0]).astype("float32")
    path = to_onnx(model, tmp_path / "m.onnx").path
    assert get_max_distance(run_onnx(path, vectors=vectors, weights=weights)[0], expected) < 1e-5


def test_parity_check_detects_leaking_padding(tmp_path, monkeypatch):
    monkeypatch.setitem(operators.HANDLERS, "SelectV2", lambda *args: operators.Select.version_7(*args[:2]))
    with pytest.raises(ExportError, match="differs from Keras"):
        to_onnx(build_weighted_model(GhostVLAD(3)), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("precision", "megabytes", "tolerance"), [("float32", 4.9, 1e-5), ("float16", 2.5, 1e-2)]
)
def test_large_matrices_are_saved(precision, megabytes, tolerance, tmp_path):
    dense = [keras.layers.Dense(units) for units in (600, 1000, 600)]
    model = keras.Sequential([keras.Input((None, 4), name="x"), *dense[:2], MaxPool(), dense[2]])
    x = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("float32")
    report = to_onnx(model, tmp_path / "m.onnx", precision=precision, photos=x)
    onnx.checker.check_model(report.path, full_check=True)
    assert report.size / 1e6 == pytest.approx(megabytes, abs=0.1)
    assert get_max_distance(run_onnx(report.path, x=x)[0], model(x)) < tolerance
