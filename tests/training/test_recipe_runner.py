"""Rollback of harmful runs, and recovery from unreadable images."""

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vlad import data, zoo
from keras_vlad.training.places import dim_reduction
from keras_vlad.training.places import stage as place_stage
from tests import tiny
from tests.training.textures import compute_recall_at_1

HARMFUL_OPTIONS = {"epochs": 1, "learning_rate": 0.5, "trunk_learning_rate": 0.5}


def call_at_epoch(epoch, action):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda number, _: number == epoch and action())]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("dim", [None, 24])
def test_harmful_run_restores_input_model_and_whitening(textures, dim):
    (train, val), model = textures, tiny.build_place_model()
    model.fit(train, epochs=0, dim=dim)
    info = model.info
    history = model.fit(train, validation_data=val, dim=dim, **HARMFUL_OPTIONS).history
    assert model.info == info and not model.trained
    assert (
        history["val_recall_at_1"][0] < model.kept_logs["val_recall_at_1"] == compute_recall_at_1(model, val)
    )


def test_pretrained_codebook_is_restored_if_better(textures, train, captured_logs):
    val, model = textures[1], tiny.build_place_model()
    model.adapt(val)
    model.vocabulary = "starter"
    info = model.info
    model.fit(train, validation_data=val, epochs=1)
    assert model.info == info and "Restored the input model" in captured_logs()


def test_harmful_run_restores_face_model(tmp_path):
    people, model = (
        data.identities(tiny.write_people(tmp_path, 40, seed=0)),
        tiny.build_face_model(clusters=2),
    )
    model.adapt(people)
    info, dense = model.info, model.trunk.layers[-3].kernel
    callbacks = call_at_epoch(0, lambda: dense.assign(np.ones(dense.shape)))
    history = model.fit(people, epochs=2, trunk_learning_rate=0, callbacks=callbacks).history
    assert model.info == info
    assert history["val_true_accept_rate"][-1] < model.kept_logs["val_true_accept_rate"]


def test_reduction_is_validated_and_reuses_cached_features(textures, frozen_batch_sizes):
    (train, val), model = textures, tiny.build_place_model()
    model.fit(train, validation_data=val, epochs=2, dim=28)
    assert model.dim == 28 and sum(frozen_batch_sizes) == len(train) + len(val)
    assert model.kept_logs["val_recall_at_1"] == compute_recall_at_1(model, val)


def test_salad_supports_dim_reduction(textures):
    model = tiny.build_place_model("salad", clusters=4)
    model.fit(textures[0], epochs=1, validation_split=0, dim=16)
    assert model.embed(textures[0].photos[:2]).shape == (2, 16)


def test_reduction_reports_required_image_count():
    with pytest.raises(ValueError, match="at least 384 images"):
        dim_reduction.validate_reduced_dim(tiny.build_place_model(clusters=32), 128, 260)


def test_adapt_preserves_externally_trained_head(train, val, captured_logs):
    model = tiny.build_place_model()
    model.adapt(train)
    first = model.info
    model.adapt(val)
    assert model.info != first
    model.pooling.kernel.assign(model.pooling.kernel.numpy()[::-1])
    published = model.info
    model.adapt(train)
    assert model.info == published and "keeps its vocabulary" in captured_logs()


@pytest.mark.parametrize("better", [True, False])
def test_callback_restored_weights_are_kept_unless_worse_than_start(textures, monkeypatch, better):
    model, states, scores = tiny.build_place_model(), [], iter([0.3, 0.4 * better, 0.5, 0.4 * better])
    monkeypatch.setattr(
        place_stage.PlaceStage, "compute_validation_metrics", lambda _: {"val_recall_at_1": next(scores)}
    )
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(model.get_weights()))
    stop = keras.callbacks.EarlyStopping(min_delta=1, patience=1, restore_best_weights=True)
    model.fit(textures[0], callbacks=[recorder, stop])
    assert all(map(np.array_equal, model.get_weights(), states[0 if better else 1], strict=True))
    assert model.kept_logs["val_recall_at_1"] == (0.4 if better else 0.5)


def test_perfect_initial_score_logs_warning(captured_logs):
    rng, labels = np.random.default_rng(0), np.arange(400) // 4
    vectors = rng.normal(size=(100, 32))[labels] + rng.normal(0, 0.05, (400, 32))
    zoo.build("ghostvlad_vectors").fit(data.identities(vectors, labels), epochs=1)
    assert "100% before training" in captured_logs()


def test_image_corrupted_during_run_is_logged(tmp_path, captured_logs):
    places = data.places(tiny.write_street(tmp_path, 8, seed=0))
    callbacks = call_at_epoch(1, lambda: places.photos[-1].write_text("broken"))
    fitted = tiny.build_place_model().fit(
        places, epochs=2, augment=True, validation_split=0, margin=4, callbacks=callbacks
    )
    assert fitted.epoch == [0, 1] and places.photos[-1].name in captured_logs()


@pytest.mark.parametrize("kind", ["places", "people"])
@pytest.mark.parametrize("damage_file", [lambda path: path.write_text("broken"), lambda path: path.unlink()])
def test_run_resumes_after_image_is_corrupted_or_deleted(tmp_path, kind, damage_file):
    if kind == "places":
        directory, read, build = (
            tiny.write_street(tmp_path / "data", 12, seed=0),
            data.places,
            tiny.build_place_model,
        )
        damaged_path = directory / "queries" / "@500500@4000000@.png"
    else:
        directory, read, build = (
            tiny.write_people(tmp_path / "data", 12, seed=0),
            data.identities,
            tiny.build_face_model,
        )
        (damaged_path := directory / "alone" / "0.png").parent.mkdir()
        Image.new("RGB", (24, 24), "red").save(damaged_path)
    options = {"epochs": 4, "checkpoint": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        build().fit(read(directory), callbacks=call_at_epoch(2, interrupt), **options)
    damage_file(damaged_path)
    history = build().fit(read(directory), callbacks=call_at_epoch(1, pytest.fail), **options).history
    assert len(history["val_loss"]) == 4
