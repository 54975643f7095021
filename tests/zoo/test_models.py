import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn.decomposition import PCA

from keras_vlad import data, zoo
from keras_vlad.layers import NetVLAD
from keras_vlad.specs.backbones import BACKBONES
from keras_vlad.zoo import pretrained_codebooks
from tests import references, tiny

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
IMAGES = np.stack([tiny.make_pattern(np.random.default_rng(seed)) for seed in range(8)])


@pytest.fixture
def model(streets):
    model = tiny.build_place_model()
    model.adapt(streets / "train")
    return model


def test_place_model_matches_netvlad_reference(model):
    features = model.trunk.predict_on_batch(IMAGES.astype("float32"))
    expected = [
        references.compute_netvlad(item, *references.get_parameters(model.pooling)) for item in features
    ]
    np.testing.assert_allclose(model.predict(IMAGES, verbose=0), expected, atol=1e-5)


def test_predict_requires_vocabulary(tmp_path):
    tiny.build_place_model().save(tmp_path / "new.keras")
    for model in (tiny.build_place_model(), zoo.load(tmp_path / "new.keras")):
        with pytest.raises(ValueError, match=r"model\.adapt"):
            model.predict(IMAGES, verbose=0)


@pytest.mark.parametrize(
    "backbone", ["vgg16", "resnet18", "resnet50", "mobilenetv3", "dinov2_small", "dinov2_base"]
)
def test_pretrained_backbone_has_codebook(backbone):
    layer = NetVLAD(64)
    layer.build((None, None, BACKBONES[backbone].channels))
    assert pretrained_codebooks.load_codebook(layer, f"netvlad_{backbone}")
    assert keras.ops.convert_to_numpy(layer.assignments(layer.centres)).argmax(axis=1).tolist() == list(
        range(64)
    )


def test_preset_recall_on_real_data_without_adapt(real_data):
    traversals = data.places(real_data / "gardens_point")
    descriptors = zoo.build("netvlad_resnet18").embed(traversals.photos[::10])
    assert np.mean((descriptors[20:] @ descriptors[:20].T).argmax(axis=1) == np.arange(20)) >= 0.7


def test_whiten_matches_scikit_learn_and_is_saved(model, streets, tmp_path):
    images = data.places(streets / "train").photos
    unwhitened, query_descriptors = model.embed(images), model.predict(IMAGES, verbose=0)
    model.whiten(streets / "train", dim=12)
    model.whiten(images, dim=6)
    pca = PCA(6, svd_solver="full").fit(unwhitened)
    expected = references.l2_normalize(
        pca.transform(query_descriptors)
        / np.sqrt(pca.explained_variance_ + 2 * pca.explained_variance_.mean())
    )
    model.save(tmp_path / "whitened.keras")
    for whitened in (model, zoo.load(tmp_path / "whitened.keras")):
        descriptors = whitened.predict(IMAGES, verbose=0)
        np.testing.assert_allclose(descriptors @ descriptors.T, expected @ expected.T, atol=1e-3)
        assert whitened.info == model.info
    with pytest.raises(ValueError, match="support 1 to 9"):
        model.whiten(images[:10], dim=10)
    with pytest.raises(ValueError, match="vary in only"):
        model.whiten(images[:3] * 4, dim=8)
    assert model.info.dim == 6


@pytest.mark.parametrize("method_name", ["adapt", "fit"])
def test_stale_whitening_is_removed_and_logged(model, streets, captured_logs, method_name):
    places = data.places(streets / "train")
    model.whiten(places, dim=6)
    model.predict(IMAGES, verbose=0)
    getattr(model, method_name)(places)
    assert "Dropped the whitening" in captured_logs()
    assert model.predict(IMAGES, verbose=0).shape == (8, 32)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_fit_on_arrays_with_compiled_loss(as_dataset):
    model, targets = tiny.build_place_model(), references.l2_normalize(np.ones((8, 32), "float32"))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    if as_dataset:
        arguments = [pytest.importorskip("tensorflow").data.Dataset.from_tensors((IMAGES, targets))]
    else:
        arguments = [IMAGES, targets]
    loss = model.fit(*arguments, epochs=10, verbose=0).history["loss"]
    assert loss[-1] < loss[0] / 2
    assert model.evaluate(*arguments, verbose=0) == pytest.approx(
        np.mean((model.predict(IMAGES) - targets) ** 2)
    )


def test_load_weights_restores_vocabulary(model, tmp_path):
    model.save_weights(tmp_path / "m.weights.h5")
    fresh = tiny.build_place_model()
    fresh.load_weights(tmp_path / "m.weights.h5")
    assert fresh.info == model.info


def test_failed_save_keeps_existing_file(model, tmp_path, monkeypatch):
    model.save(tmp_path / "m.keras")
    original_bytes = (tmp_path / "m.keras").read_bytes()

    def raise_disk_full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(keras.layers.Conv2D, "save_own_variables", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "m.keras")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_load_diagnoses_invalid_files(model, tmp_path):
    model.save(tmp_path / "truncated.keras")
    (tmp_path / "truncated.keras").write_bytes((tmp_path / "truncated.keras").read_bytes()[:-200])
    tiny.build_backbone().save(tmp_path / "other.keras")
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x)]).save(tmp_path / "code.keras")
    messages = {
        "truncated": "truncated",
        "other": "not from the zoo",
        "code": "Cannot read",
        "absent": "no model file",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            zoo.load(tmp_path / f"{name}.keras")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("netvald_vgg16", {}, "Did you mean 'netvlad_vgg16'"),
        ("netvlad", {}, "backbone"),
        ("netvlad_vgg16", {"backbone": "resnet18"}, "once"),
        ("max_vgg16", {"clusters": 8}, "no vocabulary"),
        ("netvlad_vgg16", {"image_size": 224}, "height, width"),
        ("netvlad_resnet18", {"image_size": (8, 8), "weights": None}, "at least 16"),
    ],
)
def test_build_rejects_invalid_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.build(name, **options)


@pytest.mark.parametrize("name", ["places", "faces", "vectors"])
def test_stored_model_outputs_are_stable(name):
    expected = np.load(STORED_DIRECTORY / "keras_outputs.npz")
    model = zoo.load(STORED_DIRECTORY / f"{name}.keras")
    np.testing.assert_allclose(model.predict(expected[f"{name}_input"], verbose=0), expected[name], atol=1e-4)
    assert model.info.fingerprint == expected[f"{name}_fingerprint"]


@pytest.mark.parametrize(
    ("file", "settings", "losses"),
    [
        ("places.checkpoint", {"margin": 0.1}, [2.2142, 2.1609, 2.134]),
        ("places_2.checkpoint", {}, [2.2824, 2.0321, 1.3528]),
    ],
)
def test_stored_checkpoint_resumes_with_original_losses(tmp_path, monkeypatch, file, settings, losses):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STORED_DIRECTORY / file, "run")
    places = data.places(tiny.write_street(Path("street"), 8, seed=0))
    for epochs in (2, 3):
        history = (
            zoo.load(STORED_DIRECTORY / "places.keras")
            .fit(places, epochs=epochs, checkpoint="run", **settings)
            .history
        )
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-3)
    with pytest.raises(ValueError, match="another learning_rate"):
        zoo.load(STORED_DIRECTORY / "places.keras").fit(
            places, learning_rate=0.5, checkpoint="run", **settings
        )
