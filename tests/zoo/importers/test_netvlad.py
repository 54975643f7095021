"""Imported NetVLAD models against their reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import torch

import keras_vlad
from keras_vlad.core.downloads import WebFile
from keras_vlad.core.errors import InputError
from keras_vlad.media.resize import ResizeRule
from keras_vlad.specs.pretrained import PRETRAINED_MODELS
from keras_vlad.zoo.importers import is_published_model, read_published_model
from tests.zoo.backbones.originals import make_image
from tests.zoo.importers import writers

IMAGE = make_image()[0]


def compute_descriptor(published):
    pooled = published.pooling(published.backbone.model(IMAGE[None]))
    return np.asarray(published.whitening(pooled) if published.whitening else pooled)[0]


def build_reference_model(*, backbone="vgg16", bias=False, whitened=False):
    netvlad_module = pytest.importorskip(
        "patchnetvlad.models.netvlad", reason="pip install --no-deps patchnetvlad"
    )
    torch.manual_seed(0)
    pool = netvlad_module.NetVLAD(6, {"vgg16": 16, "alexnet": 256}[backbone], vladv2=bias)
    model = writers.build_torch_model(pool, backbone=backbone, whitened=whitened)
    pool.conv.weight.normal_(0, 2)
    if bias:  # Nearly empty clusters, with norms well above, near and below PyTorch's epsilon.
        pool.conv.bias[-3:] = torch.tensor([-20, -29, -40])
    return model


@pytest.mark.parametrize(("bias", "whitened"), [(False, True), (False, False), (True, True)])
def test_matlab_import_matches_numpy_reference(bias, whitened, tmp_path):
    layers = writers.make_matlab_layers(bias=bias, whitened=whitened)
    published = read_published_model(writers.save_matlab(tmp_path / "net_struct.mat", layers))
    expected = writers.run_matlab_layers(layers, IMAGE)
    if not whitened:  # The imported model is cluster-major.
        expected = expected.reshape(-1, published.pooling.clusters).T.ravel()
    assert np.linalg.norm(compute_descriptor(published) - expected) < 1e-4
    assert published.resize.compute_size(3000, 4000) == (768, 1024)
    assert published.resize.compute_size(480, 640) == (480, 640)


@pytest.mark.parametrize(
    "options", [{}, {"whitened": True}, {"bias": True}, {"backbone": "alexnet", "whitened": True}], ids=str
)
def test_pytorch_import_matches_patch_netvlad(options, tmp_path):
    model = build_reference_model(**options)
    torch.save({"num_pcs": 7, "state_dict": model.state_dict()}, tmp_path / "model.pth.tar")
    published = read_published_model(tmp_path / "model.pth.tar")
    assert published.preset == "netvlad_" + options.get("backbone", "vgg16")
    assert np.linalg.norm(compute_descriptor(published) - writers.run_torch_model(model, IMAGE)) < 1e-4
    assert published.resize == ResizeRule("area", 480, 640, 16)


def test_multi_gpu_training_checkpoint_builds_reloads_and_exports(tmp_path):
    model = build_reference_model(bias=True, whitened=True)
    state = {key.replace(".", ".module.", 1): value for key, value in model.state_dict().items()}
    saved = {"epoch": 3, "state_dict": state, "recalls": {1: np.float64(0.8)}, "parallel": True}
    torch.save(saved, tmp_path / "best.pth.tar", _use_new_zipfile_serialization=False)
    image = make_image(480, 640)[0]
    expected = writers.run_torch_model(model, image)

    keras_vlad.zoo.build("netvlad_vgg16", weights=tmp_path / "best.pth.tar").save(tmp_path / "m.keras")
    reloaded = keras_vlad.zoo.load(tmp_path / "m.keras")
    assert np.linalg.norm(reloaded.embed([image])[0] - expected) < 1e-3
    keras_vlad.export.to_onnx(reloaded, tmp_path / "m.onnx")
    assert np.linalg.norm(keras_vlad.Encoder(tmp_path / "m.onnx").embed([image])[0] - expected) < 1e-3


@pytest.mark.parametrize("name", ["pitts30k", "tokyotm", "mapillary"])
def test_named_weights_are_downloaded_with_their_resize_rule(name, server, tmp_path, monkeypatch):
    path = tmp_path / str(PRETRAINED_MODELS[name].file).rpartition("/")[2]
    if name == "mapillary":
        model = build_reference_model(whitened=True)
        torch.save({"state_dict": model.state_dict()}, path)
        expected, size = writers.run_torch_model(model, IMAGE), (480, 640)
    else:
        writers.save_matlab(path, writers.make_matlab_layers())
        expected, size = writers.run_matlab_layers(writers.make_matlab_layers(), IMAGE), (1024, 512)
    server.files[path.name] = path.read_bytes()
    monkeypatch.setitem(
        PRETRAINED_MODELS, name, replace(PRETRAINED_MODELS[name], file=WebFile(f"{server.url}/{path.name}"))
    )
    published = read_published_model(name)
    assert np.linalg.norm(compute_descriptor(published) - expected) < 1e-4
    assert published.resize.compute_size(2000, 1000) == size
    assert name in published.backbone.origin


def test_is_published_model_distinguishes_backbone_weights(tmp_path):
    torch.save({"state_dict": {"pool.module.centroids": torch.ones(2, 3)}}, tmp_path / "whole.pth.tar")
    torch.save({"features.0.weight": torch.ones(2, 3)}, tmp_path / "backbone.pth")
    assert all(map(is_published_model, ["pitts30k", tmp_path / "whole.pth.tar", "Pitts30K_struct.mat"]))
    assert not any(map(is_published_model, [None, "imagenet", tmp_path / "backbone.pth", "vgg.weights.h5"]))
    with pytest.raises(InputError, match="Did you mean 'pitts30k'"):
        is_published_model("pitts30K")


def test_invalid_matlab_files_are_rejected(tmp_path):
    path, layers = tmp_path / "net.mat", writers.make_matlab_layers()
    path.write_bytes(writers.save_matlab(path, layers).read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        read_published_model(path)
    scipy.io.savemat(path, {"dbStruct": {"whichSet": "test"}})
    with pytest.raises(InputError, match="not a VGG-16 NetVLAD"):
        read_published_model(path)
    with pytest.raises(InputError, match=r"not a VGG-16 NetVLAD.*conv1_1"):
        read_published_model(writers.save_matlab(path, layers[2:]))
    layers[30] = scipy.io.matlab.MatlabObject(np.array([("vlad:core",)], [("name", object)]), "layerVLAD")
    with pytest.raises(InputError, match=r"only MATLAB can read.*Pitts30K_struct\.mat"):
        read_published_model(writers.save_matlab(path, layers))
