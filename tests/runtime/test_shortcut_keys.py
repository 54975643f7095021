"""The keys under which a cached export is found without loading the model."""

import subprocess
import sys

import numpy as np
import onnx

import tests.server
from keras_vlad.model_loader import open_for_inference
from keras_vlad.runtime import export_cache
from keras_vlad.runtime.shortcut_keys import compute_shortcut_key
from keras_vlad.specs.backbones import BACKBONES
from tests import tiny

server = tests.server.server
IMAGES = [tiny.make_pattern(np.random.default_rng(seed)) for seed in range(4)]


def test_cached_export_opens_without_keras_and_follows_model_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr("keras_vlad.export.auto_export._is_export_faster", lambda: True)
    path = tmp_path / "m.keras"
    for seed in (0, 5):
        model = tiny.build_place_model("max", backbone=tiny.build_backbone(seed))
        model.save(path)
        np.testing.assert_allclose(open_for_inference(path).embed(IMAGES), model.embed(IMAGES), atol=1e-4)
    program = (
        "import sys; from keras_vlad.model_loader import open_for_inference;"
        "print(open_for_inference(sys.argv[1]).info.fingerprint, 'keras' in sys.modules)"
    )
    stdout = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert stdout.split() == [model.info.fingerprint, "False"]


def test_key_covers_onnx_external_data(tmp_path):
    path = tmp_path / "embedder.onnx"
    tensor = onnx.numpy_helper.from_array(np.zeros(1024, np.float32), "kernel")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "embedder", [], [], [tensor]))
    onnx.save(model, path, save_as_external_data=True, location="embedder.data")
    initial_key = compute_shortcut_key("ghostvlad_onnx", {"weights": path})
    assert initial_key and compute_shortcut_key("ghostvlad_onnx", {"weights": path}) == initial_key
    np.ones(1024, np.float32).tofile(tmp_path / "embedder.data")
    assert compute_shortcut_key("ghostvlad_onnx", {"weights": path}) not in (None, initial_key)
    (tmp_path / "embedder.data").write_bytes(b"truncated")
    assert compute_shortcut_key("ghostvlad_onnx", {"weights": path}) is None


def test_no_key_for_directory_shard_index_or_hub_url(tmp_path):
    (tmp_path / "model.weights.json").write_text("{}")
    for weights in tmp_path, tmp_path / "model.weights.json", "hf://owner/model":
        assert compute_shortcut_key("netvlad_vgg16", {"weights": weights}) is None


def test_key_covers_an_unpinned_release(server, tmp_path):
    options, path = {"weights": "pitts30k"}, tmp_path / "cache/keras_vlad/Pitts30K_struct.mat"
    assert compute_shortcut_key("netvlad_vgg16", options) is None
    path.parent.mkdir(parents=True)
    path.write_bytes(b"first")
    initial_key = compute_shortcut_key("netvlad_vgg16", options)
    path.write_bytes(b"second")
    assert initial_key and compute_shortcut_key("netvlad_vgg16", options) not in (None, initial_key)


def test_key_follows_the_hub_branch_of_an_unpinned_backbone(server, monkeypatch):
    name = "timm/seresnet50.a1_in1k/resolve/main/model.safetensors"
    assert compute_shortcut_key("ghostvlad_senet50", {}) is None  # It may be built from ResNet-50's weights.
    server.files[name] = b"first"
    BACKBONES["senet50"].weights.fetch()
    initial_key = compute_shortcut_key("ghostvlad_senet50", {})
    assert initial_key and compute_shortcut_key("ghostvlad_senet50", {}) == initial_key
    server.files[name] = b"second"
    monkeypatch.setattr("tests.server.COMMIT", "1" * 40)
    assert compute_shortcut_key("ghostvlad_senet50", {}) not in (None, initial_key)


def test_export_path_depends_on_library_versions(tmp_path, monkeypatch):
    monkeypatch.setattr(
        export_cache, "_get_installation_signature", export_cache._get_installation_signature.__wrapped__
    )
    initial_path = export_cache.get_export_path("cpu", "model")
    (tmp_path / "tf2onnx-99.dist-info").mkdir()
    (tmp_path / "tf2onnx-99.dist-info/METADATA").write_text("Name: tf2onnx\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert export_cache.get_export_path("cpu", "model") != initial_path
