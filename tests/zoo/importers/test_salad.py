"""SALAD's and MegaLoc's checkpoints, at a fraction of their width, against a NumPy forward pass."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save

import keras_vlad
from keras_vlad import zoo
from keras_vlad.core.errors import InputError
from keras_vlad.runtime.probes import make_synthetic_images
from keras_vlad.specs.pretrained import PRETRAINED_MODELS
from keras_vlad.zoo.backbones import dinov2
from tests import salad

MEGALOC_MODULES, SALAD_MODULES = ("backbone", "aggregator.agg"), ("backbone.model", "aggregator")
TENSORS = salad.make_state_dict(*MEGALOC_MODULES, projected=400)
IMAGE = make_synthetic_images(1, 56, 84)[0]


def test_megaloc_downloads_saves_and_exports(server, tmp_path, monkeypatch):
    file = PRETRAINED_MODELS["megaloc"].file
    server.files[f"gberton/MegaLoc/resolve/{file.revision}/model.safetensors"] = body = save(TENSORS)
    with pytest.raises(InputError, match="SHA-256"):
        zoo.build("megaloc")
    spec = replace(PRETRAINED_MODELS["megaloc"], file=replace(file, sha256=hashlib.sha256(body).hexdigest()))
    monkeypatch.setitem(PRETRAINED_MODELS, "megaloc", spec)
    zoo.build("megaloc", image_size=(56, 84)).save(tmp_path / "m.keras")
    model, expected = (
        zoo.load(tmp_path / "m.keras"),
        salad.compute_descriptor(TENSORS, *MEGALOC_MODULES, IMAGE),
    )
    assert np.linalg.norm(np.asarray(model(IMAGE[None]))[0] - expected) < 1e-4
    keras_vlad.export.to_onnx(model, tmp_path / "m.onnx", target="cpu")
    assert np.linalg.norm(keras_vlad.Encoder(tmp_path / "m.onnx").embed([IMAGE])[0] - expected) < 1e-4


def test_salad_training_checkpoint_matches_reference(tmp_path):
    tensors = salad.make_state_dict(*SALAD_MODULES)
    extras = {"recalls": np.array([0.9, 0.95]), "optimizer_states": [{"step": np.int64(3)}]}
    torch.save({"state_dict": {k: torch.tensor(v) for k, v in tensors.items()}} | extras, tmp_path / "s.ckpt")
    model = zoo.build("salad_dinov2_base", weights=tmp_path / "s.ckpt")
    assert str(model.resize_rule) == "322x322" and model.vocabulary == "fitted"
    actual = np.asarray(model.pooling(model.trunk(IMAGE[None])))[0]
    assert np.linalg.norm(actual - salad.compute_descriptor(tensors, *SALAD_MODULES, IMAGE)) < 1e-4
    with pytest.raises(InputError, match="holds salad_dinov2_base"):
        zoo.build("megaloc", weights=tmp_path / "s.ckpt")


def test_position_embeddings_are_unchanged_at_native_size():
    layer = dinov2.PatchEmbedding(4, 0.1)
    np.testing.assert_allclose(layer(np.zeros((1, 518, 518, 3))), layer.positions.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"backbone.blocks.0.attn.qkv.bias": None}, {}, r"no tensor 'backbone\.blocks\.0\.attn\.qkv\.bias'"),
        ({"aggregator.linear.weight": np.ones((400, 31), "float32")}, {}, r"the shape \(400, 32\)"),
        ({"backbone.register_tokens": np.ones((1, 4, 64), "float32")}, {}, "no registers"),
        (
            dict.fromkeys(name for name in TENSORS if name.startswith("agg")),
            {},
            "no head module named .*aggregator",
        ),
        ({}, {"image_size": (28, 28)}, "more patches than its 4 clusters"),
    ],
)
def test_invalid_checkpoints_are_rejected(overrides, options, message, tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(
        save({name: value for name, value in (TENSORS | overrides).items() if value is not None})
    )
    with pytest.raises(InputError, match=message):
        zoo.build("megaloc", weights=path, **options)
