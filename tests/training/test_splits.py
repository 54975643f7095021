import shutil

import numpy as np
import pytest
from PIL import Image

from keras_vlad import data
from keras_vlad.training import splits
from tests import tiny


def test_validation_split_is_geographic(train):
    rest, held_out = splits.split_validation(train, None, seed=0)
    assert len(held_out.queries) and len(rest.queries) > len(held_out.queries)
    assert np.linalg.norm(rest.positions[:, None] - held_out.positions, axis=-1).min() > 50


def test_two_places_train_without_validation(tmp_path, captured_logs):
    history = (
        tiny.build_place_model().fit(data.places(tiny.write_street(tmp_path, 2, seed=0)), epochs=1).history
    )
    assert "val_loss" not in history and "the gain is not measured" in captured_logs()


def test_leaked_images_are_removed_from_training_data(streets, train, tmp_path, captured_logs):
    shutil.copytree(streets / "val", tmp_path, dirs_exist_ok=True)
    Image.open(train.photos[0]).save(tmp_path / "database" / "@600000@4000000@.jpg", quality=90)
    rest, val = splits.remove_leakage(train, data.places(tmp_path))
    assert rest.photos == train.photos[1:] and len(val) == 49
    assert "1 of 72 training images are also in the validation data" in captured_logs()


def test_validating_on_training_data_falls_back_to_split(train, captured_logs):
    tiny.build_place_model().fit(train, validation_data=train, epochs=1)
    text = captured_logs()
    assert "would be inflated" in text and "held out" in text and "too few validation queries" in text


def test_leaked_identities_are_detected_by_name_or_duplicate(tmp_path):
    people = tiny.write_people(tmp_path / "train", 6, seed=0)
    others = tiny.write_people(tmp_path / "val", 2, seed=1)
    (others / "p01").rename(others / "impostor")
    shutil.copy(people / "p04" / "0.png", others / "impostor" / "copy.png")
    for val in (data.identities(others), data.templates(others)):
        assert splits.remove_leakage(data.identities(people), val)[0].names == ["p01", "p02", "p03", "p05"]


@pytest.mark.parametrize(("first", "expected_count"), [(0, 20), (30, 30)])
def test_numeric_labels_are_disambiguated_by_centroids(first, expected_count):
    rng = np.random.default_rng(0)
    centers, labels = rng.normal(size=(40, 16)), np.arange(120) // 4
    train = data.identities(centers[labels] + rng.normal(0, 0.3, (120, 16)), labels)
    val = data.identities(centers[first + labels[:40]] + rng.normal(0, 0.3, (40, 16)), labels[:40])
    assert len(splits.remove_leakage(train, val)[0].names) == expected_count
