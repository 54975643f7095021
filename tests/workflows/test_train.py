import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from keras_vlad import Encoder, data, zoo
from keras_vlad.core.errors import TrainingError
from keras_vlad.workflows.train import train
from tests import tiny, videos
from tests.training.textures import compute_recall_at_1, write_places


@pytest.fixture
def initial_path(tmp_path):
    tiny.build_place_model().save(tmp_path / "initial.keras")
    return tmp_path / "initial.keras"


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("textures")
    write_places(directory, 60, seed=1)
    return directory


def test_train_and_evaluate_report_the_same_recall(cli, initial_path, textures, tmp_path, tmp_path_factory):
    out, val = tmp_path / "city.keras", tmp_path_factory.mktemp("val")
    write_places(val, 20, seed=2)
    options = ["--out", out, "--val", val, "--epochs", 2, "--dim", 28, "--json"]
    trained = cli("train", initial_path, textures, *options)
    assert "Epoch 2/2" in trained.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["city.keras", "initial.keras"]
    zoo.load(out).export(tmp_path / "city.onnx", format="onnx")
    evaluated = json.loads(cli("evaluate", tmp_path / "city.onnx", val, "--json").stdout)
    assert json.loads(trained.stdout)["val_recall_at_1"] == evaluated["recall_at_1"] > 0.2
    assert Encoder(tmp_path / "city.onnx").embed(data.places(val).photos[:2]).shape == (2, 28)


def test_zero_epochs_adapts_to_unlabeled_directory(initial_path, tmp_path):
    directory = tiny.write_people(tmp_path / "images", 1, seed=0)
    train(initial_path, directory / "p00", tmp_path / "m.keras", epochs=0)
    model = zoo.load(tmp_path / "m.keras")
    assert model.vocabulary == "fitted" and not model.trained


@pytest.mark.parametrize("dim", [None, 8])
def test_zero_epochs_preserves_trained_head_and_checkpoint(initial_path, streets, tmp_path, dim):
    train(initial_path, streets / "train", tmp_path / "trained.keras", epochs=1)
    (tmp_path / "reduced.keras.checkpoint").write_text("an interrupted run")
    train(tmp_path / "trained.keras", streets / "train", tmp_path / "reduced.keras", epochs=0, dim=dim)
    trained, reduced = zoo.load(tmp_path / "trained.keras"), zoo.load(tmp_path / "reduced.keras")
    assert tiny.have_equal_weights(trained.pooling, reduced.pooling) and reduced.info.dim == (dim or 32)
    assert (tmp_path / "reduced.keras.checkpoint").exists()


@pytest.fixture
def adapted_path(textures, tmp_path):
    model = tiny.build_place_model()
    model.adapt(textures)
    model.save(tmp_path / "adapted.keras")
    return tmp_path / "adapted.keras"


def test_vocabulary_with_lower_recall_is_discarded(adapted_path, textures, tmp_path, captured_logs):
    (tmp_path / "red").mkdir()
    red = np.random.default_rng(0).integers((235, 0, 0), (255, 20, 20), (*tiny.IMAGE_SIZE, 3), np.uint8)
    Image.fromarray(red).save(tmp_path / "red" / "0.png")
    model = zoo.load(adapted_path)
    metrics = train(adapted_path, tmp_path / "red", tmp_path / "m.keras", val=textures, epochs=0)
    assert (
        "Keeping the original vocabulary" in captured_logs()
        and zoo.load(tmp_path / "m.keras").info == model.info
    )
    assert metrics["val_recall_at_1"] == compute_recall_at_1(model, data.places(textures))


@pytest.mark.parametrize("epochs", [0, 1])
def test_harmful_dim_raises_and_keeps_checkpoint(adapted_path, textures, streets, tmp_path, epochs):
    with pytest.raises(TrainingError, match="At dim=2"):
        train(adapted_path, streets / "train", tmp_path / "m.keras", val=textures, epochs=epochs, dim=2)
    assert [path.name for path in tmp_path.glob("m.*")] == ["m.keras.checkpoint"] * epochs


def test_training_on_videos_with_tracks(initial_path, tmp_path):
    generator = np.random.default_rng(0)
    patterns = [tiny.make_pattern(generator) for _ in range(20)]
    for drive in ("monday", "tuesday"):
        views = [np.asarray(tiny.apply_color_cast(pattern, generator)) for pattern in patterns]
        videos.write_video(tmp_path / "drives" / f"{drive}.mp4", views, rate=1)
        videos.write_track(tmp_path / "drives" / f"{drive}.gpx", [(t, 51 + t / 1e3, 0) for t in range(21)])
    metrics = train(
        initial_path, tmp_path / "drives", tmp_path / "m.keras", every=1, epochs=1, other_date=False
    )
    assert 0 < metrics["val_recall_at_5"] <= 1


def test_face_training_skips_corrupt_validation_image(tmp_path, captured_logs):
    tiny.build_face_model().save(tmp_path / "initial.keras")
    people, others = tiny.write_people(tmp_path / "train", 16, seed=0), tmp_path / "val"
    others.mkdir()
    for name in ("p00", "p01", "p02"):
        (people / name).rename(others / name)
    (others / "p00" / "0.png").write_text("broken")
    metrics = train(tmp_path / "initial.keras", people, tmp_path / "m.keras", val=others, epochs=2)
    assert "p00/0.png" in captured_logs() and metrics.keys() == {"val_true_accept_rate", "val_gain_over_mean"}


def test_training_classic_and_vector_models(streets, tmp_path):
    metrics = train(
        "vlad_sift", streets / "train", tmp_path / "m.npz", val=streets / "val", image_size=(64, 96)
    )
    assert metrics["val_recall_at_1"] > 0.5
    labels, generator = np.arange(200) // 4, np.random.default_rng(0)
    np.savez(tmp_path / "v.npz", vectors=generator.normal(size=(50, 16))[labels], labels=labels)
    assert (
        train("ghostvlad_vectors", tmp_path / "v.npz", tmp_path / "v.keras", epochs=1)["val_true_accept_rate"]
        == 1
    )


def test_invalid_arguments_raise_before_training(initial_path, streets, tmp_path):
    with pytest.raises(ValueError, match="support 1 to 32"):
        train(initial_path, streets / "train", tmp_path / "m.keras", dim=64)
    with pytest.raises(ValueError, match=r"ends in \.keras"):
        train(initial_path, streets / "train", tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="Cannot write"):
        train(initial_path, streets / "train", initial_path / "m.keras")
    assert list(tmp_path.iterdir()) == [initial_path]


def test_training_runs_on_jax_without_tensorflow(initial_path, streets, tmp_path):
    program = "import sys; sys.modules['tensorflow'] = None; from keras_vlad.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        program,
        "train",
        initial_path,
        streets / "train",
        "--out",
        tmp_path / "m.keras",
    ]
    subprocess.run(
        [*command, "--epochs", "1", "--dim", "4"], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True
    )
    assert zoo.load(tmp_path / "m.keras").info.dim == 4


@pytest.mark.parametrize(
    ("options", "flags"),
    [({"cropped": True}, "--cropped"), ({"recipe": "long", "batch_size": 2}, "--recipe and --batch-size")],
)
def test_inapplicable_options_raise(options, flags, streets, tmp_path):
    with pytest.raises(ValueError, match=f"Leave out {flags}"):
        train("vlad_orb", streets / "train", tmp_path / "m.npz", **options)
