"""Built-in backbones against the PyTorch reference outputs that `originals.py` stores."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from keras_vlad.core.downloads import DownloadError, HubFile, WebFile
from keras_vlad.core.errors import InputError
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.zoo.backbones import build_backbone, dinov2
from tests.zoo.backbones.originals import (
    CHANNEL_SUBSET,
    OUTPUTS_PATH,
    SEEDED_BACKBONES,
    make_image,
    make_seeded_state,
)

REFERENCE_OUTPUTS = dict(np.load(OUTPUTS_PATH))
SMALL_BACKBONES = ("alexnet", "resnet18", "senet50", "mobilenetv3", "dinov2_small")


def make_params(names):
    """Returns pytest parameters, with backbones that need large downloads marked slow."""
    return [
        pytest.param(n, marks=() if n.partition(".")[0] in SMALL_BACKBONES else pytest.mark.slow)
        for n in names
    ]


def get_seeded_state(name):
    return make_seeded_state(json.loads(REFERENCE_OUTPUTS[f"{name}.shapes"].item()))


def extract_features(backbone, images):
    return keras.ops.convert_to_numpy(keras.ops.cast(backbone.model(images), "float32"))


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The weights that each reference implementation used."""
    files = {name: tmp_path_factory.mktemp("seeded") / f"{name}.pth" for name in SEEDED_BACKBONES}
    for name, path in files.items():
        torch.save({key: torch.tensor(value) for key, value in get_seeded_state(name).items()}, path)
    return dict.fromkeys(BACKBONES, "imagenet") | files


@pytest.mark.parametrize("name", make_params(BACKBONES))
def test_backbone_matches_reference_and_spec(name, weights):
    backbone, spec = build_backbone(name, weights=weights[name]), BACKBONES[name]
    assert_close(extract_features(backbone, make_image())[CHANNEL_SUBSET], REFERENCE_OUTPUTS[name])
    assert extract_features(backbone, make_image(spec.min_size, spec.min_size)).size == spec.channels
    if name.startswith("dinov2"):  # 40 patches wide: position embeddings are upsampled too.
        assert_close(
            extract_features(backbone, make_image(28, 560))[CHANNEL_SUBSET], REFERENCE_OUTPUTS[f"{name}.wide"]
        )

    layers = backbone.model.layers
    starts = [layers.index(backbone.model.get_layer(layer)) for layer in spec.stages.values()]
    assert starts == sorted(starts)
    for start in starts:
        earlier_outputs = {id(layer.output) for layer in layers[:start]}
        later_inputs = {id(tensor) for layer in layers[start:] for tensor in keras.tree.flatten(layer.input)}
        assert earlier_outputs & later_inputs == {id(layers[start].input)}


@pytest.mark.parametrize("name", make_params(["resnet18", "resnet50", "senet50"]))
def test_resnet_with_last_stage_matches_reference(name, weights):
    backbone = build_backbone(name, weights=weights[name], include_last_stage=True)
    assert_close(extract_features(backbone, make_image())[CHANNEL_SUBSET], REFERENCE_OUTPUTS[f"{name}.whole"])
    assert backbone.stride == 32
    assert backbone.model.get_layer("layer4.0.conv1").input.shape[-1] == BACKBONES[name].channels


@given(st.integers(1, 120))
def test_position_interpolation_matches_pytorch(size):
    identity = torch.eye(dinov2.GRID_SIZE)[None, None]
    expected = torch.nn.functional.interpolate(identity, (size, dinov2.GRID_SIZE), mode="bicubic")[0, 0]
    np.testing.assert_allclose(dinov2._get_bicubic_matrix(size), expected, atol=2e-5)


def test_senet_falls_back_to_resnet_weights(tmp_path, monkeypatch, captured_logs):
    path = tmp_path / "resnet50.safetensors"
    save_file({key: value for key, value in get_seeded_state("senet50").items() if ".se." not in key}, path)

    def fetch(file):
        if "seresnet" in file.repository:
            raise DownloadError("no network")
        return path

    monkeypatch.setattr(HubFile, "fetch", fetch)
    senet = build_backbone("senet50")
    assert senet.origin == "timm/resnet50.a1_in1k"
    assert "SENet-50 from ResNet-50" in captured_logs()
    assert_close(
        extract_features(senet, make_image()),
        extract_features(build_backbone("resnet50", weights=path), make_image()),
    )


def test_float16_file_without_unused_tensors_loads(tmp_path):
    state = load_file(BACKBONES["resnet18"].weights.fetch())
    used_tensors = {
        k: v.astype("float16") for k, v in state.items() if v.ndim and not k.startswith(("fc", "layer4"))
    }
    save_file(used_tensors, tmp_path / "half.safetensors")
    backbone = build_backbone("resnet18", weights=tmp_path / "half.safetensors")
    assert backbone.origin == "half.safetensors"
    assert_close(
        extract_features(backbone, make_image())[CHANNEL_SUBSET], REFERENCE_OUTPUTS["resnet18"], 1e-2
    )


def test_weights_of_other_backbone_are_rejected(weights):
    with pytest.raises(InputError, match=r"another model: it has no tensor 'conv1\.weight'"):
        build_backbone("resnet18", weights=weights["alexnet"])
    with pytest.raises(InputError, match=r"should have the shape \(64, 64, 3, 3\)"):
        build_backbone("resnet18", weights=weights["senet50"])


def test_alexnet_is_downloaded(weights, server, monkeypatch):
    server.files["alexnet.pth"] = weights["alexnet"].read_bytes()
    local_spec = replace(BACKBONES["alexnet"], weights=WebFile(f"{server.url}/alexnet.pth"))
    monkeypatch.setitem(BACKBONES, "alexnet", local_spec)
    assert_close(
        extract_features(build_backbone("alexnet"), make_image())[CHANNEL_SUBSET],
        REFERENCE_OUTPUTS["alexnet"],
    )


@pytest.mark.parametrize("name", ["mobilenetv3", "dinov2_small"])
def test_mixed_precision(name):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        backbone = build_backbone(name)
    finally:
        keras.config.set_dtype_policy("float32")
    assert backbone.model.output.dtype == "float16"
    assert_close(extract_features(backbone, make_image())[CHANNEL_SUBSET], REFERENCE_OUTPUTS[name], 3e-2)


def test_saved_backbone_loads_in_safe_mode_on_jax(tmp_path):
    build_backbone("dinov2_small").model.save(tmp_path / "backbone.keras")
    np.save(tmp_path / "in.npy", make_image())
    program = (
        "import keras, numpy, keras_vlad.zoo;"
        "model = keras.saving.load_model('backbone.keras', safe_mode=True);"
        "numpy.save('out.npy', model.predict_on_batch(numpy.load('in.npy')))"
    )
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=environment)
    assert_close(np.load(tmp_path / "out.npy")[CHANNEL_SUBSET], REFERENCE_OUTPUTS["dinov2_small"])
