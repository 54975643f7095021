"""The automatic export that commands and training use."""

import errno

import keras
import numpy as np
import pytest
from keras import ops

import keras_vlad
from keras_vlad.core.errors import ExportError
from keras_vlad.export import auto_export, onnx_file
from keras_vlad.runtime import openvino_model
from keras_vlad.runtime.probes import make_synthetic_images
from keras_vlad.training.backends.tensorflow import TensorFlowBackend
from keras_vlad.training.frozen_backbone import FrozenBackbone
from tests.export import models
from tests.export.models import get_max_distance


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(auto_export, "_is_export_faster", lambda: True)
    return tmp_path / "keras_vlad" / "exports"


def test_temporary_encoder_returns_feature_maps_and_deletes_its_file(images, cache_directory, captured_logs):
    backbone, batch = models.build_backbone(64), np.array(images[:2])
    encoder = auto_export.create_temporary_encoder(backbone)
    np.testing.assert_allclose(encoder.run(batch), backbone(batch * 1.0), atol=1e-3)
    assert "slower" not in captured_logs()
    path, encoder = encoder.path, None
    assert not path.exists()


def test_unconvertible_model_falls_back_to_keras(images, cache_directory, captured_logs):
    class Bessel(keras.Layer):
        def call(self, x):
            return ops.i0(x / 255)

    batch = np.array(images[:1])
    run = FrozenBackbone([Bessel()], TensorFlowBackend(None), 1000).run
    np.testing.assert_allclose(run(batch), np.i0(batch / 255), rtol=1e-5)
    assert "slower" in captured_logs()


def test_export_is_cached_until_weights_change(images, cache_directory):
    model = models.build_place_model(images, 8)
    assert auto_export.select_fastest_embedder(model, 3) is model
    encoder = auto_export.select_fastest_embedder(model, 1000)
    assert get_max_distance(encoder.embed(images), model.embed(images)) < 1e-4
    assert auto_export.select_fastest_embedder(model, 3).path == encoder.path

    encoder.path.write_text("corrupt")
    assert isinstance(auto_export.select_fastest_embedder(model, 1000), keras_vlad.Encoder)
    model.pooling.centres.assign(-model.pooling.centres)
    assert auto_export.select_fastest_embedder(model, 3) is model


def test_cache_evicts_old_exports(images, cache_directory, monkeypatch):
    cache_directory.mkdir(parents=True)
    (cache_directory / "old.onnx").write_text("eleven long")
    monkeypatch.setattr("keras_vlad.runtime.export_cache.CACHE_BYTES", 10)
    encoder = auto_export.select_fastest_embedder(models.build_place_model(images, 8), 1000)
    assert list(cache_directory.iterdir()) == [encoder.path]


def test_unwritable_cache_still_returns_encoder(place_model, cache_directory):
    cache_directory.parent.write_text("not a directory")
    assert isinstance(place_model.select_fastest(1000), keras_vlad.Encoder)


def test_reduced_precision_features_are_accurate_and_repeatable(cache_directory, monkeypatch):
    monkeypatch.setattr(openvino_model, "FILE_SIZE_RANGE", range(10**9))
    backbone, images = models.build_backbone(8), make_synthetic_images(7, 240, 320)
    frozen, expected = (
        FrozenBackbone([backbone], TensorFlowBackend(None), 1000),
        np.array(backbone(images * 1.0)),
    )
    first = frozen.run_reduced_precision(images[-1:])
    for _ in range(12):
        features = frozen.run_reduced_precision(images)
    np.testing.assert_array_equal(features[-1:], first)
    assert np.linalg.norm(features - expected) < 0.1 * np.linalg.norm(expected)
    np.testing.assert_allclose(frozen.run(images), expected, atol=1e-3)


@pytest.mark.parametrize("is_temporary_directory_full", [False, True])
def test_full_cache_disk_falls_back_to_a_temporary_directory(
    is_temporary_directory_full, place_model, images, cache_directory, monkeypatch, captured_logs
):
    original_save = onnx_file.save_model

    def save_unless_full(graph, path):
        if is_temporary_directory_full or path.is_relative_to(cache_directory):
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_save(graph, path)

    monkeypatch.setattr(onnx_file, "save_model", save_unless_full)
    if is_temporary_directory_full:
        with pytest.raises(ExportError, match=r"No space left on device.*KERAS_HOME or TMPDIR"):
            place_model.to_standalone()
    else:
        assert get_max_distance(place_model.to_standalone().embed(images), place_model.embed(images)) < 1e-4
    assert str(cache_directory) in captured_logs()
    assert not list(cache_directory.iterdir())
