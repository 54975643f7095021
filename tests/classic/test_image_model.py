"""Classic models on images."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import classic, data
from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.metrics.recall import compute_recall_at_n
from tests.streets import render_view, write_street

STORED = Path(__file__).parents[1] / "stored"
BLANK = np.full((96, 128, 3), 200, np.uint8)


@pytest.mark.parametrize("name", classic.PRESETS)
def test_pretrained_preset_matches_views_and_round_trips(name, tmp_path, captured_logs):
    model = classic.build(name, image_size=(144, 192))
    images = [render_view(place, step) for step in (0, 1) for place in range(3)] + [BLANK]
    descriptors = model.embed(images)
    assert (descriptors[3:6] @ descriptors[:3].T).argmax(axis=1).tolist() == [0, 1, 2]
    assert not descriptors[6].any()
    assert "The image at index 6 is blank" in captured_logs()
    model.save(tmp_path / "model.npz")
    loaded = classic.load(tmp_path / "model.npz")
    assert loaded.info == model.info and model.info.vocabulary == "starter"
    np.testing.assert_array_equal(loaded.embed(images), descriptors)


def test_corrupt_image_is_skipped_in_fitting_and_reported_in_embedding(tmp_path, captured_logs):
    images = write_street(tmp_path, range(10))
    images[3].write_bytes(b"corrupt")
    model = classic.build("vlad_sift", clusters=4, image_size=(48, 64))
    with pytest.raises(InputError, match="adapt"):
        model.embed(images)
    unwhitened_info = model.adapt(tmp_path).info
    assert model.whiten(images, 5).info.fingerprint != unwhitened_info.fingerprint
    assert images[3].name in captured_logs()
    with pytest.raises(ImageError, match="not an image"):
        model.embed(images)
    errors = {}
    descriptors = model.embed(images, on_error=errors.__setitem__)
    assert list(errors) == [3] and np.isnan(descriptors[3]).all()
    np.testing.assert_allclose(descriptors[4:], model.embed(images[4:]), atol=1e-5)
    assert model.adapt(tmp_path).info == unwhitened_info
    assert "whitening was dropped" in captured_logs()


def test_stored_model_gives_stored_descriptors():
    actual = classic.load(STORED / "classic.npz").embed([render_view(100), render_view(101)])
    np.testing.assert_allclose(actual, np.load(STORED / "classic_descriptors.npy"), atol=0.02)


def test_invalid_files_are_rejected(tmp_path):
    path, sample = tmp_path / "model.npz", (STORED / "classic.npz").read_bytes()
    for write in (
        lambda: path.write_bytes(sample[: len(sample) // 2]),
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes((STORED / "classic_descriptors.npy").read_bytes()),
        lambda: np.savez(path, vectors=np.ones(3)),
        lambda: np.savez(path, header=np.array([{"format": 1}], object)),
    ):
        write()
        with pytest.raises(InputError, match="not a classic model"):
            classic.load(path)
    np.savez(path, header='{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        classic.load(path)


def test_train_and_evaluate_run_without_keras(tmp_path):
    write_street(tmp_path / "data/database", range(8))
    write_street(tmp_path / "data/queries", range(8), step=1)
    script = """
import sys
from keras_vlad.cli import main
sys.modules.update(keras=None, tensorflow=None)
main()
"""
    for command in ("train vlad_sift data --image-size 48x64 --dim 7 --out m.npz", "evaluate m.npz data"):
        subprocess.run([sys.executable, "-c", script, *command.split()], cwd=tmp_path, check=True)
    info = classic.load(tmp_path / "m.npz").info
    assert (info.dim, info.vocabulary) == (7, "fitted")


@pytest.mark.slow
def test_recall_on_london(real_data):
    train, val = data.places(real_data / "london/train"), data.places(real_data / "london/val")
    model = classic.build("vlad_sift").adapt(train)
    assert compute_recall_at_n(model.embed(val.photos), val.get_ground_truth())[1] > 0.25


def test_unknown_pooling_in_file_raises(tmp_path):
    np.savez(tmp_path / "model.npz", header='{"format": 1, "pooling": "vlat"}')
    with pytest.raises(InputError, match="Did you mean 'vlad'"):
        classic.load(tmp_path / "model.npz")
